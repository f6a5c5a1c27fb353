"""Measuring, once in a process, what a module call and an operator cost under a profile here."""

from collections.abc import Callable
from contextlib import suppress
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Sequential

from . import hooks, internals
from .clock import overhead
from .threads import Process

_PAIRS, _ROUNDS, _WARM_UP = 100, 9, 1


class _Product(Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(8, 8))
        self.register_buffer("bias", torch.zeros(8))

    def forward(self, x: Tensor) -> Tensor:
        return internals.NN_FUNCTIONS.linear(x, self.weight, self.bias)


class _Activation(Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.relu(x)


def calibrate(recorder_for: Callable[[dict[str, Module]], Any]) -> None:
    """Scale the overhead's charges to what a profile really adds to a small model of our own.

    Where anyone could notice that model run, this waits for a later profile.
    """
    if overhead.is_calibrated or not _is_unobserved():
        return
    overhead.is_calibrated = True
    with suppress(Exception), torch.no_grad():  # the usual scale is near enough
        model = Sequential(*(kind() for _ in range(_PAIRS) for kind in (_Product, _Activation)))
        x = torch.zeros(1, 8)
        overhead.rescale(median(_shortfall(recorder_for, model, x) for _ in range(_ROUNDS)))


def _is_unobserved() -> bool:
    return not (
        Process.recorders
        or hooks.has_others_global_hooks()
        or internals.mode_count()
        or internals.function_mode_is_on()
        or internals.transforms_are_on()
        or internals.jit_is_tracing()
        or internals.torch_profiler_is_on()
        or internals.running_node()
    )


def _shortfall(recorder_for: Callable[..., Any], model: Module, x: Tensor) -> float:
    """The time that a profile adds, over the time that it charges."""
    bare, recorder = _warm_run(model, x)[0], recorder_for({"": model})
    recorder.start()
    try:
        profiled, charged = _warm_run(model, x)
    finally:
        recorder.stop()
    return (profiled - bare) / charged


def _warm_run(model: Module, x: Tensor) -> tuple[float, float]:
    """Its seconds, and those charged during it."""
    for _ in range(_WARM_UP):
        model(x)
    before, started = overhead.seconds, perf_counter()
    model(x)
    return perf_counter() - started, overhead.seconds - before
