"""The HTML report: one file, with its data, styles and script inside it."""

import html
from contextlib import suppress
from functools import cache
from typing import Any

import jinja2

from ..results import devices, units
from ..results.devices import Peaks
from ..results.measurements import Measurements
from ..results.rows import seconds_of
from ..results.totals import parents_of, subtree_totals
from . import summary
from .escaping import printable
from .remarks import remarks


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        amount=units.count, size=units.size, duration=units.duration, printable=printable
    )
    environment.globals["share"] = units.share
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def page(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def framed(document: str) -> str:
    """For a notebook: the frame keeps the page's styles and script to itself."""
    return (
        f'<iframe title="patchprof" sandbox="allow-scripts" srcdoc="{html.escape(document)}"'
        ' style="width:100%;height:760px;border:0"></iframe>'
    )


def render(profile: Measurements, convention: str, device: str | Peaks | None) -> str:
    peaks = _peaks(profile, device)
    phases = [
        {
            "name": phase,
            "flops": profile.flops(phase=phase, convention=convention),
            "macs": profile.macs(phase=phase),
            "seconds": profile.seconds(phase=phase),
        }
        for phase in summary.phases(profile)
    ]
    return page(
        "profile.html",
        title=summary.title(profile),
        setting=summary.setting(profile, convention),
        facts=summary.facts(profile, peaks),
        remarks=remarks(profile),
        is_short=bool(profile.uncounted),
        phases=phases,
        flops=profile.flops(convention=convention),
        macs=profile.macs(),
        params=profile.params(),
        seconds=profile.seconds(),
        peak=profile.peak_bytes,
        operators=[
            row
            for row in profile.rows("operator", convention=convention)
            if row["flops"] or row["uncounted"]
        ],
        peaks=peaks if peaks and peaks.bandwidth else None,
        data=_data(profile, convention, peaks),
    )


def _peaks(profile: Measurements, device: str | Peaks | None) -> Peaks | None:
    if device is not None:
        return devices.peaks_for(profile, device)
    with suppress(ValueError):  # the profile's own device may be one with no known peaks
        return devices.peaks_for(profile, None)
    return None


def _data(profile: Measurements, convention: str, peaks: Peaks | None) -> dict[str, Any]:
    """Columns and not rows, which is a third of the size."""
    rows, ran = profile.modules, summary.phases(profile)
    by_phase = {}
    for phase in [None, *ran] if len(ran) > 1 else [None]:
        totals = subtree_totals(rows, profile.operators, phase, convention)
        by_phase[phase or "all"] = {
            "flops": [total.flops for total in totals],
            "macs": [total.macs for total in totals],
            "moved": [total.bytes for total in totals],
            "seconds": [round(seconds_of(row, phase), 9) for row in rows],
        }
    return {
        "name": [printable(row.name) for row in rows],
        "type": [printable(row.type) for row in rows],
        "parent": parents_of(rows),
        "calls": [row.calls for row in rows],
        "params": [total.params for total in totals],
        "memory": [t.param_bytes + t.buffer_bytes + t.saved_bytes for t in totals],
        "phases": by_phase,
        "timed": profile.timed,
        "peaks": [peaks.flops, peaks.bandwidth] if peaks and peaks.bandwidth else None,
    }
