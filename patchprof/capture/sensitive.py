"""The few things that torch does another way under any dispatch mode.

They run with the fallback off, and are priced as a whole.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..rules.tensors import tensors_in
from . import internals
from .fallback import Fallback
from .internals import mode_at, mode_count, pop_mode, push_mode
from .swap import Shared, Site, Swap
from .threads import local

_WHOLE = (
    # These would also compute vectors, which changes the values' last digits. Matrix norms, ranks
    # and condition numbers reach them from C++, where no patch stands.
    *("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals"),
    # These can arrive as a product and a sum, which have no MACs.
    *("linalg_vecdot", "tensordot"),
)
# In backward, prod's last digits would change, and cumprod's time would become quadratic.
_PRODUCTS = ("prod", "prod.dim_int", "cumprod")


def _only_the_fallback_is_on() -> bool:
    return mode_count() == 1 and type(mode_at(0)) is Fallback


def _is_plain(args: tuple[Any, ...]) -> bool:
    is_ordinary = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors_in(args))
    return is_ordinary and _only_the_fallback_is_on() and not internals.transforms_are_on()


def _record(mode: Fallback, name: str, *call: Any) -> None:
    thread = local.state
    for stack in () if thread.busy else thread.stacks or mode.owner.stacks:
        if stack.watcher:
            stack.watcher.kernel(*call)
        if thread.held is None:  # or else a wrapper is pricing the call
            thread.unobserved(stack.record, name, *call)


def _register_kernels(undo: ExitStack) -> None:
    """The dispatcher calls these just ahead of any mode."""
    kernels = {name: functools.partial(_whole, name) for name in _WHOLE}
    kernels |= {name: functools.partial(_product, name) for name in _PRODUCTS}
    undo.callback(internals.register_ahead_of_modes(kernels))


def _constructor() -> list[Site]:
    """A subclass cannot adopt a new tensor that a mode has already seen as a plain one."""
    original = torch.Tensor.__new__

    def new(*args: Any, **kwargs: Any) -> Any:
        if _only_the_fallback_is_on():
            return _without_fallback(original, args, kwargs)
        return original(*args, **kwargs)

    return [Site(torch.Tensor, "__new__", original, staticmethod(new))]


KERNELS, CONSTRUCTOR = Shared(_register_kernels), Swap(_constructor)


def _without_fallback(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    mode = mode_at(0)
    try:
        pop_mode(None)
        return function(*args, **kwargs)
    finally:
        push_mode(mode)


def _whole(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    operator = getattr(torch.ops.aten, name).default
    if not _is_plain(args):
        return internals.carry_on(operator, keys, *args, **kwargs)
    with internals.without_torch_function():
        result = _without_fallback(operator, args, kwargs)
    _record(mode_at(0), name, args, kwargs, result)
    return result


def _product(spelling: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    name, _, overload = spelling.partition(".")
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")

    def before(grad_outputs: Any) -> None:
        if _only_the_fallback_is_on():
            internals.running_node().metadata[Fallback] = pop_mode(None)

    def after(grad_inputs: Any, grad_outputs: Any) -> None:
        if mode := internals.running_node().metadata.pop(Fallback, None):
            push_mode(mode)
            if grad_inputs[0] is not None:
                _record(mode, f"{name}_backward", grad_outputs, {}, grad_inputs[0])

    is_plain = _is_plain(args)
    result = internals.carry_on(operator, keys, *args, **kwargs)
    if is_plain and result.grad_fn is not None:
        result.grad_fn.register_prehook(before)
        result.grad_fn.register_hook(after)
    return result
