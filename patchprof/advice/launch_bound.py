"""A step that waits for the host to issue its kernels."""

from bisect import bisect_left
from collections.abc import Iterator

from ..hardware.estimate import USUAL, Efficiencies
from ..results.records import OPTIMIZER
from . import places
from .step import Advice, Step

CODE = "launch_bound"
_LEAST_WAIT = 0.1  # of the time; hosts differ, so a smaller share may well be none
_MOST_DOUBLINGS = 32
_INSTANT = Efficiencies(launch=0.0)
# With these, the operators that were counted are not the kernels that the host issues.
_NOT_AS_LAUNCHED = ("cuda_graph", "ran_eagerly", "counted_eagerly")


def find(step: Step) -> Iterator[Advice]:
    profile = step.profile
    if any(map(step.has_note, _NOT_AS_LAUNCHED)) or any(row.in_graph for row in profile):
        return
    if (waiting := _waiting(step)) < _LEAST_WAIT:
        return
    factor, larger = _busy_batch(step)
    kernels = sum(
        max(work.calls - work.fused_calls, 0)
        for _, work in step.work()
        if work.phase != OPTIMIZER and (work.flops or work.bytes)
    )
    text = (
        f"The GPU waits for {waiting:.0%} of the time, as the host issues {kernels:,} kernels; put"
        f" {factor:,} batches in one, or end just the wait with torch.compile's"
        ' mode="reduce-overhead"'
    )
    yield Advice(CODE, places.whole(profile), text, step.seconds - larger.seconds / factor)


def _waiting(step: Step) -> float:
    """A share of the time. It leaves out the optimizer, for which a batch's size does nothing."""
    whole, update = (
        step.seconds_with(USUAL, phase) - step.seconds_with(_INSTANT, phase)
        for phase in (None, OPTIMIZER)
    )
    return (whole - update) / step.seconds if step.seconds else 0.0


def _busy_batch(step: Step) -> tuple[int, Step]:
    """The least power of two by which the batch must grow to keep the GPU busy, and that step."""

    def grown(power: int) -> Step:
        return step.after(lambda row, work: step.rebatched(row, work, 2**power))

    def is_busy(power: int) -> bool:
        return _waiting(grown(power)) < _LEAST_WAIT / 2

    power = bisect_left(range(_MOST_DOUBLINGS), True, lo=1, key=is_busy)
    return 2**power, grown(power)
