"""What some work asks of a device, by the kind of kernel that does it."""

from collections.abc import Iterator
from typing import NamedTuple

from ..results.records import BACKWARD, Work
from . import curves, roofline
from .devices import Peaks, is_widened, precision_of

_SCORES_AGAIN = 1.25  # fused attention's backward has a fifth matmul beside the four counted
_BACKWARD_RATE = 63 / 73  # of the forward kernel's, as the FlashAttention-2 paper measured them


class Load(NamedTuple):
    kind: str
    arithmetic: float  # seconds, at the roofline's rate
    traffic: float  # seconds, at the peak bandwidth
    launches: float
    slowing: float  # the arithmetic that this kind of kernel has to do, over the roofline's


def loads_of(work: Work, operator_kind: str, peaks: Peaks) -> Iterator[Load]:
    arithmetic, traffic = roofline.limits_of(work, peaks)
    launches = max(work.calls - work.fused_calls, 0) if work.flops or work.bytes else 0
    for kind, share in _kinds(work, operator_kind, peaks):
        if share > 0:
            slowing = _slowing(kind, work, peaks)
            yield Load(kind, share * arithmetic, share * traffic, share * launches, slowing)


def _slowing(kind: str, work: Work, peaks: Peaks) -> float:
    if kind in curves.WITHOUT_TENSOR_CORES:
        return max(peaks.rate(work) / peaks.rates.get("fp32", peaks.rate(work)), 1)
    is_backward = kind == curves.ATTENTION and work.phase == BACKWARD
    again = _SCORES_AGAIN / _BACKWARD_RATE if is_backward else 1
    return again * (work.tiled_macs / work.macs or 1)


def _kinds(work: Work, operator_kind: str, peaks: Peaks) -> list[tuple[str, float]]:
    """Each with its share of the work."""
    if not work.macs:
        return [(curves.OTHER, 1.0)]
    unaligned, vector = work.unaligned_macs / work.macs, work.vector_macs / work.macs
    if operator_kind == "attention":
        return [(curves.ATTENTION, 1 - vector), (curves.DECODING, vector)]
    if operator_kind == "convolution":
        plain, nhwc = 1 - unaligned - vector, work.nhwc_macs / work.macs
        return [
            *[(curves.CONVOLUTION, plain * (1 - nhwc)), (curves.NHWC, plain * nhwc)],
            *[(curves.DEPTHWISE, vector * (1 - nhwc)), (curves.NHWC_DEPTHWISE, vector * nhwc)],
            (curves.UNALIGNED_CONVOLUTION, unaligned),
        ]
    precision = precision_of(work)
    aligned = curves.MATMUL if is_widened(precision, peaks) else curves.matmul_kind(precision)
    if aligned == curves.FP32_MATMUL:
        return [(aligned, 1.0)]
    return [(aligned, 1 - unaligned), (curves.UNALIGNED_MATMUL, unaligned)]
