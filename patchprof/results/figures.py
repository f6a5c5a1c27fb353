"""The table of figures: each one's key and unit, how it is read from a record, and how it merges.

A line here is all that a figure needs to reach ``rows``, CSV, the text report and the page.
"""

from collections.abc import Callable, Hashable
from operator import add, attrgetter
from typing import Any, NamedTuple, TypeVar

from .records import BUFFER, COLLECTIVE, TRAINABLE, Call, Operator, Row, Weight, Work

AMOUNT, BYTES, SECONDS, TIMES = "amount", "bytes", "seconds", "times"  # units
# Where a figure is shown. Each level includes the one before it.
HIDDEN, COLUMN, MEASURE = range(3)  # nowhere; in rows, CSV and text; in the page's charts too


class Figure(NamedTuple):
    key: str
    title: str
    unit: str
    record: type[Work | Weight | Row]
    field: str = ""  # the record's field that holds it. Empty if `read` works it out.
    # By default the field's value. It gets the record and, for a Work, its operator and convention.
    read: Callable[..., int] | None = None
    merge: Callable[[Any, Any], object] = add  # of the field's values on two ranks
    shown: int = MEASURE
    includes_children: bool = True
    needs_memory: bool = False  # it is None unless memory was tracked


def flops_of(work: Work | Call, operator: Operator, convention: str) -> int:
    if convention == "matmul":
        return 2 * work.macs
    if convention == "fvcore":
        return work.macs + work.fvcore_flops
    return work.flops if convention == "all" or operator.deepspeed else 0


def _memory_traffic(work: Work, operator: Operator, convention: str) -> int:
    """A collective's bytes cross the network, not the memory bus."""
    return 0 if operator.kind == COLLECTIVE else work.bytes


def _longer(one: float | None, other: float | None) -> float | None:
    return max((seconds for seconds in (one, other) if seconds is not None), default=None)


# Ranks add up their work. Time and memory are the worst rank's, which is what a job waits for.
# Ranks describe the same weights, so the figures of a Weight have no field to merge.
# fmt: off
_TABLE = (
    Figure("flops", "FLOPs", AMOUNT, Work, "flops", flops_of),
    Figure("macs", "MACs", AMOUNT, Work, "macs"),
    Figure("bytes_moved", "moved (est.)", BYTES, Work, "bytes", _memory_traffic, shown=COLUMN),
    Figure("uncounted", "uncounted", TIMES, Work, "uncounted", shown=COLUMN),
    Figure("operator_calls", "calls", TIMES, Work, "calls", shown=HIDDEN),
    Figure("masked_macs", "masked MACs", AMOUNT, Work, "masked_macs", shown=HIDDEN),
    Figure("unread_masks", "unread masks", TIMES, Work, "unread_masks", shown=HIDDEN),
    Figure("fvcore_flops", "fvcore's terms", AMOUNT, Work, "fvcore_flops", shown=HIDDEN),
    Figure("activations", "activations", AMOUNT, Work, "activations", shown=HIDDEN),
    Figure("unaligned_macs", "unaligned MACs", AMOUNT, Work, "unaligned_macs", shown=HIDDEN),
    Figure("vector_macs", "vector MACs", AMOUNT, Work, "vector_macs", shown=HIDDEN),
    Figure("nhwc_macs", "channels-last MACs", AMOUNT, Work, "nhwc_macs", shown=HIDDEN),
    Figure("tiled_macs", "tiled MACs", AMOUNT, Work, "tiled_macs", shown=HIDDEN),
    Figure("fused_calls", "fused calls", TIMES, Work, "fused_calls", shown=HIDDEN),
    Figure("syncs", "syncs", TIMES, Work, "syncs", shown=HIDDEN),
    Figure("score_bytes", "scores moved", BYTES, Work, "score_bytes", shown=HIDDEN),
    Figure("operator_seconds", "time", SECONDS, Work, "seconds", merge=_longer, shown=HIDDEN),
    Figure("peak_bytes", "peak memory", BYTES, Work, "peak_bytes", merge=max, shown=HIDDEN),

    Figure("params", "params", AMOUNT, Weight, read=lambda w: w.whole * (w.role != BUFFER)),
    Figure("trainable", "trainable", AMOUNT, Weight, shown=COLUMN,
           read=lambda w: w.whole * (w.role == TRAINABLE)),
    Figure("expert_params", "experts", AMOUNT, Weight, shown=HIDDEN,
           read=lambda w: w.whole * (w.role != BUFFER and w.expert_ranks > 0)),
    Figure("param_bytes", "weights", BYTES, Weight, shown=COLUMN,
           read=lambda w: w.bytes * (w.role != BUFFER)),
    Figure("buffer_bytes", "buffers", BYTES, Weight, shown=COLUMN,
           read=lambda w: w.bytes * (w.role == BUFFER)),
    Figure("gradient_bytes", "gradients", BYTES, Weight, shown=HIDDEN, needs_memory=True,
           read=attrgetter("gradient_bytes")),
    Figure("state_bytes", "optimizer", BYTES, Weight, shown=HIDDEN, needs_memory=True,
           read=attrgetter("state_bytes")),

    Figure("calls", "calls", TIMES, Row, "calls", shown=COLUMN, includes_children=False),
    Figure("saved_bytes", "saved", BYTES, Row, "saved_bytes", merge=max, shown=COLUMN,
           needs_memory=True),
    Figure("activation_bytes", "output size", BYTES, Row, "activation_bytes", merge=max,
           shown=COLUMN, needs_memory=True, includes_children=False),
)
# fmt: on
FIGURES = {figure.key: figure for figure in _TABLE}
# What memory is used for. Each figure's title is the word that reports have for that use.
MEMORY_USES = ("param_bytes", "buffer_bytes", "gradient_bytes", "state_bytes", "saved_bytes")


def figures(shown: int, *records: type) -> list[Figure]:
    """Those that are shown at least so widely. With `records`, only the figures of those."""
    return [f for f in FIGURES.values() if f.shown >= shown and f.record in (records or [f.record])]


_MERGES = {
    record: {figure.field: figure.merge for figure in figures(HIDDEN, record) if figure.field}
    for record in (Work, Row)
}
_Record = TypeVar("_Record", Work, Row)
WORK_COUNTS = tuple(field for field, merge in _MERGES[Work].items() if merge is add)
# What two records of one row must share to be added up: every field that is no figure
kind_of: Callable[[Work], Hashable] = attrgetter(
    *(f for f in Work._fields if f not in _MERGES[Work])
)


def combined(one: _Record, other: _Record) -> _Record:
    """The first record, with the figures of both."""
    merged: dict[str, Any] = {
        field: merge(getattr(one, field), getattr(other, field))
        for field, merge in _MERGES[type(one)].items()
    }
    return one._replace(**merged)
