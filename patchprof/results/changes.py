"""What differs between two profiles."""

from collections.abc import Iterable
from typing import NamedTuple

from .measurements import Measurements
from .rows import by_operator
from .totals import Totals, parents_of

ADDED, REMOVED, CHANGED = "added", "removed", "changed"


class Figures(NamedTuple):
    flops: int = 0
    macs: int = 0
    params: int = 0
    bytes: int = 0  # of weights, buffers and tensors saved for backward
    uncounted: int = 0

    def plus(self, other: Iterable[int], sign: int = 1) -> "Figures":
        return Figures(*(mine + sign * theirs for mine, theirs in zip(self, other, strict=True)))


_NONE = Figures()


class Change(NamedTuple):
    name: str
    status: str
    old: Figures
    new: Figures

    @property
    def delta(self) -> Figures:
        return self.new.plus(self.old, -1)


class Branch(NamedTuple):
    """The change in a module with its children."""

    change: Change
    children: list["Branch"]  # those in which anything changed, largest first


def own_figures(profile: Measurements, convention: str) -> dict[str, Figures]:
    """Each row without its children. A tied weight counts for the first row that holds it."""
    totals = Totals(profile.modules, profile.operators, None, convention)
    held = map(
        sum, zip(*map(totals.own, ("param_bytes", "buffer_bytes", "saved_bytes")), strict=True)
    )
    columns = zip(
        *map(totals.own, ("flops", "macs", "params")), held, totals.own("uncounted"), strict=True
    )
    return {row.name: Figures(*own) for row, own in zip(profile.modules, columns, strict=True)}


def module_changes(old: Measurements, new: Measurements, convention: str) -> list[Change]:
    """They add up to the whole change: a parent that stays shows only its own part."""
    before, after = _merged_under_top(old, new, convention), _merged_under_top(new, old, convention)
    return _changes(before, after)


def _merged_under_top(
    profile: Measurements, other: Measurements, convention: str
) -> dict[str, Figures]:
    """Own figures, but a subtree that `other` lacks is one entry."""
    figures, rows, tops = own_figures(profile, convention), profile.modules, list[str]()
    for row, parent in zip(rows, parents_of(rows), strict=True):
        is_inside = parent >= 0 and rows[parent].name not in other and row.name not in other
        tops.append(tops[parent] if is_inside else row.name)
        if is_inside:
            figures[tops[-1]] = figures[tops[-1]].plus(figures.pop(row.name))
    return figures


def branch_changes(old: Measurements, new: Measurements, convention: str) -> list[Branch]:
    """The roots of both trees laid over each other, without the branches that are the same."""
    parents: dict[str, str | None] = {}
    for rows in (new.modules, old.modules):  # a parent comes before its children
        for row, parent in zip(rows, parents_of(rows), strict=True):
            parents.setdefault(row.name, rows[parent].name if parent >= 0 else None)
    before, after = own_figures(old, convention), own_figures(new, convention)
    differs = {name for name in parents if before.get(name, _NONE) != after.get(name, _NONE)}
    below: dict[str | None, list[Branch]] = {}
    for name, above in reversed(parents.items()):
        status = ADDED if name not in old else CHANGED if name in new else REMOVED
        change = Change(name, status, before.get(name, _NONE), after.get(name, _NONE))
        if name in differs or name in below:
            children = _largest_first(below.pop(name, []))
            below.setdefault(above, []).append(Branch(change, children))
        if above is not None:
            before[above] = before.get(above, _NONE).plus(change.old)
            after[above] = after.get(above, _NONE).plus(change.new)
    return _largest_first(below.get(None, []))


def _largest_first(last_to_first: list[Branch]) -> list[Branch]:
    """Equal changes come in the model's order."""
    return sorted(last_to_first, key=lambda branch: size_order(branch.change), reverse=True)[::-1]


def operator_changes(old: Measurements, new: Measurements, convention: str) -> list[Change]:
    before, after = (
        {
            row["operator"]: Figures(row["flops"], row["macs"], uncounted=row["uncounted"])
            for row in by_operator(profile, None, convention)
            if row["flops"] or row["macs"] or row["uncounted"]
        }
        for profile in (old, new)
    )
    return _changes(before, after)


def _changes(before: dict[str, Figures], after: dict[str, Figures]) -> list[Change]:
    found = []
    for name in before | after:
        if before.get(name) != after.get(name):
            status = ADDED if name not in before else CHANGED if name in after else REMOVED
            found.append(
                Change(name, status, before.get(name, Figures()), after.get(name, Figures()))
            )
    return sorted(found, key=size_order)


def size_order(change: Change) -> list[int]:
    """Sorts the largest first."""
    return [-abs(difference) for difference in change.delta]
