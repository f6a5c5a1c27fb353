"""Module calls by thread, and memory, in the Chrome trace format that Perfetto opens."""

import json

from ..results.measurements import Measurements
from ..results.records import FORWARD, OUTSIDE, Span
from ..results.spelling import either


def render(profile: Measurements) -> str:
    if not profile.spans:
        how = either("profile(trace=True)", "patchprof run -o FILE.trace.json")
        raise ValueError(f"this profile holds no trace; make it with {how}")
    process = profile.rank or 0
    threads = {name: n for n, name in enumerate(dict.fromkeys(s.thread for s in profile.spans), 1)}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": process, "tid": number, "args": {"name": name}}
        for name, number in threads.items()
    ]
    for span in sorted(profile.spans, key=lambda span: (span.start, -span.seconds)):
        events.append(
            {
                "ph": "X",
                "name": _name(profile, span),
                "cat": span.phase,
                "pid": process,
                "tid": threads[span.thread],
                "ts": span.start * 1e6,
                "dur": span.seconds * 1e6,
                "args": {"type": profile[span.module].type, "flops": span.flops},
            }
        )
    events += _memory_track(profile, process)
    return json.dumps({"traceEvents": events, "otherData": {"notes": profile.notes}}) + "\n"


def _memory_track(profile: Measurements, process: int) -> list[dict[str, object]]:
    """Counters, with every use in each, since a viewer keeps a missing one at its last value."""
    moments = profile.memory_timeline
    uses = dict.fromkeys(use for moment in moments for use in moment.by_use)
    return [
        {
            "ph": "C",
            "name": name,
            "pid": process,
            "ts": moment.seconds * 1e6,
            "args": sizes,
        }
        for moment in moments
        if moment.seconds is not None
        for name, sizes in (
            ("memory", {"bytes": moment.bytes}),
            ("memory by use", {use: moment.held(use) for use in uses}),
        )
    ]


def _name(profile: Measurements, span: Span) -> str:
    row = profile[span.module]
    if row.role == OUTSIDE:
        return span.phase
    return (row.name or row.type) + ("" if span.phase == FORWARD else f" ({span.phase})")
