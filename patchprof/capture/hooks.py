"""The hooks that tell a recorder which module is running.

They are torch's global hooks. A hook on a module itself would be refused by TorchScript, travel
into copies and pickles, and turn the transformer's fast path off.
"""

import functools
from collections.abc import Callable
from sys import _getframe
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as torch_module

from ..results.records import BACKWARD, FORWARD, RECOMPUTE
from . import callers, fallback, internals
from .backward import LONG_PAGE, graph_nodes
from .clock import DETOUR_UNITS, INSIDE_UNITS, NOTING_UNITS, OUTSIDE_UNITS, overhead
from .internals import identity, next_sequence_number
from .stack import Stack, has_finished
from .swap import Site, Swap
from .tree import Node

if TYPE_CHECKING:
    from .recorder import Recorder


class Hooks:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._handles: list[Any] = []

    def register(self) -> None:
        before, after = _module_hooks(self._recorder)
        keep, graft = self._handles.append, self._recorder.forest.graft
        # A post hook without its pre hook is ignored, so it is the first in and the last out.
        keep(torch_module.register_module_forward_hook(after, always_call=True))
        keep(torch_module.register_module_forward_pre_hook(before))
        keep(torch_module.register_module_module_registration_hook(graft))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _module_hooks(recorder: "Recorder") -> tuple[Callable[..., None], Callable[..., None]]:
    """These run for every module. So for a child that is called by its parent, and that no other
    thread is in, the few steps of `Stack.push` and `Stack.pop` that do anything are written out.
    """
    find, local, clock = recorder.forest.index.get, recorder.local, recorder.clock
    is_watched = recorder.watcher is not None

    def before(module: Module, args: Any) -> None:
        if is_dynamo_compiling():
            return
        node, stack = find(id(identity(module))), local.stack
        top = stack and stack.slot
        if top and node and top.phase is FORWARD and not (node.places or has_finished(stack.frame)):
            node.calls += 1
            slot = node.slots.get(FORWARD) or node.slot(FORWARD)
            if slot.parent is not top or slot.active or is_watched:
                stack.push(module, _getframe(1), slot)
                overhead.seconds += DETOUR_UNITS * overhead.unit
                return
            stack.entries += ((stack.token, stack.frame, top),)
            stack.token, stack.frame, stack.slot = module, _getframe(1), slot
            slot.active, slot.since = 1, clock.last  # in case Ctrl-C comes before the next reading
            if (number := next_sequence_number()) != stack.ledger.number:
                stack.note(top.node, number)  # type: ignore[union-attr]
            slot.since = clock.now()
        elif node or (stack and not stack.is_guest) or recorder.every_thread:
            enter(recorder.stack(), module, node, _getframe(1))

    def after(module: Module, args: Any, result: Any) -> None:
        if is_dynamo_compiling():
            return
        started, stack = perf_counter(), local.stack
        if not (stack and (stack.token is module or _is_under_stale_entries(stack, module))):
            return
        slot, (token, frame, top) = stack.slot, stack.entries[-1]
        if top and slot.parent is top and slot.active == 1 and not is_watched:
            del stack.entries[-1]
            stack.token, stack.frame, stack.slot = token, frame, top
            slot.active = 0
            clock.finish(slot, started)
            if (number := next_sequence_number()) != stack.ledger.number:
                stack.note(slot.node, number)
        else:
            if stack.watcher:
                stack.watcher.result(stack, result)
            overhead.seconds += INSIDE_UNITS * overhead.unit
            stack.pop()
            overhead.seconds += (OUTSIDE_UNITS + DETOUR_UNITS) * overhead.unit
        if stack.ledger.page.owners:
            _hand_notes_to_graph(stack, result)

    return before, after


def enter(stack: Stack, module: Module, node: Node | None, frame: FrameType | None) -> None:
    """Begin a module's call, in every case but that of a child under its running parent."""
    charged, started = overhead.seconds, perf_counter()
    if stack.thread.may_lose_fallback:
        fallback.install()
    recorder, caller = stack.recorder, stack.locate()
    is_recomputed = caller.phase in (RECOMPUTE, BACKWARD)
    node = node or recorder.forest.find(module)
    if node is None and not (caller.node.in_model or is_recomputed):
        node = recorder.adopt(module)
    overhead.seconds = charged + perf_counter() - started
    if node is None:
        return  # it is in no tree, so it counts for its caller
    if stack.is_guest and not _is_in_model(stack) and frame:
        stack.inputs = graph_nodes(internals.call_inputs(frame))
    node = node.place_under(caller.node)
    node.calls += not is_recomputed and identity(module) is node.identity
    stack.push(module, frame, node.slot(RECOMPUTE if is_recomputed else FORWARD))
    overhead.seconds += DETOUR_UNITS * overhead.unit


def enter_running_modules(stack: Stack) -> None:
    """A profile may start inside its model's call, as the DeepSpeed engine's does."""
    for frame in reversed([f for f in callers.frames() if f.f_code is internals.MODULE_CALL]):
        module = callers.receiver(frame)
        node = stack.recorder.forest.find(module)
        if node or not stack.recorder.forest.named:
            enter(stack, module, node, frame)


def _is_under_stale_entries(stack: Stack, module: Module) -> bool:
    stack.heal()
    return stack.token is module


def _is_in_model(stack: Stack) -> bool:
    return bool(stack.slot and stack.slot.firm and stack.slot.node.in_model)


def _hand_notes_to_graph(stack: Stack, result: Any) -> None:
    ledger = stack.ledger
    if not _is_in_model(stack):
        if stack.is_guest:
            ledger.label(result, stack.inputs)
            stack.inputs = []
        ledger.close_page(result)
    elif len(ledger.page.owners) > LONG_PAGE and not stack.is_guest:
        ledger.close_page(result)
    else:  # the model's own result may be dropped, while a part of its graph lives on
        ledger.anchor(result)
    overhead.seconds += NOTING_UNITS * overhead.unit


def has_others_global_hooks() -> bool:
    hooks = (hook for registry in internals.GLOBAL_HOOKS for hook in list(registry.values()))
    return any(getattr(hook, "__module__", None) != __name__ for hook in hooks)


def _sites() -> list[Site]:
    run_backward, any_hook = (
        getattr(*internals.RUN_BACKWARD),
        getattr(*internals.ANY_GLOBAL_HOOK, None),
    )
    watched = functools.partial(fallback.watch_backward, run_backward)
    return [
        Site(*internals.RUN_BACKWARD, run_backward, watched),  # torch has no hook for backward
        # A compiled module warns of global hooks, and should not of ours.
        Site(*internals.ANY_GLOBAL_HOOK, any_hook, has_others_global_hooks),
    ]


SHARED = Swap(_sites)
