"""What a rank holds of some weights, and of their gradients and optimizer state."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..results.layout import DP, EP, TP, Layout
from ..sizing.request import BUFFERS, FSDP, Request
from .outlines import Update
from .pieces import EXPERTS, Weights

_FLOAT32 = 4  # bytes


class Replicas(NamedTuple):
    """The ranks that work with the same weights."""

    size: int
    shards: int  # how many of them share out one copy of what is sharded
    spacing: int
    axis: str = DP


class Holding(NamedTuple):
    """Bytes, for weights that have the same replicas."""

    replicas: Replicas
    weights: float
    gradients: float
    state: float
    temporary: float  # during the optimizer's step
    working: float  # the weights whole, as the passes use them
    working_gradients: float  # and their gradients, as backward makes them
    reduced: float  # the gradients whole, as they are summed over the replicas
    stepped: float  # elements
    update: Update


@dataclass
class Engine:
    """How a request keeps its weights."""

    request: Request
    update: Callable[[str, int], Update]

    def __post_init__(self) -> None:
        request = self.request
        self.layout, self.name = request.layout, request.engine
        self.widens = request.has_master_copy or (self.name == FSDP and bool(request.mixed))

    def holdings(self, weights: Iterable[Weights]) -> list[Holding]:
        """One for the experts, if they have replicas of their own, and one for the rest."""
        layout, tied = self.layout, set[int]()
        sums = {is_expert: [0.0, 0.0, 0.0] for is_expert in (False, True)}
        for one in weights:
            if one.key not in tied:
                share, found = one.division.shares(layout, 1)[1], sums[one.division == EXPERTS]
                for place, figure in enumerate((one.bytes, one.trained, one.trained_bytes)):
                    found[place] += share * figure
            if one.key is not None:
                tied.add(one.key)
        return [
            self._holding(_replicas(layout, kind), *found)
            for kind, found in sums.items()
            if found[0]
        ]

    def _holding(
        self, replicas: Replicas, size: float, trained: float, trained_size: float
    ) -> Holding:
        wide = _FLOAT32 * trained if self.widens else trained_size
        update = self.update(self.request.optimizer, round(wide / trained) if trained else _FLOAT32)
        stepped = trained / replicas.shards
        weights, gradients, state = size, wide, stepped * update.state_bytes
        if self.name == FSDP:
            weights, gradients = (
                (size - trained_size + wide) / replicas.shards,
                wide / replicas.shards,
            )
        elif self.name == BUFFERS and self.widens and update.work:
            state += stepped * _FLOAT32
        temporary = stepped * update.temporary_bytes
        return Holding(
            replicas,
            weights,
            gradients,
            state,
            temporary,
            size,
            trained_size,
            wide,
            stepped,
            update,
        )


def _replicas(layout: Layout, of_experts: bool) -> Replicas:
    count, spacing = (
        (layout.expert_copies, layout.sizes[EP])
        if of_experts
        else (layout.copies, layout.sizes[TP])
    )
    in_a_group = layout.expert_shards if of_experts else layout.shard_group or count
    is_grouped = layout.shard in ("zero2", "fsdp") and layout.pp == 1
    shards = in_a_group if is_grouped else 1 if layout.shard in (None, "ddp") else count
    return Replicas(count, shards, spacing)
