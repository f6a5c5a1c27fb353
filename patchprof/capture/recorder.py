"""One profile's life: what it installs when it starts, and takes away however it ends."""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any, Protocol, TypeVar

from torch.nn import Module

from .. import compat
from ..compat import Function
from ..rules.custom import Target, custom_rules
from ..rules.registry import Rule
from . import cover, mps, overhead, threads
from .compiled import source as compiled
from .events import Observer
from .mps import Mps
from .observers.logs import CallLog, SpanLog
from .observers.memory import MemoryTracker
from .observers.padding import PaddingMasks
from .observers.shapes import Shapes
from .recording import Recording
from .sources import (
    autograd_functions,
    backward,
    cuda_graphs,
    dispatch,
    dynamo,
    functions,
    inductor,
    kernels,
    methods,
    modules,
    optimizers,
    workarounds,
)
from .sources import eager as eagerly
from .stack import Stack
from .swap import Process
from .threads import Live
from .tree import Forest, Node
from .weights import WeightReader

_Result = TypeVar("_Result")
_COUNTING: tuple["Source", ...] = (
    *(dynamo, dispatch, functions, workarounds, methods, kernels, autograd_functions, cuda_graphs),
    *(inductor, backward, optimizers, modules),
)


class Source(Protocol):
    """One way of seeing work, which is usually a Python module of `sources`."""

    def install(self, recording: Recording, undo: ExitStack) -> None: ...


class Session:
    """Installs some sources for a recording. Once it has stopped, nothing of them is left."""

    running: tuple["Session", ...] = ()

    def __init__(self, recording: Recording, sources: Collection[Source]) -> None:
        self.recording, self._sources, self._undo = recording, sources, ExitStack()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            with Process.lock, cover.lifted():
                self._install()
        except BaseException:
            self.stop()
            raise

    def _install(self) -> None:
        recording = self.recording
        recording.home = recording.local.stack = Stack(recording, is_guest=False)
        recording.is_live = True
        Live.recordings += (recording,)
        Session.running += (self,)
        for source in self._sources:
            source.install(recording, self._undo)
        threads.notify(recording.home, "started", recording, self._undo)
        threads.unobserved(_follow_likely_devices, recording)
        threads.attach(recording.home)
        modules.enter_running_modules(recording)

    def stop(self) -> None:
        recording = self.recording
        with Process.lock, cover.lifted():
            if not recording.is_live:
                return
            recording.is_live = False
            Live.recordings = tuple(other for other in Live.recordings if other is not recording)
            Session.running = tuple(other for other in Session.running if other is not self)
            try:
                if stack := recording.local.stack:
                    stack.pop_finished_frames()
                for timeline in recording.clock.timelines:
                    timeline.stop()
            finally:
                for stack in list(recording.attached):
                    threads.detach(stack)
                    stack.forget_entries()
                recording.unwritten.clear()
                self._undo.close()


def _follow_likely_devices(recording: Recording) -> None:
    """Any other device is followed from its first operator, whose own time is then missed."""
    if Mps.look_in(recording.weights()):
        recording.clock.follow(mps.DEVICE)
    if compat.accelerators_in_use() and not _is_on_cpu(recording):
        recording.follow_devices_in_use()


def _is_on_cpu(recording: Recording) -> bool:
    """Whether the models have weights, and none that an accelerator holds."""
    weights = [weight.is_cpu or compat.is_weightless(weight) for weight in recording.weights()]
    return bool(weights) and all(weights)


class Recorder(Session):
    """A session that counts, with the observers that its options ask for."""

    def __init__(
        self,
        models: dict[str, Module],
        *,
        ignored: Collection[type] = (),
        rules: Mapping[Any, Function] | None = None,
        calls: bool | int = False,
        trace: bool | int = False,
        memory: bool = False,
        shapes: bool = False,
        every_thread: bool = False,
        observers: Collection[Observer] = (),
        eager: bool = True,
    ) -> None:
        observers, origin = list(observers), perf_counter()
        observers += [CallLog("calls", calls)] if calls else []
        observers += [SpanLog("trace", trace, origin)] if trace else []
        observers += [Shapes()] if shapes or memory else []
        observers += [MemoryTracker(origin if trace else None)] if memory else []
        trackers = [one for one in observers if isinstance(one, MemoryTracker)]
        observers += [PaddingMasks()] if trackers else []
        self.weights = WeightReader([*trackers])
        forest, targets = Forest(models, ignored), self._rules(rules)
        recording = Recording(forest, targets, [*observers, self.weights], every_thread)
        super().__init__(recording, (eagerly if eager else compiled, *_COUNTING))
        # A recording is full of reference cycles, so only the collector frees it. What is the
        # user's must not wait for that, and is held only as long as this recorder.
        self._models = models
        weakref.finalize(self, recording.release).atexit = False

    _rules = staticmethod(custom_rules)

    @property
    def is_live(self) -> bool:
        return self.recording.is_live

    def start(self) -> None:
        calibrate()
        super().start()

    def nodes_of(self, module: Module) -> list[Node]:
        """A module's places in the named models' trees."""
        forest = self.recording.forest
        node = forest.find(module) or forest.passed_over.get(id(compat.identity(module)))
        if node is None or node.root not in forest.named:
            return []
        return list(dict.fromkeys([node, *(node.twins or {}).values()]))

    def unwatched(self, function: Callable[..., _Result], *args: object) -> _Result:
        """Call a function whose work and time are no part of the profile."""
        home = self.recording.home
        home.timeline.stop()
        try:
            return methods.run_muted([home], function, args, {})
        finally:
            home.timeline.start()

    @contextmanager
    def calling(self, model: Module) -> Iterator[None]:
        """No hook marks the start and end of a method such as ``generate``."""
        modules.enter(self.recording, model, None, None)
        yield
        self.recording.home.pop_through(model)


class _Rehearsal(Recorder):
    """A recorder for our own small models, which a user's formulas must not be called for."""

    @staticmethod
    def _rules(formulas: object) -> dict[Target, Rule]:
        return {}


def is_profiling() -> bool:
    return bool(Session.running)


def calibrate() -> None:
    overhead.calibrate(_Rehearsal)


def _stop_in_child() -> None:
    """A forked worker's counts could never be read, so it runs unprofiled."""
    Process.lock = threading.RLock()
    for session in Session.running:
        session.recording.clock.forget()  # a child must not touch its parent's GPU
        for stack in session.recording.attached:
            stack.forget_entries()
        session.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
