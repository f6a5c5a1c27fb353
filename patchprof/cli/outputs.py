"""What every command does with a profile: print it, save it, and hold it to its budgets."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..reports.output import encodable
from ..reports.profile import SUFFIXES, Profile, load, suffix_of
from ..results import devices
from . import budgets
from .parser import OVER_BUDGET

_SELECTION = ("by", "depth", "sort", "columns", "phase", "match", "fold", "convention")


def say(message: str) -> None:
    print(encodable(f"patchprof: {message}", sys.stderr), file=sys.stderr, flush=True)


class Outputs:
    """Made before the work starts, so that a bad flag is refused at once."""

    def __init__(self, options: Namespace, suffixes: Sequence[str] = SUFFIXES) -> None:
        given = {key: value for key, value in vars(options).items() if value is not None}
        self.selection: dict[str, Any] = {key: given[key] for key in _SELECTION if key in given}
        self.selection["device"] = self.device = _device(given)
        self.convention = options.convention
        self.paths = [Path(path).absolute() for path in options.output]  # a script may chdir
        for path in self.paths:
            suffix_of(path, suffixes)
        self.limits = {
            name: given[f"max_{name}"] for name in budgets.FIGURES if f"max_{name}" in given
        }
        baseline = given.get("baseline", given.get("old"))
        self.baseline = None if baseline is None else load(baseline)
        if not self.baseline and any(limit.times_baseline for limit in self.limits.values()):
            raise ValueError("a limit on growth needs a saved profile to grow from: add --baseline")

    def deliver(self, profile: Profile, *, quiet: bool = False) -> int:
        """Returns the exit status. JSON is written first, so that no bad option loses the run."""
        for path in sorted(self.paths, key=lambda path: path.suffix.lower() != ".json"):
            if path.suffix.lower() == ".json":
                profile.save(path)
            elif path.suffix.lower() == ".html":
                profile.save(path, convention=self.convention, device=self.device)
            else:
                profile.save(path, **self.selection)
        if not quiet:
            profile.show(**self.selection)
        return self.judge(profile)

    def judge(self, profile: Profile) -> int:
        breaches = budgets.breaches(profile, self.limits, self.baseline, self.convention)
        sys.stdout.flush()
        for breach in breaches:
            say(breach)
        return OVER_BUDGET if breaches else 0


def _device(given: dict[str, Any]) -> str | devices.Peaks | None:
    if not given.keys() & {"peak_flops", "bandwidth", "capacity"}:
        name = given.get("hardware")
        if name is not None:
            devices.check_device(name)
        return name
    if "hardware" in given or "peak_flops" not in given:
        raise ValueError("give either --hardware, or --peak-flops with --bandwidth and --capacity")
    return devices.Peaks(given["peak_flops"], given.get("bandwidth"), given.get("capacity"))
