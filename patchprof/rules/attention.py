"""Attention: QK^T and PV for every query head, dense, whatever the mask."""

import math
from itertools import pairwise
from typing import Any

from torch import Tensor

from .matmul import contraction
from .registry import Counts, prices, twice
from .tensors import first, has_values, samples

KIND = "attention"
_FUSED = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_KERNELS = [f"_scaled_dot_product_{k}" for k in (*_FUSED, "fused_attention_overrideable")]


@prices(
    "scaled_dot_product_attention _scaled_dot_product_attention_math"
    " _scaled_dot_product_attention_math_for_mps higher_order::flex_attention "
    + " ".join(_KERNELS),
    KIND,
    deepspeed=True,
)
def attention(out: Any, query: Tensor, key: Tensor, value: Tensor) -> Counts:
    """2 x MACs"""
    out = first(out)
    if not query.is_nested:
        # The output has every query head, and the batch after broadcasting.
        queries = math.prod(out.shape[:-1])
        return contraction(queries * key.shape[-2] * (query.shape[-1] + value.shape[-1]))
    members = zip(*map(samples, (query, query, key, value)), strict=True)
    return contraction(sum(attention(*member)[1] for member in members))


@prices(" ".join(f"{kernel}_backward" for kernel in _KERNELS), KIND, deepspeed=True)
def attention_backward(
    grads: Any, grad: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Counts:
    """Twice the forward's"""
    return twice(attention(grad, query, key, value))


@prices("higher_order::flex_attention_backward", KIND, deepspeed=True)
def flex_backward(grads: Any, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> Counts:
    """Twice the forward's"""
    return twice(attention(out, query, key, value))


def _lengths(starts: Tensor, longest: int | None, tokens: int) -> list[int]:
    if has_values(starts):
        return [end - start for start, end in pairwise(starts.tolist())]
    sequences = starts.numel() - 1
    if longest is None or sequences * longest != tokens:
        raise ValueError("the sequence lengths are not known without the tensors' values")
    return [longest] * sequences


def _tokens_first(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    longest_query: int | None,
    longest_key: int | None,
) -> Counts:
    """Attention on (batch, tokens, heads, width), or on sequences laid end to end."""
    per_pair = query.shape[-2] * (query.shape[-1] + value.shape[-1])
    if query_starts is None or not query_starts.numel():
        return contraction(math.prod(query.shape[:-2]) * key.shape[-3] * per_pair)
    if key_starts is None:
        raise ValueError("the keys' lengths were not given")
    queries = _lengths(query_starts, longest_query, query.shape[-3])
    keys = _lengths(key_starts, longest_key, key.shape[-3])
    return contraction(sum(q * k for q, k in zip(queries, keys, strict=True)) * per_pair)


@prices("_flash_attention_forward torch_attn::_varlen_attn", KIND, deepspeed=True)
def flash(out: Any, *args: Any) -> Counts:
    """2 x MACs, by each sequence's real length"""
    return _tokens_first(*args[:7])


@prices(
    "_flash_attention_forward_no_dropout_inplace torch_attn::_varlen_attn_out", KIND, deepspeed=True
)
def flash_into(out: Any, *args: Any) -> Counts:
    """2 x MACs, by each sequence's real length"""
    return _tokens_first(*args[1:8])


@prices("_flash_attention_backward torch_attn::_varlen_attn_backward", KIND, deepspeed=True)
def flash_backward(grads: Any, *args: Any) -> Counts:
    """Twice the forward's"""
    return twice(_tokens_first(*args[1:4], *args[6:10]))


@prices("_efficient_attention_forward", KIND, deepspeed=True)
def efficient(out: Any, *args: Any) -> Counts:
    """2 x MACs, by each sequence's real length"""
    return _tokens_first(*args[:3], *args[4:8])


@prices("_efficient_attention_backward", KIND, deepspeed=True)
def efficient_backward(grads: Any, *args: Any) -> Counts:
    """Twice the forward's"""
    return twice(_tokens_first(*args[1:4], *args[6:10]))


@prices("_cudnn_attention_forward", KIND, deepspeed=True)
def cudnn(out: Any, *args: Any) -> Counts:
    """2 x MACs, by each sequence's real length"""
    return attention(out, *args[:3]) if args[0].dim() == 4 else efficient(out, *args)


@prices("_cudnn_attention_backward", KIND, deepspeed=True)
def cudnn_backward(grads: Any, *args: Any) -> Counts:
    """Twice the forward's"""
    return twice(cudnn(args[0], *args[1:4], *args[8:13]))


def _tokens(batch: Tensor) -> list[int]:
    if batch.is_nested:
        return [member.shape[0] for member in samples(batch)]
    return [batch.shape[1]] * batch.shape[0]


@prices("_native_multi_head_attention", KIND, deepspeed=True)
def multi_head(out: Any, query: Tensor, key: Tensor, value: Tensor, embed_dim: int) -> Counts:
    """2 x MACs of the four projections and the attention"""
    lengths = zip(_tokens(query), _tokens(key), strict=True)
    return contraction(sum(2 * embed_dim * ((q + k) * embed_dim + q * k) for q, k in lengths))


@prices("_transformer_encoder_layer_fwd", KIND, deepspeed=True)
def encoder_layer(out: Tensor, src: Tensor, embed_dim: int, *rest: Any) -> Counts:
    """The sum of its parts: attention, feed-forward, activation, two norms and two residuals"""
    tokens, hidden = sum(_tokens(src)), rest[12].shape[0]  # ffn_weight_1
    macs = multi_head(out, src, src, src, embed_dim)[1] + 2 * tokens * embed_dim * hidden
    return contraction(macs, tokens * (hidden + 2 * (5 + 1) * embed_dim))
