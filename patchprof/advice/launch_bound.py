"""A step that waits for the host to issue its kernels."""

from collections.abc import Iterator

from ..hardware.curves import ROUND
from ..hardware.estimate import USUAL, Efficiencies
from ..results import units
from ..results.records import OPTIMIZER
from . import places
from .step import Advice, Step

CODE = "launch_bound"
_LEAST_WAIT = 0.1  # of the time; hosts differ, so a smaller share may well be none
_INSTANT = Efficiencies(launch=0.0)
# With these, the operators that were counted are not the kernels that the host issues.
_NOT_AS_LAUNCHED = ("cuda_graph", "ran_eagerly", "counted_eagerly")


def find(step: Step) -> Iterator[Advice]:
    profile = step.profile
    if any(map(step.has_note, _NOT_AS_LAUNCHED)) or any(row.in_graph for row in profile):
        return
    # A larger batch does nothing for the optimizer's launches.
    waiting = step.seconds - step.seconds_with(_INSTANT)
    waiting -= step.seconds_with(USUAL, OPTIMIZER) - step.seconds_with(_INSTANT, OPTIMIZER)
    if not waiting or waiting < _LEAST_WAIT * step.seconds:
        return
    kernels = sum(
        max(work.calls - work.fused_calls, 0)
        for _, work in step.work()
        if work.phase != OPTIMIZER and (work.flops or work.bytes)
    )
    each = units.rough_duration((step.peaks.curves or ROUND).launch)
    text = (
        f"The GPU waits for {waiting / step.seconds:.0%} of the time, as the host issues"
        f" {kernels:,} kernels at about {each} each; use a larger batch, or torch.compile with"
        ' mode="reduce-overhead"'
    )
    yield Advice(CODE, places.whole(profile), text, waiting)
