"""Models at several batch sizes, lengths or image sizes, as a table and a chart."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..hardware import devices
from ..hardware.devices import Peaks
from ..results import circumstances, units
from ..results.measurements import Measurements
from ..results.records import INPUT_NOTE, Shape
from ..results.rows import Line
from . import formats, header, line_chart, outlook, pages
from .columns import COLUMNS, Column
from .line_chart import Panel, Reading
from .listing import Listing
from .remarks import notes, shortfall

_AXES = {"seq": "sequence length", "image": "image size", "batch": "batch size"}
_PEAKS = ("peak_bytes", "prefill_peak_bytes")
_CHARTED = ("flops", *_PEAKS, "kv_cache_bytes", "seconds", "estimated_seconds")
_COLUMNS = {
    "batch": Column("batch", str),
    "seq": Column("seq", str),
    "macs": Column("MACs", units.count),
    "flops": Column("FLOPs", units.count),
    "prefill_flops": Column("prefill FLOPs", units.count),
    "prefill_peak_bytes": Column("prefill peak", units.size),
    "kv_cache_bytes": Column("KV cache", units.size),
    "peak_bytes": Column("peak memory", units.size),
    "seconds": Column("time", units.duration),
    **outlook.COLUMNS,
    "uncounted": Column("uncounted", str),
    "image": Column("image", str),
    "params": COLUMNS["params"],
}


class Point(NamedTuple):
    """One size of the input. What was not given is None."""

    batch: int | None
    seq: int | None
    image: Shape | None  # a height and a width; empty for no image

    def label(self, axis: str) -> str:
        if axis == "image":
            return units.shape(self.image) if self.image else "none"
        return str(getattr(self, axis))

    def place(self, axis: str) -> int:
        """Along a chart's axis. An image's is the side of a square of its area."""
        if axis == "image":
            return round((self.image[0] * self.image[1]) ** 0.5) if self.image else 0
        return getattr(self, axis) or 0


def varying(points: Sequence[Point]) -> list[str]:
    return [axis for axis in Point._fields if len({getattr(one, axis) for one in points}) > 1]


@dataclass(repr=False)
class Sweep(Listing):
    """A table with a chart, which has a panel for each main figure."""

    panels: Sequence[Panel] = ()
    series: Sequence[str] = ()  # the name of each line in a panel
    subject: str = ""  # what a saved chart adds to the heading, since it has no notes

    def html(self) -> str:
        return pages.page("sweep.html", **self._page_values(), chart=line_chart, svg=self.svg())

    def svg(self) -> str:
        return pages.page("sweep.svg", listing=self, chart=line_chart)

    def _writers(self, paper: bool | None) -> dict[formats.Format, Callable[[], str]]:
        return {**super()._writers(paper), formats.SVG: self.svg}


def with_chart(
    table: Listing,
    runs: Sequence[tuple[str, Point]],
    first: Measurements,
    device: str | Peaks | None,
) -> Sweep:
    """`runs` has the model's name and the point of each line, and `first` is the first profile."""
    peaks = None if device is None else devices.peaks_for(first, device)
    points = [point for _, point in runs]
    axis = max(_AXES, key=lambda axis: len({point.place(axis) for point in points}))
    others = [other for other in varying(points) if other != axis]
    models = len({model for model, _ in runs})
    series: dict[str, list[tuple[Point, Line]]] = {}
    for (model, point), line in zip(runs, table.lines, strict=True):
        name = [model] * (models > 1) + [f"{other} {point.label(other)}" for other in others]
        series.setdefault(", ".join(name), []).append((point, line))
    panels = []
    for key in (key for key in _CHARTED if key in table.columns):
        readings = {name: _readings(found, axis, key) for name, found in series.items()}
        if any(readings.values()):
            limit = peaks.memory if peaks and key in _PEAKS else None
            panels.append(line_chart.panel(table.columns[key], _AXES[axis], readings, limit))
    if models > 1:
        table = replace(table, heading=f"The cost of {models} models, by {_AXES[axis]}.")
    subject = f" Task: {circumstances.task(first)}."
    subject += f" {table.notes[0]}" if peaks else ""  # the legend's sentence on the device
    return Sweep(**vars(table), panels=panels, series=list(series), subject=subject)


def _readings(found: list[tuple[Point, Line]], axis: str, key: str) -> list[Reading]:
    """A logarithmic axis has no place for zero."""
    drawn = ((point, line[key]) for point, line in found if line.get(key) and point.place(axis))
    return [Reading(point.place(axis), point.label(axis), value) for point, value in drawn]


def table(
    profiles: Mapping[Point, Measurements], convention: str, device: str | Peaks | None
) -> Listing:
    """Of one model."""
    first = next(iter(profiles.values()))
    peaks = None if device is None else devices.peaks_for(first, device)
    lines = [_line(point, profile, convention, peaks) for point, profile in profiles.items()]
    setting = header.setting(first, convention)
    params = [profile.params() for profile in profiles.values()]
    if len(set(params)) > 1:  # a position embedding grows with the image
        lines = [line | {"params": count} for line, count in zip(lines, params, strict=True)]
        setting = f"{header.platform(first)}. {header.what_flops_count(convention)}"
    worst = max(profiles.values(), key=lambda profile: len(profile.uncounted))
    every_note = (note for profile in profiles.values() for note in profile.coded_notes)
    assumed = dict.fromkeys(note for note in every_note if note.code != INPUT_NOTE)
    said = outlook.legend(peaks) if peaks else []
    if first.generation.context:
        said.append("Apart from the prefill's own columns, each row is one decode step.")
    return Listing(
        f"{header.title(first)}: {setting}",
        _COLUMNS,
        lines,
        notes=[*said, *notes(replace(worst, coded_notes=tuple(assumed)))],
        warnings=shortfall(worst),
        paper=False,
        leading=(*Point._fields, "params"),
    )


def _line(point: Point, profile: Measurements, convention: str, peaks: Peaks | None) -> Line:
    return {
        **profile.generation._asdict(),
        "batch": point.batch,
        "seq": point.seq,
        "image": None if point.image is None else point.label("image"),
        "macs": profile.macs(),
        "flops": profile.flops(convention=convention),
        "peak_bytes": profile.peak_bytes,
        "seconds": profile.seconds(),
        "uncounted": sum(profile.uncounted.values()) or None,
        **(outlook.figures(profile, peaks) if peaks else {}),
    }
