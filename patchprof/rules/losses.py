"""Losses and distances."""

from typing import Any

from torch import Tensor

from .matmul import contraction
from .reductions import broadcast_elements
from .registry import Counts, prices

_ELEMENTWISE_LOSSES = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy"


@prices(
    f"{_ELEMENTWISE_LOSSES} binary_cross_entropy_with_logits multi_margin_loss"
    " multilabel_margin_loss_forward",
    "loss",
)
def loss(out: Any, input: Tensor, target: Tensor) -> Counts:
    """3 an input element: a difference, a function of it and a sum"""
    is_elementwise = target.is_floating_point()  # the margin losses take classes
    return 3 * (broadcast_elements(input, target) if is_elementwise else input.numel()), 0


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


@prices("_cudnn_ctc_loss miopen_ctc_loss", "loss")
def fused_ctc_loss(
    out: Any, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
) -> Counts:
    """12 a cell of the alignment table: it works out the gradient too"""
    is_tensor = isinstance(target_lengths, Tensor)
    longest = target_lengths.max().long() if is_tensor else max(target_lengths)
    return 12 * log_probs.shape[0] * log_probs.shape[1] * (2 * longest + 1), 0


def _distances(pairs: int, coordinates: int, p: float) -> Counts:
    """However it is computed, a Euclidean distance is a dot product, two sums and a root."""
    return contraction(pairs * coordinates, 3 * pairs) if p == 2 else (3 * pairs * coordinates, 0)


@prices("_cdist_forward _euclidean_dist", "distance")
def distances(out: Tensor, x1: Tensor, x2: Tensor, p: float = 2) -> Counts:
    """Euclidean: 2 x MACs, plus 3 a pair. Otherwise 3 a pair and coordinate"""
    return _distances(out.numel(), x1.shape[-1], p)


@prices("_pdist_forward", "distance")
def own_distances(out: Tensor, input: Tensor, p: float = 2) -> Counts:
    """Euclidean: 2 x MACs, plus 3 a pair. Otherwise 3 a pair and coordinate"""
    return _distances(out.numel(), input.shape[-1], p)


@prices("_cdist_backward", "distance")
def distances_backward(out: Tensor, grad: Tensor, x1: Tensor, x2: Tensor, p: float) -> Counts:
    """The forward's"""
    return _distances(grad.numel(), out.shape[-1], p)


@prices("_pdist_backward", "distance")
def own_distances_backward(out: Tensor, grad: Tensor, input: Tensor, p: float) -> Counts:
    """The forward's"""
    return _distances(grad.numel(), out.shape[-1], p)
