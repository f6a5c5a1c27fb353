"""Taking the profiler's own cost out of its times, when a snapshot is made.

Each node already counts its intervals and its operators' calls. What one of each costs is measured
once in a process, on a few small models. A node pays only for its own events, so one thread's cost
never comes out of another's time.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from statistics import median
from time import perf_counter
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module, Sequential

from .. import compat
from ..results.records import BACKWARD
from .sources.modules import has_others_global_hooks
from .threads import Live
from .totals import PhaseTotals

_LAYERS, _ROUNDS = 40, 5
_FEW_KINDS, _VARIED_KINDS = 3, 18  # of operator, in the simple models and in the varied one


class Costs:
    each: list[float] | None = None  # for each of `_events`, as a multiple of `pace`
    # A model of many kinds of operator keeps emptying the processor's caches, so events cost more.
    varied_factor = 1.0


def _events(place: PhaseTotals) -> tuple[int, ...]:
    """Intervals, operators opened, calls by what pricing takes, and slow calls by direction."""
    operators, free, simple, priced, slow = place.every_operator(), 0, 0, 0, 0
    for totals in operators:
        if totals.bytes_a_flop:
            simple += totals.calls
        elif totals.rule.traffic:
            priced += totals.calls
        else:
            free += totals.calls
        slow += totals.slow_calls
    by_direction = (0, slow) if place.phase == BACKWARD else (slow, 0)
    return place.intervals, len(operators), free, simple, priced, *by_direction


def corrector(paces: list[float], kinds: int) -> Callable[[PhaseTotals], float]:
    """Gives a node's own seconds. They can be below zero, so that errors cancel in its parent."""
    variety = min(max(kinds - _FEW_KINDS, 0) / (_VARIED_KINDS - _FEW_KINDS), 1)
    scale = median(paces) * (1 + (Costs.varied_factor - 1) * variety)
    costs = [cost * scale for cost in Costs.each or ()]
    return lambda place: place.seconds - sum(map(operator.mul, costs, _events(place)))


def pace() -> float:
    """The seconds that a fixed piece of Python takes. A shared machine's speed keeps changing."""

    def run() -> float:
        started = perf_counter()
        for number in range(100):
            isinstance(max(number, 1), float)
        return perf_counter() - started

    return min(run(), run(), run())


class _Layer(Module):
    def __init__(self, body: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.body, self.weight = body, torch.zeros(8, 8, device="cpu", requires_grad=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self, x)


def _priced(layer: Any, x: Tensor) -> Tensor:
    return compat.NN_FUNCTIONS.linear(x, layer.weight)


def _varied(layer: Any, x: Tensor) -> Tensor:
    weight, functional = layer.weight, torch.nn.functional
    y = functional.layer_norm(x, (8,), weight[0]) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1)
    y = functional.conv1d(y.unsqueeze(-1), weight.view(8, 8, 1)).transpose(1, 2)[None]
    y = functional.scaled_dot_product_attention(y, y, y).to(x.dtype).reshape(1, 8)
    return functional.silu(functional.linear(torch.cat([-y[:, 4:], y[:, :4]], dim=-1), weight))


_TRIALS = (  # a layer's body, and whether backward runs
    (lambda layer, x: x, False),
    (lambda layer, x: x.view(8, 1).t().reshape(1, 8), False),
    (lambda layer, x: x[:, :8][:1], False),
    (lambda layer, x: torch.relu(x), False),
    (_priced, False),
    (_priced, True),
)


def calibrate(recorder_for: Callable[[dict[str, Module]], Any]) -> None:
    """Where anyone could notice the small models run, this waits for a later profile."""
    if Costs.each is not None or not _is_unobserved():
        return
    Costs.each = []
    with suppress(Exception), torch.inference_mode(False):  # times are then left as they were read
        trials = [_trial(recorder_for, *trial) for trial in _TRIALS]
        rounds = [[row for trial in trials for row in trial()] for _ in range(_ROUNDS)]
        *events, added = numpy.median(rounds, axis=0).T
        costs = numpy.linalg.lstsq(numpy.transpose(events), added, rcond=None)[0]
        costs, varied = numpy.maximum(costs, 0), _trial(recorder_for, _varied, False, _LAYERS // 4)
        factors = [row[-1] / costs.dot(row[:-1]) for _ in range(_ROUNDS) for row in varied()]
        Costs.varied_factor = float(max(median(factors), 1))
        Costs.each = costs.tolist()


def _trial(
    recorder_for: Callable[..., Any], body: Any, trains: bool, layers: int = _LAYERS
) -> Callable[[], list[Any]]:
    """Gives a profile's first and second run: their events, and the added time at unit pace."""
    model, x = Sequential(*(_Layer(body) for _ in range(layers))), torch.zeros(1, 8, device="cpu")

    @torch.set_grad_enabled(trains)
    def run() -> float:
        started = perf_counter()
        result = model(x)
        if trains:
            result.backward(x.clone())
        return perf_counter() - started

    def measure() -> list[Any]:
        bare, speed, recorder = min(run(), run()), pace(), recorder_for({"": model})
        with recorder:
            (first, opening), (second, both) = [(run(), _all_events(recorder)) for _ in range(2)]
        return [[*opening, (first - bare) / speed], [*(both - opening), (second - bare) / speed]]

    return measure


def _all_events(recorder: Any) -> Any:
    nodes = recorder.recording.forest.nodes()
    return numpy.sum([_events(place) for node in nodes for place in node.totals.values()], axis=0)


def _is_unobserved() -> bool:
    return not (
        Live.recordings
        or has_others_global_hooks()
        or compat.mode_count()
        or compat.function_mode_is_on()
        or compat.transforms_are_on()
        or compat.jit_is_tracing()
        or compat.torch_profiler_is_on()
        or compat.running_node()
        or compat.is_capturing()
        or torch.is_autocast_enabled("cpu")
    )
