"""Communication between ranks. Its bytes are the larger of what a rank puts in and gets out."""

from typing import Any

from ..results.records import COLLECTIVE
from .registry import make_rule, register
from .traffic import size_of

_SPELLINGS = {
    "all_reduce": "c10d::allreduce_ c10d::allreduce_coalesced_ _c10d_functional::all_reduce"
    " symm_mem::one_shot_all_reduce symm_mem::one_shot_all_reduce_copy"
    " symm_mem::two_shot_all_reduce symm_mem::multimem_all_reduce"
    " symm_mem::multimem_one_shot_all_reduce",
    "all_gather": "c10d::allgather_ c10d::_allgather_base_ c10d::allgather_coalesced_"
    " c10d::allgather_into_tensor_coalesced_ _c10d_functional::all_gather_into_tensor"
    " symm_mem::multimem_all_gather symm_mem::_low_contention_all_gather"
    " symm_mem::_low_contention_all_gather_ce_multicast",
    "reduce_scatter": "c10d::reduce_scatter_ c10d::_reduce_scatter_base_"
    " c10d::reduce_scatter_tensor_coalesced_ _c10d_functional::reduce_scatter_tensor"
    " symm_mem::reduce_scatter symm_mem::_low_contention_reduce_scatter"
    " symm_mem::nccl_reduce_scatter_offset",
    "all_to_all": "c10d::alltoall_ c10d::alltoall_base_ _c10d_functional::all_to_all_single"
    " _dtensor::shard_dim_alltoall symm_mem::nvshmem_all_to_all symm_mem::nccl_all_to_all_nd"
    " symm_mem::all_to_all_vdev symm_mem::all_to_all_vdev_2d symm_mem::all_to_all_vdev_2d_offset",
    "broadcast": "c10d::broadcast_ _c10d_functional::broadcast symm_mem::nvshmem_broadcast",
    "reduce": "c10d::reduce_ symm_mem::multimem_one_shot_reduce symm_mem::tile_reduce"
    " symm_mem::multi_root_tile_reduce",
    "gather": "c10d::gather_ c10d::gather_into_tensor_",
    "scatter": "c10d::scatter_",
    "send": "c10d::send _c10d_functional::isend symm_mem::nccl_put symm_mem::nvshmem_put"
    " symm_mem::nccl_put_with_signal symm_mem::nvshmem_put_with_signal",
    "recv": "c10d::recv_ c10d::recv_any_source_ _c10d_functional::irecv"
    " symm_mem::nccl_get symm_mem::nvshmem_get",
    "send_and_recv": "_c10d_functional::batch_p2p_ops",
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
