"""The way that a collective's bytes take between ranks."""

import math
from typing import NamedTuple

from ..results.spelling import either
from . import curves
from .devices import Peaks

ALL_REDUCE, ALL_GATHER = "c10d::all_reduce", "c10d::all_gather"
REDUCE_SCATTER, ALL_TO_ALL = "c10d::reduce_scatter", "c10d::all_to_all"
SEND, RECEIVE = "c10d::send", "c10d::recv"
_WHOLE = ("c10d::broadcast", "c10d::reduce")  # all of the bytes pass each rank
_FASTEST_PCIE = 64e9  # bytes a second


class UnknownLinksError(ValueError):
    """A collective needs a link whose rate was not given."""


class Route(NamedTuple):
    kind: str  # of its slowest connection
    hops: int
    seconds: float  # at that connection's full rate


def route(
    op: str, size: int, ranks: int, on_a_host: int, peaks: Peaks, is_crowded: bool = True
) -> Route:
    """For `size` bytes in all. With `is_crowded`, cards on PCIe share the host's bridges."""
    inside = peaks.link if on_a_host > 1 else math.inf
    between = peaks.network if ranks > on_a_host else math.inf
    if inside is None or between is None:
        raise UnknownLinksError(
            f"the links of {peaks.name} are not known, so collectives have no time; give "
            + either("Peaks(link=..., network=...)", "--link and --network")
        )
    near, neighbours = (
        curves.PCIE if inside <= _FASTEST_PCIE else curves.NVLINK,
        min(ranks, on_a_host),
    )
    if near == curves.PCIE and is_crowded:
        inside /= neighbours - 1

    def slower(hops: int, on_the_host: float, off_it: float) -> Route:
        seconds, kind = max((on_the_host / inside, near), (off_it / between, curves.NETWORK))
        return Route(kind if ranks > on_a_host else near, hops, seconds)

    if op in (SEND, RECEIVE):
        return slower(1, size, size)
    if op == ALL_TO_ALL:  # each part goes straight to its rank, through the sender's own card
        return slower(1, size * (neighbours - 1) / ranks, size * (ranks - neighbours) / ranks)
    # In a ring each rank sends all but its own part, and a host's ranks pool their network cards.
    rounds = 2 if op == ALL_REDUCE else 1
    sent = rounds * size * (1 if op in _WHOLE else (ranks - 1) / ranks)
    return slower(rounds * (ranks - 1), sent, sent / on_a_host)
