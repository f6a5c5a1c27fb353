"""Choosing the few training set-ups that are worth a reader's attention."""

from .result import MOST_ROOM
from .search import NEARLY, WORTH_IT, Candidate, Kind, kind_of, preferred

_MOST_LINES = 6
_USABLE = 0.5  # of the best speed, below which a set-up is not shown


def shortlist(layouts: list[list[Candidate]]) -> list[tuple[Candidate, str | None]]:
    """Quickest first, each with what it is best at. If none fits, the one that comes nearest."""
    ranked = sorted(map(preferred, layouts), key=lambda one: (-one.rate, one.peak.bytes))
    if not ranked[0].rate:
        return [(ranked[0], None)]
    by_kind = {_kind(one): one for one in reversed(ranked)}
    usable = [
        one
        for one in ranked
        if one is by_kind[_kind(one)] and one.rate >= _USABLE * ranked[0].rate
        if not any(_makes_needless(other, one) for other in by_kind.values())
    ]
    best = usable[0]
    near = (one for alike in layouts for one in alike if NEARLY <= one.rate / best.rate <= 1)
    simplest = min(usable, key=lambda one: len(_axes(one)))
    wanted = best, min(near, key=lambda one: one.peak.bytes), simplest, *usable
    shown = list({id(one): one for one in wanted}.values())[:_MOST_LINES]
    virtues = {"fastest": best, MOST_ROOM: min(shown, key=lambda one: one.peak.bytes)}
    virtues |= {} if simplest is best else {"simplest": simplest}
    return [
        (one, ", ".join(name for name, holder in virtues.items() if holder is one) or None)
        for one in sorted(shown, key=lambda one: -one.rate)
    ]


def _makes_needless(simpler: Candidate, other: Candidate) -> bool:
    """Another axis is one more thing to set up, so it has to pay. So has a pipeline's ZeRO-1."""
    shards = simpler.step.layout.shard, other.step.layout.shard
    is_torchs = other.step.layout.pp > 1 and shards == ("fsdp", "zero1")
    is_simpler = _axes(simpler) < _axes(other) or (is_torchs and _axes(simpler) == _axes(other))
    more = max(len(_axes(other) - _axes(simpler)), 1)
    # The usual trainers for adapters have no other axis, so there it has to pay well.
    gain = 1 / NEARLY if other.step.request.lora else WORTH_IT
    return is_simpler and gain**more * simpler.rate >= other.rate


def _axes(candidate: Candidate) -> frozenset[str]:
    return _kind(candidate)[0]


def _kind(candidate: Candidate) -> Kind:
    return kind_of(candidate.step.layout)
