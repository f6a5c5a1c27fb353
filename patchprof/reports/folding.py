"""The module tree as lines, with repeated blocks folded."""

import re
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property

from ..results.figures import COLUMN, figures
from ..results.measurements import Measurements
from ..results.records import Weight
from ..results.rows import Line
from ..results.ties import NOBODY, distinct_weights, holdings
from ..results.totals import parents_of, value_of

Order = Callable[[Line], str | float]
# What siblings must share to be folded: the name without its number, and the structure and costs
Likeness = tuple[str, Hashable]

NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})", re.DOTALL)
_COSTS = ("calls", "params", "trainable", "macs", "flops", "uncounted")
_NEGLIGIBLE = 0.005  # of the time


class Group:
    """Rows of one structure and cost, shown as one line with their sum."""

    def __init__(self, members: list[int], name: str, label: str, line: Line) -> None:
        self.members, self.name, self.line = members, name, line
        self.line.update(module=name, label=label)
        self.repeats = 1  # how many siblings it stands for
        self.is_odd = False  # it differs from numbered siblings of its own type
        self.shown: list[Group] = []


class Tree:
    """`rows` are those of `Profile.rows`. `keep` limits them to some, and their ancestors.

    `derive` renews, in a line of sums, the figures that cannot be summed.
    """

    def __init__(
        self,
        profile: Measurements,
        rows: list[Line],
        fold: bool = True,
        keep: set[int] | None = None,
        order: Order | None = None,
        derive: Callable[[Line], None] | None = None,
    ) -> None:
        self._derive = derive
        self._profile, self._rows, self._fold, self._order = profile, rows, fold, order
        self._children: list[list[int]] = [[] for _ in range(len(rows) + 1)]  # the last: the roots
        self._parents, self._keep = parents_of(profile.modules), keep
        for index, parent in enumerate(self._parents):
            self._children[parent].append(index)
        for index in reversed(range(len(rows))):
            if keep is not None and index in keep:
                keep.add(self._parents[index])

    def opened(self, depth: int | None = None) -> Group:
        """The parent of the roots, with every branch open down to `depth`."""
        pending = [top := Group([-1], "", "", {"depth": -1})]
        while pending:
            group = pending.pop()
            if depth is None or group.line["depth"] < depth:
                group.shown = self._groups_under(group)
                pending += group.shown
        return top

    def remainder(self, groups: list[Group]) -> Group:
        """One line for siblings that get none of their own."""
        members = [member for group in groups for member in group.members]
        label = f"... {sum(group.repeats for group in groups):,} more"
        blank = {"type": "", "input_shapes": None, "output_shapes": None}
        return Group([], label, label, self._sum(members) | blank)

    def _groups_under(self, parent: Group) -> list[Group]:
        alike: dict[
            Likeness | int, list[tuple[int, list[int]]]
        ] = {}  # an int: a row with no number
        # A group's members have one structure, so their children line up.
        for twins in zip(*(self._children[member] for member in parent.members), strict=True):
            members = [index for index in twins if self._is_shown(index)]
            if members:
                match = NUMBERED.fullmatch(self._label(members[0])) if self._fold else None
                key = (match[1], (len(members), self._kind(members))) if match else members[0]
                alike.setdefault(key, []).append((int(match[2]) if match else 0, members))
        for pair in [
            k for k, run in alike.items() if isinstance(k, tuple) and k[0] and len(run) == 2
        ]:
            # ln_1 and ln_2 are two parts of a block, not a repetition.
            alike[pair], alike[pair[0], (pair, "second")] = alike[pair][:1], alike[pair][1:]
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

    def _group(self, parent: Group, key: Likeness | int, run: list[tuple[int, list[int]]]) -> Group:
        members = [member for _, twins in run for member in twins]
        label = self._label(members[0])
        if len(run) > 1 and isinstance(key, tuple):
            label = key[0] + ranges([number for number, _ in run])
        name = f"{parent.name}.{label}" if parent.name else label
        if len(members) == 1:
            name = self._rows[members[0]]["module"]
        times = f" x{len(run)}" if len(run) > 1 else ""
        group = Group(
            members, name, (name if label[:1].isdigit() else label) + times, self._sum(members)
        )
        group.repeats = len(run)
        if len(members) > 1:
            group.line["module"] += f" x{len(members)}"
        return group

    def _sum(self, members: list[int]) -> Line:
        line = dict(self._rows[members[0]])
        if len(members) > 1:
            for key, value in line.items():
                if key != "depth" and isinstance(value, int | float):
                    line[key] = sum(self._rows[member][key] or 0 for member in members)
            if self._has_ties:
                line |= self._weight_figures(members)
            if self._derive:
                self._derive(line)
        return line

    def _weight_figures(self, members: list[int]) -> dict[str, int]:
        rows = (row for m in members for row in self._profile.walk(self._rows[m]["module"]))
        weights = distinct_weights(rows)
        return {f.key: sum(value_of(f.key, w) for w in weights) for f in figures(COLUMN, Weight)}

    @cached_property
    def _has_ties(self) -> bool:
        return any(held.earlier_row != NOBODY for held in holdings(self._profile.modules))

    def _is_shown(self, index: int) -> bool:
        row, is_root = self._rows[index], self._parents[index] < 0
        if self._keep is not None:
            return index in self._keep
        if not is_root or row["type"] or row["flops"] or row["uncounted"] or len(self._rows) == 1:
            return True
        return (row["seconds"] or 0) > _NEGLIGIBLE * (self._profile.seconds() or 0)

    def _label(self, index: int) -> str:
        name, parent = self._rows[index]["module"], self._parents[index]
        return name.removeprefix(self._rows[parent]["module"] + ".") if parent >= 0 else name

    def _kind(self, members: list[int]) -> tuple[int, ...]:
        costs = (sum(self._rows[member][key] or 0 for member in members) for key in _COSTS)
        return (self._structures[members[0]], *costs)

    @cached_property
    def _structures(self) -> list[int]:
        """Equal for two rows when their subtrees have the same types, names, weights and shapes."""
        known: dict[Hashable, int] = {}
        structures = [0] * len(self._rows)
        for index, row in reversed(list(enumerate(self._profile.modules))):
            weights = tuple((w.name, w.role, w.shape, w.dtype) for w in row.weights)
            below = tuple(
                (self._label(child), structures[child]) for child in self._children[index]
            )
            structure = row.type, weights, below, row.input_shapes, row.output_shapes
            structures[index] = known.setdefault(structure, len(known))
        return structures


def _mark_odd(numbered: list[tuple[str, Group]]) -> None:
    usual: dict[str, int] = {}
    for stem, group in numbered:
        usual[stem] = max(usual.get(stem, 0), len(group.members))
    for stem, group in numbered:
        group.is_odd = 2 * len(group.members) < usual[stem]


def preorder(top: Group) -> Iterator[Group]:
    pending = top.shown[::-1]
    while pending:
        yield (group := pending.pop())
        pending += reversed(group.shown)


def ranges(numbers: list[int]) -> str:
    """``0-22,24-47``, or ``0,2,..398`` where that would be long."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ",".join(parts if len(parts) <= 4 else [*parts[:2], f"..{parts[-1]}"])
