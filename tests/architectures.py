"""Small versions of transformers' architectures, and the published shapes of some large ones."""

import json

import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import patchprof

_ENCODER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
_TEXT = _ENCODER | dict(vocab_size=128, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_DECODER = _TEXT | dict(num_key_value_heads=2, head_dim=8)
_EXPERTS = _DECODER | dict(num_experts_per_tok=2, moe_intermediate_size=16)
_PAIR = dict(d_model=32, encoder_layers=2, decoder_layers=2, encoder_ffn_dim=48, decoder_ffn_dim=48)
_PAIR |= dict(encoder_attention_heads=4, decoder_attention_heads=4, vocab_size=128, pad_token_id=0)
_T5 = dict(vocab_size=128, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
_IMAGE = _ENCODER | dict(image_size=32, patch_size=8)

SETTINGS = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3"], _DECODER
    ),
    **dict.fromkeys(["olmo2", "granite", "starcoder2", "gemma3_text"], _DECODER),
    **dict.fromkeys(["bert", "roberta", "electra", "albert", "deberta-v2", "gpt_neox"], _TEXT),
    **dict.fromkeys(["t5", "mt5"], _T5),
    **dict.fromkeys(["bart", "mbart", "pegasus"], _PAIR),
    **dict.fromkeys(["vit", "deit", "dinov2"], _IMAGE),
    "mixtral": _DECODER | dict(num_local_experts=4),
    "qwen3_moe": _EXPERTS | dict(num_experts=4),
    "gpt_oss": _DECODER | dict(num_local_experts=4, num_experts_per_tok=2),
    "gpt2": dict(vocab_size=128, n_embd=32, n_layer=2, n_head=4),
    "gptj": dict(vocab_size=128, n_embd=32, n_layer=2, n_head=4, rotary_dim=4),
    "bloom": dict(vocab_size=128, hidden_size=32, n_layer=2, n_head=4),
    "falcon": dict(vocab_size=128, hidden_size=32, num_hidden_layers=2, num_attention_heads=4),
    "opt": _TEXT | dict(ffn_dim=48, word_embed_proj_dim=32),
    "distilbert": dict(vocab_size=128, dim=32, hidden_dim=48, n_layers=2, n_heads=4),
    "mamba": dict(vocab_size=128, hidden_size=32, num_hidden_layers=2),
    "swin": dict(image_size=32, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4),
    "convnext": dict(image_size=32, hidden_sizes=[8, 8, 8, 8], depths=[1, 1, 1, 1]),
    "whisper": _PAIR | dict(max_source_positions=16, num_mel_bins=8),
    "wav2vec2": _ENCODER | dict(conv_dim=(16,) * 7),
    "clip": dict(text_config=_TEXT, vision_config=_IMAGE),
}


def config(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **SETTINGS[model_type] | changes)


_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}

PUBLISHED = {
    "llama-3-8b": transformers.LlamaConfig(intermediate_size=14336, **_LLAMA_3),
    "llama-3-70b": transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        **_LLAMA_3,
    ),
    "qwen2.5-1.5b": transformers.Qwen2Config(
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    "mistral-7b-v0.3": transformers.MistralConfig(vocab_size=32768, sliding_window=None),
    "mixtral-8x7b": transformers.MixtralConfig(),
    "mixtral-8x22b": transformers.MixtralConfig(
        hidden_size=6144,
        intermediate_size=16384,
        num_hidden_layers=56,
        num_attention_heads=48,
        vocab_size=32768,
    ),
}


def fine_tuning_peak(name, folder, batch, rank, quantize):
    """MiB, for the step that FitCheck measured."""
    settings = PUBLISHED[name].to_dict() | {"attn_implementation": "eager"}
    (folder / "config.json").write_text(json.dumps(settings))
    step = dict(train=True, batch=batch, seq=1024, dtype="fp16", checkpointing=True)
    adapters = dict(lora=rank, lora_targets=["q_proj", "k_proj", "v_proj", "o_proj"])
    return patchprof.size(f"hf:{folder}", quantize=quantize, **step, **adapters).peak_bytes / 2**20


def tracked_peak(config, tokens):
    """The peak of two AdamW steps on fake tensors, by torch's own tracker."""
    with FakeTensorMode():
        model = transformers.LlamaForCausalLM(config)
        optimizer, tracker = torch.optim.AdamW(model.parameters(), foreach=True), MemTracker()
        ids = torch.ones(1, tokens, dtype=torch.long)
        tracker.track_external(model, optimizer)
        with tracker:
            for _ in range(2):
                output = model(ids, labels=ids, use_cache=False)
                output.loss.backward()
                optimizer.step()
                del output
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
