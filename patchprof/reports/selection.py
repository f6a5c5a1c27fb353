"""Which rows and columns a report shows."""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..results import devices, names, roofline
from ..results.devices import Peaks
from ..results.measurements import Measurements
from .folding import Tree

Line = dict[str, Any]

_DEFAULT_COLUMNS = {
    "module": "module type calls params macs flops flops_share seconds seconds_share saved_bytes",
    "type": "type modules calls params macs flops flops_share seconds seconds_share",
    "operator": "operator kind calls macs flops flops_share bytes_moved",
    "parameter": "parameter shape params macs flops tied_to",
    "call": "module phase op input_shapes output_shapes dtype macs flops",
}


@dataclass(frozen=True)
class Selection:
    """The options of `Profile.report`."""

    by: str = "module"
    depth: int | None = None
    sort: str | None = None
    columns: Sequence[str] | None = None
    phase: str | None = None
    match: str | None = None
    convention: str = "all"
    fold: bool = True
    device: str | Peaks | None = None
    paper: bool = False  # for tables: one unit a column, and booktabs in LaTeX

    def __post_init__(self) -> None:
        if self.depth is not None and (not isinstance(self.depth, int) or self.depth < 0):
            raise ValueError(f"depth is a number of levels, from 0 up; got {self.depth!r}")
        if self.device is not None:
            devices.check_device(self.device)

    def peaks(self, profile: Measurements) -> Peaks | None:
        return None if self.device is None else devices.peaks_for(profile, self.device)

    def lines(self, profile: Measurements, most: int | None = None) -> list[Line]:
        """The lines to show, at `most` that many. A tree's have a ``label`` and a ``depth``."""
        rows = profile.rows(self.by, phase=self.phase, convention=self.convention)
        if self.by == "call" and not profile.calls:
            raise ValueError("this profile lists no calls; make it with profile(calls=True)")
        order, keep = self._order(rows), self._matching(rows)
        if self.by == "module":
            lines = Tree(profile, rows, self.fold, keep, order).lines(self.depth, most)
        else:
            lines = [row for index, row in enumerate(rows) if keep is None or index in keep]
            lines = sorted(lines, key=order) if order else lines
        self._add_derived(profile, lines)
        return lines

    def keys(self, lines: list[Line]) -> list[str]:
        """The columns to show. By default, those with nothing in them are left out."""
        if self.columns is None:
            wanted = _DEFAULT_COLUMNS[self.by].split()
            if self.device is not None and lines and "bound" in lines[0]:
                wanted = [key for key in wanted if key != "seconds_share"] + ["intensity", "bound"]
            filled = [key for key in wanted if any(_says_something(key, line) for line in lines)]
            return filled or wanted
        chosen = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        known = [key for key in lines[0] if key != "label"] if lines else chosen
        name = _DEFAULT_COLUMNS[self.by].split()[0]
        return list(
            dict.fromkeys([name, *(names.check("column", k.strip(), known) for k in chosen)])
        )

    def _order(self, rows: list[Line]) -> Callable[[Line], Any] | None:
        if self.sort is None or not rows:
            return None
        sortable = [key for key in rows[0] if not key.endswith(("shape", "shapes"))]
        key = names.check("sort column", self.sort, sortable)
        if isinstance(rows[0][key], str):
            return lambda line: line[key]
        return lambda line: -(line[key] or 0)

    def _matching(self, rows: list[Line]) -> set[int] | None:
        if self.match is None:
            return None
        texts = [
            [row[key] for key in ("module", "type", "operator", "op", "parameter") if key in row]
            for row in rows
        ]
        found = {
            index
            for index, own in enumerate(texts)
            if any(self.match in text or fnmatch.fnmatchcase(text, self.match) for text in own)
        }
        if not found:
            raise names.unknown("name", self.match, [own[0] for own in texts], "nothing matches it")
        return found

    def _add_derived(self, profile: Measurements, lines: list[Line]) -> None:
        flops = profile.flops(phase=self.phase, convention=self.convention)
        seconds, peaks = profile.seconds(phase=self.phase), self.peaks(profile)
        for line in lines:
            line["flops_share"] = line["flops"] / flops if flops else None
            if "seconds" in line:
                line["seconds_share"] = line["seconds"] / seconds if seconds else None
            if (moved := line.get("bytes_moved")) is not None:
                line["intensity"] = line["flops"] / moved if moved else None
                line["bound"] = roofline.bound(line["flops"], moved, peaks) if peaks else None


def _says_something(key: str, line: Line) -> bool:
    return bool(line[key]) if key in ("saved_bytes", "tied_to") else line[key] is not None
