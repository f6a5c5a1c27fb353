"""Joining a model's replicas with torch's own engines: DDP, and FSDP2 for the ZeRO stages."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from ...capture import Swap
from ...compat import distributed
from ...results.layout import Layout
from ..structure import Structure
from .world import Meshes

_WITHOUT_SYNCHRONISING = Swap(distributed.ddp_start_sites, needs=None)


def shard(structure: Structure, layout: Layout, mixed: torch.dtype | None, meshes: Meshes) -> None:
    """Each block is gathered by itself, and the other weights together."""
    options: dict[str, Any] = {}
    if mixed:
        options["mp_policy"] = MixedPrecisionPolicy(mixed, reduce_dtype=torch.float32)
    if layout.shard == "zero2":
        options["reshard_after_forward"] = False
    if meshes.expert_replicas is not meshes.replicas:
        for name in structure.experts:
            fully_shard(structure.modules[name], mesh=meshes.expert_replicas.mesh, **options)
    for name in (*structure.blocks, ""):
        fully_shard(structure.modules[name], mesh=meshes.replicas.mesh, **options)


def replicate(model: nn.Module, group: dist.ProcessGroup, has_unused: bool) -> nn.Module:
    with _WITHOUT_SYNCHRONISING:
        joined = DistributedDataParallel(
            model, process_group=group, find_unused_parameters=has_unused
        )
    joined.logger = distributed.SilentLogger()  # type: ignore[assignment]
    joined.register_comm_hook(group, _average)
    return joined


def _average(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own reduction, but the fake group's future would hold no tensor."""
    dist.all_reduce(bucket.buffer().div_(group.size()), group=group)
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
