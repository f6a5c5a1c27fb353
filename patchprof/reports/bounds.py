"""Whether each line of a report is compute-bound or memory-bound."""

from collections import defaultdict

from ..hardware import roofline
from ..hardware.devices import Peaks
from ..hardware.roofline import Split
from ..results.measurements import Measurements
from ..results.records import Work
from ..results.rows import Line
from .readable import within_scopes

# A line holds its split under these keys until it is shown, so that folding adds them up.
KEYS = ("compute_bound_seconds", "memory_bound_seconds")


def add_splits(
    lines: list[Line], by: str, profile: Measurements, peaks: Peaks, phase: str | None
) -> None:
    """`lines` are the profile's rows by module, type or operator."""
    if by == "module":
        splits = roofline.splits(profile, peaks, phase)
    else:
        members: defaultdict[str, list[Work]] = defaultdict(list)
        for row in profile.modules:
            for work in row.work:
                members[work.op if by == "operator" else row.type or row.name].append(work)
        splits = [roofline.split_of(profile, members[line[by]], peaks, phase) for line in lines]
    for line, split in zip(lines, splits, strict=True):
        line.update(zip(KEYS, split, strict=True))


def widen_scopes(lines: list[Line], profile: Measurements, peaks: Peaks, phase: str | None) -> None:
    """For lines by module in which a scope has all that ran within it."""
    for index, work, _ in within_scopes(profile, phase):
        lines[index].update(zip(KEYS, roofline.split_of(profile, work, peaks, phase), strict=True))


def verdict(line: Line) -> str | None:
    return Split(*(line.get(key, 0.0) for key in KEYS)).bound


def without_split(line: Line) -> Line:
    return {key: value for key, value in line.items() if key not in KEYS}
