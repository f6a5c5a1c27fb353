import json

import pytest

import patchprof
from patchprof.sizing.request import Request
from patchprof.sizing.size import run, survey

pytest.importorskip("transformers")

from architectures import SETTINGS, config

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_weightless_equals_real(model_type, folder, **options):
    config(model_type).save_pretrained(folder)
    weightless = patchprof.size(f"hf:{folder}", device="meta", **options)
    real = patchprof.size(f"hf:{folder}", device="cpu", repeat=1, **options)
    assert (weightless.timed, real.timed, weightless.uncounted) == (False, True, {})
    assert weightless.macs() == real.macs() > 0
    assert weightless.params() == real.params()
    assert weightless.flops() == pytest.approx(real.flops(), rel=0.02)


@pytest.mark.parametrize("model_type", SETTINGS)
def test_a_forward_pass(model_type, tmp_path):
    assert_weightless_equals_real(model_type, tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "t5"])
@pytest.mark.parametrize("options", [{"decode": True}, {"train": True, "checkpointing": True}])
def test_decoding_and_training(model_type, options, tmp_path):
    assert_weightless_equals_real(model_type, tmp_path, seq=16, batch=2, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_again(tmp_path, encoding):
    (tmp_path / "config.json").write_text(config("gpt2").to_json_string(), encoding, newline="\r\n")
    assert patchprof.size(f"hf:{tmp_path}", seq=1).macs() == 2 * (12 * 32 * 32 + 64) + 32 * 128


def test_a_models_own_code_never_runs_unasked(tmp_path):
    settings = {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="add trust_remote_code=True"):
        patchprof.size(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def sized(model_type, folder, changes, **options):
    config(model_type, **changes).save_pretrained(folder)
    return patchprof.size(f"hf:{folder}", **options)


def test_layer_drop_skips_nothing_and_the_report_says_so(tmp_path):
    plain, dropping = (sized("opt", tmp_path, {"layerdrop": x}, train=True) for x in (0.0, 0.9))
    assert dropping.macs() == plain.macs()
    assert "LayerDrop" in str(dropping) and "LayerDrop" not in str(plain)


def test_settings_that_need_a_gpu(tmp_path):
    settings = config("llama").to_dict() | {"attn_implementation": "flash_attention_2"}
    settings["quantization_config"] = {"quant_method": "aqlm"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert "quantization_config is not applied" in str(
        patchprof.size(f"hf:{tmp_path}", inputs="1x8")
    )


def test_a_decode_step_is_labelled_and_its_prefill_may_not_fit(tmp_path):
    p = sized("llama", tmp_path, {}, decode=True, batch=8)
    assert "one decode step" in p.table()
    report = p.report(device=patchprof.Peaks(1, 1, p.peak_bytes))
    assert "but that of an unchunked prefill" in " ".join(report.split())


@pytest.mark.parametrize(
    "model_type, idle",
    [
        ("mixtral", 2 * 2 * 3 * 32 * 48),
        ("qwen3_moe", 2 * 2 * 3 * 32 * 16),
        ("gpt_oss", 2 * 2 * (3 * 32 * 48 + 2 * 48 + 32)),
    ],
)
def test_active_parameters(model_type, idle, tmp_path):
    p = sized(model_type, tmp_path, {})
    assert p.extras["active_params"] == p.params() - idle


def saved(model_type, folder, changes, **extra):
    """With settings that transformers would not save."""
    (folder / "config.json").write_text(json.dumps(config(model_type, **changes).to_dict() | extra))
    return f"hf:{folder}"


@pytest.mark.parametrize(
    "settings, bits",
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, 4 + (16 + 4) / 16),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 4 + (16 + 4) / 32),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, 8 + 32 / 256),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp"]}, 16),
    ],
)
def test_a_configs_quantization_sets_the_weights_size(settings, bits, tmp_path):
    spec = saved("llama", tmp_path, {}, quantization_config=settings)
    p = patchprof.size(spec, seq=4)
    assert sum(p.memory("model.layers.0.mlp")[:2]) == 3 * 32 * 48 * bits / 8
    assert sum(p.memory("lm_head")[:2]) == 2 * 32 * 128
    with pytest.raises(ValueError, match="nothing to train.*quantize='none'"):
        patchprof.size(spec, train=True)


def test_mxfp4_packs_the_experts_alone(tmp_path):
    p = sized("gpt_oss", tmp_path, {}, quantize="mxfp4")
    assert p.memory().frozen == 2 * 4 * 3 * 32 * 48 * 4.25 / 8


@pytest.mark.parametrize("attention", ["sdpa", "flex_attention", "flash_attention_2"])
def test_a_sliding_window_hides_its_pairs(attention, tmp_path):
    spec = saved("mistral", tmp_path, {"sliding_window": 10}, attn_implementation=attention)
    p = patchprof.size(spec, seq=50)
    hidden = 50**2 - sum(min(query + 1, 10) for query in range(50))
    assert p.macs() - p.macs(skip_masked=True) == 2 * hidden * 2 * 32


def test_flex_attention_holds_no_mask(tmp_path):
    spec = saved("gemma2", tmp_path, {}, attn_implementation="flex_attention")
    assert patchprof.size(spec, seq=6000).peak_bytes < 6000**2 / 2


def test_the_planners_short_cuts(tmp_path):
    spec = saved("gemma2", tmp_path, {"num_hidden_layers": 6})
    p = run(spec, Request(layers=2, prefill=True, seq=16, batch=3))
    assert p.macs("lm_head") == 3 * 32 * 128
    assert p.extras["kv_cache_bytes"] == 2 * 2 * 3 * 16 * 16 * 4
    whole = survey(spec, Request()).family.facts()
    assert (p.extras["layers"], whole.all_layers, whole.layer_period, whole.leading_layers) == (
        2,
        6,
        2,
        0,
    )
