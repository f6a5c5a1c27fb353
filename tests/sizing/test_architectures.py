import json

import pytest

import patchprof

pytest.importorskip("transformers")

from architectures import SETTINGS, config

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_weightless_equals_real(model_type, folder, **options):
    config(model_type).save_pretrained(folder)
    weightless, real = (
        patchprof.size(f"hf:{folder}", device=d, **options) for d in ("meta", "cpu")
    )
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
    with pytest.raises(ValueError, match="--trust-remote-code"):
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
    assert "but that of a prefill" in p.report(device=patchprof.Peaks(1, 1, p.peak_bytes))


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
