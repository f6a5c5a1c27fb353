"""Being rank 0 of many ranks that do not exist, so that torch's own engines run on one machine."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ... import compat
from ...capture import Site, Swap
from ...compat import distributed
from ...results.layout import CP, DP, EP, PP, TP, Layout

_COPIES, _SHARDS = "copies", "shards"  # FSDP takes the data axis as these two dimensions


class Replicas(NamedTuple):
    """The ranks that work with the same weights."""

    group: dist.ProcessGroup
    mesh: DeviceMesh  # the same ranks, as FSDP takes them


class Meshes(NamedTuple):
    """The first rank's groups."""

    tensor_mesh: DeviceMesh
    tensor: dist.ProcessGroup
    context: dist.ProcessGroup
    experts: dist.ProcessGroup
    replicas: Replicas
    expert_replicas: Replicas


@contextmanager
def fake_world(layout: Layout) -> Iterator[Meshes]:
    store = distributed.fake_store()
    with ExitStack() as undo:
        undo.enter_context(Swap(_state_sites, needs=None, holds_state=True))
        undo.callback(distributed.set_global_rank, -1)
        undo.callback(distributed.unregister_groups)
        undo.enter_context(_META_AS_AN_ACCELERATOR)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        dist.init_process_group("fake", store=store, rank=0, world_size=layout.gpus)
        yield _meshes(layout)


def _meshes(layout: Layout) -> Meshes:
    is_sharded = layout.shard in ("zero2", "fsdp")
    shards = (layout.shard_group or layout.copies) if is_sharded else 1
    replicas, tensor = _grid(layout, shards, TP)
    expert_replicas = replicas
    if layout.sequence_parallel or layout.ep > 1:
        expert_replicas, _ = _grid(layout, layout.expert_shards if is_sharded else 1, EP)
    return Meshes(
        tensor_mesh=tensor,
        tensor=_group(TP, layout.tp, layout.spacing(TP)),
        context=_group(CP, layout.cp, layout.spacing(CP)),
        experts=_group(EP, layout.ep, layout.spacing(EP)),
        replicas=replicas,
        expert_replicas=expert_replicas,
    )


def _grid(layout: Layout, shards: int, inner: str) -> tuple[Replicas, DeviceMesh]:
    """A stage's ranks, split along the axis `inner`. Returns the replicas, and that axis's mesh."""
    width = layout.sizes[inner]
    copies = layout.gpus // (layout.pp * width)
    sizes = {PP: layout.pp, _COPIES: copies // shards, _SHARDS: shards, inner: width}
    shape = tuple(sizes.values())
    # DTensor's caches outlive a sizing, and take two meshes with the same names for one.
    names = {dimension: f"{dimension} of {shape} by {inner}" for dimension in sizes}
    mesh = init_device_mesh("meta", shape, mesh_dim_names=tuple(names.values()))
    # A dimension that spans the world reuses the default group, so only those in use are marked.
    for dimension, axis in {_COPIES: DP, _SHARDS: DP, TP: TP}.items():
        if dimension in names:
            compat.set_axis(mesh.get_group(names[dimension]), axis)
    sharded = mesh[names[_SHARDS] if shards == copies else (names[_COPIES], names[_SHARDS])]
    return Replicas(_group(DP, copies, width), sharded), mesh[names[inner]]


def _group(axis: str, size: int, spacing: int) -> dist.ProcessGroup:
    """It is marked with its axis, which its collectives then record."""
    group = cast(dist.ProcessGroup, dist.new_group(list(range(0, size * spacing, spacing))))
    compat.set_axis(group, axis)
    return group


def _state_sites() -> list[Site]:
    """torch also replaces the hook for uncaught errors, with one that prints the rank."""
    return [*distributed.empty_world_sites(), Site.over(sys, "excepthook", sys.excepthook)]


class _Stream(torch.cpu.Stream):
    stream_id = device_index = device_type = 0

    def record_event(self) -> torch.cpu.Event:  # type: ignore[override]
        return torch.cpu.Event()  # FSDP accepts None from the CPU alone

    def wait_event(self, event: object) -> None:
        pass


def _accelerator_sites() -> list[Site]:
    """FSDP looks for a device's streams in ``torch.<device>``."""
    stream = _Stream()
    own = {"current_device": lambda: None, "current_stream": lambda: stream, "Stream": _Stream}
    module = SimpleNamespace(**vars(torch.cpu) | own)
    checks = *distributed.meta_weight_sites(), *distributed.fake_cuda_sites()
    return [Site.over(torch, "meta", module), *checks]


_META_AS_AN_ACCELERATOR = Swap(_accelerator_sites, needs=None)
