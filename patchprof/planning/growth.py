"""How each module's figures grow with the batch: in a straight line, through two sizings."""

from collections.abc import Sequence
from typing import NamedTuple

from ..results.figures import WORK_COUNTS, kind_of
from ..results.records import Row, Work
from ..sizing.parts import with_counts

BATCHES = 2, 4  # a batch of 1 skips some copies
_CALLS = ("calls", "fused_calls", "uncounted", "unread_masks")  # which no splitting divides
_IS_DIVIDED = [name not in _CALLS for name in WORK_COUNTS]


class Growth(NamedTuple):
    fixed: float = 0.0  # what follows the weights
    each: float = 0.0  # what each sample adds

    @staticmethod
    def through(small: float, large: float) -> "Growth":
        each = (large - small) / (BATCHES[1] - BATCHES[0])
        return Growth(small - BATCHES[0] * each, each)

    def at(self, samples: float, weight_share: float = 1.0) -> float:
        return max(self.fixed * weight_share + self.each * samples, 0.0)


class GrowingWork(NamedTuple):
    kind: Work  # with no counts
    counts: tuple[Growth, ...]

    def at(self, samples: float, weight_share: float = 1.0) -> Work:
        shares = (weight_share if is_divided else 1.0 for is_divided in _IS_DIVIDED)
        pairs = zip(self.counts, shares, strict=True)
        return with_counts(self.kind, (round(count.at(samples, share)) for count, share in pairs))


class GrowingRow(NamedTuple):
    row: Row  # at the larger batch
    work: tuple[GrowingWork, ...]
    marks: tuple[Growth, ...]  # the most bytes alive during each of `work`
    saved: Growth
    output: Growth

    @staticmethod
    def through(small: Row, large: Row) -> "GrowingRow":
        """Work that only one batch has is taken to grow in proportion."""
        smaller = {kind_of(work): work for work in small.work}
        pairs = [(smaller.get(kind_of(work)), work) for work in large.work]
        return GrowingRow(
            large,
            tuple(GrowingWork(_bare(work), _counts(other, work)) for other, work in pairs),
            tuple(Growth.through((other or w).peak_bytes, w.peak_bytes) for other, w in pairs),
            Growth.through(small.saved_bytes, large.saved_bytes),
            Growth.through(small.activation_bytes, large.activation_bytes),
        )


def total(growths: Sequence[Growth]) -> Growth:
    return Growth(sum(one.fixed for one in growths), sum(one.each for one in growths))


def _bare(work: Work) -> Work:
    return with_counts(work, [0] * len(WORK_COUNTS))._replace(peak_bytes=0)


def _counts(small: Work | None, large: Work) -> tuple[Growth, ...]:
    def smaller(name: str) -> float:
        count = getattr(small or large, name)
        return count if small or name in _CALLS else count * BATCHES[0] / BATCHES[1]

    return tuple(Growth.through(smaller(name), getattr(large, name)) for name in WORK_COUNTS)
