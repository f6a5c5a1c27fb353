"""Running a model's real code on the meta device as a real device would run it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..capture import internals
from ..rules.tensors import tensors_in
from .values import KnownValues

_FROM_DATA = ("tensor", "as_tensor", "new_tensor")


@contextmanager
def weightless() -> Iterator[KnownValues]:
    with ExitStack() as cleanup:
        kernels = {"scaled_dot_product_attention": _fused_attention}
        cleanup.callback(internals.register_ahead_of_modes(kernels))
        cleanup.enter_context(_KeepingLiterals())
        yield cleanup.enter_context(KnownValues())


class _KeepingLiterals(TorchFunctionMode):
    """Python data that goes straight into a meta tensor is dropped before any dispatch mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple | list):
            args = (args[0], _indices_on_cpu(args[1]), *args[2:])
        elif name == "__format__" and args[0].is_meta and not args[0].dim():
            return format(args[0].item(), args[1])  # as in experts[f"expert_{index}"]
        made = func(*args, **kwargs)
        is_literal = name in _FROM_DATA and args and next(tensors_in(args[-1]), None) is None
        if is_literal and made.is_meta and not made.requires_grad:
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        return made


def _indices_on_cpu(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(_indices_on_cpu(part) if isinstance(part, list) else part for part in index)
    is_literal = index and all(isinstance(position, int) for position in index)
    return torch.tensor(index, device="cpu") if is_literal else index


def _fused_attention(
    keys: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Any:
    """On meta torch spells attention out, and keeps every score matrix. Real devices do not."""
    mask, is_causal = rest[0] if rest else None, any(rest[2:])
    can_fuse = query.dim() == 4 and query.shape[-1] == value.shape[-1] and len(query) == len(key)
    if not (query.is_meta and can_fuse) or (mask is not None and mask.requires_grad):
        operator = torch.ops.aten.scaled_dot_product_attention.default
        return internals.carry_on(operator, keys, query, key, value, *rest, **options)
    mask = None if mask is None else mask.to(query.dtype)
    return internals.fused_attention(query, key, value, attn_mask=mask, is_causal=is_causal)
