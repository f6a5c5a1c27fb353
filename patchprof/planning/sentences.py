"""The wording that plans for training and for serving share."""

from collections.abc import Callable, Iterable, Mapping

from ..api.result import Profile
from ..hardware.estimate import Estimate
from ..reports import header
from ..results import units


def rough(estimate: float) -> str:
    return f"{units.rounded(estimate):,.15g}"


def price(amount: float) -> str:
    return f"{amount:,.3g}" if amount < 100 else f"{amount:,.0f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(parts: Iterable[object]) -> str:
    """Those that are text. The others are conditions that did not hold."""
    return ", ".join(part for part in parts if isinstance(part, str) and part)


def heading(task: str, model: Profile, params: int, gpus: str, parts: Iterable[object]) -> str:
    size = f"{units.count(params)} parameters"
    return f"{task} {header.title(model)} ({size}) on {gpus}: {listed(parts)}."


def time(subject: str, causes: Mapping[str, float], estimate: Estimate) -> str:
    """`estimate` gives the range, in proportion."""
    seconds = sum(causes.values())
    ends = (end * seconds / estimate.seconds for end in (estimate.low, estimate.high))
    span = " to ".join(map(units.rough_duration, ends))
    split = _shares(causes, lambda part: f"{part / seconds:.0%} in")
    return f"{subject} likely takes {units.rough_duration(seconds)} ({span}): {split}."


def memory(uses: Mapping[str, float], room: int | None) -> str:
    split = _shares(uses, lambda part: f"{units.size(part)} of")
    left = "" if room is None else f" That leaves {units.size(room)} of room."
    return f"Its peak of {units.size(round(sum(uses.values())))} has {split}.{left}"


def _shares(parts: Mapping[str, float], show: Callable[[float], str]) -> str:
    """Without those that are next to nothing."""
    least = sum(parts.values()) / 200
    *others, last = (f"{show(part)} {name}" for name, part in parts.items() if part > least)
    return f"{', '.join(others)} and {last}" if others else last
