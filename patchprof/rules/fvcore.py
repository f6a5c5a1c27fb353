"""What fvcore counts beside MACs: some norms, adaptive average pooling and some resizing.

Papers print its total, so the list is exactly its own, with each kernel that those operators run.
"""

from typing import Any

from torch import Tensor

from . import einsum, elementwise, normalization, reductions  # noqa: F401
from .registry import Details, details
from .tensors import first

Weight = Tensor | None


@details("layer_norm native_layer_norm group_norm")
def layer_norm(out: Any, input: Tensor, extent: Any = None, weight: Weight = None) -> Details:
    return Details(0, input.numel() * (4 if weight is None else 5))


@details(
    "instance_norm native_group_norm _batch_norm_with_update _batch_norm_with_update_functional"
)
def weight_first(out: Any, input: Tensor, weight: Weight) -> Details:
    """An instance norm has this price even with running statistics."""
    return layer_norm(out, input, None, weight)


@details(
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"
    " cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index"
)
def batch_norm(
    out: Any, input: Tensor, weight: Weight, *rest: Any, training: Any = None
) -> Details:
    return Details(0, normalization.batch_norm(out, input, weight, *rest, training=training)[0])


@details("_native_batch_norm_legit_no_training _batch_norm_no_update")
def frozen_batch_norm(out: Any, input: Tensor, weight: Weight) -> Details:
    return Details(0, normalization.frozen_batch_norm(out, input, weight)[0])


@details("adaptive_avg_pool2d _adaptive_avg_pool2d mkldnn_adaptive_avg_pool2d")
def adaptive_pool(out: Any, input: Tensor) -> Details:
    return Details(0, input.numel())


@details("upsample_nearest2d")
def nearest(out: Tensor) -> Details:
    return Details(0, out.numel())


@details("upsample_bilinear2d grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def bilinear(out: Any) -> Details:
    return Details(0, 4 * first(out).numel())


@details("einsum")
def einsum_output(out: Tensor) -> Details:
    """Its output is an activation even if it contracts nothing."""
    return Details(activations=out.numel())
