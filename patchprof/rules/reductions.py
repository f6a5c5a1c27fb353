"""Work that follows the input: reductions, pooling, accumulation, losses and distances."""

import math
from typing import Any

from torch import Tensor

from . import traffic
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
    " hash_tensor embedding_dense_backward torchvision::nms",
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


@prices(" ".join(_POOL_KERNELS), "pooling", deepspeed=True)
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
    return 2 * max(input.numel(), other.numel()), 0


@prices("trace", KIND)
def trace(out: Tensor, input: Tensor) -> Counts:
    """One a diagonal element"""
    return _if_float(input, min(input.shape))


@prices("searchsorted", KIND)
def searchsorted(out: Tensor, sorted_sequence: Tensor) -> Counts:
    """One a value looked up"""
    return _if_float(sorted_sequence, out.numel())


@prices("bincount", KIND)
def bincount(out: Tensor, input: Tensor) -> Counts:
    """One a weight"""
    return _if_float(out, input.numel())


def _if_float(tensor: Tensor, flops: int) -> Counts:
    return 0 if tensor.dtype in BOOKKEEPING else flops, 0


@prices("scatter_add scatter_reduce", KIND, estimate=traffic.updates)
def scatter_add(out: Tensor, input: Tensor, dim: int, index: Tensor) -> Counts:
    """One an element accumulated"""
    return _if_float(out, index.numel())


@prices("scatter", KIND, estimate=traffic.updates)
def scatter(out: Tensor, input: Tensor, dim: int, index: Tensor, *, reduce: Any = None) -> Counts:
    """One an element accumulated; free when it only writes"""
    return _if_float(out, index.numel() if reduce else 0)


@prices("index_add index_reduce", KIND, estimate=traffic.updates)
def index_add(out: Tensor, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Counts:
    """One an element accumulated"""
    return floats(source), 0


@prices("index_put _index_put_impl _unsafe_index_put put", KIND, estimate=traffic.updates)
def index_put(
    out: Any, input: Tensor, indices: Any, values: Any = None, accumulate: bool = False
) -> Counts:
    """One an element accumulated; free when it only writes"""
    return floats(values) if accumulate else 0, 0


@prices("_unsafe_masked_index_put_accumulate", KIND, estimate=traffic.updates)
def masked_index_put(out: Any, input: Tensor, mask: Tensor, indices: Any, values: Tensor) -> Counts:
    """One an element accumulated"""
    return floats(values), 0


@prices(
    "_embedding_bag _embedding_bag_forward_only _embedding_bag_backward"
    " _embedding_bag_dense_backward quantized::embedding_bag_byte quantized::embedding_bag_4bit",
    KIND,
    estimate=traffic.copies,
)
def embedding_bag(out: Any, weight: Any, indices: Tensor) -> Counts:
    """One an element of the rows looked up"""
    return indices.numel() * first(out).shape[-1], 0


@prices("_embedding_bag_per_sample_weights_backward", KIND)
def bag_weights_backward(out: Tensor, grad: Tensor) -> Counts:
    """2 an element of the rows looked up"""
    return 2 * out.numel() * grad.shape[-1], 0


_ELEMENTWISE_LOSSES = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy"


@prices(
    f"{_ELEMENTWISE_LOSSES} binary_cross_entropy_with_logits multi_margin_loss"
    " multilabel_margin_loss_forward",
    "loss",
)
def loss(out: Any, input: Tensor, target: Tensor) -> Counts:
    """3 an input element: a difference, a function of it and a sum"""
    return 3 * max(input.numel(), target.numel()), 0


@prices(
    " ".join(f"{name}_backward" for name in _ELEMENTWISE_LOSSES.split())
    + " multi_margin_loss_backward multilabel_margin_loss_backward",
    "loss",
)
def loss_backward(grad_input: Tensor) -> Counts:
    """The forward's"""
    return 3 * grad_input.numel(), 0


@prices("nll_loss_forward nll_loss2d_forward", "loss")
def nll_loss(out: Any, input: Tensor, target: Tensor) -> Counts:
    """One a target"""
    return target.numel(), 0


@prices("nll_loss_backward nll_loss2d_backward", "loss")
def nll_loss_backward(out: Tensor, grad: Tensor, input: Tensor, target: Tensor) -> Counts:
    """The forward's"""
    return target.numel(), 0


@prices("_ctc_loss", "loss")
def ctc_loss(out: tuple[Tensor, Tensor]) -> Counts:
    """4 a cell of the alignment table: three paths summed, and the emission"""
    return 4 * out[1].numel(), 0


@prices("_ctc_loss_backward", "loss")
def ctc_loss_backward(out: Tensor, *args: Any) -> Counts:
    """Twice the forward's"""
    return 8 * args[6].numel(), 0  # log_alpha


@prices("_cdist_forward _euclidean_dist _pdist_forward", "distance")
def distances(out: Tensor, x1: Tensor) -> Counts:
    """3 a pair and coordinate: a difference, a power and a sum"""
    return 3 * out.numel() * x1.shape[-1], 0


@prices("_cdist_backward _pdist_backward", "distance")
def distances_backward(out: Tensor, grad: Tensor) -> Counts:
    """The forward's"""
    return 3 * math.prod(grad.shape) * out.shape[-1], 0
