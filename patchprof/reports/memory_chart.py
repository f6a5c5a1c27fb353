"""Memory over the run, as the shapes of a stacked chart. It is drawn with no script."""

from itertools import groupby, pairwise
from typing import NamedTuple

from ..results import units
from ..results.measurements import Measurements, timeline_of
from ..results.peak import USES, Moment
from ..results.records import BACKWARD, RECOMPUTE
from .memory import module_title, use_title

_MOST_STRETCHES = 12  # a run of many steps has too many phases to name
_VISIBLE = 0.003  # of the peak


class Band(NamedTuple):
    use: str
    title: str
    points: str  # of its polygon, in percent of the chart


class Column(NamedTuple):
    """A part of the chart's width, in percent."""

    left: float
    width: float
    text: str


class Chart(NamedTuple):
    bands: list[Band]  # from the bottom up
    moments: list[Column]
    phases: list[Column]
    peak: float  # its position


def of(profile: Measurements) -> Chart | None:
    moments, peak = timeline_of(profile), profile.peak_bytes
    if len(moments) < 2 or not peak:
        return None
    width = 100 / len(moments)
    uses = [use for use in USES if any(m.held(use) >= _VISIBLE * peak for m in moments)]
    # Uses that are too thin to see join the band above, so the top edge is still the total.
    order = list(USES)
    tops = [[m.held(*order[: order.index(use) + 1]) for m in moments] for use in uses[:-1]]
    edges = [[0] * len(moments), *tops, [moment.bytes for moment in moments]]
    outlines = [_outline(edge, width, peak) for edge in edges]
    bands = [
        Band(use, use_title(use), " ".join([*upper, *reversed(lower)]))
        for use, (lower, upper) in zip(uses, pairwise(outlines), strict=False)
    ]
    columns = [Column(n * width, width, _described(moment)) for n, moment in enumerate(moments)]
    highest = max(range(len(moments)), key=lambda n: moments[n].bytes)
    return Chart(bands, columns, _phases(moments, width), (highest + 0.5) * width)


def _outline(sizes: list[int], width: float, peak: int) -> list[str]:
    """The corners of a line of steps."""
    corners, start = [], 0
    for height, run in groupby(round(100 - 100 * size / peak, 1) for size in sizes):
        stop = start + len(list(run))
        corners += [f"{start * width:.2f},{height:g}", f"{stop * width:.2f},{height:g}"]
        start = stop
    return corners


def _phases(moments: tuple[Moment, ...], width: float) -> list[Column]:
    """Recomputation runs inside the backward pass."""
    found, start = [], 0
    for phase, run in groupby(BACKWARD if m.phase == RECOMPUTE else m.phase for m in moments):
        length = len(list(run))
        found.append(Column(start * width, length * width, phase))
        start += length
    return found if len(found) <= _MOST_STRETCHES else []


def _described(moment: Moment) -> str:
    place = f"{moment.phase}, {moment.op} in {module_title(moment.module)}"
    return f"{units.size(moment.bytes)}: {place}"
