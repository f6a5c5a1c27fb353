"""The operators for which the host must wait for a GPU, since it needs a value or a shape."""

import torch
from torch import Tensor

from ..compat import Args, Result
from .tensors import tensors_in

_VALUES = "item _local_scalar_dense is_nonzero equal allclose"
_SHAPES = "nonzero masked_select _unique _unique2 unique_dim unique_consecutive bincount"
ALWAYS = frozenset(f"{_VALUES} {_SHAPES}".split())


def by_arguments(name: str, args: Args, result: Result) -> bool:
    """Whether a kernel copies to the host, as ``tolist()`` does, or selects by a mask."""
    if name in ("_to_copy", "copy"):
        source = args[name == "copy"]
        is_blocking = args[2:] != (True,)
        return isinstance(source, Tensor) and result.is_cpu and not source.is_cpu and is_blocking
    # A single value is put by a kernel that needs no indices.
    if name == "index" or (name == "index_put" and args[2].numel() > 1):
        masks = (index for index in tensors_in(args[1]) if index.dtype == torch.bool)
        return any(mask.device == result.device for mask in masks)
    return False
