"""The private names with which sizing runs torch's engines on ranks that do not exist."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Store

from . import Site, require

_C10D = "torch.distributed.distributed_c10d"
_FIRST_GROUP = 10**6  # groups are named by their number, and no real job makes this many


def _skip(*args: object, **kwargs: object) -> None:
    """Stands in for a check that needs real ranks or real weights."""


def fake_store() -> Store:
    """Importing it also registers the "fake" backend."""
    return require("torch.testing._internal.distributed.fake_pg:FakeStore")()


def empty_world_sites() -> list[Site]:
    """The variables in which torch keeps its process groups, as they are before there is any."""
    c10d = require(_C10D)
    tables = "_pg_map _pg_names _pg_group_ranks _pg_backend_config _tags_to_pg _pg_to_tag"
    empty: dict[str, object] = {name: {} for name in tables.split()}
    empty |= {"_world": c10d._World(), "_group_count": _FIRST_GROUP}
    empty |= {"_backend": None, "_default_pg_init_method": None}
    return [Site.over(c10d, name, value) for name, value in empty.items()]


def set_global_rank(rank: int) -> None:
    require("torch:_C._distributed_c10d._set_global_rank")(rank)


def unregister_groups() -> None:
    """Those of the present world. ``destroy_process_group`` would unregister every world's."""
    c10d = require(_C10D)
    for name in c10d._pg_names.values():
        c10d._unregister_process_group(name)


def meta_weight_sites() -> list[Site]:
    """FSDP refuses weights on meta."""
    group = require("torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup")
    return [Site.over(group, "_validate_no_meta_params", _skip)]


def fake_cuda_sites() -> list[Site]:
    """DTensor's fake tensors make torch believe in a GPU for good. Backward would then start a
    thread for it, after which no forked child can run backward.
    """
    name = "_ensureCUDADeviceGuardSet"
    return [Site.over(torch._C, name, _skip)] if hasattr(torch._C, name) else []


def ddp_start_sites() -> list[Site]:
    """DDP starts by comparing the ranks' weights, and copying the first rank's to the others."""
    module = require("torch.nn.parallel.distributed")
    checks = "_verify_param_shape_across_processes", "_sync_module_states"
    return [Site.over(module, name, _skip) for name in checks]


class SilentLogger:
    """For DDP, whose own logger would try to time the meta device."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _skip


# Newer releases of torch warn of the old names.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _functional(name: str, *args: object, group: ProcessGroup) -> Tensor:
    """Unlike the public ones, these make their result, which selective checkpointing can keep."""
    return getattr(torch.ops._c10d_functional, name)(*args, group.group_name)


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    collectives = require("torch.distributed._functional_collectives")
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group))


def all_gather(part: Tensor, group: ProcessGroup) -> Tensor:
    return _functional("all_gather_into_tensor", part, group.size(), group=group)


def reduce_scatter(whole: Tensor, group: ProcessGroup) -> Tensor:
    return _functional("reduce_scatter_tensor", whole, "sum", group.size(), group=group)


def all_to_all(rows: Tensor, group: ProcessGroup) -> Tensor:
    shares = [len(rows), *[0] * (group.size() - 1)]  # only their sum is counted
    return _functional("all_to_all_single", rows, shares, shares, group=group)
