"""A module's parameters and buffers as plain records."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..results.records import BUFFER, FROZEN, TRAINABLE, Weight
from . import internals
from .logs import dtype_name
from .memory import MemoryTracker, bytes_of
from .tree import Node

_EXPERT_GROUP = "ep_size_"  # how DeepSpeed names the parameter groups of experts


class WeightReader:
    def __init__(self, memory: MemoryTracker | None) -> None:
        self._memory = memory
        self._next_key = itertools.count()

    def read(self, nodes: Iterable[Node]) -> None:
        """Note the weights that each module holds itself. One that is gone keeps its last ones."""
        # Ties are found within one reading: even a weak reference stops torch swapping a tensor.
        keys: defaultdict[int, int] = defaultdict(self._next_key.__next__)
        for node in nodes:
            if (module := node.module()) is not None:
                held = (None, internals.parameters(module)), (BUFFER, internals.buffers(module))
                found = [
                    self._describe(name, tensor, keys[id(tensor)], role)
                    for role, tensors in held
                    for name, tensor in tensors.items()
                    if tensor is not None and not is_lazy(tensor)
                ]
                node.weights = tuple(found)

    def _describe(self, name: str, tensor: Tensor, key: int, role: str | None) -> Weight:
        shape, whole = tuple(tensor.shape), tensor.numel()
        local, size, expert_ranks = whole, whole * tensor.element_size(), 0
        if tensor.__dict__:  # a subclass's parts, or DeepSpeed's marks
            shape = tuple(getattr(tensor, "ds_shape", shape))
            whole, shard = getattr(tensor, "ds_numel", whole), internals.local_shard(tensor)
            local, size, expert_ranks = shard.numel(), bytes_of(shard), _expert_ranks(tensor)
        memory = self._memory
        return Weight(
            name,
            key,
            role or (TRAINABLE if tensor.requires_grad else FROZEN),
            shape,
            dtype_name(tensor),
            whole,
            local,
            size,
            expert_ranks,
            memory.gradient_bytes(tensor) if memory else 0,
            memory.state_bytes(tensor) if memory else 0,
        )


def _expert_ranks(parameter: Tensor) -> int:
    group = getattr(parameter, "group_name", None)
    size = group.removeprefix(_EXPERT_GROUP) if isinstance(group, str) else ""
    return int(size) if size != group and size.isdigit() else 0
