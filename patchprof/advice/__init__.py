"""What to change first. Each finding is a module whose ``find`` reads only the profile."""

from collections.abc import Callable, Iterable

from ..hardware.devices import Peaks
from ..results.measurements import Measurements
from . import (
    checkpointing,
    host_sync,
    large_logits,
    launch_bound,
    padding,
    slow_precision,
    unaligned_product,
    unfused_attention,
    unfused_optimizer,
    unused_output,
)
from .step import LEAST_GAIN, Advice, Step

__all__ = ["CODES", "FROM_COUNTS", "Advice", "advise"]

_FINDERS: dict[str, Callable[[Step], Iterable[Advice]]] = {
    finding.CODE: finding.find
    for finding in (
        *(host_sync, unaligned_product, slow_precision, unfused_attention, unfused_optimizer),
        *(large_logits, padding, unused_output, launch_bound, checkpointing),
    )
}
CODES = tuple(_FINDERS)
# The others need a profile that tracked memory, as every sizing does.
FROM_COUNTS = tuple(
    finding.CODE
    for finding in (host_sync, unaligned_product, slow_precision, unfused_optimizer, launch_bound)
)


def advise(profile: Measurements, peaks: Peaks) -> list[Advice]:
    """By the sum of the shares of the time and of the peak that each would save."""
    step = Step(profile, peaks)
    found = (one for find in _FINDERS.values() for one in find(step))
    worthwhile = (a for a in found if a.code == host_sync.CODE or max(step.shares(a)) >= LEAST_GAIN)
    return sorted(worthwhile, key=lambda one: -sum(step.shares(one)))
