"""The operators for which the host must wait for a GPU, since it needs a value or a shape."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..compat import Args, Result
from .tensors import tensors_in

_VALUES = "item _local_scalar_dense is_nonzero equal allclose"
_SHAPES = "nonzero masked_select _unique _unique2 unique_dim unique_consecutive bincount"
ALWAYS = frozenset(f"{_VALUES} {_SHAPES}".split())
ON_THEIR_DEVICE = ALWAYS | {"where", "repeat_interleave"}  # on the host's tensors, these never wait


def by_arguments(name: str, args: Args, kwargs: Mapping[str, object], result: Result) -> bool:
    """Whether a kernel waits inside a call that need not, such as ``to`` or ``where``."""
    if name == "repeat_interleave":
        return len(args) == 1 and kwargs.get("output_size") is None
    if name in ("nonzero", "_local_scalar_dense"):  # some kernels check values only on the CPU
        return name == "nonzero" or not args[0].is_cpu
    if name in ("_to_copy", "copy"):
        source = args[name == "copy"]
        is_blocking = args[2:] != (True,)
        return isinstance(source, Tensor) and result.is_cpu and not source.is_cpu and is_blocking
    # A single value is put by a kernel that needs no indices.
    if name == "index" or (name == "index_put" and args[2].numel() > 1):
        masks = (index for index in tensors_in(args[1]) if index.dtype == torch.bool)
        return any(mask.device == result.device for mask in masks)
    return False
