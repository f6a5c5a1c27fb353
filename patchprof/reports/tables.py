"""Tables to paste in a paper or open in a spreadsheet."""

import csv
import io
from collections.abc import Callable, Sequence
from typing import Any

from tabulate import tabulate

from ..results import names, units
from ..results.measurements import Measurements
from . import escaping
from .columns import COLUMNS, cell
from .remarks import remarks
from .selection import Line, Selection

_STYLES: dict[str, tuple[str, Callable[[str], str]]] = {
    "markdown": ("pipe", escaping.markdown),
    "rst": ("rst", escaping.rst),
    "latex": ("latex_raw", escaping.latex),
}


def render(profile: Measurements, format: str, selection: Selection) -> str:
    names.check("table format", format, [*_STYLES, "csv"])
    lines = selection.lines(profile)
    if format == "csv":
        every = [key for key in lines[0] if key != "label"] if lines else []
        return exact_csv(lines, selection.keys(lines) if selection.columns or not lines else every)
    keys = selection.keys(lines)
    cells = [[cell(key, line[key]) for key in keys] for line in lines]
    for row in cells:
        row[0] = row[0] or "(model)"
    text = table(
        format, [COLUMNS[k].title for k in keys], cells, [COLUMNS[k].is_text for k in keys]
    )
    if not (profile.uncounted or profile.notes):
        return text
    # A table travels alone, so what it lacks goes with it.
    notes = " ".join(line.strip() for line in remarks(profile, None, selection.phase))
    return f"{text}\n{_STYLES[format][1](notes)}\n"


def table(
    format: str, titles: Sequence[str], cells: list[list[str]], is_text: Sequence[bool]
) -> str:
    style, escape = _STYLES[format]
    plain: Callable[[str], str] = escape if format == "latex" else str  # figures hold no markup
    escapes = [escape if text else plain for text in is_text]
    escaped = [[fix(text) for fix, text in zip(escapes, row, strict=True)] for row in cells]
    alignment = ["left" if text else "right" for text in is_text] if cells else None
    titles = list(map(plain, titles))
    return tabulate(escaped, titles, style, colalign=alignment, disable_numparse=True) + "\n"


def exact_csv(lines: list[Line], keys: list[str]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows([_exact(key, line[key]) for key in keys] for line in lines)
    return out.getvalue()


def _exact(key: str, value: Any) -> Any:
    if isinstance(value, tuple):
        value = " ".join(map(units.shape, [value] if key == "shape" else value))
    return escaping.csv_cell(value) if isinstance(value, str) else value
