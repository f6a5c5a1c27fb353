"""Advice as reports give it."""

from contextlib import suppress

from ..advice import Advice, advise
from ..hardware import devices
from ..hardware.devices import Peaks
from ..results import units
from ..results.measurements import Measurements

_NEGLIGIBLE = 0.005  # of the peak


def for_report(profile: Measurements, device: str | Peaks | None) -> tuple[str, list[Advice]]:
    """A device's name, and the advice for it. There is none if its speed is not known."""
    with suppress(ValueError):
        peaks = devices.peaks_for(profile, device)
        return peaks.name, advise(profile, peaks)
    return "", []


def gain(advice: Advice, profile: Measurements) -> str:
    """Such as "saves about 12 ms and 3 GiB"."""
    time = units.rough_duration(abs(advice.seconds))
    saved = [time] * (advice.seconds > 0)
    if advice.bytes > _NEGLIGIBLE * (profile.peak_bytes or 0):
        saved.append(units.rough_size(advice.bytes))
    return f"saves about {' and '.join(saved) or time}" + f", costs {time}" * (advice.seconds < 0)


def sentence(advice: Advice, profile: Measurements) -> str:
    return f"{advice.code} ({gain(advice, profile)}): {advice.text}."
