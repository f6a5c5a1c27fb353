"""The lists of single events: operator calls, and spans for a trace. Each is capped."""

import threading
from time import perf_counter
from typing import Generic, TypeVar

from ...results.records import Call, Note, Span
from ...rules.tensors import dtype_name, tensors_in
from ..events import Entry, Fields, Observer, PricedCall, StackView
from ..tree import Node, PhaseTotals
from .shapes import shapes_in

DEFAULT_CAP = 100_000


_Record = TypeVar("_Record", Call, Span)


class _CappedLog(Observer, Generic[_Record]):
    needs_counts = True

    def __init__(self, option: str, cap: bool | int) -> None:
        if not isinstance(cap, int) or cap < 0:
            raise ValueError(f"{option} is True, False or the most entries to keep, not {cap!r}")
        self._option, self._cap = option, DEFAULT_CAP if cap is True else int(cap)
        self._entries: list[tuple[Node, _Record]] = []  # a node has no name until a snapshot
        self._dropped = 0

    def _has_room(self) -> bool:
        """Ask once for each event: one that finds no room is counted as dropped."""
        self._dropped += (is_full := len(self._entries) >= self._cap)
        return not is_full

    def _named(self, names: dict[Node, str]) -> tuple[_Record, ...]:
        return tuple(record._replace(module=names[node]) for node, record in self._entries)

    def notes(self) -> list[Note]:
        note = (
            f"{self._option} reached its cap of {self._cap:,} entries, so the last"
            f" {self._dropped:,} are not listed; the totals include them"
        )
        return [Note("capped", note)] if self._dropped else []


class CallLog(_CappedLog[Call]):
    def call_priced(self, stack: StackView, call: PricedCall) -> None:
        if self._has_room():
            macs, flops, fvcore_flops = call.counts
            record = Call(
                module="",
                phase=call.place.phase,
                op=call.name,
                input_shapes=shapes_in(call.inputs),
                output_shapes=shapes_in(call.result),
                dtype=dtype_name(next(tensors_in((call.result, call.inputs)), None)),
                macs=macs,
                flops=flops,
                fvcore_flops=fvcore_flops,
            )
            self._entries.append((call.place.node, record))

    def profile_fields(self, names: dict[Node, str]) -> Fields:
        return {"calls": self._named(names)}


class SpanLog(_CappedLog[Span]):
    def __init__(self, option: str, cap: bool | int, origin: float) -> None:
        super().__init__(option, cap)
        self._origin, self._threads = origin, _OpenSpans()

    def released(self) -> None:
        self._threads = _OpenSpans()  # a span that Ctrl-C left open holds frames

    def entered(self, stack: StackView) -> None:
        self._threads.spans.append((stack.beneath, stack.top, perf_counter(), self._threads.flops))

    def call_priced(self, stack: StackView, call: PricedCall) -> None:
        self._threads.flops += call.counts[1]

    def leaving(self, stack: StackView) -> None:
        spans = self._threads.spans
        if spans and spans[-1][0] is stack.beneath:  # unless Ctrl-C came between this and the push
            _, place, start, flops = spans.pop()
            if self._has_room():
                span = Span(
                    module="",
                    phase=place.phase,
                    start=start - self._origin,
                    seconds=perf_counter() - start,
                    flops=self._threads.flops - flops,
                    thread=threading.current_thread().name,
                )
                self._entries.append((place.node, span))

    def profile_fields(self, names: dict[Node, str]) -> Fields:
        return {"spans": self._named(names)}


class _OpenSpans(threading.local):
    def __init__(self) -> None:
        # For each: the stack's entry beneath it, its place, its start, and the FLOPs before it
        self.spans: list[tuple[Entry | None, PhaseTotals, float, int]] = []
        self.flops = 0
