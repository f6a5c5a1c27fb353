"""One device's memory over a run, by use, in bounded space.

A storage's use is often known only later: a tensor turns out to be a gradient, or to be saved.
So the history keeps when each storage was alive, and sorts them by use when it is read.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from heapq import nlargest
from itertools import accumulate
from typing import NamedTuple

from ...results.peak import OTHER, USES, LiveTensor, Moment, Peak
from ...results.records import FORWARD, OUTSIDE_NAME, PHASES
from ..tree import Node
from .contents import Contents, Occasion

MOST_MARKS = 2**15  # beyond these, a history is thinned
STRETCHES = 160  # a profile keeps the highest moment of each phase in each of these
MOST_TENSORS = 10
_STRETCHES_WHILE_RUNNING = 2**10
_OPEN = 2**63


@dataclass(eq=False, slots=True)
class Stay:
    """A storage is alive at this size for the marks from `start` up to `stop`."""

    contents: Contents
    size: int
    start: int
    stop: int = _OPEN
    is_saved: bool = False
    may_change: bool = False  # it has ended, but may yet turn out not to have been

    @property
    def use(self) -> str:
        return self.contents.use(self.is_saved)

    def covers(self, mark: "Mark") -> bool:
        return self.start <= mark.position < self.stop


class Mark(NamedTuple):
    """The end of a kernel."""

    position: int
    occasion: Occasion
    seconds: float | None


class _Level(NamedTuple):
    mark: Mark
    by_use: Counter[str]


@dataclass
class History:
    marks: list[Mark] = field(default_factory=list)
    stays: list[Stay] = field(default_factory=list)
    clock: int = 0  # the position of the next mark
    can_thin: bool = True
    settled: dict[int, Counter[str]] = field(default_factory=dict)  # of stays that were dropped

    def begin(self, contents: Contents, size: int, is_old: bool = False) -> Stay:
        self.stays.append(stay := Stay(contents, size, 0 if is_old else self.clock))
        return stay

    def end(self, stay: Stay) -> None:
        stay.stop = min(stay.stop, self.clock)

    def mark(self, occasion: Occasion, seconds: float | None) -> None:
        if self.can_thin and len(self.marks) >= MOST_MARKS:
            self._thin()
        self.marks.append(Mark(self.clock, occasion, seconds))
        self.clock += 1

    def _thin(self) -> None:
        """Keep few marks, and only sums of the storages that have gone, except the peak's.

        Which mark is highest depends on whether the stays that may change do, so both are kept.
        """
        certain = [stay for stay in self.stays if not stay.may_change]
        readings = self, replace(self, stays=certain)
        kept = {mark for one in readings for mark in one._highest(_STRETCHES_WHILE_RUNNING)}
        self.marks = sorted(kept, key=lambda mark: mark.position)
        tops = [max(self._levels(self.marks, one.stays), key=_height).mark for one in readings]
        ended = (stay for stay in certain if stay.stop != _OPEN)
        gone = {stay for stay in ended if not (stay.size and any(map(stay.covers, tops)))}
        self.settled = {one.mark.position: one.by_use for one in self._levels(self.marks, gone)}
        self.stays = [stay for stay in self.stays if stay not in gone]

    def totals(self) -> list[int]:
        """The bytes alive at each mark."""
        settled = {position: by_use.total() for position, by_use in self.settled.items()}
        sums = _sums(self.marks, self.stays)
        return [n + settled.get(mark.position, 0) for mark, n in zip(self.marks, sums, strict=True)]

    def _highest(self, stretches: int) -> list[Mark]:
        """Of each phase in each stretch, in order. A tie goes to the earlier."""
        best: dict[tuple[int, str], tuple[int, Mark]] = {}
        for mark, total in zip(self.marks, self.totals(), strict=True):
            key = mark.position * stretches // self.clock, _phase(mark)
            if key not in best or total > best[key][0]:
                best[key] = total, mark
        return sorted((mark for _, mark in best.values()), key=lambda mark: mark.position)

    def _levels(self, marks: list[Mark], stays: Iterable[Stay]) -> list[_Level]:
        alike = defaultdict(list)
        for stay in stays:
            alike[stay.use].append(stay)
        levels = [_Level(mark, Counter(self.settled.get(mark.position))) for mark in marks]
        for use, own in alike.items():
            for level, size in zip(levels, _sums(marks, own), strict=True):
                level.by_use[use] += size
        return levels

    def explain(self, peak: int, names: dict[Node, str]) -> tuple[Peak, tuple[Moment, ...]]:
        if not self.marks:  # no kernel ran, but weights are there all the same
            idle = History([Mark(self.clock, Occasion(), None)], self.stays, self.clock + 1)
            return idle.explain(peak, names)
        levels = self._levels(self._highest(STRETCHES), self.stays)
        top = max(levels, key=_height)
        # A storage that came and went between two kernels is in the peak, though at no mark.
        whole = top._replace(by_use=top.by_use + Counter({OTHER: peak - _height(top)}))
        moments = tuple(_moment(whole if level is top else level, names) for level in levels)
        at = _moment(whole, names)
        alive = (stay for stay in self.stays if stay.size and stay.covers(top.mark))
        largest = nlargest(MOST_TENSORS, alive, key=lambda stay: stay.size)
        heights = {phase: [m.bytes for m in moments if m.phase == phase] for phase in PHASES}
        found = Peak(
            phase=at.phase,
            module=at.module,
            op=at.op,
            by_use=at.by_use,
            tensors=tuple(_tensor(stay, names) for stay in largest),
            by_phase={phase: max(sizes) for phase, sizes in heights.items() if sizes},
        )
        return found, moments


def _sums(marks: list[Mark], stays: Iterable[Stay]) -> list[int]:
    """At each mark, the bytes of the stays that cover it."""
    positions, changes = [mark.position for mark in marks], [0] * (len(marks) + 1)
    for stay in stays:
        changes[bisect_left(positions, stay.start)] += stay.size
        changes[bisect_left(positions, stay.stop)] -= stay.size
    return list(accumulate(changes[:-1]))


def _height(level: _Level) -> int:
    return level.by_use.total()


def _phase(mark: Mark) -> str:
    return mark.occasion.place.phase if mark.occasion.place else FORWARD


def _name(node: Node | None, names: dict[Node, str]) -> str:
    return names.get(node, OUTSIDE_NAME) if node else OUTSIDE_NAME


def _moment(level: _Level, names: dict[Node, str]) -> Moment:
    position, occasion, seconds = level.mark
    by_use = {use: level.by_use[use] for use in USES if level.by_use[use]}
    module = _name(occasion.node, names)
    return Moment(position, _phase(level.mark), module, occasion.op, by_use, seconds)


def _tensor(stay: Stay, names: dict[Node, str]) -> LiveTensor:
    contents, maker = stay.contents, stay.contents.maker or Occasion()
    return LiveTensor(
        module=_name(contents.holder or maker.node, names),
        shape=contents.shape_at(stay.size),
        dtype=str(contents.dtype).removeprefix("torch."),
        bytes=stay.size,
        use=stay.use,
        op=maker.op,
    )
