"""A sized step, cut at its blocks. Pipelines and plans put these parts together in other ways."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ..results.figures import WORK_COUNTS, combined, kind_of
from ..results.measurements import Measurements
from ..results.records import MODULE, Row, Work
from ..results.ties import distinct_weights


class Part(NamedTuple):
    """A block, or the modules before, between or after the blocks."""

    is_block: bool
    rows: tuple[Row, ...]

    @property
    def saved_bytes(self) -> int:
        return sum(row.saved_bytes for row in self.rows)


def parts_of(profile: Measurements, blocks: Sequence[str]) -> list[Part]:
    """In the model's order. The model's own work, which is mostly its loss, is in the last."""
    groups: list[tuple[bool, list[Row]]] = [(False, [])]
    starts, last = set(blocks), list[Row]()
    for row in profile.modules:
        is_block, rows = groups[-1]
        if row.role != MODULE or not row.depth:
            last.append(row)
        elif is_block and row.depth > rows[0].depth:
            rows.append(row)
        elif is_block or row.name in starts:
            groups.append((row.name in starts, [row]))
        else:
            rows.append(row)
    if groups[-1][0] or len(groups) == 1:
        groups.append((False, []))
    groups[-1][1].extend(last)
    return [Part(is_block, tuple(rows)) for is_block, rows in groups]


def held_bytes(rows: Iterable[Row]) -> int:
    """Of weights, gradients and the optimizer's state."""
    return sum(w.bytes + w.gradient_bytes + w.state_bytes for w in distinct_weights(rows))


def scaled(work: Work, factor: float) -> Work:
    return with_counts(work, (round(getattr(work, name) * factor) for name in WORK_COUNTS))


def with_counts(work: Work, counts: Iterable[int]) -> Work:
    """`counts` are in the order of `WORK_COUNTS`."""
    return work._replace(**dict(zip(WORK_COUNTS, counts, strict=True)))  # type: ignore[arg-type]


def added(work: Iterable[Work]) -> tuple[Work, ...]:
    """One record of each kind."""
    sums: dict[Hashable, Work] = {}
    for one in work:
        kind = kind_of(one)
        sums[kind] = combined(sums[kind], one) if kind in sums else one
    return tuple(sums.values())


def condensed(rows: Iterable[Row]) -> tuple[Work, ...]:
    """Layers are added up, but not unlike modules: one may be memory-bound and the next not."""
    alike: dict[str, list[Work]] = {}
    for row in rows:
        alike.setdefault(re.sub(r"\d+", "", row.name), []).extend(row.work)
    return tuple(one for work in alike.values() for one in added(work))
