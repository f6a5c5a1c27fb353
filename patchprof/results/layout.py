"""How a job is spread over GPUs. Requests, meshes, estimates and plans all use this record."""

import math
from typing import NamedTuple

from .records import Work

TP, CP, DP, PP, EP = "tp", "cp", "dp", "pp", "ep"
SHARDINGS = ("ddp", "zero1", "zero2", "fsdp")


class Axis(NamedTuple):
    title: str
    blocks_compute: bool  # the next operator needs the result of each collective
    other_names: tuple[str, ...] = ()  # that people give this dimension of a device mesh


# Innermost first: the ranks along the first axis are neighbours. Each is a field of `Layout`.
AXES = {
    TP: Axis(
        "tensor parallel", blocks_compute=True, other_names=("tensor", "tensor_parallel", "model")
    ),
    CP: Axis("context parallel", blocks_compute=False),
    DP: Axis("data parallel", blocks_compute=False),
    PP: Axis("pipeline parallel", blocks_compute=True),
    EP: Axis("expert parallel", blocks_compute=True),
}
GRID = (TP, CP, DP, PP)  # their sizes multiply to the GPUs. `ep` regroups the ranks of one stage.


class Layout(NamedTuple):
    """The number of ranks along each axis, and the engine that joins the replicas."""

    tp: int = 1
    dp: int = 1
    shard: str | None = None  # None if no two ranks hold the same weight, or they work apart
    cp: int = 1
    pp: int = 1
    ep: int = 1
    virtual_stages: int = 1  # the runs of blocks that each pipeline rank holds
    sequence_parallel: bool = False
    shard_group: int | None = None  # the ranks that FSDP shards over, if not all of `copies`

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def gpus(self) -> int:
        return math.prod(getattr(self, axis) for axis in GRID)

    @property
    def splits(self) -> dict[str, int]:
        """The axes that divide one replica over several GPUs, with their sizes."""
        return {axis: size for axis, size in self.sizes.items() if axis != DP and size > 1}

    @property
    def copies(self) -> int:
        """The ranks that work with the same part of a weight, outside the experts."""
        return self.dp * self.cp

    @property
    def expert_copies(self) -> int:
        return self.tp * self.copies // self.ep

    @property
    def expert_shards(self) -> int:
        """The ranks that FSDP shards an expert over: those in a group that hold the same one."""
        in_a_group = self.tp * (self.shard_group or self.copies)
        return math.gcd(max(in_a_group // self.ep, 1), self.expert_copies)

    def spacing(self, axis: str) -> int:
        """How many ranks apart two neighbours along an axis are."""
        inside = GRID[: GRID.index(axis)] if axis in GRID else ()
        return math.prod(getattr(self, inner) for inner in inside)


class Stage(NamedTuple):
    """One rank of a pipeline."""

    blocks: int
    peak_bytes: int
    work: tuple[Work, ...]  # in a whole update, with like modules added up


def blocks_compute(axis: str) -> bool:
    """A dimension of any other name is taken for a data-parallel one."""
    return any(
        one.blocks_compute and axis.lower() in (name, *one.other_names)
        for name, one in AXES.items()
    )
