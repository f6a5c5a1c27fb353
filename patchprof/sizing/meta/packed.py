"""A weightless tensor that takes fewer bytes than its type: a quantised weight, or 8-bit state."""

import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ... import compat
from ...capture import count_as_run, unobserved
from ...compat import meta
from ...compat.meta import Args, Kwargs, Operator
from ...results.records import Shape
from ...rules.tensors import tensors_in
from . import meta_kernels
from .meta_kernels import map_tensors

_aten = torch.ops.aten
_MATMULS = (_aten.mm.default, _aten.addmm.default)
_MULTIPLYING = re.compile(r"aten::(add|b)?mm|\w+::_?grouped_mm(_fallback)?")
_NARROW_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
    "fp4": getattr(torch, "float4_e2m1fn_x2", torch.float8_e4m3fn),  # older releases lack it
}
# bitsandbytes' fused kernel takes whole blocks. Its limit on rows is from 4 to several hundred, by
# the GPU and the weight's shape, and this is the usual one for a large weight.
FUSED_ROWS, _BLOCK = 32, 64
_STILL_PACKED = (_aten.new_zeros.default, _aten.clone.default)  # as FSDP makes its shards


class Format(NamedTuple):
    bits: float | Fraction  # an element, with its share of the scales
    is_unpacked_first: bool = False  # a matmul of many rows first makes a 16-bit copy
    activations: str | None = None  # the precision to which a matmul narrows its input


class Packed(Tensor):
    """Has the shape and type that it unpacks to, and holds only `codes`, its packed bytes.

    Its views are packed too, so autograd keeps no unpacked copy for backward.
    """

    codes: Tensor
    format: Format

    @staticmethod
    def __new__(
        cls: type["Packed"], like: Tensor, format: Format, codes: Tensor | None = None
    ) -> "Packed":
        packed = meta.wrapper_like(cls, like)
        size = math.ceil(like.numel() * format.bits / 8)
        if codes is None:
            codes = torch.empty(size, dtype=torch.uint8, device="meta")
        packed.codes, packed.format = codes[:size] if size < len(codes) else codes, format
        return packed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed({tuple(self.shape)}, {self.format})"

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.codes.nbytes

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Format, torch.dtype]]:
        return ["codes"], (self.format, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Format, torch.dtype], shape: Shape, stride: Shape
    ) -> "Packed":
        like = torch.empty_strided(shape, stride, dtype=context[1], device="meta")
        return Packed(like, context[0], parts["codes"])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Operator,
        types: tuple[type, ...],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs, first = kwargs or {}, args[0]
        is_alias = operator.is_view or operator is meta.CONVERT
        if isinstance(first, Packed) and (is_alias or operator in _STILL_PACKED):
            return unobserved(_repacked, operator, args, kwargs, first.codes if is_alias else None)
        if operator in _MATMULS and isinstance(args[-1], Packed):
            return _matmul(operator, *args, **kwargs)
        return _in_one_kernel(operator, args, kwargs)

    def fsdp_pre_all_gather(self, mesh: DeviceMesh) -> tuple[tuple[Tensor], int]:
        return (self.codes,), mesh.size()

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], ranks: int, dtype: torch.dtype, *, out: object = None
    ) -> tuple["Packed", tuple[Tensor]] | None:
        like = unobserved(lambda: torch.empty(self.numel() * ranks, dtype=dtype, device="meta"))
        return None if out is not None else (Packed(like, self.format, gathered[0]), gathered)


def _unpacked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Packed):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _repacked(operator: Operator, args: Args, kwargs: Kwargs, codes: Tensor | None) -> object:
    result = operator(*map_tensors(_unpacked, args), **kwargs)
    return map_tensors(lambda like: Packed(like, args[0].format, codes), result)


def _in_one_kernel(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """The kernel unpacks as it reads, so it moves the packed bytes and makes no copy."""
    name = compat.qualified_name(operator).partition("::")[2]
    result = unobserved(
        lambda: meta_kernels.run(name, operator, *map_tensors(_unpacked, (args, kwargs)))
    )
    if result is not None and meta.is_mutating(operator):
        result = next(tensors_in(compat.written_arguments(operator, args, kwargs)))
    count_as_run(operator, _narrowed(operator, args), kwargs, result)
    return result


def _narrowed(operator: Operator, args: Args) -> Args:
    """A matmul's arguments once a kernel has quantised its input. Gradients keep their type."""
    if not _MULTIPLYING.fullmatch(compat.qualified_name(operator)) or _is_for_gradients():
        return args
    at = int(operator is _aten.addmm.default)
    input, weight, *rest = args[at:]
    if not (isinstance(weight, Packed) and weight.format.activations):
        return args
    codes = input.to(torch.uint8)  # since torch converts nothing to FP4
    return *args[:at], codes.view(_NARROW_TYPES[weight.format.activations]), weight, *rest


def _is_for_gradients() -> bool:
    """A checkpoint's second forward pass also runs inside backward, but with gradients enabled."""
    return compat.running_node() is not None and not torch.is_grad_enabled()


def _has_fused_kernel(input: Tensor) -> bool:
    rows, width = input.shape
    return rows <= FUSED_ROWS and not width % _BLOCK and not _is_for_gradients()


def _matmul(operator: Operator, *operands: Any, **options: Any) -> Tensor:
    """It runs in the weight's type, and gives its result in the input's."""
    *others, weight = operands
    narrow = [operand.to(weight.dtype) for operand in others]
    if weight.format.is_unpacked_first and not _has_fused_kernel(others[-1]):
        copy = unobserved(_unpacked, weight)
        count_as_run(meta.CONVERT, (weight,), {}, copy)
        result = operator(*narrow, copy, **options)
        del copy
    else:
        result = _in_one_kernel(operator, (*narrow, weight), options)
    return result.to(others[-1].dtype)


def packed_like(tensor: Any, format: Format, dtype: torch.dtype) -> Tensor:
    """A packed tensor of the same shape, and spread over the ranks in the same way."""
    local = compat.local_shard(tensor)
    packed = Packed(torch.empty(local.shape, dtype=dtype, device="meta"), format)
    if local is tensor:
        return packed
    return type(tensor).from_local(
        packed, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
