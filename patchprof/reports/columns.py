"""The columns that a report can have, and how each reads."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..results import units
from ..results.figures import AMOUNT, BYTES, COLUMN, SECONDS, TIMES, Figure, figures
from ..results.records import Shape, Weight
from .escaping import printable

Show = Callable[[Any], str]  # each column has its own type of value


def _bandwidth(bytes_per_second: float) -> str:
    return units.rate(bytes_per_second).replace("FLOP", "B")


_MOST_DECIMALS = 4
_UNIT_SIZES: dict[Show, list[float]] = {
    units.count: [1000**power for power in range(7)],
    units.rate: [1000**power for power in range(7)],
    _bandwidth: [1000**power for power in range(7)],
    units.size: [1024**power for power in range(6)],
    units.duration: [1e-9, 1e-6, 1e-3, 1],
    units.rough_duration: [1e-9, 1e-6, 1e-3, 1],
}


class Column(NamedTuple):
    title: str
    show: Show
    is_text: bool = False
    is_of_params: bool = False  # papers count parameters in billions, and operations in gigas
    is_users: bool = False  # a user wrote its title

    @property
    def is_amount(self) -> bool:
        return self.show in _UNIT_SIZES

    def cell(self, value: object) -> str:
        return "" if value is None else self.show(value)

    def in_one_unit(self, values: Iterable[float | None]) -> "Column":
        """The column as a paper prints it: bare figures, under a title that names their unit."""
        amounts = [abs(value) for value in values if value] if self.is_amount else []
        if not amounts:
            return self
        size = _unit_for(amounts, _UNIT_SIZES[self.show])
        unit = self.show(size).partition(" ")[2]
        unit = "B" if unit == "G" and self.is_of_params else unit
        is_whole = size == 1 and all(isinstance(amount, int) for amount in amounts)
        needed = 1 - math.floor(math.log10(min(amounts) / size))  # for two significant digits
        decimals = 0 if is_whole else min(max(needed, 2), _MOST_DECIMALS)

        def show(value: float) -> str:
            if self.show is units.rough_duration:  # more digits would overstate an estimate
                return f"{units.rounded(value / size):,.15g}"
            is_lost = 0 < value / size < 0.5 / 10**decimals
            return f"<{10**-decimals:.{decimals}f}" if is_lost else f"{value / size:,.{decimals}f}"

        return Column(qualified(self.title, unit), show)


def qualified(title: str, remark: str) -> str:
    """With the remark in brackets, which it shares with any that the title has."""
    return f"{title} ({remark})".replace(") (", ", ") if remark else title


def _unit_for(amounts: Sequence[float], sizes: Sequence[float]) -> float:
    """That of the largest amount, unless it has only just outgrown most of the others' unit."""
    *smaller, size = [sizes[0], *(size for size in sizes if size <= max(amounts))]
    is_outlier = max(amounts) < 10 * size and statistics.median_high(amounts) < size / 10
    return smaller[-1] if is_outlier and len(smaller) > 2 else size  # no paper writes 1,400 K


def users_column(title: str, values: Sequence[object]) -> Column:
    """Fractions get the same number of decimals: the most that any needs, up to a limit."""
    given = [value for value in values if value is not None]
    numbers = [
        value for value in given if isinstance(value, int | float) and not isinstance(value, bool)
    ]
    title = printable(title)
    if len(numbers) < len(given):
        return Column(title, str, is_text=True, is_users=True)
    if any(0 < abs(number) < 10 ** (1 - _MOST_DECIMALS) for number in numbers):
        return Column(title, "{:.3g}".format, is_users=True)
    decimals = (len(f"{n:.{_MOST_DECIMALS}f}".rstrip("0").partition(".")[2]) for n in numbers)
    return Column(title, f"{{:.{max(decimals, default=0)}f}}".format, is_users=True)


def _shapes(shapes: Sequence[Shape]) -> str:
    listed = ", ".join(map(units.shape, shapes[:4]))
    return listed if len(shapes) <= 4 else f"{listed} and {len(shapes) - 4} more"


def _text(title: str, show: Show = str) -> Column:
    return Column(title, show, is_text=True)


_whole, _percent = "{:,}".format, "{:.1%}".format
_SHOW: dict[str, Show] = {
    AMOUNT: units.count,
    BYTES: units.size,
    SECONDS: units.duration,
    TIMES: _whole,
}


def column_of(figure: Figure) -> Column:
    return Column(figure.title, _SHOW[figure.unit], is_of_params=figure.record is Weight)


COLUMNS = {
    **{figure.key: column_of(figure) for figure in figures(COLUMN)},
    **{key: _text(key) for key in ("module", "type", "operator", "kind", "parameter", "phase")},
    **{key: _text(key) for key in ("dtype", "bound")},
    "op": _text("operator"),
    "tied_to": _text("tied to"),
    "shape": _text("shape", units.shape),
    "input_shapes": _text("inputs", _shapes),
    "output_shapes": _text("outputs", _shapes),
    **{key: Column(key, _whole) for key in ("depth", "modules")},
    "own_macs": Column("own MACs", units.count),
    "own_flops": Column("own FLOPs", units.count),
    "flops_share": Column("%", _percent),
    "seconds": Column("time", units.duration),
    "seconds_share": Column("%", _percent),
    "flops_per_second": Column("achieved", units.rate),
    "bytes_per_second": Column("bandwidth", _bandwidth),
    "intensity": Column("FLOPs/byte", "{:,.1f}".format),
}


def cell(key: str, value: object) -> str:
    return COLUMNS[key].cell(value)
