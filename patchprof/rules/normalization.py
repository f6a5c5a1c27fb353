"""Norms, at DeepSpeed's prices: 4 FLOPs an element for the statistics and their use, 1 to scale."""

from typing import Any

from torch import Tensor

from .registry import Counts, prices, twice

KIND = "norm"
Weight = Tensor | None


def norm(input: Tensor, weight: Weight, measures: bool = True) -> Counts:
    return input.numel() * ((4 if measures else 1) + (weight is not None)), 0


@prices(
    "layer_norm native_layer_norm group_norm quantized::layer_norm quantized::group_norm",
    KIND,
    deepspeed=True,
)
def layer_norm(out: Any, input: Tensor, extent: Any = None, weight: Weight = None) -> Counts:
    """5 an element, 4 without a weight"""
    return norm(input, weight)


@prices("rms_norm _fused_rms_norm", KIND)
def rms_norm(out: Any, input: Tensor, normalized_shape: Any, weight: Weight = None) -> Counts:
    """4 an element, 3 without a weight: it subtracts no mean"""
    return input.numel() * (3 + (weight is not None)), 0


@prices("native_group_norm quantized::instance_norm", KIND, deepspeed=True)
def weight_first(out: Any, input: Tensor, weight: Weight) -> Counts:
    """5 an element, 4 without a weight"""
    return norm(input, weight)


@prices("instance_norm", KIND, deepspeed=True)
def instance_norm(
    out: Any, input: Tensor, weight: Weight, bias: Any, mean: Any, var: Any, use_input_stats: bool
) -> Counts:
    """5 an element, 4 without a weight. With running statistics: 2 and 1"""
    return norm(input, weight, use_input_stats)


@prices(
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"
    " cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index",
    KIND,
    deepspeed=True,
)
def batch_norm(out: Any, input: Tensor, weight: Weight, *rest: Any, training: Any = None) -> Counts:
    """Training: 5 an element, 4 without a weight. Evaluation: 2 and 1"""
    # One overload has no running statistics, so the flag is found by its type.
    for argument in rest:
        if type(argument) is bool:
            return norm(input, weight, argument)
    return norm(input, weight, training)


@prices("_batch_norm_with_update _batch_norm_with_update_functional", KIND, deepspeed=True)
def training_batch_norm(out: Any, input: Tensor, weight: Weight) -> Counts:
    """5 an element, 4 without a weight"""
    return norm(input, weight)


@prices(
    "_native_batch_norm_legit_no_training _batch_norm_no_update batch_norm_elemt"
    " quantized_batch_norm "
    + " ".join(
        f"quantized::batch_norm{n}{r}" for n in ("", "1d", "2d", "3d") for r in ("", "_relu")
    ),
    KIND,
    deepspeed=True,
)
def frozen_batch_norm(out: Any, input: Tensor, weight: Weight) -> Counts:
    """2 an element, 1 without a weight"""
    return norm(input, weight, measures=False)


@prices("batch_norm_gather_stats batch_norm_gather_stats_with_counts", KIND)
def gathered_statistics(out: Any, input: Tensor, mean: Tensor) -> Counts:
    """3 a channel and rank"""
    return 3 * mean.numel(), 0


@prices("batch_norm_stats batch_norm_update_stats", KIND, deepspeed=True)
def statistics(out: Any, input: Tensor) -> Counts:
    """3 an element"""
    return 3 * input.numel(), 0


@prices("native_layer_norm_backward", KIND, deepspeed=True)
def layer_norm_backward(grads: Any, grad: Tensor, *rest: Any) -> Counts:
    """Twice the forward's"""
    return twice(norm(grad, rest[4]))


@prices("_fused_rms_norm_backward", KIND)
def rms_norm_backward(grads: Any, grad: Tensor, *rest: Any) -> Counts:
    """Twice the forward's"""
    return twice(rms_norm(None, grad, None, rest[3]))


@prices("native_group_norm_backward", KIND, deepspeed=True)
def group_norm_backward(grads: Any, grad: Tensor, *rest: Any) -> Counts:
    """Twice the forward's"""
    return twice(norm(grad, rest[3]))


@prices("native_batch_norm_backward batch_norm_backward", KIND, deepspeed=True)
def batch_norm_backward(
    grads: Any, grad: Tensor, input: Tensor, weight: Weight, *rest: Any
) -> Counts:
    """Twice the forward's"""
    return twice(norm(grad, weight, measures=rest[4]))


@prices("cudnn_batch_norm_backward miopen_batch_norm_backward", KIND, deepspeed=True)
def cudnn_batch_norm_backward(grads: Any, input: Tensor, grad: Tensor, weight: Weight) -> Counts:
    """Twice the forward's"""
    return twice(norm(grad, weight))


@prices("batch_norm_backward_reduce batch_norm_backward_elemt", KIND, deepspeed=True)
def half_of_batch_norm_backward(grads: Any, grad_out: Tensor) -> Counts:
    """5 an element: each is half of a backward"""
    return 5 * grad_out.numel(), 0


@prices("_weight_norm_interface renorm", KIND)
def rescale_by_norm(out: Any, input: Tensor) -> Counts:
    """2 an element: a norm and a multiplication"""
    return 2 * input.numel(), 0


@prices("_weight_norm_interface_backward", KIND)
def rescale_backward(grads: Any, grad: Tensor) -> Counts:
    """Twice the forward's"""
    return twice(rescale_by_norm(None, grad))


@prices("embedding_renorm", KIND)
def embedding_renorm(out: Tensor, input: Tensor, indices: Tensor) -> Counts:
    """2 an element of the rows looked up"""
    return 2 * indices.numel() * input.shape[-1], 0
