"""The few operators that torch computes another way under any dispatch mode.

They run with the fallback off, and are priced as a whole.
"""

import functools
from typing import Any

import torch

from . import internals
from .fallback import Fallback
from .internals import mode_at, mode_count, pop_mode, push_mode
from .threads import local

# These would also compute vectors, which changes the values' last digits. Matrix norms, ranks and
# condition numbers reach them from C++, where no patch stands.
_VALUES_ONLY = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals")
# In backward, prod's last digits would change, and cumprod's time would become quadratic.
_PRODUCTS = ("prod", "cumprod")


def _only_the_fallback_is_on() -> bool:
    return mode_count() == 1 and type(mode_at(0)) is Fallback


def _record(mode: Fallback, name: str, *call: Any) -> None:
    thread = local.state
    if not thread.busy and thread.held is None:
        with thread.unobserved():
            for stack in thread.stacks or mode.owner.stacks:
                stack.record(name, *call)


class ValuesOnlyKernels:
    """Kernels that the dispatcher calls just ahead of any mode, while a profile is live."""

    def __init__(self) -> None:
        self._users = 0
        self._remove: Any = None

    def enable(self) -> None:
        self._users += 1
        if self._users == 1:
            kernels = {name: functools.partial(_values_only, name) for name in _VALUES_ONLY}
            self._remove = internals.register_ahead_of_modes(kernels)

    def disable(self) -> None:
        self._users -= 1
        if not self._users and self._remove:
            self._remove()
            self._remove = None


VALUES_ONLY = ValuesOnlyKernels()


def _values_only(name: str, keys: Any, matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    operator = getattr(torch.ops.aten, name).default
    is_plain = type(matrix) in (torch.Tensor, torch.nn.Parameter)
    if not (is_plain and _only_the_fallback_is_on()) or internals.transforms_are_on():
        return internals.carry_on(operator, keys, matrix, *args, **kwargs)
    mode = pop_mode(None)
    try:
        with internals.without_torch_function():
            result = operator(matrix, *args, **kwargs)
    finally:
        push_mode(mode)
    _record(mode, name, (matrix, *args), kwargs, result)
    return result


def shielding_backward(original: Any, name: str) -> Any:
    """`original` itself, unless its backward must run unseen by the fallback."""

    def before(grad_outputs: Any) -> None:
        if _only_the_fallback_is_on():
            internals.running_node().metadata[Fallback] = pop_mode(None)

    def after(grad_inputs: Any, grad_outputs: Any) -> None:
        if mode := internals.running_node().metadata.pop(Fallback, None):
            push_mode(mode)
            if grad_inputs[0] is not None:
                _record(mode, f"{name}_backward", grad_outputs, {}, grad_inputs[0])

    def run(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(before)
            result.grad_fn.register_hook(after)
        return result

    return run if name in _PRODUCTS else original
