"""A loss that sets the peak, which a chunked one would not."""

import re
from collections.abc import Iterator

from ..results import units
from ..results.peak import LOSS, Moment
from ..results.records import BACKWARD, FORWARD, RECOMPUTE, Row, Work
from .step import Advice, Step, width_of

CODE = "large_logits"
_OF_LOGITS = re.compile(r"log_softmax|cross_entropy|logsumexp|nll_loss")  # in an operator's name
_ALIKE = 0.9  # the least ratio of two sizes that are the same, but for a shift by one position
_CHUNKS = 8  # a chunked loss is taken to hold one part in so many


def find(step: Step) -> Iterator[Advice]:
    losses = [(r, w) for r, w in step.work() if w.phase == FORWARD and _OF_LOGITS.search(w.op)]
    if not (losses and step.timeline):
        return
    row, largest = max(losses, key=lambda pair: pair[1].bytes)
    at_peak = max(step.timeline, key=lambda moment: moment.bytes)
    if not (at_peak.held(LOSS) and (head := _head(step, largest))):
        return
    if _is_chunked(step, row, largest, head[1]):
        return

    def freed(moment: Moment) -> float:
        """In chunks, the head's gradient is held as a sum and as one chunk's part of it."""
        gradients = 2 * sum(weight.gradient_bytes for weight in head[0].weights)
        return max(moment.held(LOSS) * (1 - 1 / _CHUNKS) - gradients, 0)

    held = at_peak.held(LOSS)
    text = (
        f"Logits and the loss hold {units.size(held)} at the peak ({held / at_peak.bytes:.0%});"
        " fuse the output layer with the loss, or checkpoint the two on a chunk of tokens at a"
        " time, which runs them twice"
    )
    yield Advice(CODE, head[0].name, text, bytes=step.bytes_saved(freed, in_every_stage=False))


def _is_chunked(step: Step, row: Row, loss: Work, head: Work) -> bool:
    """Whether the loss ran many times in each pass, and did not keep them all for backward."""
    if loss.calls < _CHUNKS // 2 * step.passes:
        return False
    is_redone = any((work.op, work.phase) == (loss.op, RECOMPUTE) for work in row.work)
    return is_redone or row.saved_bytes <= head.activations / step.passes  # a byte for each logit


def _head(step: Step, loss: Work) -> tuple[Row, Work] | None:
    """The last trained matmul that puts out about as much as the loss takes, or else the widest."""
    logits = loss.bytes / (2 * width_of(loss))

    def likeness(pair: tuple[Row, Work]) -> tuple[bool, bool, int]:
        row, work = pair
        is_alike = _ALIKE * work.activations <= logits <= work.activations / _ALIKE
        widest = max((side for weight in row.weights for side in weight.shape), default=0)
        is_trained = any(one.phase == BACKWARD for one in row.work)
        return is_trained, is_alike, 0 if is_alike else widest

    matmuls = [(r, w) for r, w in step.work() if w.phase == FORWARD and step.kind(w) == "matmul"]
    return max(reversed(matmuls), key=likeness, default=None)
