"""What the rules ask of a tensor."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import compat

PLAIN = frozenset({Tensor, torch.nn.Parameter})
# Arithmetic in these types is bookkeeping: indices, masks and counters.
BOOKKEEPING = frozenset(
    {torch.bool, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
SPARSE = frozenset(
    {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}
)
_SCALARS = frozenset({int, float, bool, str, type(None)})
_CONTAINERS = tuple, list, Mapping


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, through any nesting of tuples, lists and mappings."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            yield value
        elif type(value) in _SCALARS:  # asking whether one is a Mapping is slow
            continue
        elif isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            pending += reversed(list(value.values() if isinstance(value, Mapping) else value))


def first(result: Any) -> Tensor:
    """The main output of an operator that may also return indices or statistics."""
    return result if isinstance(result, Tensor) else next(tensors_in(result))


def dtype_name(tensor: Tensor | None) -> str:
    return "" if tensor is None else _name_of(tensor.dtype)


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def stored(tensor: Tensor) -> int:
    """The entries that a tensor stores, which for a sparse one are not all of its elements."""
    if tensor.layout not in SPARSE:
        return tensor.numel()
    tensor = tensor.detach()
    return (tensor.coalesce() if tensor.is_sparse else tensor).values().numel()


def floats(tensor: Tensor) -> int:
    """The entries that arithmetic on a tensor is charged for."""
    if tensor.dtype in BOOKKEEPING:
        return 0
    return tensor.numel() if tensor.layout is torch.strided else stored(tensor)


def has_values(tensor: Tensor) -> bool:
    """False for meta and fake tensors, and for those of a graph that is being captured."""
    return not (compat.is_weightless(tensor) or (not tensor.is_cpu and compat.is_capturing()))


def samples(tensor: Tensor) -> tuple[Tensor, ...]:
    """The members of a nested batch, or the tensor itself."""
    return tensor.detach().unbind() if tensor.is_nested else (tensor,)
