"""The published shapes of some large models."""

import transformers

_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}

CONFIGS = {
    "llama-3-8b": transformers.LlamaConfig(intermediate_size=14336, **_LLAMA_3),
    "llama-3-70b": transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        **_LLAMA_3,
    ),
    "mixtral-8x7b": transformers.MixtralConfig(),
    "mixtral-8x22b": transformers.MixtralConfig(
        hidden_size=6144,
        intermediate_size=16384,
        num_hidden_layers=56,
        num_attention_heads=48,
        vocab_size=32768,
    ),
}
