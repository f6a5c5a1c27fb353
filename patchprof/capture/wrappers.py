"""What stands in for a torch builtin while it is patched: it runs the original, then prices it."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from time import perf_counter
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..rules.lookup import builtin_rule
from . import internals
from .clock import WRAPPER_SCALE, charge
from .internals import (
    function_mode_is_on,
    jit_is_tracing,
    mode_at,
    mode_count,
    saved_tensor_hooks,
    transforms_are_on,
)
from .threads import Process, ThreadState, local

_PLAIN = frozenset(
    {Tensor, torch.nn.Parameter, int, float, bool, str, type(None)}
    | {torch.dtype, torch.device, torch.memory_format, torch.Size}
)


class Wrapper(functools.partial):  # type: ignore[type-arg]
    """Passes for its original in tables, pickles and TorchScript, where a closure would not."""

    __wrapped__: Any

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        return next, (iter([self.__wrapped__]),)  # loads as the original, without patchprof

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__wrapped__

    def __prepare_scriptable__(self) -> Any:
        return self.__wrapped__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self  # a builtin function does not bind


class MethodWrapper(Wrapper):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


@functools.cache
def wrap(original: Any, name: str) -> Wrapper:
    def call(*args: Any, **kwargs: Any) -> Any:
        thread = local.state
        if (
            thread.busy
            or thread.careful
            or mode_count() != 1
            or mode_at(0) is not thread.fallback
            or function_mode_is_on()
            or transforms_are_on()
            or jit_is_tracing()
            or saved_tensor_hooks(False)
            or not (all_plain(map(type, args)) or _is_plain(args))
            or (kwargs and not (_is_plain(kwargs.values()) and accepts(args, kwargs)))
            or not thread.stacks
        ):
            return _call_with_care(wrapper, name, thread, args, kwargs)
        try:
            thread.busy = True
            thread.blind()
            result = original(*args, **kwargs)
            started = perf_counter()
            if result is not NotImplemented:
                for stack in thread.stacks:
                    stack.record(name, args, kwargs, result)
        finally:
            thread.busy = False
            thread.unblind(None, None, None)
        charge(started, WRAPPER_SCALE)
        return result

    all_plain, accepts = _PLAIN.issuperset, builtin_rule(name).accepts
    wrapper = (MethodWrapper if hasattr(original, "__get__") else Wrapper)(call)
    functools.update_wrapper(wrapper, original)
    if hasattr(original, "__objclass__"):
        wrapper.__objclass__ = original.__objclass__  # type: ignore[attr-defined]
    return wrapper


def _is_plain(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            continue
        if isinstance(value, tuple | list):
            if not (_PLAIN.issuperset(map(type, value)) or _is_plain(value)):
                return False
        elif internals.intercepts_calls(kind):
            return False
    return True


def _call_with_care(
    wrapper: Wrapper, name: str, thread: ThreadState, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Every call but the plain one. Most are left to the fallback, which sees what really runs."""
    original = wrapper.__wrapped__
    if thread.busy or not Process.recorders:
        return original(*args, **kwargs)
    if function_mode_is_on() or not _is_plain((*args, *kwargs.values())):
        return _offer_to_overriders(wrapper, args, kwargs)
    modes = mode_count()
    if modes > 1 or (modes and mode_at(0) is not thread.fallback):
        return original(*args, **kwargs)
    if transforms_are_on() or jit_is_tracing():
        return original(*args, **kwargs)
    if modes and not builtin_rule(name).accepts(args, kwargs):
        return original(*args, **kwargs)
    stacks = thread.stacks or [r.stack() for r in Process.recorders if r.methods.find()]
    return _run_and_record(original, name, thread, stacks, args, kwargs)


def _run_and_record(
    original: Callable[..., Any],
    name: str,
    thread: ThreadState,
    stacks: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run with the fallback on, but holding back the kernels that it sees.

    Memory tracking needs those kernels, and saved-tensor hooks need the dispatcher as it was.
    Checkpointing cuts its recomputation short by raising, and then they are the work that was done.
    """
    if not stacks:
        return original(*args, **kwargs)
    kernels: deque[Any] = deque(maxlen=0 if internals.running_node() is None else None)
    outer = thread.held
    try:
        thread.held, thread.busy = kernels, not mode_count()
        result = original(*args, **kwargs)
        kernels = deque([] if result is NotImplemented else [(name, args, kwargs, result)])
        return result
    finally:
        thread.held, thread.busy = outer, False
        started = perf_counter()
        with thread.unobserved():
            for kernel in kernels:
                for stack in stacks:
                    stack.record(*kernel)
        charge(started, WRAPPER_SCALE)


def _offer_to_overriders(wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Keep ``func is torch.matmul`` true inside ``__torch_function__``.

    torch finds `func` by name. For its top-level functions it looks where no patch can reach.
    """
    original = wrapper.__wrapped__
    values = (*args, *kwargs.values())
    flat = [x for value in values for x in (value if isinstance(value, tuple | list) else (value,))]
    overriders = [x for x in flat if type(x) is not Tensor and hasattr(x, "__torch_function__")]
    is_traced = any(isinstance(x, torch.fx.Proxy) for x in overriders)
    if is_traced and not isinstance(wrapper, MethodWrapper):  # a graph keeps the function it gets
        return handle_torch_function(original, overriders, *args, **kwargs)
    if (
        getattr(internals.TORCH_FUNCTIONS, original.__name__, None) is not original
        or internals.skips_torch_function()
        or not (function_mode_is_on() or has_torch_function(overriders))
    ):
        return original(*args, **kwargs)
    return handle_torch_function(wrapper, overriders, *args, **kwargs)
