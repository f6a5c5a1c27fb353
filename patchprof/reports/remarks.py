"""What every report must say beside its numbers: what they lack, and what they assume."""

from collections import Counter

from ..results.measurements import Measurements
from .escaping import printable

_MOST_LISTED = 5


def remarks(
    profile: Measurements, module: str | None = None, phase: str | None = None
) -> list[str]:
    calls: Counter[str] = Counter()
    for row in profile.walk(module):
        for work in row.work:
            if work.uncounted and phase in (None, work.phase):
                calls[work.op] += work.uncounted
    lines = [f"Note: {note}." for note in profile.notes]
    if not calls:
        return [*map(printable, lines), "Uncounted: nothing."]
    lines.append(
        "Uncounted, so the totals are short. Price them with @patchprof.rule (docs/rules.rst):"
    )
    listed = calls.most_common(_MOST_LISTED)
    lines += [f"  {op} x{n:,}: {profile.operators[op].reason}" for op, n in listed]
    if len(calls) > len(listed):
        lines.append(f"  and {len(calls) - len(listed)} more, in the profile's .uncounted")
    return list(map(printable, lines))
