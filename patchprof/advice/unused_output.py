"""Work in a training step that reaches no loss."""

from collections import Counter
from collections.abc import Iterator

from ..results import units
from ..results.measurements import Measurements
from ..results.records import BACKWARD, FORWARD, Row, Work
from ..results.totals import parents_of, with_children
from . import places
from .step import Advice, Step

CODE = "unused_output"


def find(step: Step) -> Iterator[Advice]:
    profile = step.profile
    # Data cannot be followed through a kernel that was not seen, nor through a compiled graph.
    if profile.uncounted or any(row.in_graph for row in profile) or step.has_raised:
        return
    for group in places.by_likeness(_unused_trees(profile)):
        yield _advice(step, group)


def _advice(step: Step, group: Counter[str]) -> Advice:
    inside = {row.name for name in group for row in step.profile.walk(name)}

    def skipped(row: Row, work: Work) -> Work | None:
        return None if row.name in inside else work

    text = (
        f"The output of {places.spoken(group)} reaches no loss, and takes"
        f" {units.count(group.total())} FLOPs; skip it in training, or add it to the loss"
    )
    if step.profile.device == "cpu":
        text += ", unless it leaves by tolist() or numpy(), which a run on the CPU cannot see"
    return Advice(CODE, places.main(group), text, step.seconds_saved(skipped))


def _unused_trees(profile: Measurements) -> Iterator[tuple[str, int]]:
    """The outermost modules in which nothing matters, with their FLOPs."""
    rows, parents = profile.modules, parents_of(profile.modules)
    flops = with_children([sum(work.flops for work in row.work) for row in rows], parents)
    matters = with_children([int(_matters(row)) for row in rows], parents)
    for index, (row, parent) in enumerate(zip(rows, parents, strict=True)):
        # A whole model that reaches no loss was run for another purpose, such as a metric.
        if flops[index] and not matters[index] and parent >= 0 and matters[parent]:
            yield row.name, flops[index]


def _matters(row: Row) -> bool:
    phases = {work.phase for work in row.work if work.flops}
    return BACKWARD in phases or (FORWARD in phases and not row.is_unused)
