"""What sets calls of one operator apart: their type, their precision and their ranks."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..results.records import COLLECTIVE
from .registry import Rule
from .tensors import dtype_name, tensors_in

_WIDE = {
    **{"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"},
    **{"complex64": "fp32", "complex32": "fp16", "complex128": "fp64"},
}
_NARROW = {"float8": "fp8", "float4": "fp4", "int8": "int8", "qint8": "int8", "quint8": "int8"}
_MULTIPLYING = ("matmul", "convolution", "attention", "recurrent", "einsum", "distance", "custom")
# These operators take floats, and turn them into 8-bit integers themselves.
_QUANTIZING = re.compile(r"dynamic$|^quantized_|int8_weight|int8_mixed|_dyn_quant|da8w4")


class Variant(NamedTuple):
    dtype: str
    precision: str = ""
    group_size: int = 0
    axis: str = ""
    group_stride: int = 1


def variant_of(name: str, rule: Rule, result: Any, args: tuple[Any, ...]) -> Variant:
    """Asked at an operator's first call in a module, for a product whose result has another type
    than the one before, and for every collective.
    """
    dtype = dtype_name(result if isinstance(result, Tensor) else next(tensors_in(result), None))
    if rule.kind == COLLECTIVE:
        return _of_collective(dtype, args)
    if rule.kind not in _MULTIPLYING:
        return Variant(dtype, _WIDE.get(dtype, ""))
    operand = dtype_name(next(tensors_in(args[name.endswith("addmm") :]), None))  # not the addend
    return Variant(dtype, _precision(name, rule.kind, dtype, operand))


def _precision(name: str, kind: str, result: str, operand: str) -> str:
    """Narrow operands give a wider result. Otherwise the result shows what autocast chose."""
    if narrow := _NARROW.get(operand.partition("_")[0]):
        return narrow
    if _QUANTIZING.search(name):
        return "int8"
    # Attention's kernels run below autocast, and some return only their float32 statistics.
    is_kernel = kind == "attention" and name != "scaled_dot_product_attention"
    main = operand if is_kernel or not result else result
    precision = _WIDE.get(main, main)
    may_narrow = precision == "fp32" and kind != "attention"  # whose kernel has no such switch
    return "tf32" if may_narrow and _allows_tf32(name, kind) else precision


def _allows_tf32(name: str, kind: str) -> bool:
    """Whether CUDA's settings allow TF32. They decide on any device, since peaks are GPUs'."""
    cudnn, family = torch.backends.cudnn, {"convolution": "conv", "recurrent": "rnn"}.get(kind)
    settings: Any = torch.backends.cuda.matmul
    if family and cudnn.enabled and "cell" not in name and "::" not in name:
        settings = getattr(cudnn, family, cudnn)
    # Where both exist the newer setting comes first: reading the older one can then raise.
    chosen = getattr(settings, "fp32_precision", None)
    return settings.allow_tf32 if chosen is None else chosen == "tf32"


def _of_collective(dtype: str, args: tuple[object, ...]) -> Variant:
    """A collective's group is its first argument that is a process group or the name of one."""
    for argument in args:
        if not isinstance(argument, Tensor | list | tuple | int | None):
            with suppress(Exception):  # a string may name a reduction, and not a group
                group = compat.process_group(argument)
                return Variant(
                    dtype,
                    group_size=group.size(),
                    axis=compat.axis_of(group),
                    group_stride=_stride(group),
                )
    return Variant(dtype)


def _stride(group: "torch.distributed.ProcessGroup") -> int:
    with suppress(Exception):  # it has one rank, or was made without torch.distributed
        first, second = (torch.distributed.get_global_rank(group, rank) for rank in (0, 1))
        return abs(second - first)
    return 1
