"""Fused optimizer kernels, at the price of the element-wise steps that they replace."""

from typing import Any

from torch import Tensor

from . import traffic
from .registry import Counts, prices

KIND = "elementwise"


def _steps(parameters: list[Tensor], *steps: Any) -> Counts:
    return sum(map(Tensor.numel, parameters)) * sum(map(int, steps)), 0


def _one_pass(result: object, args: tuple[object, ...], read: int) -> int:
    """It reads all of its lists, and writes all but the second, which has the gradients."""
    return 2 * traffic.size_of(args) - traffic.size_of(args[1:2])


@prices("_fused_adam _fused_adamw", KIND, estimate=_one_pass)
def adam(
    out: Any, params: list[Tensor], *, weight_decay: float, amsgrad: bool, maximize: bool
) -> Counts:
    """7 a parameter, and one more for each of decay, amsgrad and maximize"""
    return _steps(params, 7, weight_decay != 0, amsgrad, maximize)


@prices("_fused_sgd", KIND, estimate=_one_pass)
def sgd(
    out: Any,
    params: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
) -> Counts:
    """1 a parameter, 2 more with momentum, and one for each of decay, nesterov and maximize"""
    with_momentum = momentum != 0 and not is_first_step
    return _steps(params, 1, 2 * with_momentum, weight_decay != 0, nesterov, maximize)


@prices("_fused_adagrad", KIND, estimate=_one_pass)
def adagrad(out: Any, params: list[Tensor], *, weight_decay: float, maximize: bool) -> Counts:
    """4 a parameter, and one more for each of decay and maximize"""
    return _steps(params, 4, weight_decay != 0, maximize)


@prices(
    "_amp_foreach_non_finite_check_and_unscale",
    KIND,
    estimate=traffic.over_lists(traffic.reads_and_writes),
)
def unscale(out: Any, gradients: list[Tensor]) -> Counts:
    """One a gradient element"""
    return _steps(gradients, 1)


@prices("_amp_update_scale", KIND)
def update_scale(out: Any) -> Counts:
    """One"""
    return 1, 0
