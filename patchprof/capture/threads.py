"""What the wrappers and the fallback need to know about the thread that they are on."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from . import internals

if TYPE_CHECKING:
    from .recorder import Recorder
    from .stack import Stack

_Result = TypeVar("_Result")


class ThreadState:
    __slots__ = (
        "stacks",
        "direct",
        "fallback",
        "busy",
        "in_backward",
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
        self.in_backward = False
        self.held: Any = None  # where the fallback puts kernels while a wrapper prices the call
        self.needs_dynamo = 0

    def update(self, stacks: tuple["Stack", ...] | None = None) -> None:
        with Process.lock:
            self.stacks = self.stacks if stacks is None else stacks
            needs_kernels = self.in_backward or any(stack.recorder.memory for stack in self.stacks)
            self.direct = () if needs_kernels else self.stacks

    def unobserved(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Make the profiler's own calls to torch, which no mode or wrapper should see.

        Ctrl-C can come inside a context manager that is written in Python. It would then clean up
        late, and put back a state that torch has since left, such as one with autograd off.
        """
        was_busy, tracer = self.busy, internals.tracing_state()
        try:
            self.busy, self.direct = True, ()
            if tracer:
                internals.set_tracing_state(None)
            with internals.without_torch_function(), internals.mode_blinder():
                return function(*args)
        finally:
            self.busy = was_busy
            if tracer:
                internals.set_tracing_state(tracer)
            self.update()


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


class Process:
    lock = threading.RLock()  # reentrant, since a dropped profiler stops inside the collector
    recorders: tuple["Recorder", ...] = ()


local = _Local()
