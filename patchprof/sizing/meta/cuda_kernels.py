"""The kernels that torch chooses on CUDA, where on meta it would spell the operator out.

Each takes an operator's arguments, and returns NotImplemented if CUDA has no kernel for them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...capture import count_as_run, unobserved
from ...compat import meta
from ...hardware.datasheets import fuses_shared_keys
from ...results.records import Note
from .values import KnownValues


def cuda_kernels(values: KnownValues) -> dict[str, Callable[..., object]]:
    kernels: dict[str, Callable[..., object]] = {
        "scaled_dot_product_attention": partial(_attention, values),
        "dropout": _dropout,
        "softmax.int": partial(_softmax, "softmax"),
        "log_softmax.int": partial(_softmax, "log_softmax"),
    }
    return kernels | ({"rms_norm": _rms_norm} if meta.FUSED_RMS_NORM_BACKWARD else {})


def _attention(
    values: KnownValues,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> object:
    """No score matrix is kept, nor one for dropout."""
    is_batched = query.dim() == key.dim() == 4 and len(query) == len(key)
    if not is_batched or query.dtype == torch.float64 or query.shape[1] % key.shape[1]:
        return NotImplemented
    if query.shape[1] != key.shape[1]:
        _note_shared_keys(values, query, key, mask)
    bias = None
    if mask is not None:
        bias = mask if mask.is_floating_point() else _additive(mask, query.dtype)
        unobserved(values.masks.note_kept_share, mask, bias)
        if bias.requires_grad:  # its gradient is made for every sample and head, then summed
            bias = bias.expand(*query.shape[:-1], key.shape[-2])
    return meta.efficient_attention(query, key, value, bias, is_causal)


def _note_shared_keys(values: KnownValues, query: Tensor, key: Tensor, mask: Tensor | None) -> None:
    """In older releases only FlashAttention's kernel takes them, with 16 bits and no mask."""
    values.shared_heads = query.shape[1], key.shape[1]
    cause = "in float32" if query.dtype == torch.float32 else "" if mask is None else "with a mask"
    if cause and not fuses_shared_keys(torch.__version__):
        values.notes["unfused_attention"] = Note(
            "unfused_attention",
            f"torch before 2.14 has no fused grouped-query attention {cause}, so it would hold"
            " every score, and its peak would be higher than this",
        )


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Each call makes its own bias from a mask of booleans, and keeps it for backward."""
    return torch.where(mask, 0.0, torch.full((), -torch.inf, dtype=dtype, device=mask.device))


def _dropout(x: Tensor, rate: float, train: bool) -> object:
    """The mask that it keeps has a byte an element."""
    is_fused = train and 0 < rate < 1 and x.numel()
    return torch.native_dropout(x, rate, train)[0] if is_fused else NotImplemented


def _softmax(name: str, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> object:
    """From float16 to float32, the input is not converted first."""
    if (x.dtype, dtype) != (torch.float16, torch.float32):
        return NotImplemented
    return meta.native_softmax[name](x, dim, True)


def _rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> object:
    is_fused = type(x) is Tensor and (weight is None or weight.dtype == x.dtype)
    return _FusedRMSNorm.apply(x, shape, weight, eps) if is_fused else NotImplemented


class _FusedRMSNorm(torch.autograd.Function):
    """Keeps its input and one float32 a row. On meta, even torch's fused operator is its parts."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
    ) -> Tensor:
        rows = x.shape[: x.dim() - len(shape)]
        result = unobserved(lambda: (x.new_empty(x.shape), x.new_empty(rows, dtype=torch.float32)))
        count_as_run(meta.FUSED_RMS_NORM.default, (x, shape, weight, eps), {}, result)
        ctx.shape = shape
        ctx.save_for_backward(x, result[1], weight)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scales, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        grads = [
            unobserved(torch.empty_like, tensor) if is_wanted else None
            for tensor, is_wanted in zip((x, weight), wanted, strict=True)
        ]
        args = grad, x, ctx.shape, scales, weight, wanted
        count_as_run(meta.FUSED_RMS_NORM_BACKWARD.default, args, {}, tuple(grads))
        return grads[0], None, grads[1], None
