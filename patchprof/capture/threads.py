"""What the wrappers and the fallback need to know about the thread that they are on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from . import internals

if TYPE_CHECKING:
    from .recorder import Recorder
    from .stack import Stack


class ThreadState:
    __slots__ = (
        "stacks",
        "direct",
        "fallback",
        "busy",
        "careful",
        "held",
        "needs_dynamo",
        "may_lose_fallback",
    )

    def __init__(self) -> None:
        self.stacks: tuple[Stack, ...] = ()  # one for each recorder that is watching this thread
        self.direct: tuple[Stack, ...] = ()  # the same, while wrappers may take the short way
        self.fallback: Any = None
        self.may_lose_fallback = False
        self.busy = False  # inside a kernel, whose own calls to torch are not more work
        self.careful = 0  # reasons to leave the fallback on under the wrappers
        self.held: Any = None  # where the fallback then puts kernels, in place of counting them
        self.needs_dynamo = 0

    def update(self, stacks: tuple["Stack", ...] | None = None, careful: int = 0) -> None:
        with Process.lock:
            self.stacks = self.stacks if stacks is None else stacks
            self.careful += careful
            self.direct = () if self.careful else self.stacks

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """For the profiler's own calls to torch, which no mode or wrapper should see."""
        was_busy = self.busy
        try:
            self.busy, self.direct = True, ()
            tracer = internals.without_tracer() if internals.jit_is_tracing() else nullcontext()
            with internals.without_torch_function(), internals.mode_blinder(), tracer:
                yield
        finally:
            self.busy = was_busy
            self.update()


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


class Process:
    lock = threading.RLock()  # reentrant, since a dropped profiler stops inside the collector
    recorders: tuple["Recorder", ...] = ()


local = _Local()
