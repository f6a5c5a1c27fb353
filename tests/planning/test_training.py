import json
import shlex

import numpy
import pytest
from torch import nn

import patchprof
from patchprof import Peaks
from patchprof.cli.main import main
from patchprof.sizing.request import Request
from patchprof.sizing.size import run

pytest.importorskip("transformers")

import transformers
from architectures import PUBLISHED

MIB = 2**20
AXES = ("tp", "cp", "pp")
USES = ("weight_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes")
CAUSES = ("compute_seconds", "recompute_seconds", "communication_seconds", "bubble_seconds")


def gpu(memory):
    return Peaks(1e12, 1e11, memory, "small GPU", link=1e10, network=1e9)


def usable(memory):
    return 0.95 * memory / 1.1


def flags_of(plan):
    words = shlex.split(
        plan.launch.partition("torchtitan.train")[2].replace("\\\n", ""), comments=True
    )
    return dict(zip(words[::2], words[1::2], strict=False))


def test_each_batch_is_the_largest_that_fits_and_the_best_comes_first(spec):
    model, memory = spec("llama", num_hidden_layers=1), 4 * MIB
    plan = patchprof.plan(model, hardware=gpu(memory), gpus=2, tp=1, seq=64, tokens="1G", price=2)
    rows = plan.rows()
    rates = [row["tokens_per_second"] for row in rows]
    assert rates == sorted(rates, reverse=True) and 1 < len(rows) <= 6
    best = rows[0]
    chosen = {
        key: best[key]
        for key in ("shard", "checkpointing", "chunked_loss", "precision", "optimizer")
    }
    fitting, larger = (
        patchprof.size(model, train=True, gpus=2, seq=64, batch=n, **chosen)
        for n in (best["batch"], best["batch"] + 1)
    )
    assert fitting.peak_bytes <= usable(memory) < larger.peak_bytes
    assert best["tokens_per_second"] == pytest.approx(2 * best["batch"] * 64 / best["seconds"])
    assert best["mfu"] == pytest.approx(fitting.mfu(gpu(memory), seconds=best["seconds"]))
    assert best["gpu_hours"] == pytest.approx(2 * 1e9 / best["tokens_per_second"] / 3600)
    assert (best["days"], best["cost"]) == pytest.approx(
        (best["gpu_hours"] / 48, 2 * best["gpu_hours"])
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    PUBLISHED["llama-3-70b"].save_pretrained(folder := tmp_path_factory.mktemp("70b"))
    return patchprof.plan(f"hf:{folder}", hardware="H100", gpus=96, seq=8192, global_batch=192)


def test_every_line_keeps_the_global_batch_and_adds_up(large):
    for row in large.rows():
        replicas = 96 // (row["tp"] * row["cp"] * row["pp"])
        assert row["batch"] * row["accumulation"] * replicas == row["global_batch"] == 192
        assert sum(row[key] for key in USES) == pytest.approx(row["peak_bytes"])
        assert sum(row[key] for key in CAUSES) == pytest.approx(row["seconds"])
        assert (row["bubble_seconds"] > 0) == (row["pp"] > 1)
        assert (row["recompute_seconds"] > 0) == bool(row["checkpointing"])
    assert large.rows()[0]["best_at"].startswith("fastest") and large.notes[0].startswith(
        "Choose the first"
    )


def test_a_plan_saves_as_json_with_its_launch_settings(large, tmp_path):
    large.save(path := tmp_path / "plan.json")
    saved = json.loads(path.read_text())
    assert (saved["rows"], saved["launch"]) == (large.rows(), large.launch)
    assert large.launch in large.report() and "torchrun" in large.launch


def test_torchtitans_flags_for_a_pipeline(spec):
    """Its local batch is all that one replica takes in a pipeline's step."""
    model = spec("qwen3_moe", num_hidden_layers=4)
    chosen = dict(tp=2, pp=2, virtual_stages=2, ep=4, batch=3, checkpointing="selective")
    plan = patchprof.plan(model, hardware="H100", gpus=16, seq=64, global_batch=48, **chosen)
    expected = {
        "parallelism.data_parallel_replicate_degree": 1,
        "parallelism.data_parallel_shard_degree": 4,
        "parallelism.tensor_parallel_degree": 2,
        "parallelism.expert_parallel_degree": 4,
        "parallelism.pipeline_parallel_degree": 2,
        "parallelism.pipeline_parallel_schedule": "Interleaved1F1B",
        "parallelism.pipeline_parallel_microbatch_size": 3,
        "parallelism.pipeline_parallel_first_stage_less_layers": 0,
        "parallelism.pipeline_parallel_last_stage_less_layers": 0,
        "training.seq_len": 64,
        "training.local_batch_size": 12,
        "training.global_batch_size": 48,
        "activation_checkpoint.mode": "selective",
        "activation_checkpoint.selective_ac_option": "op",
    }
    assert flags_of(plan) == {f"--{name}": str(value) for name, value in expected.items()}


def test_megatrons_flags_give_each_stage_its_blocks(spec):
    chosen = dict(pp=2, virtual_stages=2, tp=1, precision="bf16-master", checkpointing=True)
    plan = patchprof.plan(spec("llama", num_hidden_layers=6), hardware="H100", gpus=4, **chosen)
    assert "--pipeline-model-parallel-layout 'Et*1|t*2|t*2|t*1L' " in plan.launch
    assert "--use-distributed-optimizer " in plan.launch and "granularity full" in plan.launch


def test_deepspeed_reads_the_config(spec):
    config = pytest.importorskip("deepspeed.runtime.config")
    chosen = dict(shard="zero1", tp=1, pp=1, batch=2, accumulation=3)
    plan = patchprof.plan(spec("llama"), hardware="H100", gpus=2, **chosen)
    read = config.DeepSpeedConfig(json.loads(plan.launch.splitlines()[1]))
    assert (read.train_micro_batch_size_per_gpu, read.gradient_accumulation_steps) == (2, 3)
    assert (read.zero_optimization_stage, read.grad_accum_dtype) == (1, "fp32")
    assert read.bfloat16_config.enabled


def test_a_long_sequence_is_split_where_nothing_else_fits(spec):
    """Each of an MLP's tensors holds 16,384 tokens of 4,096 values, which is 128 MiB."""
    model = spec("llama", intermediate_size=4096, num_key_value_heads=1)
    plan = patchprof.plan(model, hardware=gpu(320 * MIB), gpus=4, seq=16384)
    assert {row["cp"] for row in plan.rows()} == {4}
    assert "tp=2 does not divide the 1 key and value heads" in " ".join(plan.notes)


def test_where_nothing_fits_the_plan_says_what_would(spec):
    """4 M parameters take 64 MB with Adam's state, and 8 MB when frozen."""
    pytest.importorskip("peft")
    model = spec("llama", hidden_size=256, intermediate_size=2560, vocab_size=64)
    plan = patchprof.plan(model, hardware=gpu(64 * MIB), seq=8)
    assert [(row["fits"], row["batch"], row["mfu"]) for row in plan.rows()] == [(False, 0, None)]
    assert plan.notes[0].endswith("What would fit: 2 GPUs (gpus=2); or LoRA (lora=16).")
    assert patchprof.plan(model, hardware=gpu(64 * MIB), seq=8, gpus=2).rows()[0]["fits"]
    pinned = patchprof.plan(model, hardware=gpu(64 * MIB), seq=8, gpus=2, shard="ddp", tp=1, pp=1)
    assert "with the given shard=, tp=, pp=" in pinned.notes[0] and not pinned.launch


def test_a_sharding_that_is_given_is_kept_and_any_length_can_be_split(spec):
    model = spec("llama")
    rows = patchprof.plan(model, hardware="H100", gpus=2, shard="ddp").rows()
    assert {row["shard"] for row in rows} == {"ddp"}
    plan = patchprof.plan(model, hardware="H100", gpus=2, tp=2, seq=127)
    assert plan.rows()[0]["fits"] and "pad it to a multiple" in " ".join(plan.notes)


def test_a_model_that_takes_no_tokens():
    plan = patchprof.plan(nn.Linear(64, 64), hardware=gpu(MIB), inputs="1x64")
    [row] = plan.rows()
    assert row["fits"] and row["samples_per_second"] == pytest.approx(row["batch"] / row["seconds"])
    assert "no repeated blocks" in " ".join(plan.notes)


def test_a_users_own_model_gets_a_pipeline_and_tokens():
    blocks = (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4))
    model = nn.Sequential(nn.Embedding(100, 64), *blocks)
    plan = patchprof.plan(
        model, hardware="H100", gpus=2, pp=2, checkpointing=True, inputs="1x32:int64"
    )
    best = plan.rows()[0]
    assert best["tokens_per_second"] == pytest.approx(best["global_batch"] * 32 / best["seconds"])
    assert best["recompute_seconds"] > 0 < best["bubble_seconds"]
    said = " ".join(plan.notes)
    assert "no tensor-parallel plan" in said and "gains nothing" not in said


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("", "--hardware H100"),
        ("--hardware H100 --gpus 8 --tp 3", "does not divide the 8 GPUs"),
        ("--hardware H100 --gpus 3 --tp 3", "heads"),
        ("--hardware H100 --gpus 0", "from 1 up"),
        ("--hardware H100 --quantize nf4", "train"),
        ("--hardware H100 --gpus 2 --shard pipeline", "--pp"),
        ("--hardware H100 --decode --tokens 1T", "for training"),
        ("--hardware H100 --rate 5", "for serving"),
        ("--hardware H100 --decode --rate 5", "--output-tokens"),
        ("--hardware H100 --decode --rate 5 --output-tokens 9 --gpus 2", "decides the number"),
        ("--hardware H100 --decode --latency soon", "50ms"),
        ("--hardware H100 --decode --price 1 --price 2", "one for each"),
        ("--hardware H100 --decode --cache-dtype int4", "fp8"),
        ("--hardware H100 --hardware B200", "only a plan for serving"),
        ("--hardware H100 --gpus 7 --global-batch 4", "--global-batch 4"),
        ("--hardware H100 --gpus 2 --pp 2 --accumulation 1", "as many micro-batches as stages"),
        ("--hardware A100 --precision fp8-mixed", "no FP8 rate"),
        ("--hardware H100 --tokens 1,500B", "ambiguous"),
        ("--hardware H100 --seq 4k", "1024"),
        ("--hardware H100 --efficiency matmul=80", "up to 1"),
        ("--hardware H100 --efficiency matmull=0.8", "'matmul'"),
        ("--peak-flops 1T", "--capacity"),
    ],
)
def test_what_cannot_be_planned_gets_one_line(spec, capsys, flags, cause):
    try:
        status = main(f"plan {spec('llama')} {flags}".split())
    except SystemExit as exit:
        status = exit.code
    out, err = capsys.readouterr()
    assert (status, out, len(err.splitlines())) == (2, "", 1) and cause in err


def test_the_estimate_is_near_a_run_that_torchtitan_measured(spec):
    """Llama 3 70B on 64 A100s: 331 tokens a second a GPU."""
    model = spec(PUBLISHED["llama-3-70b"])
    step = dict(train=True, seq=8192, checkpointing=True, precision="bf16-mixed", gpus=64)
    one, two = (
        run(model, Request(**step, shard="fsdp", layers=n)).estimated_seconds("A100")
        for n in (1, 2)
    )
    assert 8192 / (one + 79 * (two - one)) == pytest.approx(331, rel=0.15)


def test_a_file_without_memory_is_refused_with_flags_that_work(tmp_path, capsys):
    Peaks(1e12, 1e11).save(path := tmp_path / "cpu.json")
    assert main(["plan", "torchvision:resnet18", "--hardware", str(path)]) == 2
    assert "--peak-flops with --bandwidth and --capacity" in capsys.readouterr().err


class OwnLoss(nn.Module):
    """As nanoGPT is: its forward works out the cross-entropy."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4096, 8), nn.Linear(8, 4096)

    def forward(self, ids):
        logits = self.head(self.table(ids))[:, :-1]
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def test_a_models_own_cross_entropy_can_be_chunked():
    options = dict(inputs="4x256:int64", train=True)
    whole, chunked = (patchprof.size(OwnLoss(), chunked_loss=on, **options) for on in (False, True))
    assert chunked.macs() == whole.macs() == 3 * 4 * 256 * 8 * 4096
    assert chunked.peak_bytes < whole.peak_bytes / 4
    plan = patchprof.plan(OwnLoss(), inputs="1x256:int64", hardware=gpu(8 * MIB))
    assert plan.rows()[0]["chunked_loss"] and "failed" not in str(plan)


def test_the_mfu_leaves_out_experts_that_no_token_chose(spec):
    """Llama 4's code runs all of them. Each has three matrices, in three matmuls of a step."""
    sizes = dict(hidden_size=32, intermediate_size=64, intermediate_size_mlp=64, vocab_size=128)
    sizes |= dict(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    model = spec(transformers.Llama4TextConfig(num_local_experts=4, **sizes))
    options = dict(seq=16, batch=1, checkpointing=False, chunked_loss=False)
    plan = patchprof.plan(model, hardware=gpu(2**30), **options)
    useful = patchprof.size(model, train=True, **options).macs() - (4 - 1) * 16 * 9 * 32 * 64
    [row] = plan.rows()
    assert row["mfu"] == pytest.approx(2 * useful / 1e12 / row["seconds"], rel=1e-3)
    assert "runs every expert" in " ".join(str(plan).split())


def test_adapters_get_ddp_with_checkpointing(spec):
    pytest.importorskip("peft")
    model = spec("llama", num_hidden_layers=8)
    options = dict(seq=512, batch=1, lora=2, gpus=2)
    plain = patchprof.size(model, train=True, precision="bf16", **options)
    rows = patchprof.plan(model, hardware=gpu(plain.peak_bytes // 2), **options).rows()
    assert any(row["shard"] == "ddp" and row["checkpointing"] and row["fits"] for row in rows)


def test_a_row_and_numpys_numbers_are_taken_as_options(spec):
    model, options = spec("llama"), dict(seq=numpy.int64(16), batch=numpy.int32(2))
    row = patchprof.plan(model, hardware=gpu(2**30), **options).rows()[0]
    assert patchprof.size(model, train=True, shard=row["shard"], **options).input.tokens == 32
    with pytest.raises(ValueError, match="True or False"):
        patchprof.plan(model, hardware="H100", chunked_loss="no")
    with pytest.raises(ValueError, match="a multiple of 24"):
        patchprof.plan(model, hardware="H100", gpus=8, seq=16, global_batch=64, batch=3)
