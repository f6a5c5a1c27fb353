"""Choosing the few training set-ups that are worth a reader's attention."""

from .search import Candidate, preferred

_MOST_LINES = 6
_NEARLY = 0.85  # of the best speed, for the set-up that has the most room
_USABLE = 0.5  # of it, for any other


def shortlist(layouts: list[list[Candidate]]) -> list[tuple[Candidate, str | None]]:
    """Quickest first, each with what it is best at. If none fits, the one that comes nearest."""
    ranked = sorted(map(preferred, layouts), key=lambda one: (-one.rate, one.peak.bytes))
    best = ranked[0]
    if not best.rate:
        return [(best, None)]
    near = [
        one for alike in layouts for one in alike if _NEARLY * best.rate <= one.rate <= best.rate
    ]
    usable = [one for one in ranked if one.rate >= _USABLE * best.rate]
    found = {id(best): (best, "fastest")}
    for one, virtue in (
        (min(near, key=lambda one: one.peak.bytes), "most room"),
        (min(usable, key=lambda one: len(_axes(one))), "simplest"),
    ):
        found.setdefault(id(one), (one, virtue))
    shown: list[tuple[Candidate, str | None]] = [*found.values()]
    for one in usable:
        if len(shown) < _MOST_LINES and _kind(one) not in (_kind(other) for other, _ in shown):
            shown.append((one, None))
    return sorted(shown, key=lambda line: -line[0].rate)


def _axes(candidate: Candidate) -> tuple[str, ...]:
    return tuple(candidate.step.layout.splits)


def _kind(candidate: Candidate) -> tuple[object, ...]:
    return _axes(candidate), candidate.step.layout.shard
