"""The module tree as lines: repeated blocks folded, and the costliest branches opened first."""

import heapq
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count
from typing import Any

from ..results.measurements import Measurements
from ..results.records import BUFFER
from ..results.totals import parents_of

Line = dict[str, Any]

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})", re.DOTALL)
_COSTS = ("calls", "params", "trainable", "macs", "flops", "uncounted")
_NOT_SUMMED = ("module", "type", "depth", "output_shapes")


class _Group:
    """Rows of one structure and cost, shown as one line with their sum."""

    def __init__(self, members: list[int], name: str, label: str, line: Line) -> None:
        self.members, self.name, self.line = members, name, line
        self.line.update(module=name, label=label)
        self.is_odd = False  # it differs from numbered siblings of its own type
        self.shown: list[_Group] = []


class Tree:
    def __init__(
        self,
        profile: Measurements,
        rows: list[Line],
        fold: bool,
        keep: set[int] | None,
        order: Callable[[Line], Any] | None,
    ) -> None:
        self._profile, self._rows, self._fold, self._order = profile, rows, fold, order
        self._children: list[list[int]] = [[] for _ in range(len(rows) + 1)]  # the last: the roots
        self._parents, self._keep = parents_of(profile.modules), keep
        for index, parent in enumerate(self._parents):
            self._children[parent].append(index)
        for index in reversed(range(len(rows))):
            if keep is not None and index in keep:
                keep.add(self._parents[index])

    def lines(self, depth: int | None, most: int | None) -> list[Line]:
        top = _Group([-1], "", "", {"depth": -1})
        if most is None or depth is not None or self._keep is not None:
            self._open_all(top, depth)
        else:
            self._open_best(top, most)
        return [group.line for group in _preorder(top)]

    def _open_all(self, top: _Group, depth: int | None) -> None:
        pending = [top]
        while pending:
            group = pending.pop()
            if depth is None or group.line["depth"] < depth:
                group.shown = self._groups_under(group)
                pending += group.shown

    def _open_best(self, top: _Group, room: int) -> None:
        """Branches that hide an odd block come first, then the rest by cost."""
        waiting: list[Any] = [((), 0, top)]
        arrival = count(1)
        while waiting and room > 1:
            group = heapq.heappop(waiting)[-1]
            below = self._groups_under(group)
            if len(below) > room:
                # A long list is cut short if the report would otherwise say little.
                if not (room > 8 or group is top or any(g.is_odd for g in below)):
                    continue
                below = self._cut(below, room)
            group.shown, room = below, room - len(below)
            for child in below:
                if child.members and self._children[child.members[0]]:
                    hides_odd = any(self._hides_odd[member] for member in child.members)
                    rank = not hides_odd, -child.line["flops"], -child.line["params"]
                    heapq.heappush(waiting, (rank, next(arrival), child))

    def _cut(self, groups: list[_Group], room: int) -> list[_Group]:
        ranked = sorted(groups, key=lambda g: (not g.is_odd, -g.line["flops"], -g.line["params"]))
        kept, rest = set(ranked[: room - 1]), ranked[room - 1 :]
        members = [member for group in rest for member in group.members]
        label = f"... {len(members):,} more"
        others = _Group([], label, label, self._sum(members) | {"type": ""})
        return [*(group for group in groups if group in kept), others]

    def _groups_under(self, parent: _Group) -> list[_Group]:
        alike: dict[Any, list[tuple[int, list[int]]]] = {}
        # A group's members have one structure, so their children line up.
        for twins in zip(*(self._children[member] for member in parent.members), strict=True):
            members = [index for index in twins if self._is_shown(index)]
            if members:
                match = _NUMBERED.fullmatch(self._label(members[0])) if self._fold else None
                key = (match[1], len(members), self._kind(members)) if match else members[0]
                alike.setdefault(key, []).append((int(match[2]) if match else 0, members))
        for key in [key for key, run in alike.items() if len(run) == 2 and key[0]]:
            # ln_1 and ln_2 are two parts of a block, not a repetition.
            alike[key], alike[(*key, "second")] = alike[key][:1], alike[key][1:]
        runs = sorted(alike.items(), key=lambda item: item[1][0][1][0])
        groups = [self._group(parent, key, run) for key, run in runs]
        _mark_odd(
            [
                (key[0], g)
                for (key, _), g in zip(runs, groups, strict=True)
                if isinstance(key, tuple)
            ]
        )
        return sorted(groups, key=lambda g: self._order(g.line)) if self._order else groups  # type: ignore[misc]

    def _group(self, parent: _Group, key: Any, run: list[tuple[int, list[int]]]) -> _Group:
        members = [member for _, twins in run for member in twins]
        label = self._label(members[0])
        if len(run) > 1:
            label = key[0] + _ranges([number for number, _ in run])
        name = f"{parent.name}.{label}" if parent.name else label
        if len(members) == 1:
            name = self._rows[members[0]]["module"]
        times = f" x{len(run)}" if len(run) > 1 else ""
        group = _Group(
            members, name, (name if label[:1].isdigit() else label) + times, self._sum(members)
        )
        if len(members) > 1:
            group.line["module"] += f" x{len(members)}"
        return group

    def _sum(self, members: list[int]) -> Line:
        line = dict(self._rows[members[0]])
        if len(members) > 1:
            for key, value in line.items():
                if key not in _NOT_SUMMED and value is not None:
                    line[key] = sum(self._rows[member][key] for member in members)
            if self._has_ties:
                line["params"] = self._distinct_params(members)
        return line

    def _distinct_params(self, members: list[int]) -> int:
        rows = (row for m in members for row in self._profile.walk(self._rows[m]["module"]))
        return sum(
            {w.key: w.whole for row in rows for w in row.weights if w.role != BUFFER}.values()
        )

    @cached_property
    def _has_ties(self) -> bool:
        keys = [weight.key for row in self._profile.modules for weight in row.weights]
        return len(set(keys)) < len(keys)

    def _is_shown(self, index: int) -> bool:
        row, is_root = self._rows[index], self._parents[index] < 0
        if self._keep is not None:
            return index in self._keep
        is_idle_outside = is_root and not row["type"] and not (row["flops"] or row["uncounted"])
        return not is_idle_outside or len(self._rows) == 1

    def _label(self, index: int) -> str:
        name, parent = self._rows[index]["module"], self._parents[index]
        return name.removeprefix(self._rows[parent]["module"] + ".") if parent >= 0 else name

    def _kind(self, members: list[int]) -> tuple[int, ...]:
        costs = (sum(self._rows[member][key] for member in members) for key in _COSTS)
        return (self._structures[members[0]], *costs)

    @cached_property
    def _structures(self) -> list[int]:
        """Equal for two rows when their subtrees have the same types, names and weights."""
        known: dict[Any, int] = {}
        structures = [0] * len(self._rows)
        for index, row in reversed(list(enumerate(self._profile.modules))):
            weights = tuple((w.name, w.role, w.shape, w.dtype) for w in row.weights)
            below = tuple(
                (self._label(child), structures[child]) for child in self._children[index]
            )
            structures[index] = known.setdefault((row.type, weights, below), len(known))
        return structures

    @cached_property
    def _hides_odd(self) -> list[bool]:
        """Whether a row has, anywhere below it, a few odd blocks among many that are alike."""
        hides = [False] * (len(self._rows) + 1)
        for index in reversed(range(len(self._rows))):
            children = self._children[index]
            if len(children) > 3 and self._fold and _NUMBERED.fullmatch(self._label(children[0])):
                kinds = {self._kind([child]) for child in children}
                hides[index] |= 1 < len(kinds) <= len(children) // 2
            hides[self._parents[index]] |= hides[index]
        return hides


def _mark_odd(numbered: list[tuple[str, _Group]]) -> None:
    usual: dict[str, int] = {}
    for stem, group in numbered:
        usual[stem] = max(usual.get(stem, 0), len(group.members))
    for stem, group in numbered:
        group.is_odd = 2 * len(group.members) < usual[stem]


def _preorder(top: _Group) -> Iterator[_Group]:
    pending = top.shown[::-1]
    while pending:
        yield (group := pending.pop())
        pending += reversed(group.shown)


def _ranges(numbers: list[int]) -> str:
    """``0-22,24-47``, or ``0,2,..398`` where that would be long."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ",".join(parts if len(parts) <= 4 else [*parts[:2], f"..{parts[-1]}"])
