"""Estimates of what limits each module on a device, and how much of its peak a run used."""

from typing import Any

from .devices import Peaks
from .measurements import Measurements
from .records import COLLECTIVE, RECOMPUTE
from .totals import parents_of, subtree_totals


def roofline(profile: Measurements, peaks: Peaks, phase: str | None) -> list[dict[str, Any]]:
    """Each operator takes at least the longer of its arithmetic and its memory traffic."""
    if peaks.bandwidth is None:
        raise ValueError("a roofline needs the device's bandwidth as well as its peak FLOP/s")
    rows, operators = profile.modules, profile.operators
    least = [
        sum(
            max(work.flops / peaks.flops, work.bytes / peaks.bandwidth)
            for work in row.work
            if phase in (None, work.phase) and operators[work.op].kind != COLLECTIVE
        )
        for row in rows
    ]
    for index, parent in reversed(list(enumerate(parents_of(rows)))):
        if parent >= 0:
            least[parent] += least[index]
    totals = subtree_totals(rows, operators, phase, "all")
    return [
        {
            "module": row.name,
            "flops": total.flops,
            "bytes_moved": total.bytes,
            "intensity": total.flops / total.bytes if total.bytes else None,
            "bound": bound(total.flops, total.bytes, peaks),
            "least_seconds": seconds,
        }
        for row, total, seconds in zip(rows, totals, least, strict=True)
    ]


def least_seconds(profile: Measurements, peaks: Peaks, phase: str | None = None) -> float:
    estimates = zip(profile.modules, roofline(profile, peaks, phase), strict=True)
    return sum(estimate["least_seconds"] for row, estimate in estimates if not row.depth)


def bound(flops: int, moved: int, peaks: Peaks) -> str | None:
    if not (flops or moved) or peaks.bandwidth is None:
        return None
    return "compute" if flops / peaks.flops >= moved / peaks.bandwidth else "memory"


def utilization(profile: Measurements, peaks: Peaks, seconds: float, recompute: bool) -> float:
    macs = profile.macs() - (0 if recompute else profile.macs(phase=RECOMPUTE))
    return 2 * macs / (seconds * peaks.flops * max(len(profile.ranks), 1))
