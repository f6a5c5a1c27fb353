"""The private names of torch that only sizing uses."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch

import torch
from torch import Tensor

from ..compat import require

_aten = torch.ops.aten
_FIRST_GROUP = 10**6  # groups are named by their number, and no real job makes this many

native_softmax = {"softmax": _aten._softmax, "log_softmax": _aten._log_softmax}
# These two came with torch 2.9.
FUSED_RMS_NORM: Any = getattr(_aten, "_fused_rms_norm", None)
FUSED_RMS_NORM_BACKWARD: Any = getattr(_aten, "_fused_rms_norm_backward", None)
CONVERT = _aten._to_copy.default
_mode_of_kind = require("torch:_C._get_dispatch_mode")
_FAKE_MODE = require("torch:_C._TorchDispatchModeKey.FAKE")


def is_faking() -> bool:
    return _mode_of_kind(_FAKE_MODE) is not None


def is_mutating(operator: Any) -> bool:
    return operator._schema.is_mutable


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool
) -> Tensor:
    """The one CUDA kernel that takes any bias and any width of values."""
    kernel = _aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, bias, torch.is_grad_enabled(), 0.0, is_causal)[0]


def wrapper_like(kind: type, like: Tensor) -> Any:
    """A tensor of a subclass that has `like`'s layout, and no data of its own."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=like.device
    )


@contextmanager
def fake_world(size: int) -> Iterator[None]:
    """Be rank 0 of `size` ranks that do not exist, with any real process group set aside."""
    dist = torch.distributed
    c10d = require("torch.distributed.distributed_c10d")
    store = require("torch.testing._internal.distributed.fake_pg:FakeStore")()
    real_rank = dist.get_rank() if dist.is_initialized() else -1
    tables = ("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config")
    empty: dict[str, Any] = {name: {} for name in (*tables, "_tags_to_pg", "_pg_to_tag")}
    empty |= {"_backend": None, "_default_pg_init_method": None}
    with ExitStack() as undo:
        undo.enter_context(
            patch.multiple(c10d, _world=c10d._World(), _group_count=_FIRST_GROUP, **empty)
        )
        undo.enter_context(patch.object(sys, "excepthook", sys.excepthook))  # torch adds the rank
        undo.callback(require("torch:_C._distributed_c10d._set_global_rank"), real_rank)
        undo.callback(_unregister_groups, c10d)
        undo.enter_context(_meta_as_an_accelerator())
        dist.init_process_group("fake", store=store, rank=0, world_size=size)
        yield


def _unregister_groups(c10d: Any) -> None:
    """``destroy_process_group`` would unregister the real groups as well."""
    for name in c10d._pg_names.values():
        c10d._unregister_process_group(name)


@contextmanager
def _meta_as_an_accelerator() -> Iterator[None]:
    """FSDP looks for a device's streams in ``torch.<device>``, and refuses weights on meta."""
    module = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    stream = _Stream()
    own = {"current_device": lambda: None, "current_stream": lambda: stream, "Stream": _Stream}
    with (
        patch.object(torch, "meta", SimpleNamespace(**vars(torch.cpu) | own), create=True),
        patch.object(module.FSDPParamGroup, "_validate_no_meta_params", lambda group: None),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        yield


class _Stream(torch.cpu.Stream):
    stream_id = device_index = device_type = 0

    def record_event(self) -> torch.cpu.Event:  # type: ignore[override]
        return torch.cpu.Event()  # FSDP accepts None from the CPU alone

    def wait_event(self, event: Any) -> None:
        pass


def unsynchronised_ddp(model: torch.nn.Module, **options: Any) -> Any:
    """DDP that does not compare the ranks' weights at first, nor try to time the meta device."""
    module = require("torch.nn.parallel.distributed")
    checks: Any = dict.fromkeys(
        ("_verify_param_shape_across_processes", "_sync_module_states"), Mock()
    )
    with patch.multiple(module, **checks):
        joined = module.DistributedDataParallel(model, **options)
    joined.logger = Mock()
    return joined


def all_reduce(tensor: Tensor, mesh: Any) -> Tensor:
    collectives = require("torch.distributed._functional_collectives")
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", mesh))
