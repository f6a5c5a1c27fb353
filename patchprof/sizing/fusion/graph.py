"""A step's kernels, and the values that pass between them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...capture import OperatorTotals, PhaseTotals, Storage


@dataclass(eq=False, slots=True)
class Buffer:
    """A storage. Times are positions in the list of kernels."""

    storage: Storage
    size: int
    first_seen: int
    is_temporary: bool  # a kernel made it, so a compiler decides whether it exists
    freed: int | None = None  # in the eager run
    values: list["Value"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Value:
    """What a buffer holds between two writes."""

    buffer: Buffer
    maker: "Kernel | None" = None
    escapes: bool = False  # code outside the compiled graphs sees it
    readers: list["Kernel"] = field(default_factory=list)
    in_memory: bool = True  # or else it lives only in registers


class Access(NamedTuple):
    value: Value
    offset: int
    bytes: int


@dataclass(eq=False, slots=True)
class Kernel:
    time: int
    reads: list[Access]
    can_fuse: bool
    can_repeat: bool  # it draws no random numbers
    passes: int  # over its inputs, since statistics over a whole batch must be complete first
    traffic: int  # its bytes if it cannot fuse
    position: int  # of its mark in the eager run's history
    writes: list[Access] = field(default_factory=list)
    # These come with the counted call, which may be of several kernels.
    place: PhaseTotals = field(init=False)
    totals: OperatorTotals = field(init=False)
    depth: int = 0  # the longest chain of library kernels that leads to it in its graph
