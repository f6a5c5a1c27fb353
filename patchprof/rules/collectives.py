"""Communication between ranks. Its bytes are the larger of what a rank puts in and gets out."""

from typing import Any

from ..results.records import COLLECTIVE
from .registry import make_rule, register
from .traffic import size_of

_SPELLINGS = {
    "all_reduce": "c10d::allreduce_ c10d::allreduce_coalesced_ _c10d_functional::all_reduce",
    "all_gather": "c10d::allgather_ c10d::_allgather_base_ c10d::allgather_coalesced_"
    " c10d::allgather_into_tensor_coalesced_ _c10d_functional::all_gather_into_tensor",
    "reduce_scatter": "c10d::reduce_scatter_ c10d::_reduce_scatter_base_"
    " c10d::reduce_scatter_tensor_coalesced_ _c10d_functional::reduce_scatter_tensor",
    "all_to_all": "c10d::alltoall_ c10d::alltoall_base_ _c10d_functional::all_to_all_single"
    " _dtensor::shard_dim_alltoall",
    "broadcast": "c10d::broadcast_ _c10d_functional::broadcast",
    "reduce": "c10d::reduce_",
    "gather": "c10d::gather_ c10d::gather_into_tensor_",
    "scatter": "c10d::scatter_",
    "send": "c10d::send _c10d_functional::isend",
    "recv": "c10d::recv_ c10d::recv_any_source_ _c10d_functional::irecv",
    "barrier": "c10d::barrier c10d::monitored_barrier_",
}

# One name a kind, whichever of torch's kernels carried it out.
KINDS = {
    spelling + variant: f"c10d::{kind}"
    for kind, spellings in _SPELLINGS.items()
    for spelling in spellings.split()
    for variant in ("", "_", "_out", "_coalesced", "_coalesced_")
}


def _payload(result: Any, args: tuple[Any, ...], read: int) -> int:
    return max(map(size_of, (result, *args)))


register(" ".join(set(KINDS.values()) - {"c10d::barrier"}), make_rule(COLLECTIVE, None, _payload))
register("c10d::barrier", make_rule(COLLECTIVE, None, None))
