"""A benchmark's counted call."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import isclose
from typing import Any, NamedTuple

from torch.nn import Module

from ..capture import Node, Recorder, take_snapshot
from ..results import units
from ..results.measurements import Measurements
from ..results.records import Note, Row
from .compiled import CallOrder
from .matching import Counted
from .model_calls import ModelCalls

Rules = Mapping[Any, Callable[..., object]]

CHANGING_COST = "changing_cost"  # the code of the note
_SAME_COST = 0.01  # the relative difference that still counts as none
# The codes of the notes which say that a count of compiled code is not the eager one
_SHORTFALLS = {"unpriced_graph", "between_graphs"} | {
    f"compiled_{what}" for what in ("autograd", "formula", "module", "scope", "threads", "values")
}
_COUNTED_EAGERLY = Note(
    "counted_eagerly",
    "compiled code ran eagerly in two calls, to be counted; the times and the peak are those of"
    " compiled code",
)
_UNSPLIT_MEMORY = Note(
    "compiled",
    "the memory of a compiled graph counts for the module that called it, and is not split further",
)


class Count(NamedTuple):
    profile: Measurements
    names: dict[Node, str]
    recorder: Recorder
    model_calls: ModelCalls
    calls: list[Counted]
    is_eager: bool


def count_step(
    step: Callable[[], object], models: dict[str, Module], rules: Rules | None, memory: bool
) -> Count:
    """Compiled code stays so. If its graphs do not give the whole count, an eager call follows."""
    count = _count(step, models, rules, memory, eager=False)
    notes = {note.code: note for note in count.profile.coded_notes}
    extra = [_UNSPLIT_MEMORY] * (memory and "compiled" in notes)
    if not _SHORTFALLS.isdisjoint(notes):
        eager = _count(step, models, rules, memory=False, eager=True)
        count = eager._replace(profile=_with_memory(eager.profile, count.profile))
        extra += [_COUNTED_EAGERLY, *filter(None, [notes.get("compiled_memory")])]
    # These two would say that modules have no times, or eager ones.
    kept = (
        note for note in count.profile.coded_notes if note.code not in ("compiled", "ran_eagerly")
    )
    return count._replace(profile=replace(count.profile, coded_notes=(*kept, *extra)))


def _count(
    step: Callable[[], object],
    models: dict[str, Module],
    rules: Rules | None,
    memory: bool,
    eager: bool,
) -> Count:
    model_calls, order = ModelCalls(), CallOrder()
    recorder = Recorder(
        models, rules=rules, memory=memory, observers=[model_calls, order], eager=eager
    )
    with recorder:
        step()
    return Count(*take_snapshot(recorder), recorder, model_calls, order.calls, eager)


def _with_memory(counts: Measurements, memory: Measurements) -> Measurements:
    tracked = {row.name: row for row in memory.modules}

    def joined(row: Row) -> Row:
        if (other := tracked.get(row.name)) is None or memory.peak_bytes is None:
            return row
        return other._replace(calls=row.calls, work=row.work, seconds_within=row.seconds_within)

    return replace(
        counts,
        modules=tuple(map(joined, counts.modules)),
        peak_bytes=memory.peak_bytes,
        peak_bytes_by_device=memory.peak_bytes_by_device,
        allocator_peak_bytes=memory.allocator_peak_bytes,
        at_peak=memory.at_peak,
        memory_timeline=memory.memory_timeline,
    )


def changing_cost(
    first: Count,
    step: Callable[[], object],
    models: dict[str, Module],
    rules: Rules | None,
    is_steady: bool,
) -> list[Note]:
    """Counts the step again. `is_steady` says whether the timed runs called the same modules."""
    before = first.profile.flops()
    after = _count(step, models, rules, memory=False, eager=first.is_eager).profile.flops()
    if not isclose(before, after, rel_tol=_SAME_COST):
        change = (
            f"the counted call took {units.count(before)} FLOPs and the last {units.count(after)}"
        )
    elif not is_steady:
        change = "some calls ran more modules or passes than others"
    else:
        return []
    text = (
        f"the step's cost changes from call to call ({change}), so its counts and times are of"
        " unlike calls"
    )
    return [Note(CHANGING_COST, text)]
