"""Accumulation, each axis and the ways to save memory, beside torch's engines and arithmetic."""

import random
from functools import partial

import pytest
import torch
from helpers import needs_fused_shared_keys
from ranks import on_ranks
from torch import nn

import patchprof
from patchprof import Peaks
from patchprof.results.layout import Layout
from patchprof.sizing import pipeline
from patchprof.sizing.errors import ImpossibleError
from patchprof.sizing.meta.weightless import weightless
from patchprof.sizing.parallel.world import fake_world

pytest.importorskip("transformers")

from architectures import config
from split_runs import BATCH, LAYERS, MICRO_BATCHES, MIXTURE, PIPELINES_RUN, SEQ, real_splits

pytestmark = pytest.mark.filterwarnings("ignore")
GPU = Peaks(1e12, 1e18, link=1e18, network=1e18)  # on which only arithmetic takes time
FREE = dict(launch=0, hop=0)


@pytest.fixture
def size(tmp_path):
    def sized(model_type="llama", changes=None, **options):
        config(model_type, **changes or {}).save_pretrained(tmp_path)
        return patchprof.size(f"hf:{tmp_path}", **dict(train=True, batch=BATCH, seq=SEQ) | options)

    return sized


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return on_ranks(real_splits, 2, tmp_path_factory.mktemp("ranks"))


def sent(work, op):
    return sum(one.bytes for one in work if one.op == f"c10d::{op}")


def work_of(profile):
    return [work for row in profile for work in row.work]


@pytest.mark.skipif(not PIPELINES_RUN, reason="this torch's pipelines hang on gloo")
@pytest.mark.parametrize("name, runs", [("1F1B", 1), ("interleaved", 2)])
def test_each_stage_agrees_with_torchs_pipeline(size, real, name, runs):
    options = dict(pp=2, virtual_stages=runs, accumulation=MICRO_BATCHES, optimizer="none")
    p = size(changes=dict(num_hidden_layers=LAYERS), **options)
    ranks = [found[name] for found in real]
    for stage, rank in zip(p.stages, ranks, strict=True):
        # Each real stage works out the rotary angles for itself.
        assert sum(work.macs for work in stage.work) == pytest.approx(rank.macs(), rel=1e-3)
        assert sent(stage.work, "send") == sent(work_of(rank), "send") > 0
        assert stage.peak_bytes == pytest.approx(rank.peak_bytes, rel=0.1)
    fullest = max(ranks, key=lambda rank: rank.peak_bytes)
    assert p.params(local=True) == fullest.params()
    assert sum(p.at_peak.by_use.values()) == p.peak_bytes
    for use in ("weights", "gradients", "saved"):
        assert p.at_peak.by_use[use] == pytest.approx(fullest.at_peak.by_use[use], rel=0.15)
    assert p.params() == sum(rank.params() for rank in ranks)


def test_the_micro_batches_in_flight_are_those_of_torchs_schedule():
    """Its order of forward and backward passes is made without running any."""
    from torch.distributed.pipelining import ScheduleInterleaved1F1B

    chance = random.Random(0)
    for _ in range(20):
        ranks, runs, rounds = chance.randint(2, 6), chance.randint(2, 4), chance.randint(1, 4)
        schedule = object.__new__(ScheduleInterleaved1F1B)
        vars(schedule).update(
            pp_group_size=ranks, n_local_stages=runs, microbatches_per_round=ranks
        )
        vars(schedule).update(_n_microbatches=ranks * rounds)
        for rank in range(ranks):
            passes = filter(None, schedule._calculate_single_rank_operations(rank))
            changes = [1 if one.computation_type.name == "FORWARD" else -1 for one in passes]
            most = max(sum(changes[:end]) for end in range(len(changes)))
            layout = Layout(pp=ranks, virtual_stages=runs)
            assert pipeline.in_flight(rank, layout, ranks * rounds) == most / runs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(64, 16, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def own_model():
    return nn.Sequential(nn.Embedding(10, 16), nn.Sequential(*(Block() for _ in range(8))))


BLOCK = 2 * 16 * 64  # MACs a token
size_own = partial(patchprof.size, inputs="2x32:int64", train=True, optimizer="none")


@pytest.mark.parametrize("stages, runs, count", [(4, 1, 4), (4, 1, 1), (2, 2, 6), (2, 4, 2)])
def test_a_pipelines_time_has_its_bubble(stages, runs, count):
    p = size_own(own_model(), pp=stages, virtual_stages=runs, accumulation=count)
    a_turn = 2 * 3 * 64 * BLOCK * 8 / stages / 1e12
    time = p.estimate(GPU, matmul=1, memory=1, **FREE)
    assert time.seconds == pytest.approx((count + (stages - 1) / runs) * a_turn, rel=0.03)
    assert time.parts["pipeline bubble"] == pytest.approx((stages - 1) / runs * a_turn, rel=0.03)


def test_a_saved_pipeline_keeps_its_stages(tmp_path):
    p = size_own(own_model(), pp=2, accumulation=2)
    p.save(path := tmp_path / "p.json")
    loaded = patchprof.load(path)
    assert loaded.estimated_seconds("H100") == p.estimated_seconds("H100")
    loaded.extras["mine"] = 1
    assert (loaded.layout, loaded.asked) == (p.layout, p.asked)
    assert "the highest peak, 1 of 2" in " ".join(loaded.report().split())


def test_a_users_own_model_is_checkpointed_by_its_blocks_and_has_tokens():
    plain, saving = size_own(own_model()), size_own(own_model(), checkpointing=True)
    assert saving.macs(phase="recompute") == 8 * 64 * BLOCK // 2  # it stops before `down`
    assert saving.memory().saved == 64 * (8 + 8 * 16 * 4) < plain.memory().saved
    assert (plain.input.seq, plain.input.tokens) == (32, 64)


def test_a_users_own_language_model_has_a_cross_entropy():
    model, ids = (
        nn.Sequential(nn.Embedding(4096, 16), nn.Linear(16, 4096)),
        torch.ones(2, 32).long(),
    )
    with patchprof.profile(model, memory=True) as real:
        logits = model(ids)
        nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    whole, chunked = size_own(model), size_own(model, chunked_loss=True)
    assert whole.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)
    assert chunked.macs() == whole.macs() == real.macs() and chunked.peak_bytes < whole.peak_bytes


def test_selective_checkpointing_of_a_decoder_that_would_fill_a_cache(size):
    p = size("whisper", seq=8, checkpointing="selective")
    assert 0 < p.macs(phase="recompute") < p.macs(phase="forward")


def test_adapters_on_a_mixture(size):
    pytest.importorskip("peft")
    assert size("mixtral", lora=4).params(trainable=True) == 2 * 4 * ((32 + 32) + (32 + 16))


def test_sequence_parallelism_agrees_with_torchs(size, real):
    p, rank = size(tp=2, sequence_parallel=True, optimizer="none"), real[0]["sequence"]
    assert (p.macs(), p.params(), p.params(local=True)) == (
        rank.macs(),
        rank.params(),
        rank.params(local=True),
    )
    for op in ("all_gather", "reduce_scatter"):
        assert sent(work_of(p), op) == sent(work_of(rank), op) > 0


@needs_fused_shared_keys
def test_sequence_parallelism_saves_what_torchs_does(size, real):
    p, rank = size(tp=2, sequence_parallel=True, optimizer="none"), real[0]["sequence"]
    assert p.memory().saved == pytest.approx(rank.memory().saved, rel=0.05)


def test_expert_parallelism_agrees_with_torchs_all_to_all(size, real):
    p, rank = size("qwen3_moe", MIXTURE, ep=2), real[0]["experts"]
    assert (p.macs(), p.params(local=True)) == (rank.macs(), rank.params())
    assert p.collectives["c10d::all_to_all"] == rank.collectives["c10d::all_to_all"]


def test_experts_are_sharded_over_the_ranks_that_hold_the_same_ones(size):
    p, experts = size("qwen3_moe", gpus=8, ep=4, shard="fsdp"), "model.layers.0.mlp.experts"
    assert 8 * p.params(experts, local=True) == p.params(experts) == 4 * 3 * 32 * 16
    groups = {(w.group_size, w.group_stride) for w in p[experts].work if w.axis == "dp"}
    assert groups == {(2, 4)}


def test_tensor_parallel_ranks_share_out_the_experts_work(size):
    whole, part = (size("qwen3_moe", train=False, **split) for split in ({}, dict(tp=2, ep=2)))
    assert 2 * part.macs("model.layers.0.mlp.experts") == whole.macs("model.layers.0.mlp.experts")
    assert "c10d::all_to_all" not in part.collectives


class Attention(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(*heads, is_causal=True)


def test_context_parallelism_agrees_with_torchs():
    """Its kernels need a GPU, so it runs without weights. It skips whole blocks of masked pairs."""
    from torch.distributed.tensor.experimental import context_parallel

    p = patchprof.size(Attention(16, 48), inputs="1x4096x16", train=True, cp=4, optimizer="none")
    with fake_world(Layout(tp=4)) as meshes, weightless():
        shape = 1, 2, 1024, 8
        heads = [torch.empty(shape, device="meta", requires_grad=True) for _ in "qkv"]
        ids = torch.zeros(1, 4096, device="meta")
        splitting = context_parallel(meshes.tensor_mesh, buffers=[ids], buffer_seq_dims=[1])
        with splitting, patchprof.profile() as real:
            nn.functional.scaled_dot_product_attention(*heads, is_causal=True).sum().backward()
    attention = "scaled_dot_product_attention"
    assert p.macs(op=attention) == 2 * 1024 * 4096 * 16
    for phase in ("forward", "backward"):
        ours, theirs = ([w for w in work_of(one) if w.phase == phase] for one in (p, real))
        assert sent(ours, "all_gather") == sent(theirs, "all_gather") > 0
        pairs = (
            sum(w.macs - w.masked_macs for w in ws if "attention" in w.op) for ws in (ours, theirs)
        )
        assert next(pairs) == pytest.approx(next(pairs), rel=0.01)


@pytest.mark.parametrize("count", [2, 5])
def test_accumulation_agrees_with_a_real_loop(count):
    model, x = nn.Sequential(Block(), Block()), torch.ones(64, 16)
    p = patchprof.size(model, inputs=x, train=True, accumulation=count, optimizer="sgd")
    optimizer = torch.optim.SGD(model.parameters(), foreach=True)
    with patchprof.profile(model, memory=True) as real:
        for _ in range(count):
            output = None
            output = model(x)
            output.sum().backward()
        optimizer.step()
    assert (p.flops(), p["0"].calls) == (real.flops(), count)
    assert p.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)


@pytest.mark.parametrize(
    "shard, op, times", [("ddp", "all_reduce", 1), ("fsdp", "reduce_scatter", 4)]
)
def test_ddp_reduces_once_an_update_and_fsdp_each_micro_batch(size, shard, op, times):
    p = size(gpus=2, shard=shard, global_batch=4 * 2 * BATCH)
    assert p.collectives[f"c10d::{op}"]["bytes"] == times * 4 * p.params()
    assert p.macs() == 4 * size().macs()


def test_fsdp_within_groups(size):
    p = size(gpus=8, shard="fsdp", shard_group=2)
    assert 2 * p.params(local=True) == p.params()
    assert p.collectives["c10d::all_reduce"]["bytes"] == 4 * p.params() // 2
    groups = {(w.op[6:], w.group_size, w.group_stride) for w in work_of(p) if w.group_size}
    assert groups == {("all_gather", 2, 1), ("reduce_scatter", 2, 1), ("all_reduce", 4, 2)}


@pytest.mark.parametrize("shard, state", [("ddp", 12), ("zero1", 12 / 4)])
def test_a_master_copy_takes_megatrons_bytes(size, shard, state):
    """Its docs give 18 bytes a parameter, or 6 + 12 / d with the distributed optimizer."""
    p = size(gpus=4, shard=shard, precision="bf16-master")
    memory, count = p.memory(), p.params()
    assert (memory.trainable, memory.gradients) == (2 * count, 4 * count)
    assert memory.optimizer_state == pytest.approx(state * count, rel=0.01)
    moved = {"all_reduce": 4} if shard == "ddp" else {"reduce_scatter": 4, "all_gather": 2}
    assert {op[6:]: one["bytes"] / count for op, one in p.collectives.items()} == moved


def test_selective_checkpointing_redoes_every_other_matmul_and_no_attention(size):
    none, some, full = (size(checkpointing=style) for style in (False, "selective", "full"))
    keys, output, up = 32 * 16, 32 * 32, 32 * 48
    assert some.macs(phase="recompute") == 2 * BATCH * SEQ * (keys + output + up)
    assert full.memory().saved < some.memory().saved < none.memory().saved


@pytest.mark.parametrize("changes", [{}, dict(tie_word_embeddings=True)])
def test_a_chunked_loss_holds_an_eighth_of_the_logits(size, changes):
    changes = changes | dict(vocab_size=8192)
    options = dict(changes=changes, seq=1024, optimizer="none")
    whole, chunked = size(**options), size(chunked_loss=True, **options)
    logits = BATCH * 1024 * 8192 * 4
    assert (chunked.macs(), chunked.memory().gradients) == (whole.macs(), whole.memory().gradients)
    assert whole.peak_bytes > 4 * logits and 3 / 8 * logits < chunked.peak_bytes < logits * 0.6


def test_fp8_is_for_the_blocks_linear_layers_alone(size):
    p = size(precision="fp8-mixed")
    narrow = sum(work.macs for work in work_of(p) if work.precision == "fp8")
    assert narrow == 3 * 2 * BATCH * SEQ * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48)
    with pytest.raises(ValueError, match="no fp8 peak"):
        p.estimated_seconds("A100")


@pytest.mark.parametrize("ranks, seconds", [(8, 7 / 8 / 100), (32, 24 / 32 / 10)])
def test_an_all_to_all_is_no_ring(ranks, seconds):
    """Of one byte a rank, what leaves the host goes through the rank's own card."""
    from patchprof.hardware.routes import route

    peaks = Peaks(1, link=100e9, network=10e9)
    assert route("c10d::all_to_all", 10**9, ranks, 8, peaks)[1:] == (1, pytest.approx(seconds))


@pytest.mark.parametrize(
    "options, cause",
    [
        (dict(pp=4), "needs a block for each of its 4 stages"),
        (dict(pp=2, virtual_stages=2, accumulation=3), "rounds of 2"),
        (dict(virtual_stages=2), "add pp="),
        (dict(ep=2), "no experts"),
        (dict(model_type="qwen3_moe", ep=3), "does not divide the 4 experts"),
        (dict(gpus=6, ep=4), "does not divide the 6 GPUs"),
        (dict(cp=3), "cannot be split evenly over 3"),
        (dict(model_type="mamba", cp=2, seq=4), "does not call"),
        (dict(sequence_parallel=True), "add tp="),
        (dict(gpus=4, global_batch=12), "cannot be made of whole micro-batches of 2 on each of 4"),
        (dict(gpus=4, shard="fsdp", shard_group=3), "does not divide the 4 replicas"),
        (dict(gpus=4, shard_group=2), "add shard='fsdp'"),
        (dict(train=False, pp=2), "add train=True"),
        (dict(train=False, precision="bf16-master"), "add train=True"),
        (dict(checkpointing="selectiv"), "'selective'"),
        (dict(accumulation=0), "from 1 up"),
    ],
)
def test_an_impossible_set_up_gets_one_line(size, options, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        size(**options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("options", [dict(pp=2), dict(checkpointing=True), dict(chunked_loss=True)])
def test_a_model_that_lacks_the_parts(options):
    with pytest.raises(ImpossibleError, match="Linear has no"):
        patchprof.size(nn.Linear(8, 8), inputs="2x8", train=True, **options)


def test_a_small_share_of_a_layer_waits_for_the_python_around_its_collectives(size):
    """A layer has two gathers and two scatters in each pass, of 50 launches each."""
    instant = Peaks(1e30, 1e30, link=1e30, network=1e30)

    def launches(layers, **options):
        p = size(changes=dict(num_hidden_layers=layers), optimizer="none", **options)
        return p.estimated_seconds(instant, launch=1e-6, hop=0) / 1e-6

    whole, split = (
        launches(3, **options) - launches(2, **options)
        for options in ({}, dict(tp=2, sequence_parallel=True))
    )
    assert split - whole == pytest.approx(8 * 50, rel=0.05)  # and a few kernels


def test_a_checkpointed_block_may_take_a_list_that_grows():
    class Joining(nn.Linear):
        def forward(self, features):
            return super().forward(torch.cat(features, -1)).relu()

    class Dense(nn.ModuleList):
        def forward(self, x):
            features = [x]
            for layer in self:
                features.append(layer(features))
            return features[-1]

    model = Dense([Joining(8, 8), Joining(16, 8)])
    p = patchprof.size(model, inputs="1x8", train=True, checkpointing=True)
    assert p.macs(phase="recompute") == 8 * 8 + 16 * 8
