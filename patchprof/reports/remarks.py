"""What every report must say beside its numbers: what they lack, and what they assume."""

from collections import Counter

from ..results.measurements import Measurements
from .escaping import printable

_MOST_LISTED = 5
ADVICE = "    To count it: "
NOTHING_UNCOUNTED = "Uncounted: nothing."
UNCOUNTED = "uncounted"  # the column that says so in CSV, which has no room for notes


def remarks(
    profile: Measurements, module: str | None = None, phase: str | None = None
) -> list[str]:
    return notes(profile) + (shortfall(profile, module, phase) or [NOTHING_UNCOUNTED])


def notes(profile: Measurements) -> list[str]:
    return [printable(f"Note: {note}.") for note in profile.notes]


def uncounted_list(profile: Measurements) -> str:
    return "; ".join(f"{op} x{calls}" for op, calls in profile.uncounted.items())


def shortfall(
    profile: Measurements, module: str | None = None, phase: str | None = None
) -> list[str]:
    """What went uncounted and where, with the rule that would count it. Empty if nothing did."""
    calls: Counter[str] = Counter()
    places: dict[str, dict[str, None]] = {}
    for row in profile.walk(module):
        for work in row.work:
            if work.uncounted and phase in (None, work.phase):
                calls[work.op] += work.uncounted
                places.setdefault(work.op, {})[row.name or row.type] = None
    if not calls:
        return []
    takes_rules = any(profile.operators[op].takes_rule for op in calls)
    how = ". Give each a formula with @patchprof.rule (see its help())" * takes_rules
    lines = [f"Uncounted operators, so the totals are too low{how}:"]
    listed = calls.most_common(_MOST_LISTED)
    for op, number in listed:
        first, *others = places[op]
        where = f"{first} and {len(others):,} more" if others else first
        lines.append(f"  {op} x{number:,}: {profile.operators[op].reason} (in {where})")
        if advice := profile.operators[op].advice:
            lines.append(ADVICE + advice)
    if len(calls) > len(listed):
        lines.append(f"  and {len(calls) - len(listed)} more, in the profile's .uncounted")
    return list(map(printable, lines))
