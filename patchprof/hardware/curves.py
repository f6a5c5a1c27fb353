"""How a kernel's time, or a collective's, follows from its size. ``fitted.py`` has the figures."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from .datasheets import NARROW

# The kinds of kernel. A plain matmul is one on tensor cores, in 16 bits or TF32.
MATMUL, FP32_MATMUL, FP8_MATMUL = "matmul", "fp32 matmul", "fp8 matmul"
CONVOLUTION, DEPTHWISE = "convolution", "depthwise convolution"
NHWC, NHWC_DEPTHWISE = "channels-last convolution", "channels-last depthwise convolution"
UNALIGNED_MATMUL, UNALIGNED_CONVOLUTION = "unaligned matmul", "unaligned convolution"
ATTENTION, DECODING, OTHER = "attention", "decoding attention", "small operators"
KERNELS = (
    *(MATMUL, FP32_MATMUL, FP8_MATMUL, UNALIGNED_MATMUL),
    *(CONVOLUTION, DEPTHWISE, NHWC, NHWC_DEPTHWISE, UNALIGNED_CONVOLUTION),
    *(ATTENTION, DECODING, OTHER),
)
WITHOUT_TENSOR_CORES = (DEPTHWISE, NHWC_DEPTHWISE, OTHER)  # their shares are of the float32 rate
NVLINK, PCIE, NETWORK = LINKS = "NVLink", "PCIe", "network"
SERVER_NVLINK = "a server's all-reduce"  # its own kernel, which only some devices have a curve for


def matmul_kind(precision: str) -> str:
    if precision in ("fp32", "fp64"):
        return FP32_MATMUL
    return FP8_MATMUL if precision in NARROW else MATMUL


def soft_maximum(one: float, other: float, sharpness: float) -> float:
    """Their sum at a sharpness of 1, and ever nearer the larger as it grows."""
    if isinstance(sharpness, float) and sharpness == math.inf:
        return max(one, other)
    return (one**sharpness + other**sharpness) ** (1 / sharpness)


class Curve(NamedTuple):
    """The time of one kind of kernel."""

    fixed: float  # the seconds of a kernel that has nothing to do
    compute: float  # the share of the peak rate that large ones reach
    bandwidth: float  # likewise, of the peak bandwidth
    sharpness: float  # how well arithmetic and traffic overlap

    def seconds(self, arithmetic: float, traffic: float, launches: float = 1) -> float:
        return launches * self.fixed + self.busy_seconds(arithmetic, traffic)

    def busy_seconds(self, arithmetic: float, traffic: float) -> float:
        """Beyond the fixed cost, given the seconds that each would take at its peak."""
        return soft_maximum(arithmetic / self.compute, traffic / self.bandwidth, self.sharpness)


class Link(NamedTuple):
    """The time of a collective over one kind of connection."""

    fixed: float  # seconds a collective
    hop: float  # and for each rank that it passes
    share: float  # of the connection's rate, which large ones reach
    sharpness: float  # below 1, since middling messages fill the connection badly

    def seconds(self, calls: float, hops: float, sending: float) -> float:
        """`sending` is the seconds that the bytes would take at the full rate."""
        waiting = calls * self.fixed + hops * self.hop
        return soft_maximum(waiting, sending / self.share, self.sharpness)


class Curves(NamedTuple):
    """All that the time model knows of a device beyond its peaks."""

    kernels: Mapping[str, Curve]
    links: Mapping[str, Link]
    launch: float = 10e-6  # the seconds that the host needs to issue a kernel
    sustained: float = 1.0  # the share of these rates that lasts through a training job
    borrowed: Mapping[str, str] = {}  # by kind: the other device on which it was measured

    def rated_at(self, precision: str, float32_share: float) -> "Curves":
        """For peaks with the one rate of `precision`, of which float32's is `float32_share`."""
        source, kernels = matmul_kind(precision), dict(self.kernels)
        alike = [MATMUL, FP32_MATMUL, FP8_MATMUL] + [UNALIGNED_MATMUL] * (source == FP32_MATMUL)
        kernels |= dict.fromkeys(alike, kernels[source])
        for kind in WITHOUT_TENSOR_CORES:
            kernels[kind] = kernels[kind]._replace(compute=kernels[kind].compute * float32_share)
        lenders = {kind: self.borrowed.get(source if kind in alike else kind) for kind in KERNELS}
        borrowed = {kind: name for kind, name in {**self.borrowed, **lenders}.items() if name}
        return self._replace(kernels=kernels, borrowed=borrowed)

    def check(self) -> None:
        """A file may have been edited."""
        every = {**self.kernels, **self.links}
        for kind in (*KERNELS, *LINKS):
            if kind not in (self.links if kind in LINKS else self.kernels):
                raise ValueError(f"the curve for {kind} is missing")
            *_, share, sharpness = every[kind]
            compute = getattr(every[kind], "compute", 1)
            if min(share, compute, self.sustained) < 1e-6 or not 0.25 <= sharpness <= 8:
                raise ValueError(f"the curve for {kind} has a share or a sharpness out of range")


# For a device of which only the peaks are known
ROUND = Curves(
    {
        kind: Curve(0.0, 0.5 if kind in (ATTENTION, DECODING) else 0.7, 0.8, math.inf)
        for kind in KERNELS
    },
    dict.fromkeys(LINKS, Link(0.0, 2e-6, 0.7, 1.0)),
)
