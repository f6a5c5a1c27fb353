"""Estimates of what limits each module on a device, and how much of its peak a run used."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..results.measurements import Measurements
from ..results.records import COLLECTIVE, RECOMPUTE, Work
from ..results.totals import Totals, parents_of, with_children, without_masked
from .devices import Peaks, peaks_for, precision_of


class Split(NamedTuple):
    """The least seconds of some work, by what limits each of its operators."""

    compute: float
    memory: float

    @property
    def bound(self) -> str | None:
        """The limit that takes more of the time. Every report's verdict is this one."""
        if not (self.compute or self.memory):
            return None
        return "compute" if self.compute >= self.memory else "memory"


def roofline(profile: Measurements, peaks: Peaks, phase: str | None) -> list[dict[str, Any]]:
    """Each operator takes at least the longer of its arithmetic and its memory traffic."""
    totals = Totals(profile.modules, profile.operators, phase)
    columns = totals.whole("flops"), totals.whole("bytes_moved"), splits(profile, peaks, phase)
    return [
        {
            "module": row.name,
            "flops": flops,
            "bytes_moved": moved,
            "intensity": flops / moved if moved else None,
            "bound": split.bound,
            "least_seconds": sum(split),
        }
        for row, flops, moved, split in zip(profile.modules, *columns, strict=True)
    ]


def least_seconds(profile: Measurements, peaks: Peaks, phase: str | None = None) -> float:
    """On one device."""
    return sum(least_split(profile, peaks, phase))


def least_split(profile: Measurements, peaks: Peaks, phase: str | None) -> Split:
    return split_of(profile, (work for row in profile.modules for work in row.work), peaks, phase)


def splits(profile: Measurements, peaks: Peaks, phase: str | None) -> list[Split]:
    """For each row, with its children."""
    own = [split_of(profile, row.work, peaks, phase) for row in profile.modules]
    parents = parents_of(profile.modules)
    return list(map(Split, *(with_children(part, parents) for part in zip(*own, strict=True))))


def split_of(profile: Measurements, work: Iterable[Work], peaks: Peaks, phase: str | None) -> Split:
    limits = [
        limits_of(each, peaks)
        for each in work
        if phase in (None, each.phase) and profile.operators[each.op].kind != COLLECTIVE
    ]
    return Split(
        sum((arithmetic for arithmetic, traffic in limits if arithmetic >= traffic), 0.0),
        sum((traffic for arithmetic, traffic in limits if arithmetic < traffic), 0.0),
    )


def limits_of(work: Work, peaks: Peaks) -> tuple[float, float]:
    """The seconds of its arithmetic and of its traffic. Fused kernels skip masked pairs."""
    if peaks.bandwidth is None:
        raise ValueError("a roofline needs the device's bandwidth as well as its peak FLOP/s")
    return without_masked(work).flops / peaks.rate(work), work.bytes / peaks.bandwidth


def device_names(profile: Measurements) -> list[str]:
    """One for each device that shared the work. A host that feeds accelerators is not one."""
    used = [
        name for place, name in profile.devices.items() if not place.startswith(("cpu", "meta"))
    ]
    processes = max(len(profile.ranks), 1)
    return used if len(used) >= processes else [profile.device] * processes


def peaks_of_each_device(profile: Measurements, device: str | Peaks | None) -> Counter[Peaks]:
    """How many devices have each set of limits. `device` stands for every one of them."""
    found: Counter[Peaks] = Counter()
    for name, number in Counter(device_names(profile)).items():
        found[peaks_for(profile, name if device is None else device)] += number
    return found


class Peak(NamedTuple):
    """The one rate that an MFU is a share of."""

    flops: float  # a second, for all the devices together
    name: str  # such as "H100 SXM (bf16)"


def macs_by_precision(work: Iterable[Work]) -> Counter[str]:
    found: Counter[str] = Counter()
    for each in work:
        found[precision_of(each)] += each.macs
    return +found


def mfu_peak(macs: Counter[str], devices: Counter[Peaks]) -> Peak:
    """That of the fastest precision that does a tenth or more of the MACs.

    With a peak for each precision, moving work to a slower one would raise the MFU.
    """
    least = min(-(-macs.total() // 10), max(macs.values()))
    main = [precision for precision, number in macs.most_common() if number >= least]
    flops, names = 0.0, []
    for peaks, number in devices.items():
        rates = {precision: peaks.rates.get(precision, peaks.flops) for precision in main}
        fastest = max(rates, key=rates.__getitem__)
        flops += number * rates[fastest]
        name = f"{peaks.name.partition(' (')[0]} ({fastest})" if peaks.rates else peaks.name
        names.append(name if number == 1 else f"{number} x {name}")
    return Peak(flops, " and ".join(names))


def utilization(
    work: Iterable[Work], devices: Counter[Peaks], seconds: float, recompute: bool
) -> float:
    """The FLOP/s of matmuls and convolutions, as a share of `mfu_peak`."""
    matmuls = [each for each in work if each.macs]
    if not matmuls:
        return 0.0
    macs = sum(each.macs for each in matmuls if recompute or each.phase != RECOMPUTE)
    return 2 * macs / seconds / mfu_peak(macs_by_precision(matmuls), devices).flops
