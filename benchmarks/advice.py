"""The advice for training steps of real models, sized without weights, to be read line by line.

Where an option makes the advised change, the step is sized again, and the gain found is printed
beside the one that was promised.

python benchmarks/advice.py [NAME ...]
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import transformers

import patchprof
from patchprof.reports import advising, memory
from patchprof.results import units

DEVICE = "H100"
FUSED = dict(optimizer="adamw-fused")
MIXED = dict(precision="bf16-mixed")
_LLAMA = dict(vocab_size=128256, num_key_value_heads=8, max_position_embeddings=8192)
_QWEN = dict(hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, vocab_size=151936)
_QWEN |= dict(num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True)
_WHISPER = dict(d_model=768, encoder_layers=12, decoder_layers=12, encoder_ffn_dim=3072)
_WHISPER |= dict(decoder_ffn_dim=3072, encoder_attention_heads=12, decoder_attention_heads=12)

# By name: a spec or a config, and the options of its step
MODELS = {
    "llama-3-8b": (("llama", _LLAMA | dict(intermediate_size=14336)), dict(seq=2048, dtype="bf16")),
    "mistral-7b": (("mistral", {}), dict(seq=4096, batch=2, dtype="bf16") | FUSED),
    "qwen2.5-1.5b": (("qwen2", _QWEN), dict(seq=2048, batch=4) | MIXED | FUSED),
    "gemma-2-2b": (("gemma2", {}), dict(seq=2048, batch=2, dtype="bf16") | FUSED),
    "mixtral-8x7b": (("mixtral", {}), dict(seq=4096, dtype="bf16", gpus=64, shard="fsdp") | FUSED),
    "gpt2": (("gpt2", {}), dict(seq=1024, batch=16) | MIXED),
    "bert-base": (("bert", dict(architectures=["BertForMaskedLM"])), dict(seq=512, batch=32)),
    "deberta-v2-xlarge": (("deberta-v2", {}), dict(seq=512, batch=16) | MIXED | FUSED),
    "t5-small": (("t5", {}), dict(seq=512, batch=64) | MIXED | FUSED),
    "whisper-small": (("whisper", _WHISPER), dict(batch=16) | MIXED | FUSED),
    "wav2vec2-base": (("wav2vec2", {}), dict(inputs="32x160000") | MIXED | FUSED),
    "clip-b32": (("clip", {}), dict(batch=512) | MIXED | FUSED),
    "resnet50": ("timm:resnet50", dict(batch=256) | MIXED | FUSED),
    "vit-b16": ("timm:vit_base_patch16_224", dict(batch=1024) | MIXED | FUSED),
    "swin-t": ("timm:swin_tiny_patch4_window7_224", dict(batch=128) | MIXED | FUSED),
    "convnext-t": ("timm:convnext_tiny", dict(batch=128) | MIXED | FUSED),
    "efficientnet-b0": ("timm:efficientnet_b0", dict(batch=8, optimizer="momentum")),
    "stable-diffusion-1.5": (
        dict(_class_name="UNet2DConditionModel", cross_attention_dim=768, sample_size=64),
        dict(batch=16) | MIXED | FUSED,
    ),
    "dit-xl": (dict(_class_name="DiTTransformer2DModel"), dict(batch=32) | MIXED),
    "flux": (dict(_class_name="FluxTransformer2DModel"), dict(dtype="bf16", lora=16, batch=2)),
}
# By code: the options that make its change
CHANGES = {
    "unfused_optimizer": FUSED,
    "checkpointing": dict(checkpointing=True),
    "large_logits": dict(chunked_loss=True),
}


def spec_of(model, folder):
    if isinstance(model, str):
        return model
    if isinstance(model, dict):
        Path(folder, "config.json").write_text(json.dumps(model))
    else:
        transformers.AutoConfig.for_model(model[0], **model[1]).save_pretrained(folder)
    return f"hf:{folder}"


def found_gain(before, spec, options):
    try:
        after = patchprof.size(spec, train=True, **options)
    except ValueError as error:
        return f"not tried ({error})"
    seconds = before.estimated_seconds(DEVICE) - after.estimated_seconds(DEVICE)
    return f"{units.rough_duration(seconds)}, {units.size(before.peak_bytes - after.peak_bytes)}"


def show(name, model, options):
    with tempfile.TemporaryDirectory() as folder:
        spec = spec_of(model, folder)
        p = patchprof.size(spec, train=True, **options)
        print(f"\n{name}: {units.rough_duration(p.estimated_seconds(DEVICE))}, {options}")
        print(f"  {memory.sentences(p)[0]}")
        for one in p.advice(DEVICE):
            print(f"  - {advising.sentence(one, p)} [{one.module}]")
            is_same_optimizer = one.code != "unfused_optimizer" or "optimizer" not in options
            if one.code in CHANGES and is_same_optimizer:
                print(f"    found: {found_gain(p, spec, options | CHANGES[one.code])}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or MODELS:
        show(name, *MODELS[name])
