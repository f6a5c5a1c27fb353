"""Work that follows the input: reductions and pooling."""

import math
from typing import Any

import torch
from torch import Tensor

from .registry import Counts, prices
from .tensors import BOOKKEEPING, first, floats

KIND = "reduction"
_POOLS = [
    f"{pool}_pool{n}d"
    for pool in ("avg", "max", "adaptive_avg", "_adaptive_avg", "adaptive_max", "fractional_max")
    for n in "123"
    if n != "1" or pool not in ("_adaptive_avg", "fractional_max")
] + [f"max_pool{n}d_with_indices" for n in "123"]
_POOL_KERNELS = [
    f"{pool}_backward"
    for pool in _POOLS
    if "1d" not in pool and not pool.startswith("adaptive_avg") and pool != "max_pool3d"
]


@prices(
    "sum nansum mean prod amax amin aminmax argmax argmin any all std var std_mean var_mean norm"
    " linalg_vector_norm native_norm logsumexp median nanmedian mode kthvalue count_nonzero"
    " cummax cummin _cummax_helper _cummin_helper logcumsumexp _logcumsumexp"
    " sort argsort topk _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive"
    " histogram _histogramdd_bin_edges _histogramdd_from_bin_cts"
    " _histogramdd_from_bin_tensors bucketize segment_reduce _segment_reduce_backward"
    " _sparse_sum _sparse_csr_sum _sparse_csr_prod col2im unfold_backward"
    " linalg__powsum hash_tensor embedding_dense_backward torchvision::nms",
    KIND,
)
@prices(
    " ".join(_POOLS) + " mkldnn_max_pool2d mkldnn_max_pool3d mkldnn_adaptive_avg_pool2d"
    " quantized_max_pool1d quantized_max_pool2d quantized_max_pool3d"
    " quantized::max_pool1d quantized::max_pool2d",
    "pooling",
    deepspeed=True,
)
def per_input(out: Any, input: Any) -> Counts:
    """One an input element"""
    return floats(input) if isinstance(input, Tensor) else 1, 0


@prices(" ".join(_POOL_KERNELS) + " adaptive_avg_pool3d_backward", "pooling", deepspeed=True)
def pool_backward(grad_input: Tensor) -> Counts:
    """The forward's"""
    return grad_input.numel(), 0


@prices("prod_backward cumprod_backward", KIND)
def product_backward(grad_input: Tensor) -> Counts:
    """3 an input element"""
    return 3 * grad_input.numel(), 0


@prices("max min", KIND)
def extremum(out: Any, input: Tensor) -> Counts:
    """One an input element, or an output element when given two tensors"""
    return max(floats(input), floats(first(out))), 0


@prices("cumsum cumprod", KIND)
def scan(out: Tensor) -> Counts:
    """One an element"""
    return floats(out), 0


@prices("histc", KIND)
def histc(out: Tensor, input: Tensor) -> Counts:
    """One an input element, of any type: the CPU takes only floats"""
    return input.numel(), 0


@prices("dist", KIND)
def dist(out: Tensor, input: Tensor, other: Tensor) -> Counts:
    """2 an element: a difference and a norm"""
    return 2 * broadcast_elements(input, other), 0


@prices("trace", KIND)
def trace(out: Tensor, input: Tensor) -> Counts:
    """One a diagonal element"""
    return if_float(input, min(input.shape))


@prices("searchsorted", KIND)
def searchsorted(out: Tensor, sorted_sequence: Tensor) -> Counts:
    """One a value looked up"""
    return if_float(sorted_sequence, out.numel())


@prices("bincount", KIND)
def bincount(out: Tensor, input: Tensor) -> Counts:
    """One a weight"""
    return if_float(out, input.numel())


def broadcast_elements(*tensors: Tensor) -> int:
    return math.prod(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))


def if_float(tensor: Tensor, flops: int) -> Counts:
    return 0 if tensor.dtype in BOOKKEEPING else flops, 0
