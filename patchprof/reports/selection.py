"""Which rows and columns a report shows."""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..hardware import devices
from ..hardware.devices import Peaks
from ..results import names
from ..results.figures import COLUMN, figures
from ..results.measurements import Measurements
from ..results.records import SIZING, SUMMARY
from ..results.rows import Line
from ..results.spelling import either
from . import bounds, compiled
from .folding import Order, Tree, preorder
from .opening import best_lines
from .readable import ran_once_cold, rows_for_readers

_DEFAULT_COLUMNS = {
    "module": "module type calls params macs flops flops_share seconds seconds_share saved_bytes",
    "type": "type modules calls params macs flops flops_share seconds seconds_share",
    "operator": "operator kind calls macs flops flops_share bytes_moved",
    "parameter": "parameter shape params macs flops tied_to",
    "call": "module phase op input_shapes output_shapes dtype macs flops",
}
_SUMMARY_COLUMNS = "module type input_shapes output_shapes params macs flops flops_share"
_TIMED_SIZING_COLUMNS = (
    "module type params macs flops flops_share seconds seconds_share flops_per_second"
)
_SPEEDS = "calls flops flops_share seconds seconds_share flops_per_second bytes_per_second"
_BENCHMARK_COLUMNS = {
    "module": f"module type {_SPEEDS}",
    "type": f"type modules {_SPEEDS}",
    "operator": f"operator kind {_SPEEDS}",
}
_TIMES = ("seconds", "seconds_share", "flops_per_second", "bytes_per_second")
_HOW_TO_TRACK = {  # in Python, and with a command
    **{
        figure.key: ("patchprof.profile(model, memory=True)", "patchprof run --memory")
        for figure in figures(COLUMN)
        if figure.needs_memory
    },
    **dict.fromkeys(
        ("input_shapes", "output_shapes"),
        ("patchprof.summary(model, batch)", "patchprof run --memory"),
    ),
    **dict.fromkeys(
        _TIMES, ("patchprof.benchmark(step, model), on real tensors", "patchprof model --device")
    ),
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

    def lines(
        self, profile: Measurements, most: int | None = None, *, adding_up: bool = False
    ) -> list[Line]:
        """The lines to show, at `most` that many. A tree's have a ``label`` and a ``depth``.

        With `adding_up`, a scope's line has only its own work, so the roots add up to the whole.
        """
        if self.by == "call" and not profile.calls:
            how = either("profile(calls=True)", "patchprof run --by call")
            raise ValueError(f"this profile lists no calls; make it with {how}")
        rows, derive = self._rows(profile, adding_up), self._derivation(profile)
        for row in rows:
            derive(row)
        order, keep = self._order(rows), self._matching(rows)
        if self.by != "module":
            lines = [row for index, row in enumerate(rows) if keep is None or index in keep]
            lines = sorted(lines, key=order) if order else lines
        else:
            tree = Tree(profile, rows, self.fold, keep, order, derive)
            if most is None or self.depth is not None or keep is not None:
                lines = [group.line for group in preorder(tree.opened(self.depth))]
            else:
                lines = best_lines(tree, most, self.sort)
        return list(map(bounds.without_split, lines))

    def _rows(self, profile: Measurements, adding_up: bool) -> list[Line]:
        is_for_readers = self.by == "module" and not adding_up
        if is_for_readers:
            rows = rows_for_readers(profile, self.phase, self.convention)
            if ran_once_cold(profile) and self.columns is None and self.sort not in _TIMES:
                # A time that is not shown must not choose the lines either.
                rows = [row | {"seconds": None} for row in rows]
        else:
            rows = profile.rows(self.by, phase=self.phase, convention=self.convention)
        peaks = self.peaks(profile)
        if peaks and peaks.bandwidth and rows and "bytes_moved" in rows[0]:
            bounds.add_splits(rows, self.by, profile, peaks, self.phase)
            if is_for_readers:
                bounds.widen_scopes(rows, profile, peaks, self.phase)
        return rows

    def keys(self, profile: Measurements, lines: list[Line]) -> list[str]:
        """The columns to show. By default, those with nothing in them are left out."""
        if self.columns is None:
            wanted = self._usual_columns(profile).split()
            if self.device is not None and lines and "bound" in lines[0]:
                dropped = "flops_share" if profile.timing else "seconds_share"  # to make room
                added = ["bound"] if profile.timing else ["intensity", "bound"]
                wanted = [key for key in wanted if key != dropped] + added
            filled = [key for key in wanted if any(_says_something(key, line) for line in lines)]
            return filled or wanted
        chosen = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        known = [key for key in lines[0] if key != "label"] if lines else chosen
        keys = [names.check("column", key.strip(), known) for key in chosen]
        for key in keys:
            self._check_tracked(key, lines)
        return list(dict.fromkeys([_DEFAULT_COLUMNS[self.by].split()[0], *keys]))

    def _usual_columns(self, profile: Measurements) -> str:
        if self.by == "module" and profile.kind == SUMMARY:
            return _SUMMARY_COLUMNS + " seconds" * bool(profile.timing)
        if self.by == "module" and profile.kind == SIZING and profile.timing:
            return _TIMED_SIZING_COLUMNS
        if profile.timing and self.by in _BENCHMARK_COLUMNS:
            return _BENCHMARK_COLUMNS[self.by]
        return _DEFAULT_COLUMNS[self.by]

    def _check_tracked(self, key: str, lines: list[Line]) -> None:
        if key == "bound" and self.device is None:
            example = either('device="H100"', "--hardware H100")
            raise ValueError(f'the column "bound" needs a device: add {example}')
        source = "seconds" if key in _TIMES else key
        if key in _HOW_TO_TRACK and lines and all(line.get(source) is None for line in lines):
            raise ValueError(
                f"this profile did not track {key!r} by {self.by};"
                f" make it with {either(*_HOW_TO_TRACK[key])}"
            )

    def _order(self, rows: list[Line]) -> Order | None:
        if self.sort is None or not rows:
            return None
        keys = bounds.without_split(rows[0])
        sortable = [key for key in keys if not key.endswith(("shape", "shapes"))]
        key = names.check("sort column", self.sort, sortable)
        self._check_tracked(key, rows)
        if any(isinstance(row[key], str) for row in rows):
            return lambda line: line[key] or ""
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

    def _derivation(self, profile: Measurements) -> Callable[[Line], None]:
        """A function that gives a line the shares and rates that follow from its sums."""
        flops = profile.flops(phase=self.phase, convention=self.convention)
        seconds = profile.seconds(phase=self.phase)
        fused = compiled.sharing_kernels(profile, self.phase)

        def derive(line: Line) -> None:
            line["flops_share"] = _ratio(line["flops"], flops)
            if (moved := line.get("bytes_moved")) is None:
                return
            spent = line.get("seconds")
            line["seconds_share"] = _ratio(spent, seconds)
            if line.get("module") in fused and not line["macs"]:
                spent = None  # much of its work was timed in another row, so a rate would flatter
            line["flops_per_second"] = _ratio(line["flops"] or None, spent)
            line["bytes_per_second"] = _ratio(moved or None, spent)
            line["intensity"] = _ratio(line["flops"], moved)
            line["bound"] = bounds.verdict(line)

        return derive


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _says_something(key: str, line: Line) -> bool:
    value = line.get(key)
    return bool(value) if key in ("saved_bytes", "tied_to") else value is not None
