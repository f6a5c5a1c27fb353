"""A plan works its set-ups out by arithmetic. Random ones are held here to sizing them."""

import random

import pytest

import patchprof

pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = dict(hidden_size=1024, intermediate_size=4096, num_attention_heads=8, head_dim=128)
SIZES |= dict(num_key_value_heads=4, num_hidden_layers=6, vocab_size=16384)
MODELS = {
    "llama": SIZES,
    "qwen3": SIZES | dict(tie_word_embeddings=True),
    "phi3": SIZES,  # its plan gathers what it splits
    "qwen3_moe": SIZES | dict(num_experts=16, moe_intermediate_size=1024),
}
HUGE = patchprof.Peaks(5e14, 2e12, 2**50, link=3e11, network=5e10, rates={"fp8": 1e15})


def set_up(seed):
    pick = random.Random(seed).choice
    model = pick(list(MODELS))
    layout = dict(tp=pick([1, 1, 2, 4]), cp=pick([1, 1, 2]), pp=pick([1, 1, 2]), gpus=32)
    layout |= dict(ep=pick([1, 4, 8]) if "moe" in model else 1)
    shard = pick(["ddp", "zero1", "zero2", "fsdp", "fsdp"])
    return model, layout | dict(
        shard=shard,
        virtual_stages=pick([1, layout["pp"]]),
        precision=pick(["bf16-mixed", "bf16", "bf16-master", "fp8-mixed"]),
        optimizer=pick(["adamw", "adamw-fused", "momentum"]),
        checkpointing=pick([False, "selective", True]),
        chunked_loss=pick([False, True]),
        compile=pick([False, True]),
        batch=pick([1, 3, 8]),
        accumulation=pick([1, 4]) * layout["pp"],
        seq=2048,
    )


@pytest.mark.parametrize("seed", [*range(6), 25, 43])
def test_a_line_agrees_with_sizing_it(spec, seed):
    model, options = set_up(seed)
    model = spec(model, **MODELS[model])
    row = patchprof.plan(model, hardware=HUGE, **options).rows()[0]
    chosen = {key: row[key] for key in ("shard_group", "sequence_parallel")}
    sized = patchprof.size(model, train=True, **options | chosen)
    assert row["peak_bytes"] == pytest.approx(sized.peak_bytes, rel=0.1)
    assert row["seconds"] == pytest.approx(sized.estimated_seconds(HUGE), rel=0.1)


def test_a_short_copy_stands_for_a_model_whose_layers_take_turns(spec):
    """Every other layer has a window, which the time shows and the MACs do not."""
    model = spec("gemma2", **SIZES | dict(num_hidden_layers=9, sliding_window=256))
    options = dict(seq=4096, batch=2, checkpointing=False, chunked_loss=False, optimizer="adamw")
    [row] = patchprof.plan(model, hardware=HUGE, **options).rows()
    sized = patchprof.size(model, train=True, precision="bf16-mixed", **options)
    seconds = sized.estimated_seconds(HUGE)
    assert row["seconds"] == pytest.approx(seconds, rel=0.005)
    assert row["mfu"] == pytest.approx(sized.mfu(HUGE, seconds=seconds), rel=0.005)
    assert row["peak_bytes"] == pytest.approx(sized.peak_bytes, rel=0.01)
