"""bitsandbytes. Packed weights and their scales are arguments, so their traffic is their size."""

import math
from typing import Any

from torch import Tensor

from .. import elementwise, quantized
from ..matmul import KIND, contraction
from ..registry import Counts, prices

# The element-wise steps of each update, as for torch's fused optimizers
_STEPS = {"adam": 7, "lamb": 9, "ademamix": 10, "momentum": 3, "lars": 5, "lion": 6}
_STEPS |= {"rmsprop": 5, "adagrad": 4}


def _named(operators: str) -> str:
    return " ".join(f"bitsandbytes::{name}" for name in operators.split())


@prices(_named("gemm_4bit gemv_4bit"), KIND, deepspeed=True)
def four_bit_product(out: Any, A: Tensor, B: Tensor, shapeB: list[int]) -> Counts:
    """2 x MACs of the unpacked weight"""
    return contraction(math.prod(A.shape[:-1]) * math.prod(shapeB))


@prices(_named("int8_linear_matmul int8_scaled_mm"), KIND, deepspeed=True)
def int8_product(out: Any, A: Tensor, B: Tensor) -> Counts:
    """2 x MACs"""
    return contraction(A.numel() * B.shape[0])


@prices(_named("int8_mixed_scaled_mm"), KIND, deepspeed=True)
def mixed_product(out: Any, A: Tensor, CA: Tensor, CB: Tensor) -> Counts:
    """2 x MACs, an outlier's once"""
    return int8_product(out, A, CB)


prices(
    _named(
        "quantize_4bit quantize_blockwise int8_vectorwise_quant int8_double_quant"
        " dequantize_blockwise int8_vectorwise_dequant int8_mm_dequant"
    ),
    elementwise.KIND,
)(quantized.per_value)


@prices(_named("dequantize_4bit"), elementwise.KIND)
def per_unpacked_value(out: Any, A: Tensor) -> Counts:
    """One a value"""
    return 2 * A.nbytes, 0


@prices(_named("optimizer_update_32bit optimizer_update_8bit_blockwise"), elementwise.KIND)
def update(out: Any, optimizer_name: str, g: Tensor, p: Tensor) -> Counts:
    """The update's element-wise steps a parameter: 7 for Adam"""
    return _STEPS[optimizer_name] * p.numel(), 0
