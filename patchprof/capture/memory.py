"""Opt-in tracking of tensor storage: what is alive at the peak, and what is kept for backward."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..rules.tensors import SPARSE, tensors_in
from . import internals
from .backward import graph_nodes, walk
from .logs import shapes_in
from .tree import Node


class _Storage(weakref.ref):
    key = size = 0
    is_charged = False  # as a weight, or to the module that saved it


class MemoryTracker:
    def __init__(self) -> None:
        self.live = self.peak = 0
        self._storages: dict[int, _Storage] = {}
        # A builtin fills this, since a callback written in Python would swallow Ctrl-C.
        self._freed: list[_Storage] = []
        self._gradients: dict[int, int] = {}  # bytes, by the id of their parameter
        self._states: dict[int, int] = {}
        self._visited = object()  # marks graph nodes whose saved tensors are charged

    def see_weights(self, weights: Iterator[Tensor]) -> None:
        for weight in weights:
            for storage in self._see(weight, is_old=True):
                storage.is_charged = True
            if weight.is_leaf:
                self._see(weight.grad, is_old=True)

    def see_kernel(self, inputs: Any, result: Any) -> None:
        self._see(inputs, is_old=True)
        self._see(result, is_old=False)

    def see_module_result(self, node: Node, result: Any) -> None:
        node.output_shapes = shapes_in(result)
        node.activation_bytes += sum(map(bytes_of, tensors_in(result)))

    def see_graph(self, value: Any, owner_of: Callable[[Any], Node]) -> None:
        """Charge each storage saved by the graph behind `value` to the first module to save it."""

        def is_new(graph_node: Any) -> bool:
            marks = graph_node.metadata
            return self._visited not in marks and marks.setdefault(self._visited, True)

        for graph_node in sorted(walk(graph_nodes(value), is_new), key=internals.sequence_number):
            for storage in self._see(list(internals.saved_tensors(graph_node)), is_old=True):
                if not storage.is_charged:
                    storage.is_charged = True
                    owner_of(graph_node).saved_bytes += storage.size

    def see_optimizer(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                state = list(tensors_in(optimizer.state.get(parameter)))
                self._see(state, is_old=True)
                self._states[id(parameter)] = sum(map(bytes_of, state))
                self._gradients[id(parameter)] = self.gradient_bytes(parameter)

    def gradient_bytes(self, parameter: Tensor) -> int:
        gradient = parameter.grad if parameter.is_leaf else None
        return self._gradients.get(id(parameter), 0) if gradient is None else bytes_of(gradient)

    def state_bytes(self, parameter: Tensor) -> int:
        return self._states.get(id(parameter), 0)

    def close(self) -> None:
        self._storages.clear()  # and with them the callbacks on the user's tensors

    def _see(self, value: Any, *, is_old: bool) -> list[_Storage]:
        """`is_old`: if it has not been seen, it dates from before the profile."""
        found = []
        for raw in (raw for tensor in tensors_in(value) for raw in _storages_of(tensor)):
            key, size = internals.storage_key(raw), raw.nbytes()
            self._forget_freed()  # first, since a new storage may have a freed one's key
            storage = self._storages.get(key)
            if storage is None:
                storage = _Storage(raw, self._freed.append)
                storage.key, self._storages[key] = key, storage
                self.peak += size if is_old else 0  # it was there at every earlier peak
            self.live += size - storage.size
            storage.size = size
            found.append(storage)
        self.peak = max(self.peak, self.live)
        return found

    def _forget_freed(self) -> None:
        while self._freed:
            if storage := self._storages.pop(self._freed.pop().key, None):
                self.live -= storage.size


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold a tensor's data."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        for part in tensors_in(inner):
            yield from _parts(part)
    elif tensor.layout in SPARSE:
        yield from internals.sparse_parts(tensor)
    else:
        yield tensor


def _storages_of(tensor: Tensor) -> Iterator[torch.UntypedStorage]:
    for part in _parts(tensor):
        try:
            yield part.untyped_storage()
        except (RuntimeError, NotImplementedError):  # opaque, or a view made by a transform
            continue


def bytes_of(tensor: Tensor) -> int:
    return sum(int(part.numel()) * part.element_size() for part in _parts(tensor))
