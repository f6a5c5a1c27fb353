"""Attention whose scores are held in memory."""

from collections.abc import Iterator

from ..results import units
from ..results.peak import SCORES
from ..results.records import Operator, Row, Work
from . import places
from .step import Advice, Step, scaled

CODE = "unfused_attention"
_FUSED = "fused_attention"


def find(step: Step) -> Iterator[Advice]:
    # On the CPU, torch's own attention may spell the scores out, where a GPU's kernel would not.
    by_hand = (
        (row.name, work.score_bytes)
        for row, work in step.work()
        if work.score_bytes and work.macs and step.kind(work) != "attention"
    )
    if not (group := places.summed(by_hand)):
        return

    def fused(row: Row, work: Work) -> Work | None:
        if not work.score_bytes or step.kind(work) == "attention":
            return work
        left = work.bytes - work.score_bytes
        if work.macs:  # one kernel stands for the two matmuls of a pass, or more
            calls = max(work.calls // 2, 1)
            return work._replace(op=_FUSED, bytes=left, calls=calls, unaligned_macs=0)
        share = left / work.bytes
        return scaled(work, share)._replace(calls=round(work.calls * share)) if left else None

    most = max((moment.held(SCORES) for moment in step.timeline), default=0)
    amount = f"up to {units.size(most)} of scores" if most else "its scores"
    text = (
        f"Attention in {places.spoken(group)} holds {amount} in memory; call"
        " scaled_dot_product_attention, or flex_attention if it changes the scores"
    )
    seconds = step.seconds_saved(fused, **{_FUSED: Operator("attention", deepspeed=True)})
    size = step.bytes_saved(lambda moment: moment.held(SCORES))
    yield Advice(CODE, places.main(group), text, max(seconds, 0.0), size)
