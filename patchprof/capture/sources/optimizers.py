"""The hooks that say when an optimizer is running.

One pair serves every recording, since torch fails if its list of hooks changes while a thread is in
it.
"""

import functools
import inspect
from contextlib import ExitStack
from sys import _getframe
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ... import compat
from ...compat import Args, Function, Kwargs
from ...results.records import BACKWARD, OPTIMIZER
from ...rules.custom import Method
from ...rules.tensors import stored
from .. import threads, unwritten
from ..recording import Recording
from ..stack import Stack
from ..swap import Shared
from ..tree import PhaseTotals

_MOST_BOOKKEEPING = 4  # FLOPs a weight that only count steps and the like
_UNSEEN = "no update of the weights was seen in this step, so a kernel of its own must make it"


def install(recording: Recording, undo: ExitStack) -> None:
    _HOOKS.install(undo)


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _stack_for(recording: Recording, optimizer: Optimizer) -> Stack | None:
    """Another thread's optimizer is watched only if it holds a weight that we know."""
    stack = threads.stack_of(recording)
    if not stack and not recording.forest.holders().keys().isdisjoint(map(id, _weights(optimizer))):
        threads.attach(stack := threads.guest_stack(recording))
    return stack


def enter(recording: Recording, optimizer: Optimizer, frame: FrameType) -> PhaseTotals | None:
    """Begin a step that lasts as long as `frame`. Returns its caller's place, if it is watched."""
    if not (stack := _stack_for(recording, optimizer)):
        return None
    recording.begin_work()
    stack.locate()
    recording.optimizers[_kind(optimizer)] += 1
    if isinstance(stack.token, Optimizer):  # which only wraps this one
        recording.optimizers[_kind(stack.token)] -= 1
    caller = stack.top
    node = recording.forest.outside if caller.phase == BACKWARD else caller.node
    stack.push(optimizer, frame, node.totals_in((OPTIMIZER, caller.within)))
    threads.notify(stack, "optimizer_seen", optimizer)
    return caller


def _kind(optimizer: Optimizer) -> tuple[str, bool]:
    """Its class, and whether it takes ``fused=True`` and was not given it."""
    return type(optimizer).__name__, not getattr(optimizer, "defaults", {}).get("fused", True)


def _before(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    for recording in () if is_dynamo_compiling() else threads.Live.recordings:
        caller, stack = enter(recording, optimizer, _getframe(1)), threads.stack_of(recording)
        if not (caller and stack):
            continue
        stack.seen_before[id(optimizer)] = _seen(stack.top)
        if callable(closure := kwargs.get("closure")):
            kwargs = kwargs | {"closure": _outside_the_step(stack, closure, caller)}
        elif len(args) > 1 and callable(args[1]) and _takes_closure(optimizer):
            args = (args[0], _outside_the_step(stack, args[1], caller), *args[2:])
    return args, kwargs


def _takes_closure(optimizer: Optimizer) -> bool:
    first = list(inspect.signature(type(optimizer).step).parameters.values())[1:2]
    return any("closure" in one.name or one.kind is one.VAR_POSITIONAL for one in first)


def _after(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    thread = threads.local.state
    for stack in () if is_dynamo_compiling() else thread.stacks:
        before = stack.seen_before.pop(id(optimizer), None)
        if before and stack.recording.make_fallback and not stack.muted:
            threads.unobserved(_account_for_update, stack, optimizer, before)
        threads.notify(stack, "optimizer_seen", optimizer)
        stack.pop_through(optimizer)


def _seen(place: PhaseTotals) -> tuple[int, int]:
    """A place's FLOPs, and the calls of kernels that may have updated weights without any."""
    operators = place.every_operator()
    return sum(one.flops for one in operators), sum(one.calls for one in operators if one.is_opaque)


def _account_for_update(stack: Stack, optimizer: Optimizer, before: tuple[int, int]) -> None:
    place, recording = stack.locate(), stack.recording
    flops, opaque = (now - then for now, then in zip(_seen(place), before, strict=True))
    methods = (target for target in recording.targets if isinstance(target, Method))
    priced = [m for m in methods if m.attribute == "step" and m.owner in type(optimizer).__mro__]
    if priced:
        nearest = min(priced, key=lambda method: type(optimizer).__mro__.index(method.owner))
        threads.report(threads.local.state, [stack], (nearest.name, (optimizer,), {}, None, None))
    elif not opaque and flops <= _MOST_BOOKKEEPING * len(weights := _weights(optimizer)):
        gradients = [
            compat.local_shard(w.grad) for w in weights if w.is_leaf and w.grad is not None
        ]
        if flops < sum(map(stored, gradients)):
            name, target = unwritten.spelled(type(optimizer), "step")
            recording.list_hidden(place, name, _UNSEEN, target)


def _outside_the_step(stack: Stack, closure: Function, caller: PhaseTotals) -> Function:
    """A closure's forward and backward run inside ``step``, and are not the optimizer's work."""
    token = object()  # not `run`, whose reference to itself would keep the closure's tensors

    @functools.wraps(closure)
    def run(*args: Any, **kwargs: Any) -> Any:
        stack.push(token, stack.frame, caller)
        try:
            return closure(*args, **kwargs)
        finally:
            stack.pop_through(token)

    return run


def _register(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_post_hook(_after))
    undo.enter_context(register_optimizer_step_pre_hook(_before))


_HOOKS = Shared(_register)
