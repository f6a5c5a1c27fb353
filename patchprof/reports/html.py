"""A profile's page. Its totals are written here, and its charts and tables by its script."""

from contextlib import suppress

from ..advice import Advice
from ..hardware import devices
from ..hardware.devices import Peaks
from ..results.measurements import Measurements, explained_peak
from . import advising, answers, header, lost_time, memory, memory_chart, page_data
from .pages import framed, page
from .readable import SCOPE_NOTE
from .remarks import NOTHING_UNCOUNTED, notes, shortfall

__all__ = ["framed", "render"]

_TOP_PLACES = 8


def render(profile: Measurements, convention: str, device: str | Peaks | None) -> str:
    peaks, ran = _peaks(profile, device), header.phases(profile)
    roof = peaks if peaks and peaks.bandwidth else None
    # Times from one device say nothing about another's roof.
    plots_times = lost_time.is_timed_on(profile, device if roof else None)
    advised_for, advice = advising.for_report(profile, device)
    views = [
        _view(profile, phase, convention, peaks, roof if plots_times else None, advice)
        for phase in ([None, *ran] if len(ran) > 1 else [None])
    ]
    short = shortfall(profile)
    return page(
        "profile.html",
        profile=profile,
        title=header.title(profile),
        setting=header.setting(profile, convention),
        views=views,
        cautions=header.cautions(profile, peaks),
        has_device=peaks is not None,
        notes=notes(profile) + ([] if short else [NOTHING_UNCOUNTED]),
        warnings=short,
        scope_note=SCOPE_NOTE if profile.scopes else "",
        uses=page_data.memory_uses(profile),
        peak=explained_peak(profile) if profile.peak_bytes else None,
        chart=memory_chart.of(profile),
        memory=memory,
        advised_for=advised_for,
        advice=[(one, advising.gain(one, profile)) for one in advice[:_TOP_PLACES]],
        lost_time_columns=lost_time.COLUMNS,
        roof=roof,
        plots_times=plots_times,
        data=page_data.of(profile, convention, roof, plots_times),
    )


def _peaks(profile: Measurements, device: str | Peaks | None) -> Peaks | None:
    if device is not None:
        return devices.peaks_for(profile, device)
    with suppress(ValueError):  # the profile's own device may be one with no known peaks
        return devices.peaks_for(profile, None)
    return None


def _view(
    profile: Measurements,
    phase: str | None,
    convention: str,
    peaks: Peaks | None,
    own_roof: Peaks | None,
    advice: list[Advice],
) -> dict[str, object]:
    """What the page says while one phase is chosen, or all of them."""
    return {
        "phase": phase or "all",
        "flops": profile.flops(phase=phase, convention=convention),
        "macs": profile.macs(phase=phase),
        "seconds": profile.seconds(phase=phase),
        "answers": answers.of(profile, peaks, phase, advice) if peaks else [],
        "facts": header.facts(profile, peaks, phase),
        "lost_time": lost_time.worst_places(profile, own_roof, phase, _TOP_PLACES),
    }
