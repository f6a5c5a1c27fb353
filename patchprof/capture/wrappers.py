"""What stands in for a torch builtin while it is patched: it runs the original, then prices it."""

import functools
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import handle_torch_function, has_torch_function

from ..rules.lookup import builtin_rule
from . import internals
from .clock import ELABORATE_UNITS, FREE_UNITS, PRICED_UNITS, overhead
from .fallback import Fallback, install
from .internals import (
    DUAL_LEVEL,
    forward_ad,
    function_mode_is_on,
    jit_is_tracing,
    mode_at,
    mode_count,
    pop_mode,
    push_mode,
    transforms_are_on,
)
from .threads import Process, local

_SCALARS = frozenset(
    {int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format, torch.Size}
)


class Wrapper(functools.partial):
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


@functools.cache
def wrap(original: Any, name: str) -> Any:
    """The stand-in for a builtin. `call` runs for nearly every operator, so it is kept flat."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # a module that was built during a profile may hold a wrapper
            return original(*args, **kwargs)
        if (
            mode_count() != 1
            or function_mode_is_on()
            or transforms_are_on()
            or jit_is_tracing()
            or forward_ad[DUAL_LEVEL] >= 0
        ):
            return _call_with_care(wrapper, name, args, kwargs)
        read = 0
        try:
            for arg in args:
                kind = type(arg)
                if kind is Tensor or kind is Parameter:
                    read += arg.nbytes
                elif kind not in _SCALARS:
                    read += _plain_size(arg)
            if kwargs:
                if not all_scalars(map(type, kwargs.values())):
                    read += _plain_size(list(kwargs.values()))
                if len(args) < len(rule.required) and not rule.accepts(args, kwargs):
                    raise _NotPlain
        except RuntimeError:  # a sparse tensor has no size in bytes either
            read = -1
        try:
            mode = pop_mode(None)
        except BaseException:  # Ctrl-C came between the pop and the assignment
            install()
            raise
        try:
            if read >= 0 and type(mode) is Fallback and (stacks := mode.owner.direct):
                result = original(*args, **kwargs) if kwargs else original(*args)
                if result is not NotImplemented:
                    for stack in stacks:
                        stack.record(name, args, kwargs, result, read)
                overhead.seconds += units * overhead.unit
                return result
        finally:
            push_mode(mode)
        return _call_with_care(wrapper, name, args, kwargs)

    rule, all_scalars = builtin_rule(name), _SCALARS.issuperset
    units = FREE_UNITS if not rule.price else ELABORATE_UNITS if rule.arity > 2 else PRICED_UNITS
    wrapper = functools.update_wrapper(Wrapper(call), original)
    if not hasattr(original, "__objclass__"):
        internals.make_scriptable(wrapper, original)
        return wrapper
    wrapper.__objclass__ = original.__objclass__  # type: ignore[attr-defined]
    return internals.as_method(wrapper)


class _NotPlain(RuntimeError):
    """An argument changes what the call does, or the rule would not understand the call."""


def _plain_size(value: Any) -> int:
    """The bytes of the tensors in an argument."""
    if not isinstance(value, (tuple, list)):
        if _intercepts(value):
            raise _NotPlain
        return value.nbytes if isinstance(value, Tensor) else 0
    size = 0
    for member in value:
        kind = type(member)
        if kind is Tensor:
            size += member.nbytes
        elif kind not in _SCALARS:
            size += _plain_size(member)
    return size


def _intercepts(value: Any) -> bool:
    return type(value) is not Tensor and internals.intercepts_calls(type(value))


def _call_with_care(wrapper: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every call but the plain one. Most are left to the fallback, which sees what really runs."""
    original, thread = wrapper.__wrapped__, local.state
    if thread.may_lose_fallback:
        install()
    modes = mode_count()
    # On a watched thread, the fallback is off the stack only while an operator runs.
    if thread.busy or not Process.recorders or (thread.stacks and not modes):
        return original(*args, **kwargs)
    values = (*args, *kwargs.values())
    flat = [x for value in values for x in (value if isinstance(value, tuple | list) else (value,))]
    intercepting = [x for x in flat if type(x) not in _SCALARS and _intercepts(x)]
    if intercepting or function_mode_is_on():
        return _offer_to_overriders(wrapper, intercepting, args, kwargs)
    if transforms_are_on() or jit_is_tracing() or forward_ad[DUAL_LEVEL] >= 0:
        return original(*args, **kwargs)
    is_alone = all(isinstance(mode_at(n), internals.OwnMode) for n in range(modes))
    if modes and not (is_alone and builtin_rule(name).accepts(args, kwargs)):
        return original(*args, **kwargs)
    stacks = thread.stacks or [r.stack() for r in Process.recorders if r.methods.find()]
    if not stacks:
        return original(*args, **kwargs)
    return _run_and_record(original, name, stacks, args, kwargs)


def _run_and_record(
    original: Any, name: str, stacks: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run with the fallback on, but holding back the kernels that it sees.

    Memory tracking needs those kernels. And checkpointing cuts its recomputation short by raising,
    in which case they are the work that was done.
    """
    thread = local.state
    work: Any = deque(maxlen=0 if internals.running_node() is None else None)
    outer = thread.held
    try:
        thread.held, thread.busy = work, not mode_count()
        result = original(*args, **kwargs)
        work = [] if result is NotImplemented else [(name, args, kwargs, result)]
        return result
    finally:
        thread.held, thread.busy = outer, False
        overhead.measure(thread.unobserved, _record_all, work, stacks)
        overhead.seconds += 3 * PRICED_UNITS * overhead.unit


def _record_all(calls: Any, stacks: Any) -> None:
    for call in calls:
        for stack in stacks:
            stack.record(*call)


def _offer_to_overriders(
    wrapper: Any, intercepting: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Keep ``func is torch.matmul`` true inside ``__torch_function__``.

    torch finds `func` by name. For its top-level functions it looks where no patch can reach.
    """
    original = wrapper.__wrapped__
    overriders = [x for x in intercepting if hasattr(x, "__torch_function__")]
    is_traced = any(isinstance(x, torch.fx.Proxy) for x in overriders)
    if is_traced and not hasattr(original, "__objclass__"):  # a graph keeps the function it gets
        return handle_torch_function(original, overriders, *args, **kwargs)
    if (
        getattr(internals.TORCH_FUNCTIONS, original.__name__, None) is not original
        or internals.skips_torch_function()
        or not (function_mode_is_on() or has_torch_function(overriders))
    ):
        return original(*args, **kwargs)
    return handle_torch_function(wrapper, overriders, *args, **kwargs)
