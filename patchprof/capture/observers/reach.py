"""Which modules' forward work reaches a loss, by the flow of data between storages.

Autograd's graph cannot say, since a frozen encoder or a teacher is outside it and still matters.
"""

from ...results.records import FORWARD
from ..tree import Node, PhaseTotals
from .allocations import Storage


class Reach:
    def __init__(self) -> None:
        self._bits: dict[Node, int] = {}
        self._used = 0  # the bits of the modules whose work has mattered
        self._has_loss = False
        self._read, self._written = 0, list[Storage]()  # by the running call

    def kernel_ran(self, read: list[Storage], written: list[Storage]) -> None:
        sources = _sources(read)
        self._read |= sources
        for storage in written:
            storage.contents.sources |= sources
        self._written += written

    def call_priced(self, place: PhaseTotals, escapes: bool) -> None:
        """`escapes`: what the call read goes where it cannot be followed, as to the host."""
        bit = 0
        if place.phase == FORWARD and place.node.in_model and self._written:
            bit = 1 << self._bits.setdefault(place.node, len(self._bits))
        for storage in self._written:
            storage.contents.sources |= bit
        # A tensor that the block did not make is state, such as a running mean or a queue.
        state = [storage for storage in self._written if storage.contents.maker is None]
        # A module's count of its own calls, as batch norm keeps, is no reason to run it.
        changes_state = bool(state) and bool(self._read & ~bit or not all(map(_is_count, state)))
        if escapes or changes_state or (self._read and not self._written):
            self._used |= self._read | bit
        self._read, self._written = 0, []

    def backward_began(self, losses: list[Storage]) -> None:
        self._used |= _sources(losses)
        self._has_loss = True

    def is_unused(self, node: Node) -> bool:
        return self._has_loss and node in self._bits and not self._used >> self._bits[node] & 1

    def close(self) -> None:
        self._written.clear()


def _sources(storages: list[Storage]) -> int:
    found = 0
    for storage in storages:
        found |= storage.contents.sources
    return found


def _is_count(storage: Storage) -> bool:
    return not (storage.contents.shape or storage.contents.dtype.is_floating_point)
