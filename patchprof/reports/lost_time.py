"""Where a benchmark's time is lost: the places furthest above their roofline time."""

from ..hardware import devices, roofline
from ..hardware.devices import Peaks
from ..results import units
from ..results.measurements import Measurements
from ..results.rows import Line
from .columns import Column
from .folding import Tree, preorder

COLUMNS = {
    "module": Column("furthest from its roofline time", str, is_text=True),
    "seconds": Column("time", units.duration),
    "least_seconds": Column("roofline time", units.duration),
    "lost_seconds": Column("lost", units.duration),
    "lost_share": Column("of the total", "{:.1%}".format),
}


def is_timed_on(profile: Measurements, device: str | Peaks | None) -> bool:
    """Whether the times may be held against `device`. Peaks given as figures are taken on trust."""
    if not isinstance(device, str):
        return profile.timed
    if not (profile.timed and devices.is_known(profile.device)):
        return False
    asked, own = (devices.peaks_for(profile, name) for name in (device, profile.device))
    return (asked.bandwidth, asked.memory) == (own.bandwidth, own.memory)


def worst_places(
    profile: Measurements, device: str | Peaks | None, phase: str | None, most: int
) -> list[Line]:
    """Modules' own time, with repeated blocks summed. Empty without a benchmark and a device."""
    if profile.timing is None or device is None or not is_timed_on(profile, device):
        return []
    peaks, whole = devices.peaks_for(profile, device), profile.seconds(phase=phase)
    if not (peaks.bandwidth and whole):
        return []
    rows = profile.rows(phase=phase)
    for row, estimate in zip(rows, roofline.roofline(profile, peaks, phase), strict=True):
        row["least_seconds"] = estimate["least_seconds"]
    lines: list[Line] = []
    for group in preorder(Tree(profile, rows).opened()):
        if group.line["seconds"] is None:
            continue
        # Inside compiled code a child has no time, so its work stays with the parent that has.
        timed = [child.line for child in group.shown if child.line["seconds"]]
        spent, least = (
            group.line[key] - sum(line[key] for line in timed)
            for key in ("seconds", "least_seconds")
        )
        name = (group.line["module"] or "(model)") + (" (self)" if timed else "")
        figures = name, spent, max(least, 0.0), spent - least, (spent - least) / whole
        lines.append(dict(zip(COLUMNS, figures, strict=True)))
    lines.sort(key=lambda line: -line["lost_seconds"])
    return [line for line in lines[:most] if line["lost_seconds"] > 0]
