"""The memory behind a tensor, whatever its layout or subclass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import compat
from ..rules.tensors import PLAIN, SPARSE, tensors_in


def parts_of(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold a tensor's data."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        for part in tensors_in(inner):
            yield from parts_of(part)
    elif tensor.layout in SPARSE:
        yield from compat.sparse_parts(tensor)
    else:
        yield tensor


def storages_of(tensor: Tensor) -> Iterator[torch.UntypedStorage]:
    return (storage for _, storage in parts_in(tensor))


def parts_in(value: object) -> list[tuple[Tensor, torch.UntypedStorage]]:
    """Each plain tensor behind a value, with its storage. It runs twice for every kernel."""
    found = []
    for tensor in (value,) if type(value) is Tensor else tensors_in(value):
        is_plain = type(tensor) in PLAIN and tensor.layout is torch.strided
        for part in (tensor,) if is_plain else parts_of(tensor):
            try:
                found.append((part, part.untyped_storage()))
            except (RuntimeError, NotImplementedError):  # opaque, or a view made by a transform
                continue
    return found


def bytes_of(tensor: Tensor) -> int:
    return sum(int(part.numel()) * part.element_size() for part in parts_of(tensor))
