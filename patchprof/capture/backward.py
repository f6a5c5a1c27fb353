"""Which module's forward made each node of the autograd graph.

Autograd numbers its nodes as it makes them, so it is enough to note the number whenever a thread
passes from one module to another. The notes are cut into pages, which the graph keeps alive.
"""

import weakref
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..rules.tensors import tensors_in
from . import internals
from .tree import Node

LONG_PAGE = 4096
_RECENT_PAGES = 4  # kept without a graph's help, in case no module's result led to the graph


class _Page:
    """Graph nodes numbered from ``ends[i - 1]`` up to ``ends[i]`` belong to ``owners[i]``."""

    __slots__ = ("key", "start", "ends", "owners", "__weakref__")

    def __init__(self, key: object, start: int) -> None:
        self.key, self.start = key, start
        self.ends = array("Q")
        self.owners: list[Node] = []

    def owner(self, number: int) -> Node | None:
        position = bisect_right(self.ends, number)
        return self.owners[position] if number >= self.start and position < len(self.ends) else None


class Ledger:
    """One thread's notes. Each thread numbers its nodes from zero."""

    def __init__(self, key: object) -> None:
        self.key = key  # its recorder's
        self.number = internals.next_sequence_number()  # all below it are accounted for
        self.page = _Page(key, self.number)
        self._closed: list[tuple[int, weakref.ref[_Page]]] = []
        self._recent: deque[_Page] = deque(maxlen=_RECENT_PAGES)
        self._tidy_at = 16

    def note(self, owner: Node, number: int) -> None:
        """`owner` made the nodes since the last note, up to `number`."""
        self.number, page = number, self.page
        if page.owners and page.owners[-1] is owner:
            page.ends[-1] = number
        else:
            page.owners += (owner,)  # not a call, so Ctrl-C cannot come between the two
            page.ends.append(number)

    def anchor(self, result: Any) -> None:
        """Have the graph that made `result` keep the notes so far."""
        for maker in graph_nodes(result):
            maker.metadata[self.page] = None

    def close_page(self, result: Any) -> None:
        if not self.page.owners:
            return
        self.anchor(_with_attributes(result))
        page, self.page = self.page, _Page(self.key, self.number)
        self._recent.append(page)
        if len(self._closed) >= self._tidy_at:
            self._closed = [entry for entry in self._closed if entry[1]() is not None]
            self._tidy_at = 16 + 2 * len(self._closed)
        self._closed.append((page.start, weakref.ref(page)))

    def owner(self, graph_node: Any) -> Node | None:
        number, page = internals.sequence_number(graph_node), self.page
        if number >= page.start:
            return page.owner(number)
        position = bisect_right(self._closed, number, key=itemgetter(0))
        closed = self._closed[position - 1][1]() if position else None
        return closed.owner(number) if closed else None

    def label(self, result: Any, inputs: Iterable[Any]) -> None:
        """Write the owners into the graph itself, since another thread's numbers overlap ours."""
        known, key = set(inputs), self.key

        def is_ours(graph_node: Any) -> bool:
            if graph_node in known or key in graph_node.metadata:
                return False
            if owner := self.page.owner(internals.sequence_number(graph_node)):
                graph_node.metadata[key] = owner
            return owner is not None

        deque(walk(graph_nodes(result), is_ours), maxlen=0)


def graph_nodes(value: Any) -> list[Any]:
    """The graph nodes that made the tensors in a value."""
    if type(value) is Tensor and not internals.function_mode_is_on():
        return [node] if (node := _maker(value)) is not None else []
    with internals.without_torch_function():
        return [node for tensor in tensors_in(value) if (node := _maker(tensor)) is not None]


def _with_attributes(value: Any, depth: int = 3) -> Any:
    """A model may return its tensors inside an object, such as a distribution."""
    if isinstance(value, tuple):
        return [_with_attributes(member, depth) for member in value]
    if not depth or isinstance(value, Tensor | Module | Mapping) or not hasattr(value, "__dict__"):
        return value
    return [_with_attributes(member, depth - 1) for member in vars(value).values()]


def holds_notes(result: Any, key: object) -> bool:
    """Whether a recorder watched any part of the graph behind `result` being made."""
    seen: set[Any] = set()

    def is_new(graph_node: Any) -> bool:
        return graph_node not in seen and not seen.add(graph_node)  # type: ignore[func-returns-value]

    marks = (mark for node in walk(graph_nodes(result), is_new) for mark in node.metadata)
    return any(type(mark) is _Page and mark.key is key for mark in marks)


def _maker(tensor: Any) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was changed in a way that autograd cannot follow
        return None


def walk(graph_nodes: list[Any], admit: Any) -> Iterator[Any]:
    """The graph above these nodes, as far as `admit` allows. It must refuse a second visit."""
    while graph_nodes:
        graph_node = graph_nodes.pop()
        if admit(graph_node):
            yield graph_node
            graph_nodes += (above for above, _ in graph_node.next_functions if above is not None)
