"""Rows that belong to no one profile, such as models or plans, in every format."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ..results.rows import Line
from . import formats, pages, tables, text
from .columns import Column
from .escaping import printable
from .output import encodable
from .remarks import ADVICE, UNCOUNTED


@dataclass(repr=False)
class Listing:
    """A table to print or save. A column in which no line has a value is left out."""

    heading: str
    columns: Mapping[str, Column]
    lines: Sequence[Line]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()  # what the figures lack
    paper: bool = True
    leading: Sequence[str] = ()  # the columns that a reader sees first; data keeps its own order
    said_once: Sequence[str] = ()  # a column of these that never varies becomes a sentence
    data_only: Sequence[str] = ()  # the columns that only `rows` and CSV have
    verbatim: str = ""  # text to copy, which comes last
    named_by: str = ""  # the column that tells the rows apart, if one does

    def rows(self) -> list[Line]:
        """Plain dictionaries, with exact figures."""
        keys = self._data_keys()
        return [{key: line.get(key) for key in keys} for line in self._data_lines()]

    def report(self) -> str:
        """Text for a terminal."""
        grids = (text.grid(*tables.laid_out(part, self.lines)) for part in self._parts())
        blocks = text.wrapped([self.heading]), *grids, text.wrapped(self._remarks())
        return "\n\n".join("\n".join(b) for b in (*blocks, self.verbatim.splitlines()) if b)

    def table(self, format: str = "markdown", *, paper: bool | None = None) -> str:
        """The table as "markdown", "rst", "latex" or "csv".

        With `paper`, each column has one unit, which its title names. LaTeX then uses booktabs,
        and has the notes as comments.
        """
        chosen = formats.table_named(format)
        if chosen is formats.CSV:
            return tables.exact_csv(self._data_lines(), self._data_keys())
        paper = self.paper if paper is None else paper
        columns = {key: _escaped(column, chosen) for key, column in self._shown().items()}
        body = tables.table(chosen, *tables.laid_out(columns, self.lines, paper), paper)
        if paper and chosen is formats.LATEX:
            comments = "".join(f"% {printable(note)}\n" for note in self.notes)
            printed = [warning for warning in self.warnings if ADVICE.strip() not in warning]
            return body + comments + tables.paragraph(chosen, [*self._common(), *printed])
        return body + tables.paragraph(chosen, self._remarks())

    def html(self) -> str:
        """One page that needs no network. A click on a title sorts by its column."""
        return pages.page("listing.html", **self._page_values())

    def save(self, path: str | os.PathLike[str], *, paper: bool | None = None) -> None:
        """Write ``.txt``, ``.html``, ``.csv``, ``.md``, ``.rst`` or ``.tex``."""
        formats.save(path, self._writers(paper))

    def _parts(self) -> list[dict[str, Column]]:
        """Columns that would squeeze the rows' names go on in another table, with those names."""
        shown = self._shown()
        if self.named_by not in shown:
            return [shown]
        titles, cells, _ = tables.laid_out(shown, self.lines)
        widths = {  # tabulate pads a title by 2, and puts 2 between columns
            key: max(len(title) + 2, *map(len, texts)) + 2
            for key, title, *texts in zip(shown, titles, *cells, strict=True)
        }
        name = {self.named_by: shown.pop(self.named_by)}
        room = text.WIDTH + 2 - min(widths[self.named_by], text.WIDTH // 2)
        parts, used = [dict(name)], 0
        for key, column in shown.items():
            if used and used + widths[key] > room:
                parts, used = [*parts, dict(name)], 0
            parts[-1][key] = column
            used += widths[key]
        return parts

    def _page_values(self) -> dict[str, object]:
        shown = self._shown()
        values = {key: [line.get(key) for line in self.lines] for key in shown}
        return {
            "listing": self,
            "columns": {key: column.in_one_unit(values[key]) for key, column in shown.items()},
            "largest": {
                key: max(filter(None, values[key]), default=0)
                for key, column in shown.items()
                if column.is_amount
            },
            "notes": [*self._common(), *self.notes],
        }

    def _writers(self, paper: bool | None) -> dict[formats.Format, Callable[[], str]]:
        as_tables = {one: partial(self.table, one.name, paper=paper) for one in formats.TABLES}
        return {formats.HTML: self.html, **as_tables, formats.TEXT: lambda: self.report() + "\n"}

    def __repr__(self) -> str:
        return encodable(self.report())

    def _repr_html_(self) -> str:
        return pages.framed(self.html(), len(self.lines) + len(self.notes) + len(self.warnings))

    def _constant(self) -> dict[str, Column]:
        filled = self._filled()
        alike = (key for key in self.said_once if len({line.get(key) for line in self.lines}) == 1)
        return {key: filled[key] for key in alike if key in filled}

    def _common(self) -> list[str]:
        constant = self._constant().items()
        said = (f"{c.title.capitalize()}: {c.cell(self.lines[0][key])}." for key, c in constant)
        return [" ".join(said)] if constant else []

    def _remarks(self) -> list[str]:
        return [*self._common(), *self.notes, *self.warnings]

    def _shown(self) -> dict[str, Column]:
        filled, unshown = self._filled(), {*self._constant(), *self.data_only}
        keys = (key for key in (*self.leading, *filled) if key in filled and key not in unshown)
        return {key: filled[key] for key in keys}

    def _data_keys(self) -> list[str]:
        return list(dict.fromkeys([*self._filled(), *[UNCOUNTED] * bool(self.warnings)]))

    def _data_lines(self) -> Sequence[Line]:
        """Data has no room for warnings, so a column says what was uncounted."""
        if not self.warnings or any(line.get(UNCOUNTED) for line in self.lines):
            return self.lines
        said = " ".join(warning.strip() for warning in self.warnings)
        return [line | {UNCOUNTED: said} for line in self.lines]

    def _filled(self) -> dict[str, Column]:
        used = {key for line in self.lines for key, value in line.items() if value is not None}
        return {key: column for key, column in self.columns.items() if key in used or not used}


def _escaped(column: Column, format: formats.Format) -> Column:
    """Our own titles hold no markup, but for LaTeX, where every title is escaped."""
    is_escaped = column.is_users and format is not formats.LATEX
    return column._replace(title=format.escape(column.title)) if is_escaped else column
