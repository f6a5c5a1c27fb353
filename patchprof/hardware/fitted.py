"""Each device's curves, and whose it takes for the kinds that were not measured on it.

``docs/time.rst`` credits the measurements. ``benchmarks/fit_kernels.py`` gives the figures of the
data-centre GPUs, and ``benchmarks/fit_models.py`` those of the GeForce cards.
"""

from functools import cache

from .curves import (
    ATTENTION,
    CONVOLUTION,
    DECODING,
    DEPTHWISE,
    FP8_MATMUL,
    FP32_MATMUL,
    KERNELS,
    LINKS,
    MATMUL,
    NETWORK,
    NHWC,
    NHWC_DEPTHWISE,
    NVLINK,
    OTHER,
    PCIE,
    SERVER_NVLINK,
    UNALIGNED_CONVOLUTION,
    UNALIGNED_MATMUL,
    WITHOUT_TENSOR_CORES,
    Curve,
    Curves,
    Link,
)
from .datasheets import DEVICES

# A GPU that trains for minutes on end runs below a short kernel's clock. These are fitted to
# published training steps: the first on the A100, and the second on the H100, H200 and B200.
_SUSTAINED, _SUSTAINED_SINCE_HOPPER = 0.82, 0.68
_SINCE_HOPPER = ("H100 SXM", "H200 SXM", "B200", "B300", "GB200")

# Unaligned matmuls are known only from cards whose tensor cores are held to half rate, which lose
# little. On the others they are assumed to reach this share of an aligned one's speed.
_UNALIGNED, _HALF_RATE = 1 / 3, ("RTX 3090", "RTX 4090", "RTX 5090")


def _fp32(compute: float) -> Curve:
    """Its measured times include the host's, so they show only the share of the peak rate."""
    return Curve(3e-6, compute, 0.8, 2.0)


_KERNELS = {
    "A100 80GB SXM": {
        MATMUL: Curve(4.3e-6, 0.89, 0.73, 1.4),
        ATTENTION: Curve(1.1e-5, 0.58, 0.37, 1.0),
        DECODING: Curve(1.8e-5, 0.73, 0.7, 4.0),
    },
    "A100 80GB PCIe": {FP32_MATMUL: _fp32(0.94)},
    "A100 40GB PCIe": {FP32_MATMUL: _fp32(0.83)},
    "H100 SXM": {
        MATMUL: Curve(2.7e-6, 0.82, 0.85, 2.1),
        FP32_MATMUL: _fp32(0.79),
        FP8_MATMUL: Curve(4.4e-6, 0.58, 0.82, 1.0),
        ATTENTION: Curve(1.3e-5, 0.7, 0.39, 1.0),
        DECODING: Curve(1.1e-5, 0.29, 0.9, 4.0),
    },
    "H200 SXM": {
        MATMUL: Curve(3.2e-6, 0.81, 0.81, 2.3),
        FP8_MATMUL: Curve(6.3e-6, 0.59, 0.86, 1.0),
        ATTENTION: Curve(1.3e-5, 0.68, 0.27, 1.0),
        DECODING: Curve(1.1e-5, 0.29, 1.0, 4.0),
    },
    "B200": {
        MATMUL: Curve(2.5e-6, 0.72, 0.75, 2.0),
        FP8_MATMUL: Curve(4.6e-6, 0.7, 0.46, 1.0),
        ATTENTION: Curve(1.2e-5, 0.5, 0.19, 1.1),
        DECODING: Curve(9e-6, 0.29, 0.92, 4.0),
    },
    "B300": {
        MATMUL: Curve(2.3e-6, 0.79, 0.76, 2.3),
        FP8_MATMUL: Curve(4.8e-6, 0.54, 0.65, 1.0),
        ATTENTION: Curve(1.1e-5, 0.67, 0.21, 1.2),
        DECODING: Curve(8.8e-6, 0.32, 0.91, 4.0),
    },
    "GB200": {
        MATMUL: Curve(2.6e-6, 0.7, 0.75, 2.5),
        FP8_MATMUL: Curve(5.9e-6, 0.55, 0.81, 1.0),
        ATTENTION: Curve(1.3e-5, 0.46, 0.24, 1.0),
        DECODING: Curve(1e-5, 0.29, 0.96, 4.0),
    },
    "L40S": {
        MATMUL: Curve(2e-6, 0.61, 0.84, 3.0),
        FP8_MATMUL: Curve(3.4e-6, 0.62, 0.77, 1.1),
        ATTENTION: Curve(8e-6, 0.59, 0.77, 1.0),
        DECODING: Curve(9.1e-6, 0.67, 0.85, 4.0),
    },
    "L4": {FP32_MATMUL: _fp32(0.3)},
    "T4": {FP32_MATMUL: _fp32(0.49)},
    "V100 32GB PCIe": {FP32_MATMUL: _fp32(0.97)},
    "RTX 4090": {
        MATMUL: Curve(2e-6, 1.0, 0.81, 3.0),
        UNALIGNED_MATMUL: Curve(2e-6, 0.91, 0.56, 2.0),
        CONVOLUTION: Curve(2e-6, 0.67, 0.57, 2.0),
        DEPTHWISE: Curve(2e-6, 0.084, 0.87, 2.0),
        NHWC: Curve(2e-6, 0.98, 0.91, 2.0),
        NHWC_DEPTHWISE: Curve(2e-6, 1.0, 0.54, 2.0),
        UNALIGNED_CONVOLUTION: Curve(2e-6, 0.49, 0.75, 2.0),
        ATTENTION: Curve(2e-6, 1.0, 1.0, 2.0),
        OTHER: Curve(2e-6, 0.31, 1.0, 2.0),
    },
    "RTX 5090": {
        MATMUL: Curve(2e-6, 0.99, 0.61, 3.0),
        UNALIGNED_MATMUL: Curve(2e-6, 0.56, 0.5, 2.0),
        CONVOLUTION: Curve(2e-6, 0.75, 0.38, 2.0),
        DEPTHWISE: Curve(2e-6, 0.051, 0.52, 2.0),
        NHWC: Curve(2e-6, 1.0, 1.0, 2.0),
        NHWC_DEPTHWISE: Curve(2e-6, 0.46, 0.48, 2.0),
        UNALIGNED_CONVOLUTION: Curve(2e-6, 0.51, 1.0, 2.0),
        ATTENTION: Curve(2e-6, 1.0, 0.99, 2.0),
        OTHER: Curve(2e-6, 0.47, 0.86, 2.0),
    },
}
_LINKS = {
    "A100 80GB SXM": {
        NVLINK: Link(8.1e-6, 8.6e-7, 0.76, 0.52),
        SERVER_NVLINK: Link(4.6e-6, 8.8e-8, 0.68, 0.66),
    },
    "H100 SXM": {
        NVLINK: Link(4.9e-6, 7.6e-7, 0.84, 0.62),
        SERVER_NVLINK: Link(4e-6, 6e-8, 0.77, 0.68),
        NETWORK: Link(1.8e-5, 2e-6, 0.73, 1.0),
    },
    "H200 SXM": {
        NVLINK: Link(4.8e-6, 8.1e-7, 0.74, 0.65),
        SERVER_NVLINK: Link(4.2e-6, 4.2e-8, 0.77, 0.7),
    },
    "B200": {
        NVLINK: Link(7.8e-6, 1.2e-6, 0.73, 0.62),
        SERVER_NVLINK: Link(6.4e-6, 5.5e-8, 0.77, 0.53),
    },
    "B300": {
        NVLINK: Link(7.2e-6, 1.2e-6, 0.75, 0.61),
        SERVER_NVLINK: Link(6.4e-6, 3.2e-8, 0.79, 0.52),
    },
    "GB200": {
        NVLINK: Link(8.4e-6, 1.2e-6, 0.68, 0.63),
        SERVER_NVLINK: Link(5e-6, 1e-8, 0.34, 0.79),
    },
    "L40S": {PCIE: Link(4.2e-6, 1.1e-6, 0.46, 0.74)},
}
_ALL_LINKS = (*LINKS, SERVER_NVLINK)

# The devices to take curves from, nearest first, by how a device's name starts. Cards whose tensor
# cores are held to half rate come near their peak, like the GeForce ones. Others of the same chips
# are held back by their power limit, like the L40S.
_FAMILIES = {
    ("A100", "A10G", "L40"): ("A100 80GB SXM", "A100 80GB PCIe"),
    ("V100",): ("V100 32GB PCIe", "A100 80GB SXM"),
    ("H100", "H800", "H20"): ("H100 SXM",),
    ("H200", "GH200"): ("H200 SXM",),
    ("B200", "B300"): ("B200",),
    ("GB200", "GB300"): ("GB200",),
    ("A10", "A40", "L4", "L40S", "T4", "RTX 6000"): ("L40S", "RTX 4090"),
    ("RTX 3090", "RTX 4090", "RTX 5090"): ("RTX 4090", "L40S"),
    ("RTX PRO",): ("L40S", "RTX 5090"),
}
_LAST_RESORT = ("H100 SXM", "RTX 5090", "L40S")  # between them they have every kind


@cache
def curves_of(device: str) -> Curves | None:
    """None for a device that has no measured relative."""
    family = (
        relatives
        for starts, relatives in _FAMILIES.items()
        if any(f"{device} ".startswith(f"{start} ") for start in starts)
    )
    if not (relatives := next(family, ())):
        return None
    chain = device, *relatives, *_LAST_RESORT
    sources = {
        kind: next(name for name in chain if kind in table.get(name, ()))
        for table, kinds in ((_KERNELS, KERNELS), (_LINKS, _ALL_LINKS))
        for kind in kinds
    }
    matmul = _KERNELS[sources[MATMUL]][MATMUL]
    kernels = {kind: _beside(matmul, kind, sources[kind]) for kind in KERNELS}
    if sources[DECODING] != device:
        kernels[DECODING] = _decoding(device, sources[DECODING], matmul)
    if not DEVICES[device].fp8:  # its int8 matmuls, or FP8 weights that it widens as it reads
        kernels[FP8_MATMUL], sources[FP8_MATMUL] = matmul, sources[MATMUL]
    if not device.startswith(_HALF_RATE):
        slow = kernels[UNALIGNED_MATMUL]._replace(compute=_UNALIGNED * matmul.compute)
        kernels[UNALIGNED_MATMUL] = slow
    links = {kind: _LINKS[sources[kind]][kind] for kind in _ALL_LINKS}
    borrowed = {kind: source for kind, source in sources.items() if source != device}
    sustained = _SUSTAINED_SINCE_HOPPER if sources[MATMUL] in _SINCE_HOPPER else _SUSTAINED
    return Curves(kernels, links, sustained=sustained, borrowed=borrowed)


def _beside(matmul: Curve, kind: str, source: str) -> Curve:
    """On tensor cores, a borrowed kind keeps its speed relative to a matmul."""
    curve = _KERNELS[source][kind]
    if kind in (*WITHOUT_TENSOR_CORES, FP32_MATMUL):
        return curve
    relative = curve.compute / _KERNELS[source][MATMUL].compute
    return curve._replace(compute=min(relative * matmul.compute, 1.0))


def _decoding(device: str, source: str, matmul: Curve) -> Curve:
    """A decoding tile's time is mostly waiting, so slower tensor cores need not lengthen it."""
    curve, (own, its) = _KERNELS[source][DECODING], (DEVICES[d].rates() for d in (device, source))
    return curve._replace(compute=min(curve.compute * its["fp16"] / own["fp16"], matmul.compute))
