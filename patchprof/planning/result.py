"""The table that a plan is, and the page that draws it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..reports import formats, pages
from ..reports.columns import Column
from ..reports.listing import Listing
from ..results import units
from ..results.rows import Line
from .terms import TERMS

FORMAT, VERSION = "patchprof plan", 1
WHOLE = "{:,.0f}".format
MOST_ROOM = "most room"
FIT_COLUMNS = {
    "peak_bytes": Column("peak", units.size),
    "room_bytes": Column("room", units.size),
    "fits": Column("fits", lambda fits: "yes" if fits else "no", is_text=True),
    "remark": Column("remark", str, is_text=True),
}


class Card(NamedTuple):
    """One line, as the page draws it."""

    title: str
    tags: list[str]
    figure: str  # what it is ranked by
    seconds: dict[str, float]  # by cause, for an amount of work that is the same in every line
    uses: dict[str, float]  # the bytes at the peak
    memory: int  # the GPU's
    usable: int


@dataclass(repr=False)
class Plan(Listing):
    """The ways to train or serve a model on some GPUs, best first."""

    cards: Sequence[Card] = ()
    timed: str = ""  # what a card's seconds are for
    answers: int = 0  # how many of the first notes answer the question

    @property
    def launch(self) -> str:
        """The settings that launch the first row. It is empty if nothing fits."""
        return self.verbatim

    def rows(self) -> list[Line]:
        """Plain dictionaries with exact figures. What does not apply to a set-up is None."""
        keys = dict.fromkeys([*self.columns, *self._data_keys()])
        return [{key: line.get(key) for key in keys} for line in self._data_lines()]

    def html(self) -> str:
        """One page that needs no network."""
        columns = self._shown()
        terms = {columns[key].title: text for key, text in TERMS.items() if key in columns}
        longest = max(sum(card.seconds.values()) for card in self.cards)
        values = {"columns": columns, "terms": terms, "longest": longest}
        return pages.page("plan.html", plan=self, duration=units.rough_duration, **values)

    def _writers(self, paper: bool | None) -> dict[formats.Format, Callable[[], str]]:
        return {formats.JSON: self._json, **super()._writers(paper)}

    def _json(self) -> str:
        said = {"heading": self.heading, "notes": self.notes, "warnings": self.warnings}
        body = {"format": FORMAT, "version": VERSION, **said, "launch": self.launch}
        return json.dumps(body | {"rows": self.rows()}, allow_nan=False, indent=1) + "\n"


class Omissions:
    """Why some set-ups could not be planned: the first cause of each kind."""

    def __init__(self) -> None:
        self.causes: dict[str, ValueError] = {}

    def add(self, kind: str, cause: ValueError) -> None:
        if str(cause) not in map(str, self.causes.values()):
            self.causes.setdefault(kind, cause)

    def notes(self) -> list[str]:
        return [
            f"Some set-ups are left out: {str(cause).rstrip('.')}."
            for cause in self.causes.values()
        ]


def constant(lines: list[Line], usual: Line) -> list[str]:
    """The keys whose value is the `usual` one in every line."""
    return [key for key, value in usual.items() if all(one.get(key) == value for one in lines)]


def tags_of(line: Line, is_choice: bool) -> list[str]:
    fit = None if line["fits"] else line["remark"] or "does not fit"
    found = (
        "choice" if is_choice else None,
        *(line["best_at"] or "").split(", "),
        fit or line["remark"],
    )
    return list(filter(None, found))
