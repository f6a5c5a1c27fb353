"""The share of the tokens that a mask marks as padding."""

import math
from collections.abc import Iterator

from ..results.peak import BY_TOKEN
from ..results.records import Row, Shape, Work
from .step import Advice, Step

CODE = "padding"


def find(step: Step) -> Iterator[Advice]:
    profile, padding = step.profile, step.profile.padding
    # torch's own encoder may drop the padding by itself, and run on nested tensors.
    if not padding or "_nested_tensor_from_mask" in profile.operators:
        return
    share = padding.padded / padding.tokens
    rows = [row for row in profile.modules if _takes_tokens(row, padding.shape)]
    names = {row.name for row in rows}

    def unpadded(row: Row, work: Work) -> Work:
        return step.rebatched(row, work, 1 - share) if row.name in names else work

    saved = sum(row.saved_bytes for row in profile.modules)
    theirs = sum(row.saved_bytes for row in rows) / saved if saved else 1
    text = (
        f"{share:.0%} of the tokens are padding ({padding.padded:,} of {padding.tokens:,});"
        " batch samples of similar length, or pack them into full sequences"
    )
    size = step.bytes_saved(lambda moment: share * theirs * moment.held(*BY_TOKEN))
    yield Advice(CODE, padding.module, text, max(step.seconds_saved(unpadded), 0.0), size)


def _takes_tokens(row: Row, mask: Shape) -> bool:
    """An image's tower or a decoder has tokens of its own, of which this mask says nothing."""
    starts = [sorted(mask), [math.prod(mask)]]  # the batch may come second, or be flattened
    return any(sorted(shape[: len(s)]) == s for shape in row.input_shapes for s in starts)
