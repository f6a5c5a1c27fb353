"""One profile's life: what it installs when it starts, and takes away however it ends."""

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..results.records import BACKWARD
from ..rules.custom import Method, custom_rules
from ..rules.free import BOOKKEEPING
from ..rules.libraries import library_rules
from ..rules.lookup import NO_RULE, builtin_rule
from ..rules.registry import Rule
from ..rules.tensors import has_values, tensors_in
from . import (
    callers,
    compiling,
    fallback,
    hooks,
    internals,
    opaque,
    optimizers,
    patching,
    sensitive,
)
from .backward import holds_notes
from .calibration import calibrate
from .clock import clock_for, overhead
from .logs import CappedLog, dtype_name
from .stack import Stack
from .threads import Process, local
from .tree import Cell, Forest, Node, Slot
from .watcher import Watcher
from .weights import WeightReader


class _Stacks(threading.local):
    stack: Any = None


class Recorder:
    def __init__(
        self,
        models: dict[str, Module],
        *,
        ignored: Collection[type] = (),
        rules: Mapping[Any, Callable[..., Any]] | None = None,
        calls: bool | int = False,
        trace: bool | int = False,
        memory: bool = False,
        every_thread: bool = False,
    ) -> None:
        self.every_thread = every_thread  # or else other threads count only in known modules
        self._targets = library_rules() | custom_rules(rules)
        self.rules: dict[str, Rule] = {
            target.name if isinstance(target, Method) else target: rule
            for target, rule in self._targets.items()
        }
        self.models = models  # the trees hold their modules weakly
        self.forest = Forest(models, ignored)
        self.methods = callers.MethodFinder(self.forest)
        logs = CappedLog("calls", calls), CappedLog("trace", trace)
        self.watcher = Watcher(*logs, memory) if calls or trace or memory else None
        self.memory = self.watcher.memory if self.watcher else None
        self.weights = WeightReader(self.memory)
        devices = (weight.device for weight in _weights_of(models.values()))
        self.clock = clock_for(local.state.unobserved(lambda: next(devices, None)))
        self.whole = Slot(self.forest.outside, "", None)  # times the profile from start to stop
        self.devices: set[torch.device] = set()
        self.is_weightless = False
        self.reasons: dict[str, str] = {}  # by operator: why it went uncounted
        self.notes: set[str] = set()
        self.key = object()  # for this recorder's labels in an autograd graph
        self.is_live = self.has_guests = False
        self.attached: set[Stack] = set()
        self.local = _Stacks()
        self.home: Any = None  # the stack of the thread that started it
        self._lazy: list[Module] = []
        self._holders: dict[int, Node] = {}
        self.hooks = hooks.Hooks(self)
        self._undo = ExitStack()

    def start(self) -> None:
        calibrate(Recorder)
        try:
            with Process.lock:
                self._install()
        except BaseException:
            self.stop()
            raise

    def _install(self) -> None:
        on_stop = self._undo.callback
        self.is_live = True
        Process.recorders += (self,)
        # Compiling comes first: it imports Dynamo, whose tables must hold the originals.
        swaps: list[Any] = [compiling.EAGER, compiling.EXCEPTIONS]
        swaps += [patching.FUNCTIONS, patching.METHODS, hooks.SHARED, optimizers.HOOKS]
        swaps += [sensitive.KERNELS, sensitive.CONSTRUCTOR, patching.PICKLING]
        for target in self._targets:
            swaps.append(
                opaque.swap_for(target) if isinstance(target, Method) else patching.swap_for(target)
            )
        for swap in swaps:
            on_stop(swap.disable)
            swap.enable()
        on_stop(self.hooks.remove)
        self.hooks.register()
        self.home = self.local.stack = Stack(self, is_guest=False)
        self._see_weights(self.models.values())
        fallback.attach(self.home)
        self.whole.active, self.whole.since = 1, self.clock.now()
        hooks.enter_running_modules(self.home)

    def stop(self) -> None:
        with Process.lock:
            if not self.is_live:
                return
            self.is_live = False
            Process.recorders = tuple(other for other in Process.recorders if other is not self)
            try:
                self._stop_clocks()
            finally:
                for stack in list(self.attached):
                    fallback.detach(stack)
                self._undo.close()
                self.local, self.home = _Stacks(), None  # the stacks hold frames, and so tensors
                if self.memory:
                    self.memory.close()

    def _stop_clocks(self) -> None:
        if self.local.stack:
            self.local.stack.heal()
        now = self.clock.now()
        running = [self.whole] if self.whole.active else []
        for stack in list(self.attached):
            slot = stack.slot
            while slot and slot not in running:
                running.append(slot)
                slot = slot.parent
        for slot in running:
            self.clock.add(slot, slot.since, now)
            slot.since, slot.active = now, slot.active + 1  # a thread that is still there adds none
        self.whole.active = 0

    def stack(self) -> Stack:
        """This thread's stack."""
        if self.local.stack is None:
            self.local.stack, self.has_guests = Stack(self, is_guest=True), True
        return self.local.stack

    def adopt(self, module: Module) -> Node | None:
        """The node for a module that runs outside every tree."""
        model = callers.outermost_holder(module)
        if self.forest.find(model) is None and (root := self.forest.adopt(model)):
            self._see_weights([model])
            if any(map(is_lazy, model.parameters())):  # it has no sizes to read yet
                self._lazy.append(model)
            # It may be gone by the time the profile is read.
            local.state.unobserved(self.weights.read, root.descendants())
        return self.forest.find(module)

    def open_cell(self, slot: Slot, name: str, inputs: Any, result: Any) -> Cell:
        started = perf_counter()
        output = result if isinstance(result, Tensor) else next(tensors_in(result), None)
        rule = self.rules.get(name) or builtin_rule(name)
        if rule is NO_RULE and output is None and next(tensors_in(inputs), None) is None:
            rule = BOOKKEEPING  # such as a library's query of its own version
        if output is not None and rule.price:
            self.devices.add(output.device)
            self.is_weightless |= not has_values(output)
        cell = slot.cells.setdefault(name, Cell(rule, dtype_name(output)))
        overhead.seconds += perf_counter() - started + overhead.unit
        return cell

    def stack_for_backward(self, outputs: Any) -> Stack | None:
        """Another thread's backward pass is watched only if it goes through what we watched."""
        stack = self.local.stack
        if stack and (stack.entries or not stack.is_guest):
            return stack
        return self.stack() if holds_notes(outputs, self.key) else None

    def begin_backward(self, stack: Stack, outputs: Any, caller: FrameType) -> int:
        """Returns the depth to which the stack goes back when the pass is over."""
        stack.heal()
        depth = len(stack.entries)
        stack.push(BACKWARD, caller, None)
        self._holders = {}
        if self.watcher:
            self.watcher.backward(stack, outputs)
        if stack.is_guest:
            stack.ledger.label(outputs, ())
        stack.ledger.close_page(outputs)
        return depth

    def holder_of(self, parameter: Tensor) -> Node | None:
        if not self._holders:
            self._holders = {
                id(weight): node
                for node in reversed(list(self.forest.index.values()))
                if (module := node.module()) is not None
                for _, weight in internals.parameters(module).items()
            }
        return self._holders.get(id(parameter))

    def _see_weights(self, models: Collection[Module]) -> None:
        if self.watcher:
            self.watcher.weights(_weights_of(models))


def _weights_of(models: Collection[Module]) -> Iterator[Tensor]:
    return chain.from_iterable(chain(model.parameters(), model.buffers()) for model in models)


def _stop_in_child() -> None:
    """A forked worker's counts could never be read, so it runs unprofiled."""
    Process.lock = threading.RLock()
    for recorder in Process.recorders:
        recorder.clock = clock_for(torch.device("cpu"))  # a child must not touch its parent's GPU
        recorder.whole.active = 0
        for stack in recorder.attached:
            stack.slot = stack.frame = None
        recorder.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
