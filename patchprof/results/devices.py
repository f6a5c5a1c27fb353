"""The dense peak rates of some accelerators. ``docs/roofline.rst`` says where they come from."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from . import names
from .measurements import Measurements


@dataclass(frozen=True)
class Peaks:
    """A device's limits: FLOPs a second, bytes a second and bytes."""

    flops: float
    bandwidth: float | None = None
    memory: int | None = None
    name: str = "the given peaks"

    def __post_init__(self) -> None:
        for field in ("flops", "bandwidth", "memory"):
            value = getattr(self, field)
            is_positive = isinstance(value, int | float) and 0 < value < math.inf
            if not is_positive and (value is not None or field == "flops"):
                raise ValueError(
                    f"a device's peak {field} must be a positive number, not {value!r}"
                )


class _Device(NamedTuple):
    fp32: float  # TFLOP/s
    tf32: float | None
    fp16: float
    bf16: float | None
    fp8: float | None
    bandwidth: int  # GB/s
    memory: int  # GB
    aliases: tuple[str, ...]  # among them, what the driver calls it


PRECISIONS = _Device._fields[:5]
DEVICES = {
    "A100 80GB SXM": _Device(19.5, 156, 312, 312, None, 2039, 80, ("A100", "A100-SXM4-80GB")),
    "H100 SXM": _Device(66.9, 494.7, 989.4, 989.4, 1979, 3350, 80, ("H100", "H100 80GB HBM3")),
    "H100 PCIe": _Device(51.2, 378, 756, 756, 1513, 2000, 80, ()),
    "H200 SXM": _Device(67, 494.5, 989, 989, 1979, 4800, 141, ("H200",)),
    "B200": _Device(80, 1125, 2250, 2250, 4500, 8000, 180, ()),
    "MI300X": _Device(163.4, 653.7, 1307.4, 1307.4, 2614.9, 5300, 192, ()),
    "L4": _Device(30.3, 60, 121, 121, 242.5, 300, 24, ()),
    "L40S": _Device(91.6, 183, 362, 362, 733, 864, 48, ()),
    "T4": _Device(8.1, None, 65, None, None, 320, 16, ()),
    "V100 SXM": _Device(15.7, None, 125, None, None, 900, 32, ("V100", "V100-SXM2-32GB")),
    "RTX 4090": _Device(82.6, 82.6, 165.2, 165.2, 330.3, 1008, 24, ()),
}
_PRECISION_OF = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_HOW_TO_GIVE = "give its figures, as patchprof.Peaks(flops=...) or with --peak-flops"


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|amd|instinct|[^a-z0-9]", "", name.lower())


_NAMES = {
    _key(alias): name for name, device in DEVICES.items() for alias in (name, *device.aliases)
}


def is_known(device: str) -> bool:
    return _key(device.partition(":")[0]) in _NAMES


def check_device(device: object) -> None:
    if isinstance(device, Peaks):
        return
    if not isinstance(device, str) or not is_known(device):
        raise names.unknown("device", device, DEVICES, _HOW_TO_GIVE)
    if ":" in device:
        names.check("precision", device.partition(":")[2].lower(), PRECISIONS)


def peaks_for(profile: Measurements, device: str | Peaks | None) -> Peaks:
    """`device` is a name, or ``"H100:tf32"`` to set the precision. None is the profile's own."""
    device = profile.device if device is None else device
    check_device(device)
    if isinstance(device, Peaks):
        return device
    given, _, precision = device.partition(":")
    name, precision = _NAMES[_key(given)], precision.lower() or _main_precision(profile)
    rate = getattr(DEVICES[name], precision) if precision in PRECISIONS else None
    if rate is None:
        raise ValueError(f"no {precision} peak is known for the {name}; {_HOW_TO_GIVE}")
    bandwidth, memory = DEVICES[name].bandwidth * 1e9, DEVICES[name].memory * 10**9
    return Peaks(rate * 1e12, bandwidth, memory, f"{name} ({precision})")


def _main_precision(profile: Measurements) -> str:
    """That of the type in which most MACs were done."""
    macs: Counter[str] = Counter()
    for work in (work for row in profile.modules for work in row.work if work.macs):
        is_fp8 = work.op.startswith(("_scaled_mm", "_scaled_grouped_mm"))  # their results are wider
        macs["fp8" if is_fp8 else _PRECISION_OF.get(work.dtype, work.dtype)] += work.macs
    return macs.most_common(1)[0][0] if macs else "fp32"
