"""Two profiles side by side."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..results import changes, circumstances, names, units
from ..results.changes import Branch, Change
from ..results.measurements import Measurements
from ..results.records import CONVENTIONS
from ..results.setup import Sparsity
from ..results.spelling import either
from ..results.totals import Totals
from . import escaping, formats, header, pages, tables, text
from .columns import Show
from .like_changes import Folding
from .models import weight_bytes
from .output import encodable
from .remarks import notes, shortfall

_MOST_ON_SCREEN = 12
_NEARLY_ALL = 0.9


class _Section(NamedTuple):
    titles: list[str]
    cells: list[list[str]]
    is_text: list[bool]


class Comparison:
    """What was added, removed or changed, largest first. `patchprof.compare` makes one."""

    def __init__(
        self,
        old: Measurements,
        new: Measurements,
        convention: str,
        labels: Sequence[str] | None = None,
    ) -> None:
        self.old, self.new = old, new
        self._labels = labels or [header.title(old), header.title(new)]
        self.convention = names.check("convention", convention, CONVENTIONS)
        self.modules = changes.module_changes(old, new, convention)
        self.operators = changes.operator_changes(old, new, convention)
        folding = Folding(changes.branch_changes(old, new, convention))
        self._roots, self._folded = folding.roots, folding.summed(self.modules)
        self._keys = _module_keys(self.modules)

    def report(self, *, most: int | None = _MOST_ON_SCREEN) -> str:
        """Text, with at `most` that many modules and operators."""
        blocks = [text.wrapped([self._heading()])]
        blocks += [text.grid(*section) for section in self._sections(most)]
        return "\n\n".join(map("\n".join, filter(None, [*blocks, text.wrapped(self._remarks())])))

    def markdown(self) -> str:
        blocks = [tables.table(formats.MARKDOWN, *section) for section in self._sections(None)]
        heading, *notes = (
            escaping.markdown(s.strip()) + "\n" for s in [self._heading(), *self._remarks()]
        )
        return "\n".join([heading, *blocks, *notes])

    def html(self) -> str:
        """One page that needs no network."""
        return pages.page(
            "comparison.html",
            sides=[
                (label, header.title(profile), header.setting(profile, self.convention))
                for label, profile in zip(self._labels, (self.old, self.new), strict=True)
            ],
            differences=self._circumstances(),
            notes=self._by_side(notes),
            warnings=self._by_side(shortfall),
            totals=self._totals(),
            branches=list(_flattened(self._roots, _opened(self._roots, self._keys[0]))),
            keys=self._keys,
            figures=_FIGURES,
            operators=self.operators,
            signed=_signed,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write ``.txt``, ``.md`` or ``.html``, with every change."""
        writers = lambda: self.report(most=None) + "\n", self.markdown, self.html
        formats.save(path, dict(zip(formats.OF_COMPARISON, writers, strict=True)))

    def __repr__(self) -> str:
        return encodable(self.report())

    def _repr_html_(self) -> str:
        return pages.framed(self.html(), self.report().count("\n"))

    def _heading(self) -> str:
        old, new = self._labels
        subject = old if old == new else f"{old} -> {new}"
        return f"{subject}: what changed. {header.what_flops_count(self.convention)}"

    def _remarks(self) -> list[str]:
        return self._circumstances() + self._by_side(notes) + self._by_side(shortfall)

    def _circumstances(self) -> list[str]:
        unlike = circumstances.differences(self.old, self.new).items()
        listed = "; ".join(f"{name}, {old} -> {new}" for name, (old, new) in unlike)
        said = [f"The two also differ in: {listed}."] if listed else []
        if not (self.modules or self.operators):
            said.append(
                "No module or operator differs in FLOPs, parameters or the memory it holds."
            )
        return said + _spread(self.old, self.new)

    def _by_side(self, say: Callable[[Measurements], list[str]]) -> list[str]:
        old, new = ([line.removeprefix("Note: ") for line in say(p)] for p in (self.old, self.new))
        return [
            *(f"{'Both' if line in new else 'Old'}: {line.strip()}" for line in old),
            *(f"New: {line.strip()}" for line in new if line not in old),
        ]

    def _sections(self, most: int | None) -> list[_Section]:
        parts = _parts(self._roots, self._keys[0])
        sections = [
            self._totals(),
            _listing("module (with children)", parts, self._keys, most),
            _listing("module (without children)", self._folded, self._keys, most),
            _listing("operator", self.operators, ("flops", "macs", "uncounted"), most),
        ]
        return [section for section in sections if section.cells]

    def _totals(self) -> _Section:
        is_pruned = bool(self.old.sparsity or self.new.sparsity)
        readers: dict[str, tuple[Callable[[Measurements], float | None], Show]] = {
            "FLOPs": (lambda p: p.flops(convention=self.convention), units.count),
            "MACs": (Measurements.macs, units.count),
            "parameters": (Measurements.params, units.count),
            "non-zero parameters": (lambda p: _nonzero(p)[0] if is_pruned else None, units.count),
            "non-zero MACs": (lambda p: _nonzero(p)[1] if is_pruned else None, units.count),
            "weights": (weight_bytes, units.size),
            "peak memory": (lambda p: p.peak_bytes, units.size),
            "memory traffic (est.)": (_traffic, units.size),
            "time": (lambda p: p.timing.median if p.timing else None, units.duration),
        }
        cells = []
        for label, (read, show) in readers.items():
            old, new = read(self.old), read(self.new)
            if old is not None and new is not None:
                cells.append(
                    [label, show(old), show(new), _signed(new - old, show), _growth(old, new)]
                )
        return _Section(["total", "old", "new", "change", "%"], cells, [True] + [False] * 4)


_FIGURES: dict[str, tuple[str, Show]] = {
    "flops": ("FLOPs", units.count),
    "params": ("params", units.count),
    "bytes": ("memory", units.size),
    "macs": ("MACs", units.count),
    "uncounted": ("uncounted", units.count),
}


def _traffic(profile: Measurements) -> int:
    return sum(Totals(profile.modules, profile.operators).own("bytes_moved"))


def _nonzero(profile: Measurements) -> Sparsity:
    """A model in which no pruning was found counts as dense."""
    return profile.sparsity or Sparsity(profile.params(), profile.macs())


def _spread(old: Measurements, new: Measurements) -> list[str]:
    """One counted run is slow and may be cold, so only benchmarks' times are compared."""
    if not (old.timing and new.timing):
        how = either(
            "summary(..., time=True) or benchmark", "patchprof model --device, or a benchmark"
        )
        return [f"Times are compared only if both come from {how}."] * (old.timed and new.timed)
    before, after = (
        f"{units.duration(t.low)} to {units.duration(t.high)} over {t.runs} run{'s' * (t.runs > 1)}"
        for t in (old.timing, new.timing)
    )
    overlap = max(old.timing.low, new.timing.low) <= min(old.timing.high, new.timing.high)
    doubt = " They overlap, so the change may be noise." * overlap
    return [f"Each time is a median. Their interquartile ranges are {before}, and {after}.{doubt}"]


def _listing(title: str, found: list[Change], keys: Sequence[str], most: int | None) -> _Section:
    """The first of the `keys` has its old and new values, and the others only their change."""
    (name, show), *beside = (_FIGURES[key] for key in keys)
    cells = [
        [
            change.name or "(model)",
            change.status,
            *(show(getattr(side, keys[0])) for side in (change.old, change.new)),
            *(_signed(getattr(change.delta, key), _FIGURES[key][1]) for key in keys),
        ]
        for change in found[:most]
    ]
    titles = [title, "status", f"old {name}", f"new {name}", "change"]
    titles += [f"+/- {other}" for other, _ in beside]
    if len(found) > len(cells):
        cells.append([f"... {len(found) - len(cells):,} more"] + [""] * (len(titles) - 1))
    return _Section(titles, cells, [True, True] + [False] * (len(titles) - 2))


def _module_keys(found: list[Change]) -> list[str]:
    """FLOPs lead, unless only memory changed, as it does with another dtype."""
    changed = [key for key in ("flops", "bytes") if any(getattr(c.delta, key) for c in found)]
    return list(dict.fromkeys([*changed[:1], "flops", "params", "bytes"]))


def _opened(roots: list[Branch], key: str) -> list[Branch]:
    """The chain of parents that hold nearly all of the change, and so do not say where it is."""
    chain, level = [], roots
    while level and level[0].children and level[0].change.status == changes.CHANGED:
        sizes = [abs(getattr(branch.change.delta, key)) for branch in level]
        if sizes[0] < _NEARLY_ALL * sum(sizes):
            break
        chain.append(level[0])
        level = level[0].children
    return chain


def _parts(roots: list[Branch], key: str) -> list[Change]:
    """The branches among which the change divides. Empty if each is just one module."""
    chain = _opened(roots, key)
    levels = [roots[bool(chain) :], *(b.children[b is not chain[-1] :] for b in chain)]
    parts = [branch for level in reversed(levels) for branch in level]
    is_rolled_up = any(b.children and b.change.status == changes.CHANGED for b in parts)
    ranked = sorted(parts, key=lambda branch: -abs(getattr(branch.change.delta, key)))
    return [branch.change for branch in ranked] if is_rolled_up else []


def _flattened(roots: list[Branch], chain: list[Branch]) -> Iterator[dict[str, object]]:
    opened = {branch.change.name for branch in chain}
    pending = [(root, 0, True) for root in reversed(roots)]
    while pending:
        (change, children), depth, is_shown = pending.pop()
        is_open = change.name in opened if children else None
        yield {"change": change, "depth": depth, "is_shown": is_shown, "is_open": is_open}
        pending += [(child, depth + 1, bool(is_open)) for child in reversed(children)]


def _signed(difference: float, show: Show = units.count) -> str:
    return ("+" if difference > 0 else "-") + show(abs(difference)) if difference else "0"


def _growth(old: float, new: float) -> str:
    return f"{new / old - 1:+.1%}" if old else ""
