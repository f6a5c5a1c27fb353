"""What every command does with its result: print it, save it, and hold it to its budgets."""

import os
import traceback
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..api import comparing
from ..api.result import Profile, load, unmasked
from ..hardware import devices
from ..hardware.devices import Peaks
from ..reports import formats, outlook
from ..reports.columns import COLUMNS
from ..reports.listing import Listing
from ..reports.selection import Selection
from ..results import names
from ..results.writing import check_writable
from . import budgets
from .console import Console, one_line
from .hardware import Hardware
from .status import BAD_INPUT, OVER_BUDGET

_SELECTION = ("by", "depth", "sort", "columns", "phase", "match", "fold", "convention")


class Outputs:
    """Made before the work starts, so that a bad flag or path is refused at once.

    After that, no output that fails stops another. The methods return an exit status.
    """

    def __init__(
        self,
        options: Namespace,
        console: Console,
        known: Sequence[formats.Format] = formats.OF_PROFILE,
        rank: int | None = None,
    ) -> None:
        given = {key: value for key, value in vars(options).items() if value is not None}
        self.console, self.known, self._shows_tracebacks = console, known, options.traceback
        self.selection: dict[str, Any] = {key: given[key] for key in _SELECTION if key in given}
        if known is formats.OF_PROFILE:
            _check_selection(Selection(**self.selection))
        self.hardware = Hardware(given)
        self._skips_masked = given.get("skip_masked", False)
        self._paper = {"paper": True} if given.get("paper") else {}
        self.convention = given.get("convention", "all")
        # The paths are absolute, since a script may change its folder.
        self.paths = [Path(os.path.expanduser(path)).absolute() for path in options.output]
        if rank is not None:
            paths = self.paths or [Path("patchprof.json").absolute()]
            self.paths = [formats.path_for_rank(path, rank) for path in paths]
        for path in self.paths:
            formats.format_of(path, known)
            check_writable(path)
        self.limits = {
            name: given[f"max_{name}"] for name in budgets.BUDGETS if f"max_{name}" in given
        }
        self.codes: tuple[str, ...] = given.get("fail_on", ())  # of the advice that fails
        baseline = given.get("baseline", given.get("old"))
        self.baseline = None if baseline is None else load(baseline)
        if not self.baseline and any(limit.times_baseline for limit in self.limits.values()):
            raise ValueError("a limit such as +5% is relative to a saved profile: add --baseline")

    @classmethod
    def of_table(
        cls,
        options: Namespace,
        console: Console,
        known: Sequence[formats.Format] = formats.OF_LISTING,
    ) -> "Outputs":
        """For a result that is one table, and not a profile."""
        unused = ("by", "depth", "sort", "phase", "match")
        for flag in (key for key in unused if vars(options).get(key) is not None):
            console.say(f"--{flag} is for the report of one profile, so this table ignores it")
        return cls(options, console, known)

    def view(self, profile: Profile) -> Profile:
        """The profile as it is shown and judged."""
        return unmasked(profile) if self._skips_masked else profile

    def deliver(self, profile: Profile, *, quiet: bool = False, is_fresh: bool = True) -> int:
        """`is_fresh`: the profile exists nowhere else, so it is shown even if an option fails."""
        status = self.save(partial(self._save_profile, profile))
        report = partial(profile.report, color=self.console.out.wants_color)
        if not quiet and self.show(lambda: report(**self._options_for(profile)) + "\n"):
            status = BAD_INPUT
            if is_fresh:
                self.show(lambda: report() + "\n")
        return max(status, self.judge(profile))

    def deliver_models(
        self,
        profiles: Mapping[str, Profile],
        finish: Callable[[Listing, str | Peaks | None], Listing] = lambda table, device: table,
    ) -> int:
        shown = {name: self.view(profile) for name, profile in profiles.items()}
        make = partial(comparing.table, shown, convention=self.convention)
        made: list[Listing] = []
        status = self.attempt(lambda: made.append(make(columns=self.selection.get("columns"))))
        table = partial(_with_estimates, made[0] if made else make(), list(shown.values()))
        status = max(status, self.deliver_table(lambda device: finish(table(device), device)))
        return max(status, *(self.judge(profile, name) for name, profile in profiles.items()))

    def deliver_table(self, make: Callable[[str | Peaks | None], Listing]) -> int:
        """`make` gives the table for a device. If that fails, the table has no estimates."""
        made: list[Listing] = []
        status = self.attempt(lambda: made.append(make(self.hardware.device())))
        table = made[0] if made else make(None)
        saved = self.save(lambda path: table.save(path, **self._paper))
        return max(status, saved, self.show(lambda: table.report() + "\n"))

    def save(self, write: Callable[[Path], None]) -> int:
        """JSON is written first, since every other output can be made from it."""
        paths = sorted(
            self.paths, key=lambda p: formats.format_of(p, self.known) is not formats.JSON
        )
        return max((self.attempt(partial(write, path)) for path in paths), default=0)

    def show(self, report: Callable[[], str]) -> int:
        return self.attempt(lambda: self.console.out.write(report()))

    def judge(self, profile: Profile, name: str = "") -> int:
        """`name` tells the profile apart from others that are held to the same limits."""
        found: list[str] = []

        def check() -> None:
            baseline = self.baseline and self.view(self.baseline)
            found.extend(
                budgets.breaches(self.view(profile), self.limits, baseline, self.convention)
            )
            if self.codes:
                device = self.hardware.device(profile)
                found.extend(budgets.advice_breaches(profile, self.codes, device))

        status = self.attempt(check) if self.limits or self.codes else 0
        if self.baseline and budgets.has_unknown_input(profile, self.limits, self.baseline):
            self.console.say(
                "the baseline's input could not be compared, so it is taken to be the same"
            )
        for breach in found:
            self.console.say(f"{name}: {breach}" if name else breach)
        return OVER_BUDGET if found else status

    def attempt(self, action: Callable[[], object]) -> int:
        try:
            action()
        except Exception as error:
            self.console.say(one_line(error))
            if self._shows_tracebacks:
                self.console.say("".join(traceback.format_exception(error)))
            return BAD_INPUT
        return 0

    def _options_for(self, profile: Profile) -> dict[str, Any]:
        device = self.hardware.device(profile)
        return {**self.selection, "device": device, "skip_masked": self._skips_masked}

    def _save_profile(self, profile: Profile, path: Path) -> None:
        taken = formats.format_of(path).options
        options = self._options_for(profile) | self._paper if taken else {}
        profile.save(path, **{key: value for key, value in options.items() if key in taken})


def _with_estimates(table: Listing, profiles: list[Profile], device: str | Peaks | None) -> Listing:
    if device is None:
        return table
    peaks = [devices.peaks_for(profile, device) for profile in profiles]
    lines = [
        {**line, **outlook.figures(profile, own)}
        for line, profile, own in zip(table.lines, profiles, peaks, strict=True)
    ]
    columns = {**table.columns, **outlook.COLUMNS}
    return replace(
        table, columns=columns, lines=lines, notes=[*outlook.legend(*peaks), *table.notes]
    )


def _check_selection(selection: Selection) -> None:
    """Which columns a profile has is known only later, but a misspelt one is known now."""
    if selection.sort is not None:
        names.check("sort column", selection.sort, COLUMNS)
    for key in str(selection.columns).split(",") if selection.columns else ():
        names.check("column", key.strip(), COLUMNS)
