"""What activation checkpointing would save and cost, in a step that does not fit."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from ..hardware import fitting
from ..results import units
from ..results.layout import blocks_compute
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
    if not (step.timeline and (trouble := _trouble(step)) and (blocks := _blocks(step))):
        return
    inside = {row.name for name in blocks for row in profile.walk(name)}
    saved = round(blocks.total() * step.in_flight)
    largest = max(size / _calls(step, profile[name]) for name, size in blocks.items())
    kept = sum(_input_bytes(profile[name]) for name in blocks) / step.passes
    dropped = max(1 - kept / blocks.total(), 0)  # a share

    def freed(moment: Moment) -> float:
        """The block that is running holds all of its own again."""
        held = min(moment.held(SAVED, SCORES), saved) - largest * (moment.module in inside)
        return max(held, 0) * dropped

    def again(row: Row) -> Iterator[Work]:
        """Backward has gathered any sharded weights already."""
        for work in row.work if row.name in inside else ():
            is_gathering = step.kind(work) == COLLECTIVE and not blocks_compute(work.axis)
            if work.phase == FORWARD and not (is_gathering or work.op.startswith("fsdp::")):
                yield work._replace(phase=RECOMPUTE)

    size, peak = step.bytes_saved(freed), profile.peak_bytes or 0
    # The peak of a step that ran out of memory is only that of the work that was done.
    outcome = " at that point" if step.has_raised else _OUTCOMES[_verdict(step, peak - size)]
    outcome += " on this stage, though another's may then be higher" * bool(step.other_peaks)
    ending, whom = ("", "each of them") if len(blocks) > 1 else ("s", "each call of it")
    text = (
        f"The step {trouble}, and {places.spoken(blocks)} keep{ending} {units.size(saved)} for"
        f" backward; checkpoint {whom}, and the peak would fall to about {units.size(peak - size)}"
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


def _calls(step: Step, row: Row) -> float:
    """In each pass."""
    return max(row.calls / step.passes, 1)


def _blocks(step: Step) -> Counter[str]:
    """The outermost modules that repeat and are not checkpointed yet, and what each saves."""
    profile, rows = step.profile, step.profile.modules
    saved = Totals(rows, profile.operators).whole("saved_bytes")
    children = defaultdict(list)
    for index, parent in enumerate(parents_of(rows)):
        children[parent].append(index)
    most = _MOST_IN_A_BLOCK * sum(saved[root] for root in children[-1])

    def is_small(index: int) -> bool:
        return saved[index] / _calls(step, rows[index]) <= most

    def under(parent: int) -> Iterator[int]:
        for child in (child for child in children[parent] if saved[child]):
            row = rows[child]
            peers = [one for one in children[parent] if rows[one].type == row.type]
            repeats = len(peers) > 1 or _calls(step, row) > 1
            if not (repeats and row.calls and children[child] and row.role == MODULE):
                yield from under(child)
            elif row.type != "Sequential" and all(map(is_small, peers)):
                yield child
            else:
                inner = list(under(child))
                yield from inner if 2 * sum(saved[one] for one in inner) > saved[child] else [child]

    def is_redone(row: Row) -> bool:
        return any(work.phase == RECOMPUTE for one in profile.walk(row.name) for work in one.work)

    return Counter({rows[at].name: saved[at] for at in under(-1) if not is_redone(rows[at])})


def _input_bytes(block: Row) -> float:
    """What its checkpoints keep. Only the outputs' bytes are known, and a block's are alike."""
    outputs = sum(map(math.prod, block.output_shapes))
    first = math.prod(block.input_shapes[0]) if block.input_shapes else 0
    return block.activation_bytes * first / outputs if outputs else 0
