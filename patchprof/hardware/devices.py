"""A device's limits, and the rate that applies to each piece of work."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module

from ..results import names, storage
from ..results.measurements import Measurements
from ..results.records import Work
from ..results.spelling import either
from ..results.writing import write_whole
from .curves import Curves
from .datasheets import DEVICES, NARROW, PRECISIONS
from .fitted import curves_of

_PRECISION_OF = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_RUN_BY_CUDNN = re.compile("conv|(rnn|lstm|gru)(?!.*_cell)")
_SHARE_WORTH_NAMING = 0.01
_FORMAT = "patchprof peaks"


@dataclass(frozen=True)
class Peaks:
    """A device's limits.

    Args:
        flops: peak FLOP/s, for all work that `rates` does not cover.
        bandwidth: memory bandwidth, in bytes per second.
        memory: its capacity, in bytes.
        name: what reports call it.
        link: bytes per second that it can send to the other devices of its host.
        network: bytes per second that it can send to other hosts.
        host_size: the devices that `link` joins.
        rates: FLOP/s of matmuls and convolutions by precision, such as ``{"bf16": 312e12}``.
        curves: how near its kernels come to those limits, as `measure` finds it.
    """

    flops: float
    bandwidth: float | None = None
    memory: int | None = None
    name: str = "the given peaks"
    link: float | None = None
    network: float | None = None
    host_size: int = 8
    rates: Mapping[str, float] = field(default_factory=dict, hash=False)
    curves: Curves | None = field(default=None, hash=False, repr=False)

    def __post_init__(self) -> None:
        optional = {key: getattr(self, key) for key in ("bandwidth", "memory", "link", "network")}
        figures = {key: value for key, value in optional.items() if value is not None}
        figures |= {"flops": self.flops, "host_size": self.host_size}
        for precision, rate in self.rates.items():
            figures[f"{names.check('precision', precision, PRECISIONS)} rate"] = rate
        for key, value in figures.items():
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"a device's peak {key} must be a positive number, not {value!r}")
        if self.curves is not None:
            self.curves.check()

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update({"rates": {}, **state})  # the first release's pickles have no rates

    @staticmethod
    def measure(device: object = None) -> "Peaks":
        """Time kernels of each kind and of many sizes on a torch device, in some 20 seconds.

        The default is the accelerator, or the CPU if there is none.
        """
        # Saved profiles are read without torch, so it is imported only now.
        return import_module("..timing.peaks", __package__).measure(device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file, which `load` and ``--hardware`` read."""
        write_whole(path, storage.encode_record(self, _FORMAT))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Peaks":
        """Read what `save` wrote."""
        return storage.read_record(path, Peaks, _FORMAT)

    def rate(self, work: Work) -> float:
        """The FLOPs a second that bound `work`."""
        if work.macs:
            return self.rates.get(precision_of(work), self.flops)
        return max(self.flops, self.rates.get("fp32", 0))


def precision_of(work: Work) -> str:
    """For work from a file that records none, that which torch's default settings give."""
    if work.precision:
        return work.precision
    if work.op.startswith(("_scaled_mm", "_scaled_grouped_mm")):  # their results are wider
        return "fp8"
    if work.op == "_int_mm" or work.dtype in ("qint8", "quint8"):
        return "int8"
    if work.dtype == "float32" and _RUN_BY_CUDNN.search(work.op):
        return "tf32"
    return _PRECISION_OF.get(work.dtype, work.dtype)


def _how_to_give() -> str:
    return either(
        "give its figures as patchprof.Peaks(flops=...), or measure them with"
        " patchprof.Peaks.measure",
        "give its figures with --peak-flops, or measure them with --hardware measure",
    )


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|amd|instinct|generation|[^a-z0-9]", "", name.lower())


_NAMES = {
    _key(alias): name for name, device in DEVICES.items() for alias in (name, *device.aliases)
}


def is_known(device: str) -> bool:
    return _key(device.partition(":")[0]) in _NAMES


def check_device(device: object) -> None:
    if isinstance(device, Peaks):
        return
    if str(device).lower().endswith(".json"):
        raise ValueError(f"a device is a name or a Peaks; give Peaks.load({str(device)!r})")
    if not isinstance(device, str) or not is_known(device):
        raise names.unknown("device", device, DEVICES, _how_to_give())
    if ":" in device:
        names.check("precision", device.partition(":")[2].lower(), PRECISIONS)


def peaks_for(profile: Measurements, device: str | Peaks | None) -> Peaks:
    """A device's limits for this profile's mix of precisions. None is the profile's own device."""
    macs: Counter[str] = Counter()
    for work in (work for row in profile.modules for work in row.work if work.macs):
        macs[precision_of(work)] += work.macs
    device = profile.device if device is None else device
    if profile.asked and profile.asked.quantize:
        return _widening(device, macs)
    return peaks_at(device, macs or {"fp32": 1})


def _widening(device: str | Peaks, macs: Counter[str]) -> Peaks:
    """A GPU that cannot multiply in a quantised model's type widens its weights to 16 bits."""
    rates = peaks_at(device, {"fp16": 1}).rates
    half = next((precision for precision in ("bf16", "fp16") if precision in rates), None)
    lacking = [one for one in NARROW if half and one in macs and one not in rates]
    for precision in lacking:
        macs[str(half)] += macs.pop(precision)
    peaks = peaks_at(device, macs or {"fp32": 1})
    return replace(peaks, rates={**peaks.rates, **{one: rates[str(half)] for one in lacking}})


def is_widened(precision: str, peaks: Peaks) -> bool:
    """Whether `peaks_for` gave this narrow type the 16-bit rate, for want of one of its own."""
    halves = [rate for name, rate in peaks.rates.items() if name in ("bf16", "fp16")]
    return precision in NARROW and peaks.rates.get(precision) in halves


def peaks_at(device: str | Peaks, macs: Mapping[str, float]) -> Peaks:
    """A device's limits for these MACs by precision.

    `flops` is the rate at which the mix runs when each precision runs at its own peak. A name with
    a suffix, such as ``"H100:tf32"``, rates all work at that precision.
    """
    check_device(device)
    if isinstance(device, Peaks):
        return _blended(device, macs) if device.rates else device
    given, _, forced = device.lower().partition(":")
    name = _NAMES[_key(given)]
    sheet, macs = DEVICES[name], {forced: 1} if forced else macs
    rates = sheet.rates()
    if "fp32" in rates and not forced:
        rates.setdefault("tf32", rates["fp32"])  # torch's setting only allows TF32
    main, *others = sorted(macs, key=lambda precision: -macs[precision])
    if main not in rates:
        raise ValueError(f"no {main} peak is known for the {name}; {_how_to_give()}")
    least = _SHARE_WORTH_NAMING * sum(macs.values())
    used = [main, *(other for other in others if other in rates and macs[other] >= least)]
    labels = ("fp32" if each == "tf32" and sheet.tf32 is None else each for each in used)
    curves = curves_of(name)
    if curves and forced:
        curves = curves.rated_at(forced, min(rates.get("fp32", math.inf) / rates[forced], 1))
    peaks = Peaks(
        rates[main],
        sheet.bandwidth * 1e9,
        sheet.memory * 2**20,
        f"{name} ({', '.join(dict.fromkeys(labels))})",
        sheet.host.link * 1e9,
        sheet.host.network * 1e9,
        sheet.host.size,
        {} if forced else rates,
        curves,
    )
    return peaks if forced else _blended(peaks, macs)


def _blended(peaks: Peaks, macs: Mapping[str, float]) -> Peaks:
    """A precision with no rate of its own keeps the one that `flops` had."""
    rates = {precision: peaks.rates.get(precision, peaks.flops) for precision in macs}
    flops, *others = set(rates.values())
    if others:  # a single rate stays exact, with no rounding from this division
        flops = sum(macs.values()) / sum(macs[precision] / rates[precision] for precision in macs)
    known = {precision: rate for precision, rate in rates.items() if precision in PRECISIONS}
    return replace(peaks, flops=flops, rates={**peaks.rates, **known})
