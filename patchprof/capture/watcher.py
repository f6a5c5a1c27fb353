"""The costly extras of a profile, which exist only when asked for: calls, spans and memory."""

import functools
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..results.records import BACKWARD, RECOMPUTE
from ..rules.tensors import tensors_in
from .clock import overhead
from .internals import next_sequence_number
from .logs import CappedLog, dtype_name, shapes_in
from .memory import MemoryTracker
from .threads import local
from .tree import Slot

if TYPE_CHECKING:
    from .stack import Stack


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    """Neither seen by the user's program, nor able to break it."""

    @functools.wraps(method)
    def guarded(self: "Watcher", *args: Any) -> None:
        try:
            overhead.measure(local.state.unobserved, method, self, *args)
        except Exception as error:
            self.fault = self.fault or f"{type(error).__name__}: {error}".splitlines()[0][:200]

    return guarded


class Watcher:
    def __init__(self, calls: CappedLog, spans: CappedLog, memory: bool) -> None:
        self.calls, self.spans = calls, spans
        self.memory = MemoryTracker() if memory else None
        self.fault = ""
        self._origin = perf_counter()

    def notes(self) -> list[str]:
        fault = [f"shapes or memory may be incomplete: {self.fault}"] if self.fault else []
        return self.calls.notes() + self.spans.notes() + fault

    def entry(self, stack: "Stack") -> None:
        stack.started.append((perf_counter(), stack.flops))

    def exit(self, stack: "Stack") -> None:
        if not stack.started:  # Ctrl-C came between this and the pop
            return
        start, flops = stack.started.pop()
        slot = stack.outside.slot(BACKWARD) if stack.token is BACKWARD else stack.slot
        if slot and self.spans.has_room():
            times = start - self._origin, perf_counter() - start
            thread = threading.current_thread().name
            self.spans.entries.append((slot.node, slot.phase, thread, *times, stack.flops - flops))

    @_harmless
    def call(
        self, stack: "Stack", slot: Slot, name: str, inputs: Any, result: Any, *counts: int
    ) -> None:
        flops, macs = counts
        stack.flops += flops
        if self.calls.has_room():
            shapes = shapes_in(inputs), shapes_in(result)
            dtype = dtype_name(next(tensors_in((result, inputs)), None))
            self.calls.entries.append((slot.node, slot.phase, name, *shapes, dtype, macs, flops))

    @_harmless
    def kernel(self, args: Any, kwargs: Any, result: Any) -> None:
        if self.memory:
            self.memory.see_kernel((args, kwargs), result)

    @_harmless
    def result(self, stack: "Stack", result: Any) -> None:
        if self.memory and stack.slot and stack.slot.phase != RECOMPUTE:
            stack.note(stack.slot.node, next_sequence_number())
            self.memory.see_module_result(stack.slot.node, result)
            self.memory.see_graph(result, stack.owner_of)

    @_harmless
    def backward(self, stack: "Stack", outputs: Any) -> None:
        if self.memory and not any(token is BACKWARD for token, _, _ in stack.entries):
            self.memory.see_graph(outputs, stack.owner_of)

    @_harmless
    def optimizer(self, optimizer: Any) -> None:
        if self.memory:
            self.memory.see_optimizer(optimizer)

    @_harmless
    def weights(self, weights: Iterator[Tensor]) -> None:
        if self.memory:
            self.memory.see_weights(weights)
