"""The table that a plan is, and the cells that training and serving share."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from ..reports import formats
from ..reports.columns import Column
from ..reports.listing import Listing
from ..results import units
from ..results.rows import Line

FORMAT, VERSION = "patchprof plan", 1
WHOLE = "{:,.0f}".format
FIT_COLUMNS = {
    "peak_bytes": Column("peak", units.size),
    "room_bytes": Column("room", units.size),
    "fits": Column("fits", lambda fits: "yes" if fits else "no", is_text=True),
    "remark": Column("remark", str, is_text=True),
}


class Plan(Listing):
    """The ways to train or serve a model on some GPUs, best first."""

    @property
    def launch(self) -> str:
        """The settings that launch the first row. It is empty if nothing fits."""
        return self.verbatim

    def rows(self) -> list[Line]:
        """Plain dictionaries with exact figures. What does not apply to a set-up is None."""
        keys = dict.fromkeys([*self.columns, *self._data_keys()])
        return [{key: line.get(key) for key in keys} for line in self._data_lines()]

    def _writers(self, paper: bool | None) -> dict[formats.Format, Callable[[], str]]:
        return {formats.JSON: self._json, **super()._writers(paper)}

    def _json(self) -> str:
        said = {"heading": self.heading, "notes": self.notes, "warnings": self.warnings}
        body = {"format": FORMAT, "version": VERSION, **said, "launch": self.launch}
        return json.dumps(body | {"rows": self.rows()}, allow_nan=False, indent=1) + "\n"


@dataclass
class Omissions:
    """Why some set-ups could not be planned: the first cause along each axis."""

    causes: dict[str, ValueError]

    def add(self, axis: str, cause: ValueError) -> None:
        if str(cause) not in map(str, self.causes.values()):
            self.causes.setdefault(axis, cause)

    def notes(self) -> list[str]:
        return [f"Some set-ups are left out: {cause}." for cause in self.causes.values()]


def constant(lines: list[Line], usual: Line) -> list[str]:
    """The keys whose value is the `usual` one in every line."""
    return [key for key, value in usual.items() if all(one.get(key) == value for one in lines)]


def shares(parts: dict[str, float], show: Callable[[float], str]) -> str:
    """Such as "3 GiB of weights and 1 GiB of gradients", without those that are next to nothing."""
    least = sum(parts.values()) / 200
    *others, last = (f"{show(part)} {name}" for name, part in parts.items() if part > least)
    return f"{', '.join(others)} and {last}" if others else last


def rough(estimate: float) -> str:
    return f"{units.rounded(estimate):,.15g}"


def gpus(number: int) -> str:
    return f"{number:,} GPU{'s' * (number > 1)}"
