"""A value that is read on the host inside the model, which stalls a GPU."""

from collections import Counter
from collections.abc import Iterator

from ..hardware.curves import ROUND
from ..hardware.stalls import stall_seconds
from ..results.records import MODULE, OPTIMIZER, Work
from . import places
from .step import LEAST_GAIN, Advice, Step

CODE = "host_sync"
_READ = "keep the value in a tensor, or work it out once before the step"
_SELECT = "keep shapes fixed, as torch.where does"
# By operator: what the code looks like, and what to do
_CAUSES = {
    **dict.fromkeys(("item", "_local_scalar_dense", "is_nonzero"), ("item() or bool()", _READ)),
    **dict.fromkeys(("to", "_to_copy", "copy"), ("tolist() or cpu()", _READ)),
    **{name: (f"{name}()", _READ) for name in ("equal", "allclose")},
    **dict.fromkeys(("index", "index_put"), ("indexing by a mask", _SELECT)),
    "where": ("torch.where with one argument", "keep shapes fixed, as it does with three"),
    "repeat_interleave": ("repeat_interleave()", "give it output_size"),
    "one_hot": ("one_hot()", "give it num_classes"),
}


def find(step: Step) -> Iterator[Advice]:
    in_model = set(_names_in_models(step))
    reads = [
        (row.name, work)
        for row, work in step.work()
        if work.syncs and work.phase != OPTIMIZER and row.name in in_model
    ]
    launch = (step.peaks.curves or ROUND).launch
    for group in places.by_likeness((name, work.syncs) for name, work in reads):
        own = [work for name, work in reads if name in group]
        seconds = sum(stall_seconds(work, launch) for work in own)
        if seconds < LEAST_GAIN * step.seconds and _is_a_librarys_check(step, group):
            continue
        cause, remedy = _cause(max(own, key=lambda work: work.syncs))
        text = (
            f"The host waits for the GPU {places.times(group.total())} in {places.spoken(group)},"
            f" at {cause}; {remedy}"
        )
        yield Advice(CODE, places.main(group), text, seconds)


def _is_a_librarys_check(step: Step, group: Counter[str]) -> bool:
    """Such as a look at its mask, which the user cannot remove. One in each layer is more."""
    rows = [step.profile[name] for name in group]
    is_theirs = all(row.syncs_in_library for row in rows)
    return is_theirs and sum(row.calls for row in rows) <= step.passes


def _names_in_models(step: Step) -> Iterator[str]:
    """A loop reads its loss outside them, which is no mistake."""
    for root in step.profile.walk(depth=0):
        if root.role == MODULE:
            yield from (row.name for row in step.profile.walk(root.name))


def _cause(work: Work) -> tuple[str, str]:
    return _CAUSES.get(work.op, (f"{work.op.strip('_2')}()", _SELECT))
