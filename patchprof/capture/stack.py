"""One thread's running modules, and the record of each operator against the one on top."""

import threading
from gc import is_tracked
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..results.records import BACKWARD, FORWARD, RECOMPUTE
from . import callers, fallback, internals
from .backward import Ledger
from .clock import LOCATING_UNITS, overhead
from .internals import next_sequence_number
from .threads import local
from .tree import Node, Slot

if TYPE_CHECKING:
    from .recorder import Recorder

# CPython hands a frame to the collector only once it has finished. No hook runs on Ctrl-C, so this
# is how an entry is found to be stale.
has_finished = is_tracked
_COMPILED_BACKWARD = (
    "a graph that was compiled before the profile began ran its backward pass, and its fused"
    " kernels are not counted"
)


class Stack:
    __slots__ = (
        *("recorder", "clock", "outside", "thread", "ident", "is_guest", "ledger", "inputs"),
        *("entries", "token", "frame", "slot", "muted", "watcher", "flops", "started"),
    )

    def __init__(self, recorder: "Recorder", is_guest: bool) -> None:
        self.recorder, self.clock, self.outside = recorder, recorder.clock, recorder.forest.outside
        self.thread, self.ident = local.state, threading.get_ident()
        # A guest is a thread other than the one that started the profile. It is watched only while
        # it runs a known module, so that the rest of its work is left alone.
        self.is_guest = is_guest
        self.ledger = Ledger(recorder.key)
        self.inputs: list[Any] = []  # the graph nodes at which a guest's work began
        self.entries: list[tuple[Any, FrameType | None, Slot | None]] = []  # what lies beneath
        self.token: Any = None  # what is running: a module, an optimizer or a scope
        self.frame: FrameType | None = None  # one that lasts as long as it does
        self.slot: Slot | None = None
        self.muted = 0  # inside a method that a user's rule prices as a whole
        self.watcher = recorder.watcher
        self.flops = 0  # this and the next are the watcher's
        self.started: list[tuple[float, int]] = []

    def push(self, token: Any, frame: FrameType | None, slot: Slot | None) -> None:
        if self.is_guest and not self.entries:
            fallback.attach(self)
        if self.watcher:
            self.watcher.entry(self)
        # Ctrl-C comes only at calls and jumps, so here and in `pop` the top changes as one.
        old = self.slot
        self.entries += ((self.token, self.frame, old),)
        self.token, self.frame, self.slot = token, frame, slot
        self._moved_from(old, self.clock.now())

    def pop(self, now: Any = None) -> None:
        if self.watcher:
            self.watcher.exit(self)
        old = self.slot
        self.token, self.frame, self.slot = self.entries[-1]
        del self.entries[-1]
        self._moved_from(old, self.clock.now() if now is None else now)
        if self.is_guest and not self.entries:
            fallback.detach(self)

    def pop_through(self, token: Any) -> None:
        """Leave `token`, and whatever was left running above it."""
        if self.token is token or any(entry[0] is token for entry in self.entries):
            while self.token is not token:
                self.pop(self.clock.last)
            self.pop()

    def heal(self) -> None:
        while has_finished(self.frame):
            self.pop(self.clock.last)  # the last moment at which it is known to have been running

    def _moved_from(self, old: Slot | None, now: Any) -> None:
        """From now on, time and new graph nodes belong to the slot on top."""
        slot, number = self.slot, next_sequence_number()
        if number != self.ledger.number:
            self.note(old.node if old else self.outside, number)
        while slot:
            if slot.active > 0:
                slot.active += 1
                break
            slot.since, slot.active, slot = now, 1, slot.parent
        while old:
            old.active -= 1
            if old.active:
                break
            self.clock.add(old, old.since, now)
            old = old.parent

    def note(self, owner: Node, number: int) -> None:
        if threading.get_ident() == self.ident:  # autograd's device threads borrow this stack
            self.ledger.note(owner, number)

    def record(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        read: int = -1,
        slot: Slot | None = None,
    ) -> None:
        """Count a call. Give the size of its arguments and its slot if they are already known."""
        if self.muted:
            return
        if slot is None:
            slot = self.slot
            if slot is None or not slot.firm or has_finished(self.frame):
                slot = self.locate(claim=True)
        cell = slot.cells.get(name) or self.recorder.open_cell(slot, name, (args, kwargs), result)
        cell.calls += 1
        rule, flops, macs = cell.rule, 0, 0
        try:
            if price := rule.price:
                # A call that unpacks its arguments takes several times as long.
                if kwargs and rule.wants(kwargs):
                    flops, macs = rule.apply(result, args, kwargs)
                elif not (arity := rule.arity):
                    flops, macs = price(result)
                elif arity == 2 <= len(args):
                    flops, macs = price(result, args[0], args[1])
                else:
                    flops, macs = price(result, *args[:arity])
                if type(flops) is not int:
                    flops, macs = _settled(flops), _settled(macs)
                cell.flops += flops
                cell.macs += macs
            if traffic := rule.traffic:
                moved = traffic(result, args, read)
                cell.bytes += moved if type(moved) is int else _settled(moved)
        except Exception as error:
            cell.failed += 1
            self.recorder.reasons.setdefault(name, f"its rule raised {_describe(error)}")
        if self.watcher:
            self.watcher.call(self, slot, name, (args, kwargs), result, flops, macs)

    def locate(self, claim: bool = False, by_engine: bool = False) -> Slot:
        """Where work belongs right now. `claim` also gives it the graph nodes just made.

        `by_engine` says that autograd's engine called the operator, with no Python code between.
        """
        if self.frame:
            self.heal()
        slot = self.slot
        if slot and slot.firm:
            return slot
        charged, started = overhead.seconds, perf_counter()
        graph_node = internals.running_node()
        if graph_node is None:
            node = self.recorder.methods.find(with_calls=claim) or (
                slot.node if slot else self.outside
            )
            found = node.slot(FORWARD)
        elif by_engine:
            found = self.owner_of(graph_node).slot(BACKWARD)
        else:
            found = self._locate_under_python(graph_node)
        if claim and (number := next_sequence_number()) != self.ledger.number:
            self.note(found.node, number)
        overhead.seconds = charged + perf_counter() - started + LOCATING_UNITS * overhead.unit
        if self.token is BACKWARD and found.phase is BACKWARD and found is not slot:
            self.slot = found
            self._moved_from(slot, self.clock.now())
        return found

    def _locate_under_python(self, graph_node: Any) -> Slot:
        """In a backward pass, Python code may be a checkpoint's second forward."""
        engine, name = fallback.BACKWARD_CODE, graph_node.name()
        if name == "CompiledFunctionBackward":
            self.recorder.notes.add(_COMPILED_BACKWARD)
        if "Checkpoint" in name or any(map(internals.is_recomputation, callers.frames(engine))):
            node = callers.innermost_module(self.recorder.forest, engine)
            return (node or self.owner_of(graph_node)).slot(RECOMPUTE)
        return self.owner_of(graph_node).slot(BACKWARD)

    def owner_of(self, graph_node: Any) -> Node:
        recorder = self.recorder
        owner = graph_node.metadata.get(recorder.key) if recorder.has_guests else None
        owner = owner or self.ledger.owner(graph_node)
        if owner is None and hasattr(graph_node, "variable"):  # it accumulates a leaf's gradient
            owner = recorder.holder_of(graph_node.variable)
        if owner is None and self.is_guest:
            owner = recorder.home.ledger.owner(graph_node)
        return owner or self.outside


def _settled(count: Any) -> int:
    """A count as an int. A symbolic one gives its hint, since forcing it would add a guard."""
    return int(count.node.hint if hasattr(count, "node") else count)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
