"""An optimizer that makes several passes over its weights, and holds a temporary meanwhile."""

from collections.abc import Iterator

from ..results import units
from ..results.peak import UPDATE
from ..results.records import OPTIMIZER, Row, Work
from .step import Advice, Step

CODE = "unfused_optimizer"


def find(step: Step) -> Iterator[Advice]:
    optimizers = step.profile.optimizers
    # The work of two kinds of optimizer cannot be told apart, so all must have a fused kernel.
    if not (optimizers and all(one.could_fuse for one in optimizers)):
        return
    if any("complex" in weight.dtype for row in step.profile for weight in row.weights):
        return  # the fused kernels refuse them
    updates = [(row, work) for row, work in step.work() if _is_update(step, work)]
    if not (fused_bytes := _fused_bytes(step, [work for _, work in updates])):
        return
    row, largest = max(updates, key=lambda pair: pair[1].bytes)
    kernel = largest._replace(calls=sum(one.steps for one in optimizers), bytes=fused_bytes)

    def fused(_: Row, work: Work) -> Work | None:
        return kernel if work is largest else None if _is_update(step, work) else work

    traffic = units.size(sum(work.bytes for _, work in updates))
    most = max((moment.held(UPDATE) for moment in step.timeline), default=0)
    names = list(dict.fromkeys(one.type for one in optimizers))
    ending, whom = ("s", "it") if len(names) == 1 else ("", "each")
    holding = f", and hold{ending} {units.size(most)} of temporaries" * bool(most)
    text = (
        f"{' and '.join(names)} move{ending} {traffic} in separate kernels{holding};"
        f" give {whom} fused=True"
    )
    size = step.bytes_saved(lambda moment: moment.held(UPDATE))
    yield Advice(CODE, row.name, text, step.seconds_saved(fused), size)


def _is_update(step: Step, work: Work) -> bool:
    return work.phase == OPTIMIZER and step.kind(work) == "elementwise"


def _fused_bytes(step: Step, updates: list[Work]) -> int:
    """One pass over the weights, their gradients and their state. Plain SGD is one already."""

    def elements(op: str) -> int:
        return sum(work.flops for work in updates if work.op.removeprefix("_foreach_") == op)

    moments = 2 if elements("lerp") else 1  # Adam has two; Adagrad and momentum have one
    tensors = 1 + 2 * (1 + moments)  # gradients are read, and the rest is written too
    width = step.profile.memory().trainable / (step.profile.params(trainable=True, local=True) or 1)
    return round(tensors * width * (elements("addcdiv") or elements("mul")))
