"""One rank of several, on the fake process group, beside arithmetic and real gloo ranks."""

import sys

import pytest
import torch
import torch.distributed as dist
from helpers import needs_fused_shared_keys
from ranks import on_ranks
from torch import nn

import patchprof
from patchprof.sizing.errors import ImpossibleError

pytest.importorskip("transformers")

from architectures import config
from sharded_runs import SETUPS, figures, real_steps

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def size(tmp_path):
    def sized(model_type="llama", changes=None, **options):
        config(model_type, **changes or {}).save_pretrained(tmp_path)
        return patchprof.size(f"hf:{tmp_path}", **{"seq": 16} | options)

    return sized


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return on_ranks(real_steps, 2, tmp_path_factory.mktemp("ranks"))[0]


@pytest.mark.parametrize("name", SETUPS)
def test_a_step_agrees_with_two_real_ranks(size, real, name):
    sized = figures(size(train=True, gpus=2, batch=2, **SETUPS[name]))
    assert sized | {"peak": None} == real[name] | {"peak": None}


@needs_fused_shared_keys
@pytest.mark.parametrize("name", SETUPS)
def test_a_steps_peak_agrees_with_two_real_ranks(size, real, name):
    sized = size(train=True, gpus=2, batch=2, **SETUPS[name])
    assert sized.peak_bytes == pytest.approx(real[name]["peak"], rel=0.03)


def test_sizing_leaves_a_real_process_group_alone(real):
    assert real["after sizing"] == {"ranks": 2, "sum": 3, "sized ranks": 8}


def test_nothing_of_the_fake_group_is_left(size):
    hook = sys.excepthook
    with pytest.raises(ImpossibleError):
        size(tp=3)
    assert not dist.is_initialized() and not hasattr(torch, "meta") and sys.excepthook is hook


@pytest.mark.parametrize("shard", ["ddp", "zero1", "zero2", "zero3"])
def test_each_sharding_joins_tensor_parallel_groups(size, shard):
    whole, part = size(train=True), size(train=True, gpus=4, tp=2, shard=shard)
    assert 2 * part.macs("model.layers") == whole.macs("model.layers")
    projection = part.params("model.layers.0.mlp.up_proj", local=True)
    assert projection == 32 * 48 // (2 if shard in ("ddp", "zero1") else 4)
    assert (part.params(), part.uncounted) == (whole.params(), {})


def test_mixed_precision_gathers_two_bytes_a_weight_and_reduces_four(size):
    p = size(train=True, gpus=4, shard="zero2", precision="bf16-mixed")
    assert p.collectives["c10d::all_gather"]["bytes"] == 2 * p.params()
    assert p.collectives["c10d::reduce_scatter"]["bytes"] == 4 * p.params()


def test_quantised_weights_are_sharded_packed(size):
    options = dict(train=True, lora=4, quantize="nf4", dtype="fp32")
    whole, part = size(**options), size(gpus=4, tp=2, shard="fsdp", **options)
    assert 4 * part.memory("model.layers.0.mlp").frozen == 3 * 32 * 48 * 4.5 / 8
    assert part.params(trainable=True) == whole.params(trainable=True)


def test_tied_weights_stay_tied(size):
    tied = {"tie_word_embeddings": True}
    assert size(changes=tied, tp=2).params() == size(changes=tied).params()


def test_a_rank_caches_its_own_heads(size):
    assert size(decode=True, tp=2).extras["kv_cache_bytes"] == 2 * 2 * 16 * 8 * 4


def test_a_plan_that_names_bare_weights(tmp_path):
    import transformers

    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(config("mixtral"))
    experts = "model.layers.*.mlp.experts"
    model._tp_plan |= {
        f"{experts}.gate_up_proj": "packed_colwise",
        f"{experts}.down_proj": "rowwise",
        experts: "moe_tp_experts",
    }
    whole, part = (patchprof.size(model, seq=16, train=True, tp=tp) for tp in (1, 2))
    name = experts.replace("*", "0")
    assert (2 * part.macs(name), 2 * part.params(name, local=True)) == (
        whole.macs(name),
        whole.params(name),
    )


def test_ddp_with_a_weight_that_is_not_used():
    model = nn.Linear(8, 8)
    model.spare = nn.Parameter(torch.ones(100))
    p = patchprof.size(model, inputs="2x8", train=True, gpus=2)
    assert p.memory().gradients == 72 * 4 < p.collectives["c10d::all_reduce"]["bytes"]


@pytest.mark.parametrize(
    "options, cause",
    [
        (dict(tp=3), "tp=3 does not divide the 4 attention heads"),
        (dict(tp=4), "tp=4 does not divide the 2 key and value heads"),
        (dict(tp=2, gpus=5), "tp=2 does not divide the 5 GPUs"),
        (dict(model_type="gpt2", tp=2), "no tensor-parallel plan"),
        (dict(train=True, quantize="nf4"), "nothing to train"),
        (dict(gpus=2, shard="pipeline"), "give its size with pp="),
        (dict(gpus=2, shard="ep"), "give its size with ep="),
        (dict(gpus=2, shard="zero4"), "unknown sharding"),
        (dict(shard="fsdp"), "how many GPUs"),
        (dict(gpus=2, shard="zero1"), "add train=True"),
        (dict(gpus=2, device="cpu"), "drop device="),
        (dict(gpus=10**9), "the limit is"),
    ],
)
def test_an_impossible_set_up_gets_one_line(size, options, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        size(**options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("gpus, shard", [(4, "ddp"), (4, "fsdp"), (6, "zero1")])
def test_each_collective_records_its_axis_even_where_the_groups_are_as_large(size, gpus, shard):
    """Each of 2 layers sums its attention's and its MLP's output, of 16 tokens by 32 floats."""
    p = size(train=True, gpus=gpus, tp=2, shard=shard)
    sent = [work for row in p for work in row.work if work.group_size > 1]
    assert {(work.axis, work.group_size) for work in sent} == {("tp", 2), ("dp", gpus // 2)}
    in_layers = (work for row in p.walk("model.layers") for work in row.work)
    sums = [
        w for w in in_layers if (w.axis, w.phase, w.op) == ("tp", "forward", "c10d::all_reduce")
    ]
    assert sum(work.bytes for work in sums) == 2 * 2 * 16 * 32 * 4


@pytest.mark.parametrize("options, axis", [(dict(tp=2), "tp"), (dict(gpus=2), "dp")])
def test_an_axis_that_spans_every_rank(size, options, axis):
    p = size(train=True, **options)
    assert {work.axis for row in p for work in row.work if work.group_size > 1} == {axis}


def test_more_replicas_never_make_a_step_quicker(size):
    gpu = patchprof.Peaks(1e12, 1e11, link=1e11, network=1e6, host_size=2)
    times = [size(train=True, gpus=2 * dp, tp=2) for dp in (1, 2, 3)]
    alone, two, three = (p.estimated_seconds(gpu) for p in times)
    assert alone < two < three
