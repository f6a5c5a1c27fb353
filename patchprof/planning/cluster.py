"""The GPUs that a plan is for."""

from dataclasses import dataclass

from ..hardware import devices, fitting
from ..hardware.devices import Peaks
from ..hardware.estimate import Efficiencies, Estimate
from ..reports import outlook
from ..results.rows import Line
from ..results.spelling import either


@dataclass
class Cluster:
    """Some GPUs of one kind."""

    device: str | Peaks
    efficiencies: Efficiencies
    price: float | None = None  # of one for an hour

    def __post_init__(self) -> None:
        device = self.device
        self.peaks = device if isinstance(device, Peaks) else devices.peaks_at(device, {"fp16": 1})
        if not (self.peaks.memory and self.peaks.bandwidth):
            raise ValueError(
                "a plan needs the device's bandwidth and memory; give "
                + either(
                    "Peaks(flops, bandwidth, memory)",
                    "--peak-flops with --bandwidth and --capacity, or both in a --hardware file",
                )
            )
        self.memory, self.usable = self.peaks.memory, fitting.usable_bytes(self.peaks.memory)
        self.name = self.peaks.name.removesuffix(" (fp16)")
        lacks_bf16 = "fp16" in self.peaks.rates and "bf16" not in self.peaks.rates
        self.half = "fp16" if lacks_bf16 else "bf16"

    def holds(self, peak: float) -> bool:
        return peak <= self.usable

    def fit(self, peak: int) -> Line:
        """The cells of `FIT_COLUMNS`."""
        is_tight = fitting.verdict(peak, self.memory) == fitting.TIGHT
        return {
            "peak_bytes": peak,
            "room_bytes": self.usable - peak if self.holds(peak) else None,
            "fits": self.holds(peak),
            "remark": fitting.TIGHT if is_tight else None,
        }

    def legend(self, time: Estimate | None) -> str:
        basis = outlook.basis(time, self.peaks) if time else ""
        said = "Every time, rate and peak is an estimate.", basis, outlook.room(self.memory)
        return " ".join(filter(None, said))
