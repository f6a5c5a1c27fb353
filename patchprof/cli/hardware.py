"""The device that the flags describe."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from ..hardware import devices
from ..hardware.devices import Peaks
from ..results.measurements import Measurements

_MEASURE = "measure"


class Hardware:
    """The flags are checked at once. Measuring needs torch, so it waits until a report needs it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._name: str | None = given.get("hardware")
        self._runs_on = given.get("device")
        self._links = {key: given[key] for key in ("link", "network") if key in given}
        self._own: Peaks | None = None
        if given.keys() & {"peak_flops", "bandwidth", "capacity"}:
            if "hardware" in given or "peak_flops" not in given:
                raise ValueError(
                    "give either --hardware, or --peak-flops with --bandwidth and --capacity"
                )
            self._own = Peaks(given["peak_flops"], given.get("bandwidth"), given.get("capacity"))
        elif self._name is None and self._links:
            raise ValueError(
                "--link and --network describe a device; add --hardware or --peak-flops"
            )
        elif self._name is not None and self._name.lower().endswith(".json"):
            self._own = Peaks.load(self._name)
        elif self._name is not None and not self._is_measured():
            devices.check_device(self._name)

    def device(self, profile: Measurements | None = None) -> str | Peaks | None:
        device: str | Peaks | None = self._own or self._name
        if self._own is None and self._is_measured():
            ran_on_cpu = profile is not None and profile.device == "cpu"
            place = str(self._name).partition(":")[2] or self._runs_on
            device = _measured(place if place not in (None, "meta") else "cpu" * ran_on_cpu or None)
        if device is None or not self._links:
            return device
        peaks = devices.peaks_for(profile, device) if profile else devices.peaks_at(device, _HALF)
        return replace(peaks, **self._links)

    def _is_measured(self) -> bool:
        return (self._name or "").lower().partition(":")[0] == _MEASURE


_HALF = {"fp16": 1}  # every device has this peak, and keeps those of the other precisions
_measured = cache(Peaks.measure)
