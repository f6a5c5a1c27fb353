"""A module's parameters and buffers as plain records."""

import itertools
import weakref
from typing import Any

from torch import Tensor

from ..results.records import BUFFER, FROZEN, TRAINABLE, Weight
from . import internals
from .logs import dtype_name
from .memory import MemoryTracker, bytes_of
from .tree import Node

_EXPERT_GROUP = "ep_size_"  # how DeepSpeed names the parameter groups of experts


class WeightReader:
    def __init__(self, memory: MemoryTracker | None) -> None:
        self._memory = memory
        self._keys: dict[int, tuple[Any, int]] = {}  # by id, which is reused once a tensor is gone
        self._next_key = itertools.count()

    def read(self, node: Node) -> tuple[Weight, ...]:
        """The weights that a node's module holds itself, or last held if it is gone."""
        module = node.module()
        if module is not None:
            found = [
                self._describe(name, tensor, TRAINABLE if tensor.requires_grad else FROZEN)
                for name, tensor in internals.parameters(module).items()
                if tensor is not None
            ]
            for name, tensor in internals.buffers(module).items():
                if tensor is not None:
                    found.append(self._describe(name, tensor, BUFFER))
            node.weights = tuple(found)
        return node.weights

    def _describe(self, name: str, tensor: Tensor, role: str) -> Weight:
        shape, whole = tuple(tensor.shape), tensor.numel()
        local, size, expert_ranks = whole, whole * tensor.element_size(), 0
        if tensor.__dict__:  # a subclass's parts, or DeepSpeed's marks
            shape = tuple(getattr(tensor, "ds_shape", shape))
            whole, shard = getattr(tensor, "ds_numel", whole), internals.local_shard(tensor)
            local, size, expert_ranks = shard.numel(), bytes_of(shard), _expert_ranks(tensor)
        memory = self._memory
        return Weight(
            name,
            self._key(tensor),
            role,
            shape,
            dtype_name(tensor),
            whole,
            local,
            size,
            expert_ranks,
            memory.gradient_bytes(tensor) if memory else 0,
            memory.state_bytes(tensor) if memory else 0,
        )

    def _key(self, tensor: Tensor) -> int:
        known = self._keys.get(id(tensor))
        if known is None or known[0]() is not tensor:
            known = self._keys[id(tensor)] = weakref.ref(tensor), next(self._next_key)
        return known[1]


def _expert_ranks(parameter: Tensor) -> int:
    group = getattr(parameter, "group_name", None)
    size = group.removeprefix(_EXPERT_GROUP) if isinstance(group, str) else ""
    return int(size) if size != group and size.isdigit() else 0
