"""Joining a model's replicas with torch's own engines: DDP, and FSDP2 for the ZeRO stages."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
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
    units = dict.fromkeys((*structure.blocks, ""), meshes.replicas.mesh)
    if meshes.expert_replicas is not meshes.replicas:
        units = dict.fromkeys(structure.experts, meshes.expert_replicas.mesh) | units
    for name, mesh in units.items():
        placement = partial(_even_placement, mesh.shape[-1])
        fully_shard(structure.modules[name], mesh=mesh, shard_placement_fn=placement, **options)


def _even_placement(ranks: int, weight: nn.Parameter) -> Shard | None:
    """Ranks may outnumber the experts in a stack, whose first dimension would then be padded."""
    sides = weight.shape if weight.dim() == 3 and not isinstance(weight, DTensor) else ()
    return next((Shard(dim) for dim, side in enumerate(sides) if not side % ranks), None)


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
