"""What a page says first: whether the work fits a device, its likely time, and what to change."""

from collections.abc import Sequence
from typing import NamedTuple

from ..advice import Advice
from ..hardware import estimate, fitting, roofline
from ..hardware.devices import Peaks
from ..results import units
from ..results.measurements import Measurements, has_raised
from ..results.records import SIZING
from . import advising, outlook

_VERDICTS = {
    fitting.FITS: ("Fits", "good"),
    fitting.TIGHT: ("Tight", "doubtful"),
    fitting.DOES_NOT_FIT: ("Does not fit", "bad"),
}


class Answer(NamedTuple):
    key: str
    question: str
    answer: str
    detail: str
    tone: str = ""


def of(
    profile: Measurements, peaks: Peaks, phase: str | None, advice: Sequence[Advice]
) -> list[Answer]:
    """Those that the profile and the device's known limits allow."""
    found = _fit(profile, peaks, phase), _time(profile, peaks, phase), _first(profile, advice)
    return [answer for answer in found if answer]


def _fit(profile: Measurements, peaks: Peaks, phase: str | None) -> Answer | None:
    if not peaks.memory or profile.peak_bytes is None:
        return None
    peak = outlook.highest_peak(profile)
    verdict = fitting.verdict(peak, peaks.memory)
    whose = "The prefill's peak" if peak > profile.peak_bytes else "The peak"
    detail = f"{whose} is {units.size(peak)}, and the device has {units.size(peaks.memory)}."
    question = f"Memory on {peaks.name}" + ", all phases" * bool(phase)
    if has_raised(profile) and verdict != fitting.DOES_NOT_FIT:
        detail = f"The block raised, so these figures are for a part of its work. {detail}"
        return Answer("fits", question, "Not known", detail, "doubtful")
    if verdict == fitting.TIGHT:
        detail += f" That does not leave {fitting.room(peaks.memory)}."
    if verdict != fitting.DOES_NOT_FIT:
        detail += outlook.mixed_precision(profile, peaks.memory)
    elif profile.kind == SIZING:
        detail += " The command patchprof plan looks for a set-up that fits."
    answer, tone = _VERDICTS[verdict]
    return Answer("fits", question, answer, detail, tone)


def _time(profile: Measurements, peaks: Peaks, phase: str | None) -> Answer | None:
    if not peaks.bandwidth or not any(split := roofline.least_split(profile, peaks, phase)):
        return None
    subject = f"{phase} time" if phase else "time"
    bound = f"By the roofline it takes {outlook.at_least(profile, split)}."
    try:
        time = estimate.likely_time(profile, peaks, phase=phase)
    except estimate.UnknownLinksError:
        least = units.duration(sum(split) / outlook.sharers(profile))
        detail = f"{bound} Communication is left out, since the links are not known."
        return Answer("time", f"Least {subject} on {peaks.name}", least, detail)
    seconds, low, high = map(units.rough_duration, (time.seconds, time.low, time.high))
    detail = f"Probably {low} to {high}. {bound}"
    return Answer("time", f"Likely {subject} on {peaks.name}", seconds, detail)


def _first(profile: Measurements, advice: Sequence[Advice]) -> Answer | None:
    if not advice:
        return None
    gain = advising.gain(advice[0], profile)
    return Answer(
        "advice", "The first change to make", gain[0].upper() + gain[1:], f"{advice[0].text}."
    )
