"""The hooks that tell the recorders when an optimizer is running.

One pair serves them all, since torch fails if its list of hooks changes while a thread is in it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from sys import _getframe
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..results.records import BACKWARD, OPTIMIZER
from .stack import Stack
from .swap import Shared
from .threads import Process
from .tree import Slot


def _stacks() -> list[Stack]:
    recorders = () if is_dynamo_compiling() else Process.recorders
    return [stack for recorder in recorders if (stack := recorder.local.stack)]


def _before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for stack in _stacks():
        stack.heal()
        caller = stack.slot
        node = caller.node if caller and caller.phase != BACKWARD else stack.outside
        stack.push(optimizer, _getframe(1), node.slot(OPTIMIZER))
        if callable(closure := kwargs.get("closure")):
            kwargs = kwargs | {"closure": _outside_the_step(stack, closure, caller)}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], _outside_the_step(stack, args[1], caller), *args[2:])
    return args, kwargs


def _after(optimizer: Any, args: Any, kwargs: Any) -> None:
    for stack in _stacks():
        if stack.watcher:
            stack.watcher.optimizer(optimizer)
        stack.pop_through(optimizer)


def _outside_the_step(
    stack: Stack, closure: Callable[..., Any], slot: Slot | None
) -> Callable[..., Any]:
    """A closure's forward and backward run inside ``step``, and are not the optimizer's work."""

    def run(*args: Any, **kwargs: Any) -> Any:
        stack.push(run, stack.frame, slot)
        try:
            return closure(*args, **kwargs)
        finally:
            stack.pop_through(run)

    return run


def _register(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_post_hook(_after))
    undo.enter_context(register_optimizer_step_pre_hook(_before))


HOOKS = Shared(_register)
