"""One model at several batch sizes or lengths, as one table."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..results import devices, roofline, units
from ..results.devices import Peaks
from . import summary, tables, text
from .profile import Profile
from .remarks import remarks

Point = tuple[int | None, int | None]  # batch, length

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "batch": ("batch", str),
    "seq": ("seq", str),
    "macs": ("MACs", units.count),
    "flops": ("FLOPs", units.count),
    "prefill_flops": ("prefill FLOPs", units.count),
    "prefill_peak_bytes": ("prefill peak", units.size),
    "kv_cache_bytes": ("KV cache", units.size),
    "peak_bytes": ("peak memory", units.size),
    "seconds": ("time", units.duration),
    "least_seconds": ("least time (est.)", units.duration),
    "fits": ("fits (est.)", lambda fits: "yes" if fits else "no"),
    "uncounted": ("uncounted", str),
}


def render(
    profiles: Mapping[Point, Profile], format: str, convention: str, device: str | Peaks | None
) -> str:
    first = next(iter(profiles.values()))
    peaks = None if device is None else devices.peaks_for(first, device)
    lines = [_line(point, profile, convention, peaks) for point, profile in profiles.items()]
    keys = [key for key in _COLUMNS if any(line.get(key) is not None for line in lines)]
    if format == "csv":
        return tables.exact_csv(lines, keys)
    titles, is_text = [_COLUMNS[key][0] for key in keys], [False] * len(keys)
    cells = [
        ["" if line[key] is None else _COLUMNS[key][1](line[key]) for key in keys] for line in lines
    ]
    if format != "text":
        return tables.table(format, titles, cells, is_text)
    heading = f"{summary.title(first)}: {summary.setting(first, convention)}"
    worst = max(profiles.values(), key=lambda profile: len(profile.uncounted))
    assumed = dict.fromkeys(note for profile in profiles.values() for note in profile.notes[1:])
    said = remarks(replace(worst, notes=tuple(assumed)))  # each first note only names the input
    notes = [f"Estimates are for {peaks.name}."] if peaks else []
    if "context" in first.extras:
        notes.append("Apart from the prefill's own columns, each line is one decode step.")
    grid = text.grid(titles, cells, is_text)
    return "\n".join([*text.wrapped([heading]), "", *grid, "", *text.wrapped([*notes, *said]), ""])


def _line(point: Point, profile: Profile, convention: str, peaks: Peaks | None) -> dict[str, Any]:
    line: dict[str, Any] = {
        "batch": point[0],
        "seq": point[1],
        "macs": profile.macs(),
        "flops": profile.flops(convention=convention),
        "peak_bytes": profile.peak_bytes,
        "seconds": profile.seconds(),
        "uncounted": sum(profile.uncounted.values()) or None,
        **profile.extras,
    }
    if peaks and peaks.bandwidth:
        line["least_seconds"] = roofline.least_seconds(profile, peaks)
    if peaks and peaks.memory and profile.peak_bytes is not None:
        line["fits"] = profile.peak_bytes <= peaks.memory
    return line
