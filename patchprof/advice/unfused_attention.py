"""Attention whose scores are held in memory."""

from collections.abc import Iterator

from ..results import units
from ..results.peak import SCORES
from ..results.records import BACKWARD, Operator, Row, Work
from . import places
from .step import Advice, Step, scaled

CODE = "unfused_attention"
_FUSED = "fused_attention"
_FOR_ONE_BY_HAND = "call scaled_dot_product_attention, or flex_attention if it changes the scores"
_FOR_A_FALLBACK = (
    "scaled_dot_product_attention found no fused kernel, so give it 16-bit tensors of four"
    " dimensions"
)
_FOR_TORCHS_LAYER = "call it with need_weights=False"
_FOR_A_LEARNED_TERM = (
    "they take a learned bias or scale, so all of this gain needs flex_attention or a kernel of"
    " your own, and scaled_dot_product_attention gives only a part"
)
_FOR_A_CAP = "they are capped by tanh, so call flex_attention, or a kernel with a soft cap"
_COLLECTING = ("sum", "scatter_add", "index_put", "index_add")  # gradients, from the scores'


def find(step: Step) -> Iterator[Advice]:
    matmuls = [(row, work) for row, work in step.work() if work.score_bytes and work.macs]
    fell_back = {row.name for row, work in matmuls if step.kind(work) == "attention"}
    # The CPU has no fused kernel for some arguments, such as dropout, that a GPU's takes.
    excused = fell_back if step.profile.device == "cpu" else set()
    scores = ((row.name, work.score_bytes) for row, work in matmuls if row.name not in excused)
    if not (group := places.summed(scores)):
        return

    def fused(row: Row, work: Work) -> Work | None:
        if not work.score_bytes or row.name in excused or step.kind(work) == "attention":
            return work
        left = work.bytes - work.score_bytes
        if work.macs:  # one kernel stands for the two matmuls of a pass, or more
            calls = max(work.calls // 2, 1)
            return work._replace(op=_FUSED, bytes=left, calls=calls, unaligned_macs=0)
        share = left / work.bytes
        return scaled(work, share)._replace(calls=round(work.calls * share)) if left else None

    most = max((moment.held(SCORES) for moment in step.timeline), default=0)
    amount = f"up to {units.size(most)} of scores" if most else "its scores"
    remedy = _remedy(step, step.profile[places.main(group)])
    text = f"Attention in {places.spoken(group)} holds {amount} in memory; {remedy}"
    seconds = step.seconds_saved(fused, **{_FUSED: Operator("attention", deepspeed=True)})
    size = step.bytes_saved(lambda moment: moment.held(SCORES))
    yield Advice(CODE, places.main(group), text, max(seconds, 0.0), size)


def _remedy(step: Step, row: Row) -> str:
    on_scores = [work for work in row.work if work.score_bytes]
    if any(work.macs and step.kind(work) == "attention" for work in on_scores):
        return _FOR_A_FALLBACK
    is_spelled_out = any(work.op == "exp" for work in on_scores)  # such a softmax has sums too
    if not is_spelled_out and any(w.phase == BACKWARD and w.op in _COLLECTING for w in on_scores):
        return _FOR_A_LEARNED_TERM
    if any(work.op == "tanh" for work in on_scores):
        return _FOR_A_CAP
    return _FOR_TORCHS_LAYER if row.type == "MultiheadAttention" else _FOR_ONE_BY_HAND
