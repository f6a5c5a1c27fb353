"""A backward pass as an entry on the stacks. torch has no hook for it."""

import functools
from contextlib import ExitStack
from sys import _getframe
from types import FrameType
from typing import Any

import torch

from ... import compat
from ...compat import Args, Function, Kwargs
from ...compat.compilers import Callback, set_callback
from ...results.records import BACKWARD
from .. import cover, graph_owners, threads
from ..graph_owners import is_leaf, walk
from ..recording import Recording
from ..stack import Stack
from ..swap import Swap
from ..threads import BackwardPass, Live
from . import eager


def install(recording: Recording, undo: ExitStack) -> None:
    _ENGINE.install(undo)


@cover.never_compiled
def _run_backward(run: Function, outputs: object, *args: Any, **kwargs: Any) -> Any:
    """A compiled function may call this. Dynamo is then on for the engine, as it is without us."""
    callback = set_callback(None)
    try:
        return _watched(functools.partial(_with_callback, callback, run), outputs, args, kwargs)
    finally:
        set_callback(callback)


@cover.never_compiled
def _with_callback(callback: Callback, run: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        set_callback(callback)
        return run(*args, **kwargs)
    finally:
        set_callback(None)


def _watched(run: Function, outputs: object, args: Args, kwargs: Kwargs) -> Any:
    thread = threads.current()
    recordings = () if thread.inside_kernel or torch.compiler.is_compiling() else Live.recordings
    stacks = [stack for recording in recordings if (stack := _stack_for(recording, outputs))]
    if not stacks:
        return run(outputs, *args, **kwargs)
    keeps_graph, makes_graph = compat.backward_options(args, kwargs)
    outer, this, gradients = thread.backward, BackwardPass(stacks, []), None
    try:
        thread.backward = this
        thread.update()
        for stack in stacks:
            _begin(stack, outputs, _getframe())
        follow = next(filter(None, (stack.recording.follow_compiled for stack in stacks)), None)
        with follow(this, outputs, args, kwargs) if follow else eager.running_backward(stacks):
            return (gradients := run(outputs, *args, **kwargs))
    except BaseException:
        for stack in (*stacks, *this.helpers):  # a traceback does not show the graph's nodes
            stack.recording.failed_in_backward = stack.top.node
        raise
    finally:
        thread.backward = outer
        thread.update()
        _dismiss_helpers(this)
        for stack in stacks:
            stack.graph_node = None
            if outer is None:  # a nested pass is one more part of the outer one's graph
                stack.forget_graph()
            stack.pop_through(BACKWARD)
            if makes_graph:
                _label_new_graph(stack, this, outputs, gradients)
            threads.notify(stack, "backward_ended", outputs, keeps_graph)
        threads.retire_fallback()  # the engine restores the modes that it began with


def _stack_for(recording: Recording, outputs: object) -> Stack | None:
    """Another thread's backward pass is watched only if it reaches a weight that we know."""
    if stack := threads.stack_of(recording):
        return stack
    graph, holders = walk(outputs), recording.forest.holders()
    is_made_by_guest = any(recording.key in graph_node.metadata for graph_node in graph)
    if not (is_made_by_guest or any(is_leaf(n) and id(n.variable) in holders for n in graph)):
        return None
    stack = threads.guest_stack(recording)
    stack.graph_ledger = stack.ledger if is_made_by_guest else recording.home.ledger
    threads.attach(stack)
    return stack


def _begin(stack: Stack, outputs: object, frame: FrameType) -> None:
    recording, within = stack.recording, stack.locate().within
    stack.push(BACKWARD, frame, recording.forest.outside.totals_in((BACKWARD, within)))
    stack.holders, stack.graph_node = {}, None
    if stack.is_guest and stack.ledger and not stack.on_empty:  # a device's thread made this graph
        recording.has_labels = True
        graph_owners.label(outputs, [stack.ledger], recording.key)
    threads.notify(stack, "backward_began", stack, outputs)


def _dismiss_helpers(backward: BackwardPass) -> None:
    for helper in backward.helpers:
        helper.forget_graph()
        threads.detach(helper)


def _label_new_graph(
    stack: Stack, backward: BackwardPass, outputs: object, gradients: object
) -> None:
    """With ``create_graph``, the engine's threads made nodes under numbers of their own."""
    recording = stack.recording
    ledgers = [helper.ledger for helper in backward.helpers if helper.recording is recording]
    if ledgers or stack.is_guest:
        recording.has_labels, older = True, walk(outputs)
        made = gradients, [node.variable.grad for node in older if is_leaf(node)]
        graph_owners.label(made, [*ledgers, stack.ledger], recording.key, older)


_ENGINE = Swap(
    lambda: compat.sites(
        compat.RUN_BACKWARD,
        lambda run: functools.partial(_run_backward, run),
        "the time of backward passes is not split from the rest",
    ),
    stays=True,
)
