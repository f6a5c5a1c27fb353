"""A loss that sets the peak, which a chunked one would not."""

from collections.abc import Iterator

from ..results import units
from ..results.peak import LOSS, Moment
from ..results.records import FORWARD, Work
from .step import Advice, Step, width_of

CODE = "large_logits"
_SOFTMAXES = ("log_softmax", "_log_softmax", "cross_entropy_loss")
_ALIKE = 0.9  # the least ratio of two sizes that are the same, but for a shift by one position
_CHUNKS = 8  # a chunked loss is taken to hold one part in so many


def find(step: Step) -> Iterator[Advice]:
    losses = [(r, w) for r, w in step.work() if w.op in _SOFTMAXES and w.phase == FORWARD]
    if not (losses and step.timeline):
        return
    row, largest = max(losses, key=lambda pair: pair[1].bytes)
    at_peak = max(step.timeline, key=lambda moment: moment.bytes)
    if _is_chunked(step, largest.calls) or not at_peak.held(LOSS):
        return

    def freed(moment: Moment) -> float:
        return moment.held(LOSS) * (1 - 1 / _CHUNKS)

    held = at_peak.held(LOSS)
    text = (
        f"Logits and the loss hold {units.size(held)} at the peak ({held / at_peak.bytes:.0%});"
        " fuse the output layer with the loss, or checkpoint the two on a chunk of tokens at a"
        " time, which runs them twice"
    )
    head = _head(step, largest)
    yield Advice(CODE, row.name if head is None else head, text, bytes=step.bytes_saved(freed))


def _is_chunked(step: Step, calls: int) -> bool:
    """Whether the softmax ran many times in each pass."""
    return calls >= _CHUNKS // 2 * step.passes


def _head(step: Step, softmax: Work) -> str | None:
    """The last module whose matmul puts out about as many elements as the softmax takes."""
    logits = softmax.bytes / (2 * width_of(softmax))
    heads = [
        row.name
        for row, work in step.work()
        if work.phase == FORWARD and step.kind(work) == "matmul"
        if _ALIKE * work.activations <= logits <= work.activations / _ALIKE
    ]
    return heads[-1] if heads else None
