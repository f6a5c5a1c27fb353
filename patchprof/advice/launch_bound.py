"""A step that waits for the host to issue its kernels."""

from bisect import bisect_left
from collections.abc import Iterator

from ..hardware import fitting
from ..hardware.estimate import USUAL, Efficiencies
from ..results.peak import BY_TOKEN
from ..results.records import OPTIMIZER
from . import places
from .step import Advice, Step

CODE = "launch_bound"
_LEAST_WAIT = 0.1  # of the time; hosts differ, so a smaller share may well be none
_MOST_DOUBLINGS = 10  # nobody would make a batch still larger
_INSTANT = Efficiencies(launch=0.0)
# With these, the operators that were counted are not the kernels that the host issues.
_NOT_AS_LAUNCHED = ("cuda_graph", "ran_eagerly", "counted_eagerly")
_GRAPHS = 'use torch.compile with mode="reduce-overhead"'


def find(step: Step) -> Iterator[Advice]:
    profile = step.profile
    if any(map(step.has_note, _NOT_AS_LAUNCHED)) or any(row.in_graph for row in profile):
        return
    if step.has_raised or (waiting := _waiting(step)) < _LEAST_WAIT:
        return
    kernels = sum(
        max(work.calls - work.fused_calls, 0)
        for _, work in step.work()
        if work.phase != OPTIMIZER and (work.flops or work.bytes)
    )
    remedy, seconds = _GRAPHS, waiting * step.seconds
    if (factor := _busy_factor(step)) and _has_room(step, factor):
        remedy = f"make the batch {factor:,} times as large, or for a part of that gain {_GRAPHS}"
        seconds = step.seconds - _grown(step, factor).seconds / factor
    text = (
        f"The GPU is idle for {waiting:.0%} of the time, while the host launches {kernels:,}"
        f" kernels; {remedy}"
    )
    yield Advice(CODE, places.whole(profile), text, seconds)


def _waiting(step: Step) -> float:
    """A share of the time. It leaves out the optimizer, for which a batch's size does nothing."""
    whole, update = (
        step.seconds_with(USUAL, phase) - step.seconds_with(_INSTANT, phase)
        for phase in (None, OPTIMIZER)
    )
    return (whole - update) / step.seconds if step.seconds else 0.0


def _grown(step: Step, factor: int) -> Step:
    return step.after(lambda row, work: step.rebatched(row, work, factor))


def _busy_factor(step: Step) -> int | None:
    """The least power of two by which the batch must grow to keep the GPU busy."""

    def is_busy(power: int) -> bool:
        return _waiting(_grown(step, 2**power)) < _LEAST_WAIT / 2

    power = bisect_left(range(_MOST_DOUBLINGS + 1), True, lo=1, key=is_busy)
    return 2**power if power <= _MOST_DOUBLINGS else None


def _has_room(step: Step, factor: int) -> bool:
    """It is taken to have, if the memory or the peak is not known."""
    memory = step.peaks.memory
    heights = (moment.bytes + (factor - 1) * moment.held(*BY_TOKEN) for moment in step.timeline)
    return not memory or max(heights, default=0) <= fitting.usable_bytes(memory)
