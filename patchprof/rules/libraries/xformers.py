"""xformers, and MSLK, where its attention now lives. Its CUTLASS backend is torch's own."""

from ..sequences import tokens_first

for _library in ("xformers_flash", "xformers_flash3", "mslk_flash", "mslk_flash3"):
    tokens_first(f"{_library}::flash_fwd")
    tokens_first(f"{_library}::flash_bwd", backward=True)
tokens_first(
    "xformer::memory_efficient_attention_forward"
    " xformer::memory_efficient_attention_forward_with_bias"
)
