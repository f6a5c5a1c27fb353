"""Published shapes at batch 1 and 2,048 tokens, from their configs alone."""

import copy

import pytest

import patchprof

pytest.importorskip("transformers")

from architectures import PUBLISHED, fine_tuning_peak, tracked_peak

TOKENS = 2048


@pytest.fixture
def size(tmp_path):
    def sized(name, **options):
        PUBLISHED[name].save_pretrained(tmp_path)
        p = patchprof.size(f"hf:{tmp_path}", seq=TOKENS, **options)
        assert not p.uncounted and not p.timed
        return p

    return sized


def macs_a_token(name, keys=TOKENS):
    c = PUBLISHED[name]
    width, shared = c.hidden_size, c.hidden_size * c.num_key_value_heads // c.num_attention_heads
    attention = 2 * width * (width + shared + keys)
    mlp = 3 * width * c.intermediate_size * getattr(c, "num_experts_per_tok", 1)
    router = width * getattr(c, "num_local_experts", 0)
    return c.num_hidden_layers * (attention + mlp + router) + width * c.vocab_size


@pytest.mark.parametrize(
    "name, tera_macs, params",
    [
        ("llama-3-8b", 16.469, 8_030_261_248),
        ("llama-3-70b", 147.837, 70_553_706_496),
        ("mixtral-8x7b", 27.209, 46_702_792_704),
    ],
)
def test_a_forward_pass(size, name, tera_macs, params):
    p = size(name)
    assert (round(p.macs() / 1e12, 3), p.params()) == (tera_macs, params)
    assert p.macs() - p.macs("model.rotary_emb") == TOKENS * macs_a_token(name)
    if name == "mixtral-8x7b":
        assert p.extras["active_params"] == params - 32 * 6 * 3 * 4096 * 14336


def test_a_decode_step(size):
    p = size("llama-3-8b", decode=True, dtype="bf16")
    assert p.macs() - p.macs("model.rotary_emb") == macs_a_token("llama-3-8b", TOKENS + 1)
    assert p.extras["kv_cache_bytes"] == 32 * 2 * 1024 * TOKENS * 2
    assert round(p.extras["prefill_macs"] / 1e12, 3) == 16.469


@pytest.mark.parametrize(
    "options, ratio",
    [
        ({}, 3.00),
        ({"checkpointing": True}, 3.70),
        ({"checkpointing": "reentrant"}, 3.93),
        ({"lora": 16, "lora_targets": ["q_proj", "v_proj"]}, 2.06),
    ],
)
def test_a_step_over_its_forward_pass(size, options, ratio):
    p = size("llama-3-8b", train=True, optimizer="none", **options)
    assert p.macs() / p.macs(phase="forward") == pytest.approx(ratio, abs=0.01)


def test_the_peak_of_a_step_agrees_with_torchs_tracker(tmp_path):
    """Two of the layers. ``benchmarks/sizing.py`` takes them all."""
    config = copy.deepcopy(PUBLISHED["llama-3-8b"])
    config.num_hidden_layers = 2
    config.save_pretrained(tmp_path)
    memory = patchprof.size(f"hf:{tmp_path}", seq=TOKENS, train=True).memory()
    assert memory.peak == pytest.approx(tracked_peak(config, TOKENS), rel=0.05)
    assert memory.gradients == memory.trainable == pytest.approx(memory.optimizer_state / 2)


def test_qlora_beside_a_measured_fine_tune(tmp_path):
    """FitCheck's archive has 6,838.5 MiB allocated at the peak, on a Tesla T4."""
    pytest.importorskip("peft")
    assert fine_tuning_peak("qwen2.5-1.5b", tmp_path, 2, 32, "nf4") == pytest.approx(
        6838.5, rel=0.01
    )
