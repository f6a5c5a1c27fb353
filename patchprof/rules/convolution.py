"""Convolutions: each output element (transposed: input element) meets one filter."""

import math
from typing import Any

from torch import Tensor

from . import traffic
from .matmul import contraction
from .registry import Counts, prices

KIND = "convolution"


def _price(out: Tensor, positions: Tensor, weight: Tensor, bias: Tensor | None) -> Counts:
    macs = positions.numel() * (weight.numel() // (weight.shape[0] or 1))
    return 2 * macs if bias is None else 2 * macs + out.numel(), macs


def _macs(positions: Tensor, weight: Tensor) -> int:
    return _price(positions, positions, weight, None)[1]


@prices(
    "conv1d conv2d conv3d _convolution_mode mkldnn_convolution miopen_convolution"
    " miopen_depthwise_convolution miopen_convolution_relu cudnn_convolution_relu"
    " _mps_convolution _nnpack_spatial_convolution mkldnn::_convolution_pointwise",
    KIND,
    deepspeed=True,
)
def conv(out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Counts:
    """2 x MACs, plus one an output element with a bias"""
    return _price(out, out, weight, bias)


@prices(
    "conv_transpose1d conv_transpose2d conv_transpose3d miopen_convolution_transpose",
    KIND,
    deepspeed=True,
)
def transposed(out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Counts:
    """2 x MACs, plus one an output element with a bias"""
    return _price(out, input, weight, bias)


@prices("convolution _convolution convolution_overrideable", KIND, deepspeed=True)
def convolution(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
) -> Counts:
    """2 x MACs, plus one an output element with a bias"""
    return _price(out, input if transposed else out, weight, bias)


@prices("cudnn_convolution", KIND, deepspeed=True)
def unbiased(out: Tensor, input: Tensor, weight: Tensor) -> Counts:
    """2 x MACs"""
    return _price(out, out, weight, None)


@prices("cudnn_convolution_transpose _mps_convolution_transpose", KIND, deepspeed=True)
def unbiased_transposed(out: Tensor, input: Tensor, weight: Tensor) -> Counts:
    """2 x MACs"""
    return _price(out, input, weight, None)


@prices("cudnn_convolution_add_relu miopen_convolution_add_relu", KIND, deepspeed=True)
def conv_add_relu(
    out: Tensor, input: Tensor, weight: Tensor, z: Tensor, alpha: Any, bias: Tensor | None
) -> Counts:
    """A convolution, plus two an output element"""
    flops, macs = _price(out, out, weight, bias)
    return flops + 2 * out.numel(), macs


@prices(
    "_slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d"
    " _conv_depthwise2d conv_depthwise3d",
    KIND,
    deepspeed=True,
)
def sized(
    out: Tensor, input: Tensor, weight: Tensor, kernel_size: Any, bias: Tensor | None = None
) -> Counts:
    """2 x MACs, plus one an output element with a bias"""
    return _price(out, out, weight, bias)


@prices("slow_conv_transpose2d slow_conv_transpose3d", KIND, deepspeed=True)
def sized_transposed(
    out: Tensor, input: Tensor, weight: Tensor, kernel_size: Any, bias: Tensor | None = None
) -> Counts:
    """2 x MACs, plus one an output element with a bias"""
    return _price(out, input, weight, bias)


@prices("conv_tbc", KIND, deepspeed=True)
def conv_tbc(out: Tensor, input: Tensor, weight: Tensor) -> Counts:
    """2 x MACs, plus one an output element"""
    return contraction(out.numel() * weight.shape[0] * weight.shape[1], out.numel())


@prices("convolution_backward convolution_backward_overrideable", KIND, deepspeed=True)
def convolution_backward(
    grads: Any, grad_output: Tensor, input: Tensor, weight: Tensor, *options: Any
) -> Counts:
    """The forward's for each gradient computed"""
    is_transposed, (for_input, for_weight, for_bias) = options[-4], options[-1]
    macs = _macs(input if is_transposed else grad_output, weight)
    return contraction((for_input + for_weight) * macs, for_bias * grad_output.numel())


def _quantized(suffixes: str, stems: str) -> str:
    return " ".join(
        f"quantized::{s}{suffix}" for s in stems.split() for suffix in suffixes.split(",")
    )


def _packed_in(args: tuple[Any, ...]) -> Any:
    return next(arg for arg in args if not isinstance(arg, Tensor))


def _with_packed_weight(result: Any, args: tuple[Any, ...], read: int) -> int:
    return traffic.reads_and_writes(result, args, read) + traffic.size_of(_packed_in(args).unpack())


@prices(
    _quantized(",_relu,_dynamic", "conv1d conv2d conv3d")
    + " quantized::conv2d_add quantized::conv2d_add_relu "
    + _quantized(",_dynamic", "conv_transpose1d conv_transpose2d conv_transpose3d"),
    KIND,
    deepspeed=True,
    estimate=_with_packed_weight,
)
def packed_conv(out: Tensor, input: Tensor, *rest: Any) -> Counts:
    """2 x MACs, plus one an output element with a bias"""
    packed = _packed_in(rest)
    weight, bias = packed.unpack()
    return _price(out, input if packed.transpose() else out, weight, bias)


@prices("torchvision::deform_conv2d", KIND, deepspeed=True)
def deformable(out: Tensor, input: Tensor, weight: Tensor) -> Counts:
    """2 x MACs, plus one an output element and one a sampled input"""
    sampled = out.numel() // weight.shape[0] * input.shape[1] * math.prod(weight.shape[2:])
    return contraction(_macs(out, weight), out.numel() + sampled)


@prices("torchvision::_deform_conv2d_backward", KIND, deepspeed=True)
def deformable_backward(grads: Any, grad: Tensor, input: Tensor, weight: Tensor) -> Counts:
    """Twice the forward's"""
    flops, macs = deformable(grad, input, weight)
    return 2 * flops, 2 * macs
