"""flash-attn 2 and 3."""

from typing import Any

from torch import Tensor

from .. import free, normalization
from ..registry import Counts, prices, register, twice
from ..sequences import tokens_first, tokens_first_rule
from .launchers import register_launchers

tokens_first(
    "flash_attn::_flash_attn_forward flash_attn::_flash_attn_varlen_forward"
    " flash_attn_3::_flash_attn_forward flash_attn_3::fwd"
)
tokens_first(
    "flash_attn::_flash_attn_backward flash_attn::_flash_attn_varlen_backward"
    " flash_attn_3::_flash_attn_backward flash_attn_3::bwd",
    backward=True,
)
register("flash_attn_3::get_scheduler_metadata", free.BOOKKEEPING)

# flash_attn_with_kvcache calls the extension itself, whose functions have no signature to read.
_WITH_CACHE = (
    *("q", "k_cache", "v_cache", "k_new", "v_new", "cache_seqlens", "rotary_cos", "rotary_sin"),
    *("cache_batch_idx", "cache_leftpad", "block_table", "alibi_slopes", "out", "softmax_scale"),
    *("causal", "window_size_left", "window_size_right"),
)
register_launchers("flash_attn_2_cuda:fwd_kvcache", tokens_first_rule(lambda given: _WITH_CACHE))


@prices("flash_attn_3::fwd_combine", "elementwise")
def combine(out: Any, out_partial: Tensor) -> Counts:
    """2 an element of the partial outputs: a weight and a sum"""
    return 2 * out_partial.numel(), 0


@prices("flash_attn::layer_norm_fwd_impl", normalization.KIND)
def layer_norm(out: Any, x: Tensor) -> Counts:
    """5 an element"""
    return 5 * x.numel(), 0


@prices("flash_attn::layer_norm_bwd_impl", normalization.KIND)
def layer_norm_backward(grads: Any, dy: Tensor) -> Counts:
    """Twice the forward's"""
    return twice(layer_norm(None, dy))
