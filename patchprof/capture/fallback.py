"""The dispatch mode that sees whatever goes around the patches."""

import functools
import sys
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.overrides import has_torch_function

from ..results.records import BACKWARD
from ..rules.lookup import NO_RULE, builtin_rule, operator_name
from ..rules.tensors import has_values, tensors_in
from . import callers, internals
from .clock import FALLBACK_UNITS, overhead
from .internals import mode_count
from .threads import Process, ThreadState, local

if TYPE_CHECKING:
    from .stack import Stack

# These only run the functions that they are given, so it is those that are counted.
_CONTROL_FLOW = frozenset(
    f"higher_order::{name}"
    for name in (
        *("cond", "while_loop", "while_loop_stack_output", "map_impl", "scan", "associative_scan"),
        *("invoke_subgraph", "hints_wrapper", "strict_mode", "switch"),
    )
)


class _Route(NamedTuple):
    operator: Any
    name: str
    kernel: Any
    decompose: Any  # under inference mode, an operator that is only its parts arrives whole


_routes: dict[int, _Route] = {}  # by id, since operators hash in Python


def _route(operator: Any) -> _Route:
    spelling, kernel = internals.qualified_name(operator), internals.kernel_of(operator)
    if spelling.startswith("aten::_foreach_") and spelling.endswith("_"):
        kernel = functools.partial(_marking_as_changed, kernel)
    name = operator_name(spelling)
    decompose = internals.decomposer(operator) if builtin_rule(name) is NO_RULE else None
    route = _routes[id(operator)] = _Route(operator, name, kernel, decompose)
    return route


def _marking_as_changed(kernel: Any, tensors: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Under a mode these kernels leave versions alone, which blinds autograd to the change."""
    result = kernel(tensors, *args, **kwargs)
    torch.autograd.graph.increment_version(tensors)
    return result


class Fallback(internals.OwnMode):
    def __init__(self, owner: ThreadState) -> None:
        super().__init__()
        self.owner = owner

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo skips every frame under a mode that says no."""
        return bool(local.state.needs_dynamo)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Such a subclass does its work on the tensors inside it, and those calls come back here.
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        thread = local.state
        # torch carries the mode to threads that it runs itself, such as a GPU's backward thread.
        stacks = thread.stacks or self.owner.stacks
        _, name, kernel, decompose = _routes.get(id(operator)) or _route(operator)
        if thread.busy or not stacks or (mode_count() and internals.is_building_a_graph()):
            result = _run(kernel, args, kwargs)
            if not stacks:
                kwargs[_Farewell] = _Farewell()
            return result
        if name in _CONTROL_FLOW:
            return kernel(*(self._watching(a) if callable(a) else a for a in args), **kwargs)
        if decompose and not _is_special(name, args, stacks):
            return _run(self._watching(decompose), args, kwargs)
        try:
            thread.busy = True
            if has_torch_function(args):  # which has had its turn, above the dispatcher
                with internals.without_torch_function():
                    return _run_and_report(thread, stacks, name, kernel, args, kwargs)
            return _run_and_report(thread, stacks, name, kernel, args, kwargs)
        finally:
            thread.busy = False

    def _watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """torch takes a mode off the stack while it handles a call. This puts it back."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                _rearrange(add=self)
                return function(*args, **kwargs)
            finally:
                _rearrange(add=None)

        return watched


def _run(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not has_torch_function(args):
        return kernel(*args, **kwargs)
    with internals.without_torch_function():  # it has had its turn, above the dispatcher
        return kernel(*args, **kwargs)


def _run_and_report(
    thread: ThreadState,
    stacks: tuple["Stack", ...],
    name: str,
    kernel: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    # In backward, only the operator itself shows whose turn it is, so the clocks change here.
    caller = sys._getframe(1).f_back
    by_engine = caller is None or caller.f_code is _ENGINE_CODE
    slots = [s.locate(True, by_engine) if s.token is BACKWARD else None for s in stacks]
    result = kernel(*args, **kwargs)
    charged, started = overhead.seconds, perf_counter()
    if mode_count() and _is_rehearsal(result):
        return result
    for stack, slot in zip(stacks, slots, strict=True):
        if stack.watcher:
            stack.watcher.kernel(args, kwargs, result)
        if thread.held is None:
            stack.record(name, args, kwargs, result, -1, slot)
    if thread.held is not None:
        thread.held.append((name, args, kwargs, result))
    overhead.seconds = charged + perf_counter() - started + FALLBACK_UNITS * overhead.unit
    return result


def count_as_run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """For a mode of ours that works out a call's result by itself."""
    thread = local.state
    if thread.stacks and not thread.busy:
        name = (_routes.get(id(operator)) or _route(operator)).name
        thread.unobserved(
            _run_and_report, thread, thread.stacks, name, lambda *_, **__: result, args, kwargs
        )


def _is_special(name: str, args: tuple[Any, ...], stacks: tuple["Stack", ...]) -> bool:
    """Whether an operator must stay whole: it has a kernel or a user's rule for this case."""
    is_repriced = any(name in stack.recorder.rules for stack in stacks)
    return is_repriced or any(tensor.is_nested for tensor in tensors_in(args))


def _is_rehearsal(result: Any) -> bool:
    if all(map(has_values, tensors_in(result))):
        return False
    return any(map(internals.is_sharding_rehearsal, callers.frames()))


class _Farewell:
    """Takes the fallback off this thread when it is freed.

    A stop cannot reach another thread's modes, and torch puts a mode back after its handler
    returns. The handler's keyword arguments are freed only after that, so this travels in them.
    """

    def __del__(self) -> None:
        retire()


def _rearrange(add: Fallback | None) -> None:
    """Remove any fallback, and put `add` beneath the user's modes, so that they see no change."""
    modes = [internals.pop_mode(None) for _ in range(mode_count())]
    for mode in (add, *(mode for mode in reversed(modes) if not isinstance(mode, Fallback))):
        if mode is not None:
            internals.push_mode(mode)


def _present() -> Fallback | None:
    modes = map(internals.mode_at, range(mode_count()))
    return next((mode for mode in modes if isinstance(mode, Fallback)), None)


def install() -> None:
    """Put the fallback on this thread, if a recorder is watching it."""
    thread = local.state
    if thread.stacks and not thread.busy and _present() is None:
        thread.fallback = thread.fallback or Fallback(thread)
        _rearrange(add=thread.fallback)
        # When a backward pass ends, the engine restores the modes that it began with.
        thread.may_lose_fallback = internals.running_node() is not None


def retire() -> None:
    """Take the fallback off this thread, if no recorder is watching it."""
    present = _present()
    if present is not None and not (local.state.stacks or present.owner.stacks):
        _rearrange(add=None)


def attach(stack: "Stack") -> None:
    thread = stack.thread
    with Process.lock:
        if stack.recorder.is_live and stack not in thread.stacks:
            thread.update((*thread.stacks, stack))
            stack.recorder.attached.add(stack)
    install()


def detach(stack: "Stack") -> None:
    thread = stack.thread
    with Process.lock:
        if stack in thread.stacks:
            others = tuple(other for other in thread.stacks if other is not stack)
            thread.update(others)
            stack.recorder.attached.discard(stack)
    retire()


def watch_backward(run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a backward pass as an entry on the stack of each recorder that it concerns."""
    thread = local.state
    recorders = () if thread.busy or torch.compiler.is_compiling() else Process.recorders
    stacks = [stack for recorder in recorders if (stack := recorder.stack_for_backward(outputs))]
    if not stacks:
        return run(outputs, *args, **kwargs)
    caller, was_in_backward = sys._getframe(1), thread.in_backward
    depths = [stack.recorder.begin_backward(stack, outputs, caller) for stack in stacks]
    try:
        thread.in_backward = True
        thread.update()
        return run(outputs, *args, **kwargs)
    finally:
        thread.in_backward = was_in_backward
        thread.update()
        for stack, depth in zip(stacks, depths, strict=True):
            while len(stack.entries) > depth:
                stack.pop()
        retire()  # the engine restores the modes that it began with, even after a stop


BACKWARD_CODE = watch_backward.__code__
_ENGINE_CODE = getattr(*internals.RUN_BACKWARD).__code__
