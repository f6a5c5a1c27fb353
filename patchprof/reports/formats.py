"""The registry of formats: each one's name and suffix, and the report options that it takes."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ..results import names
from ..results.writing import write_whole
from . import escaping

_VIEW = ("convention", "device", "skip_masked")
_SELECTION = (*_VIEW, "by", "depth", "sort", "columns", "phase", "match", "fold")


class Format(NamedTuple):
    name: str
    suffix: str
    options: tuple[str, ...] = ()
    style: str = ""  # tabulate's name for it
    escape: Callable[[str], str] = str  # what keeps a user's text from being read as markup


JSON = Format("json", ".json")
HTML = Format("html", ".html", _VIEW)
CSV = Format("csv", ".csv", (*_SELECTION, "paper"))
MARKDOWN = Format("markdown", ".md", CSV.options, "pipe", escaping.markdown)
RST = Format("rst", ".rst", CSV.options, "rst", escaping.rst)
LATEX = Format("latex", ".tex", CSV.options, "latex_raw", escaping.latex)
TEXT = Format("text", ".txt", _SELECTION)
SVG = Format("svg", ".svg")
TRACE = Format("trace", ".trace.json")

TABLES = (CSV, MARKDOWN, RST, LATEX)
OF_LISTING = (HTML, *TABLES, TEXT)
OF_SWEEP = (*OF_LISTING, SVG)
OF_PROFILE = (JSON, *OF_LISTING, TRACE)
OF_COMPARISON = (TEXT, MARKDOWN, HTML)

Location = str | os.PathLike[str]


def table_named(name: str) -> Format:
    by_name = {format.name: format for format in TABLES}
    return by_name[names.check("table format", name, by_name)]


def format_of(path: Location, known: Collection[Format] = OF_PROFILE) -> Format:
    name, by_suffix = Path(path).name.lower(), {format.suffix: format for format in known}
    suffix = TRACE.suffix if name.endswith(TRACE.suffix) else Path(name).suffix
    return by_suffix[names.check("file suffix", suffix, by_suffix)]


def save(path: Location, writers: Mapping[Format, Callable[[], str]]) -> None:
    """Write the format that the path's suffix names."""
    write_whole(path, writers[format_of(path, writers)]())


def path_for_rank(path: Path, rank: int) -> Path:
    """``step.json`` becomes ``step.rank0.json``."""
    cut = len(path.name) - len(format_of(path).suffix)
    return path.with_name(f"{path.name[:cut]}.rank{rank}{path.name[cut:]}")
