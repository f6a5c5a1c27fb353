"""mamba-ssm's scans and its causal convolution, at the prices of their reference code."""

from typing import Any

from torch import Tensor

from ..matmul import contraction
from ..registry import Counts, prices, twice
from .launchers import launches

KIND = "recurrent"
_SCAN = "mamba_ssm.ops.selective_scan_interface:SelectiveScanFn"
_CHUNKED = "mamba_ssm.ops.triton.ssd_combined:_mamba_chunk_scan_combined"


# MambaInnerFn calls the extension itself, between projections that are counted as they are.
@launches("selective_scan_cuda:fwd", KIND)
def scan(out: Any, u: Tensor, delta: Tensor, A: Tensor) -> Counts:
    """For each step, channel and state: a MAC to read the state out, and 6 FLOPs to update it"""
    cells = u.numel() * A.shape[-1]
    return contraction(cells, 6 * cells)


@launches("selective_scan_cuda:bwd", KIND)
def scan_backward(grads: Any, u: Tensor, delta: Tensor, A: Tensor) -> Counts:
    """Twice the forward's"""
    return twice(scan(None, u, delta, A))


@launches(f"{_SCAN}.forward", KIND)
def scan_function(out: Any, ctx: Any, u: Tensor, delta: Tensor, A: Tensor) -> Counts:
    """For each step, channel and state: a MAC to read the state out, and 6 FLOPs to update it"""
    return scan(out, u, delta, A)


@launches(f"{_SCAN}.backward", KIND)
def scan_function_backward(grads: tuple[Any, ...]) -> Counts:
    """Twice the forward's"""
    return scan_backward(None, *grads[:3])


@prices("triton::mamba_ssm.ops.triton.selective_state_update._selective_scan_update_kernel", KIND)
def scan_step(grid: Any, state_ptr: Tensor, x_ptr: Tensor) -> Counts:
    """One step of the selective scan"""
    return scan(None, x_ptr, x_ptr, state_ptr)


@launches(f"{_CHUNKED}_fwd", KIND)
def chunked_scan(
    out: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int
) -> Counts:
    """2 x MACs of Mamba-2's matmuls: two inside each chunk, and two with its state"""
    whole_chunks, rest = divmod(x.shape[1], chunk_size)
    pairs = len(x) * (whole_chunks * chunk_size**2 + rest**2)
    (heads, width), (groups, states) = x.shape[2:], B.shape[2:]
    return contraction(pairs * (groups * states + heads * width) + 2 * x.numel() * states)


@launches(f"{_CHUNKED}_bwd", KIND)
def chunked_scan_backward(
    grads: Any, dout: Any, x: Tensor, dt: Any, A: Any, B: Tensor, C: Any, out: Any, chunk_size: int
) -> Counts:
    """Twice the forward's"""
    return twice(chunked_scan(None, x, dt, A, B, C, chunk_size))


@prices("DaoAILab::_causal_conv1d_fwd_cpp", "convolution")
@launches("causal_conv1d_cuda:causal_conv1d_fwd", "convolution")
def causal_convolution(out: Any, x: Tensor, weight: Tensor) -> Counts:
    """2 x MACs"""
    return contraction(x.numel() * weight.shape[-1])


@prices("DaoAILab::_causal_conv1d_bwd_cpp", "convolution")
@launches("causal_conv1d_cuda:causal_conv1d_bwd", "convolution")
def causal_convolution_backward(grads: Any, x: Tensor, weight: Tensor) -> Counts:
    """Twice the forward's"""
    return twice(causal_convolution(None, x, weight))


@prices("DaoAILab::_causal_conv1d_update_cpp", "convolution")
@launches("causal_conv1d_cuda:causal_conv1d_update", "convolution")
def causal_convolution_step(out: Any, x: Tensor, conv_state: Tensor, weight: Tensor) -> Counts:
    """2 x MACs"""
    return causal_convolution(None, x, weight)
