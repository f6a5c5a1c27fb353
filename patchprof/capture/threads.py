"""What the wrappers and the fallback need to know about the thread that they are on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from . import internals

if TYPE_CHECKING:
    from .recorder import Recorder
    from .stack import Stack


class ThreadState:
    __slots__ = ("stacks", "fallback", "busy", "careful", "held", "blind", "unblind")

    def __init__(self) -> None:
        self.stacks: tuple[Stack, ...] = ()  # one for each recorder that is watching this thread
        self.fallback: Any = None
        self.busy = False  # inside an operator, whose own calls to torch are not more work
        self.careful = 0  # reasons to leave the fallback on under the wrappers
        self.held: Any = None  # where the fallback then puts kernels, in place of counting them
        blinder = internals.mode_blinder()
        self.blind, self.unblind = blinder.__enter__, blinder.__exit__

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """For the profiler's own calls to torch, which no mode or wrapper should see."""
        was_busy = self.busy
        try:
            self.busy = True
            with internals.without_torch_function(), internals.mode_blinder():
                yield
        finally:
            self.busy = was_busy


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


class Process:
    lock = threading.RLock()  # reentrant, since a dropped profiler stops inside the collector
    recorders: tuple["Recorder", ...] = ()


local = _Local()
