"""The memory behind a tensor, whatever its layout or subclass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import compat
from ..rules.tensors import SPARSE, tensors_in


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
    return (storage for _, storage in parts_with_storage(tensor))


def parts_with_storage(tensor: Tensor) -> Iterator[tuple[Tensor, torch.UntypedStorage]]:
    for part in parts_of(tensor):
        try:
            yield part, part.untyped_storage()
        except (RuntimeError, NotImplementedError):  # opaque, or a view made by a transform
            continue


def bytes_of(tensor: Tensor) -> int:
    return sum(int(part.numel()) * part.element_size() for part in parts_of(tensor))
