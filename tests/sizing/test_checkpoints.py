"""Sizings beside small checkpoints that are really saved and loaded, and beside arithmetic."""

import json

import pytest
import torch
from helpers import needs_fused_shared_keys

import patchprof

pytest.importorskip("transformers")

import transformers
from architectures import config
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.filterwarnings("ignore")

WIDE = dict(hidden_size=128, intermediate_size=256, head_dim=32, dtype="bfloat16")
MLP = 3 * 128 * 256


def size(folder, **options):
    return patchprof.size(f"hf:{folder}", **{"seq": 8} | options)


def weight_bytes(p, module=None):
    return sum((p.memory(module) if module else p.memory())[:2])


def codes(p):
    return {note.code for note in p.coded_notes}


def written(folder, model_type="llama", changes=WIDE, **extra):
    (folder / "config.json").write_text(
        json.dumps(config(model_type, **changes).to_dict() | extra, default=str)
    )
    return folder


def saved(folder, model_type="llama"):
    model = transformers.AutoModelForCausalLM.from_config(config(model_type, **WIDE))
    model.save_pretrained(folder)
    return model


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def real_peak(model, tokens):
    ids = torch.ones(1, tokens, dtype=torch.int64)
    with torch.no_grad(), patchprof.profile(model, memory=True) as real:
        model(ids, use_cache=False)
    return real.peak_bytes


def test_a_plain_checkpoint_gives_its_type_parameters_and_bytes(tmp_path):
    saved(tmp_path)
    written(tmp_path, dtype=None)
    model, p = loaded(tmp_path), size(tmp_path, seq=256)
    assert p.params() == model.num_parameters() and "checkpoint_differs" not in codes(p)
    assert weight_bytes(p) == sum(weight.nbytes for weight in model.parameters())


@needs_fused_shared_keys
def test_a_plain_checkpoints_peak(tmp_path):
    saved(tmp_path)
    real = real_peak(loaded(tmp_path), 256)
    assert size(tmp_path, seq=256).peak_bytes == pytest.approx(real, rel=0.05)


def test_a_downloaded_model_is_sized_as_its_folder_is(tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    repository, commit = tmp_path / "models--someone--tiny-dino", "0" * 40
    folder = repository / "snapshots" / commit
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=518)
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).half().save_pretrained(folder)
    transformers.BitImageProcessor(crop_size=dict(height=28, width=28)).save_pretrained(folder)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    by_name, by_folder = (patchprof.size(f"hf:{name}") for name in ("someone/tiny-dino", folder))
    assert by_name.notes == by_folder.notes and "1x3x28x28" in str(by_name.notes)
    assert by_name.macs() == by_folder.macs()


def test_headers_that_differ_from_the_config_are_reported(tmp_path):
    count = saved(tmp_path).num_parameters()
    assert f"they hold {count:,} values" in str(size(written(tmp_path, vocab_size=256)))
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    assert "checkpoint_unread" in codes(size(tmp_path))


def test_what_loading_drops_or_makes_up_is_no_difference(tmp_path):
    """GPT-2's pattern for its old masks also fits a real bias, and BART's head may lack its own."""
    for kind, model_type, changes in (
        (transformers.GPT2Model, "gpt2", {"h.0.attn.bias": torch.ones(8, 8)}),
        (transformers.BartModel, "bart", {}),
        (transformers.LlamaForCausalLM, "llama", {"model.rotary_emb.inv_freq": torch.ones(4)}),
    ):
        kind(config(model_type)).save_pretrained(tmp_path)
        file = tmp_path / "model.safetensors"
        save_file({k: v.clone() for k, v in load_file(file).items()} | changes, file)
        head = "BartForConditionalGeneration" if model_type == "bart" else None
        p = size(written(tmp_path, model_type, {}, architectures=head and [head]))
        assert "checkpoint_differs" not in codes(p), model_type


def test_modules_that_only_one_side_has_are_named(tmp_path):
    transformers.BertModel(config("bert")).save_pretrained(tmp_path)
    p = size(written(tmp_path, "bert", {}, architectures=["BertForTokenClassification"]))
    assert "only they have pooler.dense; they lack classifier" in " ".join(p.notes)


def test_a_classifier_that_reads_the_end_token(tmp_path):
    folder = written(tmp_path, "bart", {}, architectures=["BartForSequenceClassification"])
    assert size(folder, batch=3).macs("classification_head") == 3 * 32 * (32 + 3)


def test_a_config_of_timms(tmp_path):
    model = pytest.importorskip("timm").create_model("test_resnet", num_classes=10)
    settings = dict(architecture="test_resnet", num_classes=10, pretrained_cfg=model.pretrained_cfg)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    p = patchprof.size(f"hf:{tmp_path}")
    assert p.params() == sum(weight.numel() for weight in model.parameters())
    assert "checkpoint_differs" not in codes(p)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(model_type, bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    count = saved(tmp_path / "plain", model_type).num_parameters()
    choice = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    loaded(tmp_path / "plain", quantization_config=choice).save_pretrained(tmp_path / "packed")
    model, p = loaded(tmp_path / "packed"), size(tmp_path / "packed", seq=256)
    real = sum(one.nbytes for one in model.state_dict().values())
    assert p.peak_bytes == pytest.approx(real_peak(model, 256), rel=0.01)
    assert p.params() == count and weight_bytes(p) == pytest.approx(real, rel=0.015)
    assert ("mostly_unpacked" in codes(p)) == (model_type == "mixtral")


@pytest.mark.parametrize("bits", [4, 8])
def test_the_peak_of_training_adapters_on_bitsandbytes(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    peft = pytest.importorskip("peft")
    saved(tmp_path / "plain")
    four = dict(bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16")
    choice = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, **four)
    loaded(tmp_path / "plain", quantization_config=choice).save_pretrained(tmp_path)
    model = peft.prepare_model_for_kbit_training(loaded(tmp_path), use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])).train()
    ids = torch.ones(1, 256, dtype=torch.int64)
    with patchprof.profile(model, memory=True) as real:
        output = model(ids, labels=ids, use_cache=False)
        output.loss.backward()
    p = size(tmp_path, seq=256, train=True, lora=2, lora_targets=["q_proj"], optimizer="none")
    assert p.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)
    assert "checkpoint_differs" not in codes(size(tmp_path))


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16_ASYM", "NVFP4A16"])
def test_compressed_tensors(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    model = saved(tmp_path / "plain")
    count = model.num_parameters()
    choice = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.apply_quantization_config(model, choice)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(str(tmp_path))
    model, p = loaded(tmp_path), size(tmp_path)
    real = sum(one.nbytes for one in model.state_dict().values())
    assert p.params() == count and weight_bytes(p) == pytest.approx(real, rel=0.002)
    assert "checkpoint_differs" not in codes(p)
    assert real_peak(model, 8) > 2 * count and "unpacked_by_library" in codes(p)


def test_int8_layers_keep_their_input(tmp_path):
    pytest.importorskip("peft")
    step = dict(train=True, lora=2, lora_targets=["q_proj"], seq=4096, dtype="fp32")
    int8, fp8 = (size(written(tmp_path), quantize=name, **step) for name in ("int8", "fp8"))
    of_down_projections = 2 * 4096 * 256 * 4
    assert int8.peak_bytes - fp8.peak_bytes > of_down_projections


@pytest.mark.parametrize(
    "algorithm, size_of_mlp", [("FP8", MLP + 3 * 4), ("NVFP4", MLP // 2 + MLP // 16)]
)
def test_modelopts_own_file(algorithm, size_of_mlp, tmp_path):
    settings = dict(
        quant_algo=algorithm, kv_cache_quant_algo="FP8", exclude_modules=["model.layers.1*"]
    )
    (written(tmp_path) / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    p = size(tmp_path)
    assert [weight_bytes(p, f"model.layers.{n}.mlp") for n in (0, 1)] == [size_of_mlp, 2 * MLP]
    assert "kv_cache_quant_algo" in str(p)


def test_settings_in_their_older_places(tmp_path):
    weights = dict(num_bits=4, group_size=128)
    groups = dict(group_0=dict(targets=["Linear"], weights=weights))
    settings = dict(quant_method="compressed-tensors", config_groups=groups)
    p = size(written(tmp_path, compression_config=settings))
    assert weight_bytes(p, "model.layers.0.mlp") == MLP * (4 + 16 / 128) / 8
    assert "is not applied" in str(size(written(tmp_path, quantization=dict(bits=4))))
    (written(tmp_path) / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    assert weight_bytes(size(tmp_path), "model.layers.0.mlp") == MLP * (4 + 20 / 128) / 8


def test_adapters_where_peft_has_no_usual_layers(tmp_path):
    pytest.importorskip("peft")
    settings = config("mixtral", **WIDE).to_dict() | dict(model_type="qwen3_moe")
    (tmp_path / "config.json").write_text(json.dumps(settings, default=str))
    plain, p = size(tmp_path), size(tmp_path, train=True, lora=2)
    heads = settings["num_attention_heads"] + settings["num_key_value_heads"]
    assert p.params() - plain.params() == 2 * 2 * (4 * 128 + 2 * 32 * heads)
    assert "self_attn.q_proj" in str(p.notes)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16)
    own = patchprof.size(layer, inputs="4x2x8", train=True, lora=2)
    assert own.params("linear1") == 8 * 16 + 16 + 2 * (8 + 16)


def test_fp4_experts_and_exemptions_by_their_saved_names(tmp_path):
    settings = dict(quant_method="fp8", expert_dtype="fp4", scale_fmt="ue8m0")
    settings["modules_to_not_convert"] = ["model.layers.1.block_sparse_moe"]
    p = size(written(tmp_path, "mixtral", quantization_config=settings))
    found = [weight_bytes(p, f"model.layers.{n}.mlp.experts") for n in (0, 1)]
    assert found == [4 * (MLP // 2 + MLP // 32), 4 * 2 * MLP]


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_vision_language_models_settings(is_inside, tmp_path):
    gptq = {"quantization_config": dict(quant_method="gptq", bits=4, group_size=128)}
    text = config("llama", **WIDE).to_dict() | (gptq if is_inside else {})
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1)
    settings = dict(model_type="llava", text_config=text, vision_config=vision)
    (tmp_path / "config.json").write_text(json.dumps(settings | ({} if is_inside else gptq)))
    p = size(tmp_path, image="none")
    assert weight_bytes(p, "model.vision_tower") == 2 * p.params("model.vision_tower")
    assert weight_bytes(p, "model.language_model.layers.0.mlp") == MLP * (4 + 20 / 128) / 8


def test_a_head_that_the_config_unties(tmp_path):
    tied, untied = (
        size(written(tmp_path, "t5", {}, tie_word_embeddings=tie)) for tie in (True, False)
    )
    assert untied.params() - tied.params() == 128 * 32


def test_an_architecture_that_transformers_lacks(tmp_path):
    assert "no Theirs" in str(size(written(tmp_path, architectures=["Theirs"])))
    settings = dict(model_type="llava", architectures=["Theirs"], hidden_size=5120)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="no Theirs.*hidden_size"):
        size(tmp_path)


@pytest.mark.parametrize(
    "key, value",
    [
        *(("num_hidden_layers", -1), ("num_hidden_layers", 10**6), ("num_attention_heads", 0)),
        *(("dtype", "auto"), ("intermediate_size", -3), ("num_key_value_heads", 3)),
    ],
)
def test_a_bad_setting_is_named(key, value, tmp_path):
    with pytest.raises(ValueError, match=key):
        size(written(tmp_path, **{key: value}))


def test_code_that_runs_every_expert(tmp_path):
    settings = config("mixtral").to_dict() | dict(model_type="llama4_text", intermediate_size_mlp=8)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert "every_expert" in codes(size(tmp_path))
    assert "every_expert" not in codes(size(written(tmp_path, "mixtral")))


def test_a_gpu_that_would_not_fuse_attention(tmp_path):
    p = size(written(tmp_path), dtype="fp16")
    old, new = (" ".join(p.report(device=name).split()) for name in ("T4", "H100"))
    assert "this GPU has no fused kernel" in old and "this GPU has no fused kernel" not in new


def test_a_torch_that_would_not_fuse_attention(tmp_path):
    wide, narrow = (codes(size(written(tmp_path), dtype=dtype)) for dtype in ("fp32", "bf16"))
    assert ("unfused_attention" in wide) == (torch.__version__ < (2, 14))
    assert "unfused_attention" not in narrow


def test_two_million_tokens(tmp_path):
    one, many = (size(written(tmp_path), seq=4096, batch=batch) for batch in (1, 513))
    assert many.macs("lm_head") == 513 * one.macs("lm_head") and "ran_on_cpu" not in codes(many)
