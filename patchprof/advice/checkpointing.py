"""What activation checkpointing would save and cost, in a step that does not fit."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from ..hardware import fitting
from ..results import units
from ..results.layout import blocks_compute
from ..results.measurements import Measurements
from ..results.peak import SAVED, SCORES, Moment
from ..results.records import (
    COLLECTIVE,
    FORWARD,
    MODULE,
    OUT_OF_MEMORY_NOTE,
    RECOMPUTE,
    SIZING,
    Row,
    Work,
)
from ..results.totals import Totals, parents_of
from . import places
from .step import Advice, Step

CODE = "checkpointing"
_MOST_IN_A_BLOCK = 0.25  # of what is saved; a larger block is a stage, with blocks of its own
_OUTCOMES = {
    fitting.FITS: "",
    fitting.TIGHT: ", which is still tight",
    fitting.DOES_NOT_FIT: ", which still does not fit",
}


def find(step: Step) -> Iterator[Advice]:
    profile = step.profile
    if not (step.timeline and (trouble := _trouble(step)) and (blocks := _blocks(profile))):
        return
    inside = {row.name for name in blocks for row in profile.walk(name)}
    if any(work.phase == RECOMPUTE for row, work in step.work() if row.name in inside):
        return
    saved, largest = blocks.total(), max(blocks.values())
    dropped = max(saved - sum(_input_bytes(profile[name]) for name in blocks), 0)

    def freed(moment: Moment) -> float:
        """The block that is running holds all of its own again."""
        held = min(moment.held(SAVED, SCORES), saved) - largest * (moment.module in inside)
        return max(held, 0) * dropped / saved

    def again(row: Row) -> Iterator[Work]:
        """Backward has gathered any sharded weights already."""
        for work in row.work if row.name in inside else ():
            is_gathering = step.kind(work) == COLLECTIVE and not blocks_compute(work.axis)
            if work.phase == FORWARD and not (is_gathering or work.op.startswith("fsdp::")):
                yield work._replace(phase=RECOMPUTE)

    size, peak = step.bytes_saved(freed), profile.peak_bytes or 0
    # The peak of a step that ran out of memory is only that of the work that was done.
    outcome = " at that point" if step.has_raised else _OUTCOMES[_verdict(step, peak - size)]
    text = (
        f"The step {trouble}, and {places.spoken(blocks)} keep {units.size(saved)} for backward;"
        f" checkpoint each of them, and the peak would fall to about {units.size(peak - size)}"
        f"{outcome}"
    )
    yield Advice(CODE, places.main(blocks), text, -step.seconds_added(again), size)


def _trouble(step: Step) -> str:
    """Why it needs room, if it does. A real run that was tight has fitted; a sized one may not."""
    if step.has_note(OUT_OF_MEMORY_NOTE):
        return "ran out of memory"
    verdict = _verdict(step, step.profile.peak_bytes or 0)
    if verdict == fitting.TIGHT and step.profile.kind == SIZING:
        return "may not fit"
    return "does not fit" * (verdict == fitting.DOES_NOT_FIT)


def _verdict(step: Step, peak: int) -> str:
    return fitting.verdict(peak, step.peaks.memory) if step.peaks.memory else fitting.FITS


def _blocks(profile: Measurements) -> Counter[str]:
    """The outermost modules with siblings of their own type, and the bytes that each saves."""
    rows = profile.modules
    saved = Totals(rows, profile.operators).whole("saved_bytes")
    children = defaultdict(list)
    for index, parent in enumerate(parents_of(rows)):
        children[parent].append(index)
    whole = sum(saved[root] for root in children[-1])

    def under(parent: int) -> Iterator[int]:
        types = Counter(rows[child].type for child in children[parent])
        for child in (child for child in children[parent] if saved[child]):
            row = rows[child]
            if types[row.type] < 2 or not (row.calls and children[child] and row.role == MODULE):
                yield from under(child)
            elif saved[child] <= _MOST_IN_A_BLOCK * whole:
                yield child
            else:
                inner = list(under(child))
                yield from inner if 2 * sum(saved[one] for one in inner) > saved[child] else [child]

    return Counter({rows[index].name: saved[index] for index in under(-1)})


def _input_bytes(block: Row) -> float:
    """What a checkpoint keeps. Only the outputs' bytes are known, and a block's are alike."""
    outputs = sum(map(math.prod, block.output_shapes))
    first = math.prod(block.input_shapes[0]) if block.input_shapes else 0
    return block.activation_bytes * first / outputs if outputs else 0
