"""Modules' rows as a reader expects them, where the plain sums would mislead."""

import re
from collections.abc import Iterator

from ..results.figures import COLUMN, figures
from ..results.measurements import Measurements
from ..results.records import OPTIMIZER, OUTSIDE_NAME, SCOPE, SUMMARY, Work
from ..results.rows import Line
from ..results.totals import Totals, parents_of

SCOPE_NOTE = "A scope's row includes all that ran within it, so it overlaps those modules' rows."


def ran_once_cold(profile: Measurements) -> bool:
    """Whether the time is only that of a summary's one run, and so is not worth showing."""
    return profile.kind == SUMMARY and profile.timing is None


def rows_for_readers(profile: Measurements, phase: str | None, convention: str) -> list[Line]:
    """Modules' rows, with all that ran within each scope, and no count of calls for a container."""
    rows = profile.rows(phase=phase, convention=convention)
    for index, within in totals_within(profile, phase, convention).items():
        rows[index].update(within, saved_bytes=None)  # what is saved is not known by scope
    for row, is_container in zip(rows, containers(profile), strict=True):
        if is_container:
            row["calls"] = None
    if OUTSIDE_NAME in profile and phase in (None, OPTIMIZER):
        outside = next(row for row in rows if row["module"] == OUTSIDE_NAME)
        if stepped := profile.flops(OUTSIDE_NAME, phase=OPTIMIZER, convention=convention):
            outside["type"] = "optimizer" + " and more" * (stepped != outside["flops"])
    return rows


def containers(profile: Measurements) -> list[bool]:
    """Rows such as a ``ModuleList``'s, which are never called though what they hold runs."""
    rows = profile.modules
    ran = [bool(row.calls or row.work or row.seconds) for row in rows] + [False]
    for index, parent in reversed(list(enumerate(parents_of(rows)))):
        ran[parent] |= ran[index]
    return [ran[index] and not row.calls for index, row in enumerate(rows)]


def totals_within(
    profile: Measurements, phase: str | None, convention: str
) -> dict[int, dict[str, float | None]]:
    """By the index of each scope's row, its figures under the keys of `Profile.rows`."""
    totals = Totals((), profile.operators, phase, convention)
    return {
        index: {
            **{figure.key: totals.of_work(figure.key, work) for figure in figures(COLUMN, Work)},
            "seconds": seconds,
        }
        for index, work, seconds in within_scopes(profile, phase)
    }


def within_scopes(
    profile: Measurements, phase: str | None
) -> Iterator[tuple[int, list[Work], float | None]]:
    """The index of each scope's row, all the work that ran within it, and its time."""
    rows, parents = profile.modules, parents_of(profile.modules)
    for index in (index for index, row in enumerate(rows) if row.role == SCOPE):
        labels, above = [], index
        while above >= 0 and rows[above].role == SCOPE:
            labels.append(_label(profile, above, parents[above]))
            above = parents[above]
        if not set(labels) <= set(profile.scopes):  # a file of version 1 does not know
            continue
        module = rows[above].name if above >= 0 else None
        own = {row.name for row in profile.walk(rows[index].name)}  # its backward may come later
        inside = [
            work
            for row in profile.walk(module)
            for work in row.work
            if phase in (None, work.phase)
            and (row.name in own or all(label in work.within for label in labels))
        ]
        yield index, inside, profile.seconds(module, phase=phase, within=labels[0])


def _label(profile: Measurements, index: int, parent: int) -> str:
    """The name given to `scope`, without its parent's or the number that makes it unique."""
    name = profile.modules[index].name
    if parent >= 0:
        name = name.removeprefix(f"{profile.modules[parent].name}.")
    return name if name in profile.scopes else re.sub(r"#\d+$", "", name)
