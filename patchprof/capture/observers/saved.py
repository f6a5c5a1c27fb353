"""What autograd keeps for backward, by module, at the moment when it keeps the most."""

import weakref
from collections import Counter
from collections.abc import Callable

from ... import compat
from ...compat import GraphNode
from ..graph_owners import is_leaf, walk
from ..tree import Node
from .allocations import UNKNOWN, Allocations, Storage


class _Hold:
    """A token in some graph nodes' metadata. It is freed with them, which ends their charges."""

    charges: "_Charges"


class _Charges(weakref.ref):
    entries: list[tuple[Storage, Node, int]]


class SavedTensors:
    """A storage is charged to the first module to save it, until that graph is run or dropped."""

    def __init__(self, allocations: Allocations) -> None:
        self._allocations, self._first = allocations, compat.next_sequence_number()
        self._held: Counter[Node] = Counter()
        self._total = self._most = 0
        self._at_most: Counter[Node] | None = None  # None while `_held` is the most so far
        self._key = object()  # in a graph node's metadata
        self._holds: set[_Charges] = set()
        self._dropped: list[_Charges] = []

    def bytes_of(self, node: Node) -> int:
        return (self._held if self._at_most is None else self._at_most)[node]

    def see_graph(self, value: object, owner_of: Callable[[GraphNode], Node]) -> None:
        while self._dropped:
            self._release(self._dropped.pop())
        graph = walk(value, lambda node: not (is_leaf(node) or self._key in node.metadata))
        hold = _Hold()
        charges = hold.charges = _Charges(hold, self._dropped.append)
        charges.entries = []
        self._holds.add(charges)
        for graph_node in sorted(graph, key=compat.sequence_number):
            graph_node.metadata[self._key] = hold
            saved = list(compat.saved_values(graph_node, self._first))
            for storage in self._allocations.see(saved, UNKNOWN):
                if not (storage.is_weight or storage.is_saved):
                    storage.set_saved(True)
                    owner = owner_of(graph_node)
                    charges.entries.append((storage, owner, storage.size))
                    self._held[owner] += storage.size
                    self._total += storage.size
        if self._total > self._most:
            self._most, self._at_most = self._total, None

    def release_graph(self, value: object) -> None:
        for graph_node in walk(value):
            if hold := graph_node.metadata.get(self._key):
                self._release(hold.charges)

    def _release(self, charges: _Charges) -> None:
        self._holds.discard(charges)
        self._allocations.forget_freed()
        if charges.entries and self._at_most is None:
            self._at_most = self._held.copy()
        while charges.entries:
            storage, owner, size = charges.entries.pop()
            storage.set_saved(False)
            self._held[owner] -= size
            self._total -= size

    def close(self) -> None:
        for charges in self._holds:
            charges.entries.clear()
        self._holds.clear()
