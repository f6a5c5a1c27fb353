"""Two profiles side by side."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ..results import changes, names, units
from ..results.changes import Change
from ..results.records import CONVENTIONS
from . import escaping, html, summary, tables, text
from .output import encodable, write_whole
from .profile import Profile, as_profile, suffix_of
from .remarks import remarks

SUFFIXES = (".txt", ".md", ".html")
_MOST_ON_SCREEN = 12


class _Section(NamedTuple):
    titles: list[str]
    cells: list[list[str]]
    is_text: list[bool]


class Comparison:
    """What was added, removed or changed, largest first. `patchprof.compare` makes one."""

    def __init__(self, old: Profile, new: Profile, convention: str) -> None:
        self.old, self.new = old, new
        self.convention = names.check("convention", convention, CONVENTIONS)
        self.modules = changes.module_changes(old, new, convention)
        self.operators = changes.operator_changes(old, new, convention)

    def report(self, *, most: int | None = _MOST_ON_SCREEN) -> str:
        """Text, with at `most` that many modules and operators."""
        blocks = [text.wrapped([self._heading()])]
        blocks += [text.grid(*section) for section in self._sections(most)]
        return "\n\n".join(map("\n".join, filter(None, [*blocks, text.wrapped(self._remarks())])))

    def markdown(self) -> str:
        blocks = [tables.table("markdown", *section) for section in self._sections(None)]
        heading, *notes = (
            escaping.markdown(s.strip()) + "\n" for s in [self._heading(), *self._remarks()]
        )
        return "\n".join([heading, *blocks, *notes])

    def html(self) -> str:
        parts = {"heading": self._heading(), "sections": self._sections(None)}
        return html.page("comparison.html", remarks=self._remarks(), **parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write ``.txt``, ``.md`` or ``.html``, with every change."""
        writers = lambda: self.report(most=None) + "\n", self.markdown, self.html
        write_whole(path, dict(zip(SUFFIXES, writers, strict=True))[suffix_of(path, SUFFIXES)]())

    def __str__(self) -> str:
        return encodable(self.report())

    def _repr_html_(self) -> str:
        return html.framed(self.html())

    def _heading(self) -> str:
        old, new = summary.title(self.old), summary.title(self.new)
        subject = old if old == new else f"{old} -> {new}"
        return f'{subject}: what changed. FLOPs convention: "{self.convention}".'

    def _remarks(self) -> list[str]:
        lines = [] if self.modules or self.operators else ["No module or operator differs in cost."]
        for side, profile in (("Old", self.old), ("New", self.new)):
            if profile.uncounted or profile.notes:
                lines += [f"{side}: {line.strip()}" for line in remarks(profile)]
        return lines

    def _sections(self, most: int | None) -> list[_Section]:
        sections = [
            self._totals(),
            _listing("module (own cost)", self.modules, ("params", "bytes"), most),
            _listing("operator", self.operators, ("macs", "uncounted"), most),
        ]
        return [section for section in sections if section.cells]

    def _totals(self) -> _Section:
        readers: dict[str, tuple[Callable[[Profile], Any], Callable[[Any], str]]] = {
            "FLOPs": (lambda p: p.flops(convention=self.convention), units.count),
            "MACs": (Profile.macs, units.count),
            "parameters": (Profile.params, units.count),
            "peak memory": (lambda p: p.peak_bytes, units.size),
            "time": (Profile.seconds, units.duration),
        }
        cells = []
        for label, (read, show) in readers.items():
            old, new = read(self.old), read(self.new)
            if old is not None and new is not None:
                cells.append(
                    [label, show(old), show(new), _signed(new - old, show), _growth(old, new)]
                )
        return _Section(["total", "old", "new", "change", "%"], cells, [True] + [False] * 4)


_EXTRAS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "params": ("params", units.count),
    "bytes": ("memory", units.size),
    "macs": ("MACs", units.count),
    "uncounted": ("uncounted", units.count),
}


def _listing(
    title: str, found: list[Change], extras: tuple[str, ...], most: int | None
) -> _Section:
    cells = [
        [
            change.name or "(model)",
            change.status,
            units.count(change.old.flops),
            units.count(change.new.flops),
            _signed(change.delta.flops, units.count),
            *(_signed(getattr(change.delta, key), _EXTRAS[key][1]) for key in extras),
        ]
        for change in found[:most]
    ]
    titles = [title, "status", "old FLOPs", "new FLOPs", "change", *(_EXTRAS[k][0] for k in extras)]
    if len(found) > len(cells):
        cells.append([f"... {len(found) - len(cells):,} more"] + [""] * (len(titles) - 1))
    return _Section(titles, cells, [True, True] + [False] * (len(titles) - 2))


def _signed(difference: float, show: Callable[[Any], str]) -> str:
    return ("+" if difference > 0 else "-") + show(abs(difference)) if difference else "0"


def _growth(old: float, new: float) -> str:
    return f"{new / old - 1:+.1%}" if old else ""


def compare(
    old: Profile | str | os.PathLike[str],
    new: Profile | str | os.PathLike[str],
    *,
    convention: str = "all",
) -> Comparison:
    """What changed between two profiles, or two saved ones."""
    return Comparison(as_profile(old), as_profile(new), convention)
