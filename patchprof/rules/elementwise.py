"""Work that follows the output: one FLOP an element.

ATen tags hundreds more as pointwise. Those named here are the ones worth patching, the ones that
DeepSpeed prices, and the ones that carry no tag.
"""

from typing import Any

from torch import Tensor, strided

from .registry import Counts, prices
from .tensors import BOOKKEEPING, first, floats, tensors_in

KIND = "elementwise"


@prices(
    "sub subtract rsub div divide true_divide floor_divide neg negative abs pow square sqrt rsqrt"
    " reciprocal exp expm1 log log1p log2 sin cos tanh erf sigmoid clamp clamp_min clamp_max clip"
    " minimum maximum lerp addcmul addcdiv floor ceil round sign remainder fmod addr"
    " hardtanh hardsigmoid hardswish hardshrink softshrink softplus mish celu selu threshold glu"
    " log_sigmoid log_sigmoid_forward rrelu_with_noise log_softmax _log_softmax"
    " _sparse_log_softmax polar linalg_cross _add_relu"
    " eq ne lt le gt ge logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or"
    " bitwise_xor isnan isinf isin"
    " hardtanh_backward hardsigmoid_backward hardswish_backward hardshrink_backward"
    " softshrink_backward softplus_backward mish_backward glu_backward log_sigmoid_backward"
    " rrelu_with_noise_backward _log_softmax_backward_data _sparse_log_softmax_backward_data"
    " quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic dequantize"
    " fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask"
    " _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper"
    " _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine"
    " _fake_quantize_learnable_per_tensor_affine_backward _standard_gamma_grad _dirichlet_grad"
    " _fake_quantize_learnable_per_channel_affine_backward"
    " quantized::hardswish quantized::sigmoid quantized::celu quantized::clamp"
    " quantized::threshold",
    KIND,
)
@prices(
    "add mul multiply relu relu6 leaky_relu prelu _prelu_kernel elu silu gelu"
    " softmax _softmax _safe_softmax _masked_softmax _sparse_softmax"
    " threshold_backward leaky_relu_backward _prelu_kernel_backward elu_backward silu_backward"
    " gelu_backward _softmax_backward_data _masked_softmax_backward _sparse_softmax_backward_data"
    " quantized::add quantized::add_relu quantized::add_scalar quantized::mul quantized::mul_relu"
    " quantized::mul_scalar quantized::relu6 quantized::leaky_relu quantized::prelu quantized::elu"
    " quantized::softmax",
    KIND,
    deepspeed=True,
)
def per_output(out: Any) -> Counts:
    """One an output element"""
    if type(out) is Tensor and out.layout is strided:
        return 0 if out.dtype in BOOKKEEPING else out.numel(), 0
    return floats(first(out)), 0


@prices("_foreach_powsum", "reduction")
def per_listed_element(out: Any, tensors: list[Tensor]) -> Counts:
    """One an element of each tensor"""
    return sum(map(floats, tensors_in(tensors))), 0


_MODES = [f"nearest{n}d" for n in "123"] + ["linear1d", "bilinear2d", "bicubic2d", "trilinear3d"]
_UPSAMPLING = [
    *(f"upsample_{mode}" for mode in _MODES),
    *(f"_upsample_nearest_exact{n}d" for n in "123"),
    "_upsample_inter_area2d",
    *(f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic", "lanczos")),
]
_SAMPLING = ["grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler"]


@prices(" ".join(_UPSAMPLING), "interpolation", deepspeed=True)
@prices(
    " ".join(_SAMPLING) + " _grid_sampler_2d_cpu_fallback torchvision::roi_align"
    " torchvision::ps_roi_align torchvision::roi_pool torchvision::ps_roi_pool",
    "interpolation",
)
def interpolation(out: Any) -> Counts:
    """One an output element"""
    return first(out).numel(), 0


@prices(" ".join(f"{name}_backward" for name in _UPSAMPLING), "interpolation", deepspeed=True)
@prices(
    "grid_sampler_2d_backward grid_sampler_3d_backward torchvision::_roi_align_backward"
    " torchvision::_ps_roi_align_backward torchvision::_roi_pool_backward"
    " torchvision::_ps_roi_pool_backward",
    "interpolation",
)
def interpolation_backward(grads: Any, grad_output: Tensor) -> Counts:
    """The forward's"""
    return grad_output.numel(), 0


@prices("cudnn_grid_sampler_backward", "interpolation")
def cudnn_sampler_backward(grads: Any, input: Tensor, grid: Tensor, grad_output: Tensor) -> Counts:
    """The forward's"""
    return grad_output.numel(), 0


@prices("affine_grid_generator cudnn_affine_grid_generator", "interpolation")
def affine_grid(out: Tensor, theta: Tensor) -> Counts:
    """2 x MACs of each grid point times the transform"""
    macs = out.numel() * theta.shape[-1]
    return 2 * macs, macs


@prices("cudnn_affine_grid_generator_backward", "interpolation")
def affine_grid_backward(theta: Tensor, grad: Tensor) -> Counts:
    """The forward's"""
    return affine_grid(grad, theta)
