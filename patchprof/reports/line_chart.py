"""Where the marks of a line chart go, in the pixels of one panel."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from ..results import units
from .columns import Column, qualified

WIDTH, HEIGHT = 360, 260
LEFT, RIGHT, TOP, BOTTOM = 62, 336, 34, 216
_LOG_FROM = 10  # an axis is logarithmic if its values span this factor
_MOST_STEPS, _LETTER = 5, 7  # between ticks; a letter's width
_SIZE_STEP = 1024


class Tick(NamedTuple):
    at: float
    text: str


class Reading(NamedTuple):
    x: int
    label: str  # of `x`
    y: float


class Dot(NamedTuple):
    x: float
    y: float
    text: str


class Panel(NamedTuple):
    title: str
    x_title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    series: list[list[Dot]]  # one for each that was given, even if it is empty
    limit: Tick | None


def panel(
    column: Column, x_title: str, series: Mapping[str, Sequence[Reading]], limit: int | None = None
) -> Panel:
    """Every value is above zero. `limit` is the device's memory, drawn if it is near the values."""
    readings = sorted(one for line in series.values() for one in line)
    xs, ys = [one.x for one in readings], [one.y for one in readings]
    limit = limit if limit and limit < _LOG_FROM * max(ys) else None
    ys += [limit] if limit else []
    x_is_log, y_is_log = (max(values) >= _LOG_FROM * min(values) for values in (xs, ys))
    marks = (_log_marks if y_is_log else _even_marks)(min(ys), max(ys), column.show is units.size)
    x_at = _scale(xs[0], xs[-1], LEFT + 8, RIGHT - 8, x_is_log)
    y_at = _scale(marks[0], marks[-1], BOTTOM, TOP, y_is_log)

    def dot(name: str, one: Reading) -> Dot:
        where = ", ".join(filter(None, [name, f"{x_title} {one.label}"]))
        return Dot(x_at(one.x), y_at(one.y), f"{where}: {column.show(one.y)}")

    return Panel(
        qualified(column.title, "log scale" * y_is_log),
        qualified(x_title, "log scale" * x_is_log),
        _spaced([Tick(x_at(one.x), one.label) for one in readings]),
        [Tick(y_at(mark), column.show(mark)) for mark in marks],
        [[dot(name, one) for one in sorted(line)] for name, line in series.items()],
        Tick(y_at(limit), f"device memory, {units.size(limit)}") if limit else None,
    )


def _scale(low: float, high: float, start: int, end: int, is_log: bool) -> Callable[[float], float]:
    warp: Callable[[float], float] = math.log if is_log else float
    span = warp(high) - warp(low) or 1
    return lambda value: round(start + (end - start) * (warp(value) - warp(low)) / span, 1)


def _even_marks(low: float, high: float, is_bytes: bool) -> list[float]:
    """From zero, in steps that are round in the unit that they are shown in."""
    unit = _SIZE_STEP ** math.floor(math.log(high, _SIZE_STEP)) if is_bytes else 1
    power = unit * 10.0 ** math.floor(math.log10(high / unit / _MOST_STEPS))
    step = next(n * power for n in (1, 2, 5, 10, 20) if n * power * _MOST_STEPS >= high)
    return [n * step for n in range(math.ceil(high / step) + 1)]


def _log_marks(low: float, high: float, is_bytes: bool) -> list[float]:
    base = 2.0 if is_bytes else 10.0
    first, last = math.floor(math.log(low, base)), math.ceil(math.log(high, base))
    stride = next(n for n in count(1) if n * _MOST_STEPS >= last - first)
    return [base**power for power in range(first, last + stride, stride)]


def _spaced(ticks: list[Tick]) -> list[Tick]:
    """Without those whose text would run into the one before."""
    kept = ticks[:1]
    for tick in ticks[1:]:
        if tick.at - kept[-1].at > _LETTER * (len(tick.text) + len(kept[-1].text) + 1) / 2:
            kept.append(tick)
    return kept
