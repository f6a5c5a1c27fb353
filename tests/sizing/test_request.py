"""One record is behind `size`, `plan` and their flags, and errors say whose they are."""

import inspect
import sys

import pytest
import torch
from helpers import SQUARE, Custom, square
from torch import nn

import patchprof
from patchprof.cli.main import main
from patchprof.sizing import training
from patchprof.sizing.errors import ImpossibleError
from patchprof.sizing.meta import meta_kernels

GPU = patchprof.Peaks(1e12, 1e11, 2**20, link=1e10, network=1e9)
SHARED = """model inputs seq image dtype precision quantize optimizer lora lora_targets decode gpus
    shard tp trust_remote_code progress compile batch checkpointing accumulation global_batch
    shard_group sequence_parallel cp pp virtual_stages ep chunked_loss"""


@pytest.mark.parametrize(
    "name, own",
    [
        ("size", "device train repeat"),
        ("plan", "hardware tokens efficiencies output concurrency rate latency cache_dtype price"),
    ],
)
def test_the_released_keywords_are_in_the_signature(name, own):
    function = getattr(patchprof, name)
    assert set(inspect.signature(function).parameters) == {*SHARED.split(), *own.split()}
    with pytest.raises(TypeError, match=f"{name}.*'layers'"):
        function(square(), layers=2, **{"hardware": GPU} if name == "plan" else {})


def test_the_model_may_be_a_keyword():
    assert patchprof.size(model=square(), inputs="3x8").macs() == SQUARE


@pytest.mark.parametrize(
    "keywords, in_python, flags, in_a_command",
    [
        (dict(checkpointing=True), "add train=True", "--checkpointing", "add --train"),
        (dict(repeat=2), "add device=", "--repeat 2", "add --device"),
        (dict(gpus=3, tp=2), "tp=2 does not", "--gpus 3 --tp 2", "--tp 2 does not"),
        (dict(lora_targets=["a"]), "with lora=", "--lora-targets a", "with --lora"),
        ({}, "inputs='1x3x224x224'", "", "--input 1x3x224x224"),
    ],
)
def test_an_error_spells_an_option_as_its_caller_does(
    capsys, keywords, in_python, flags, in_a_command
):
    assert main(f"model helpers:square {flags}".split()) == 2
    assert in_a_command in capsys.readouterr().err
    with pytest.raises(ValueError, match=in_python) as raised:
        patchprof.size("helpers:square", **keywords)
    assert "--" not in str(raised.value)


def test_a_script_that_a_command_runs_is_still_python(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    script = tmp_path / "sizes.py"
    script.write_text("import patchprof\npatchprof.size('a:b', checkpointing=True)")
    assert main(["run", str(script)]) == 1
    assert "add train=True" in capsys.readouterr().err


@pytest.mark.parametrize(
    "owner, name",
    [
        (training, "make_optimizer"),  # around the model's code
        (meta_kernels, "_SCRATCH"),  # inside it
        (training.Trainer, "warm_up"),
    ],
)
def test_a_fault_of_ours_is_raised_as_it_is(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, None)
    with pytest.raises(TypeError, match="NoneType"):
        patchprof.size(square(), inputs="3x8", train=True)
    with pytest.raises(TypeError, match="NoneType"):
        patchprof.plan(square(), inputs="3x8", hardware=GPU)


@pytest.mark.parametrize(
    "forward, cause",
    [
        (lambda m, x: x.missing, "AttributeError"),
        (lambda m, x: torch.cat(x, 1, 2), "TypeError"),
        (lambda m, x: x @ x, "RuntimeError"),
        (lambda m, x: x[5], "IndexError"),
    ],
)
def test_a_fault_of_the_models_names_the_input(forward, cause):
    with pytest.raises(ImpossibleError, match=f"Custom failed on the input 3x8.*{cause}"):
        patchprof.size(Custom(forward), inputs="3x8")


def test_a_plan_leaves_out_only_the_set_ups_that_an_engine_refuses():
    """FSDP cannot shard a scalar."""
    model = nn.Sequential(square())
    model.scale = nn.Parameter(torch.ones(()))
    plan = patchprof.plan(model, inputs="3x8", hardware=GPU, gpus=2)
    assert {row["shard"] for row in plan.rows()} <= {"ddp", "zero1"}
    assert "left out: FSDP cannot shard Sequential" in " ".join(plan.notes)
