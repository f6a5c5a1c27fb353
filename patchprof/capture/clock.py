"""Time, with the profiler's own taken out."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from .tree import Slot


# What each event adds, in units. ``benchmarks/overhead.py`` checks these proportions.
INSIDE_UNITS, OUTSIDE_UNITS = 2.6, 3.4  # of a module's call: within its own time, and its parent's
DETOUR_UNITS = 1.0  # more at each end, for any call but a child's from its parent
NOTING_UNITS = 3.5  # more for a call that adds to autograd's graph
FREE_UNITS, PRICED_UNITS, ELABORATE_UNITS = 2.4, 4.6, 8.0  # the last: a rule of many arguments
FALLBACK_UNITS, LOCATING_UNITS = 6.0, 1.0  # beyond the parts of these that are timed


class Overhead:
    """The seconds that profiling has added to this process so far.

    Much of that is spent in torch on the way to our code, where no clock of ours can stand. So a
    fixed piece of each post hook is timed, and every event is charged a multiple of that `unit`,
    which follows the machine's speed and the state of its caches.
    """

    __slots__ = ("seconds", "unit", "scale", "longest", "is_calibrated")

    def __init__(self) -> None:
        self.seconds, self.unit = 0.0, 1e-6
        self.scale = 1.9  # from a sample to a unit
        # A longer sample was interrupted, or followed a large operator that emptied the caches.
        # Neither says anything of a run of small operators, which is where the overhead matters.
        self.longest = 4e-6
        self.is_calibrated = False

    def rescale(self, factor: float) -> None:
        """After a calibration run, in which the charges should have been `factor` times theirs."""
        self.longest, factor = 3 * self.unit / self.scale, min(max(factor, 0.5), 2.0)
        self.scale *= factor
        self.unit *= factor

    def measure(self, function: Callable[..., Any], *args: Any) -> None:
        """Charge a whole call, in place of whatever is charged within it."""
        before, started = self.seconds, perf_counter()
        try:
            function(*args)
        finally:
            self.seconds = before + perf_counter() - started


overhead = Overhead()


class HostClock:
    """Wall time less the overhead. It never runs backwards, so no interval is negative."""

    __slots__ = ("last",)

    def __init__(self) -> None:
        self.last: Any = perf_counter() - overhead.seconds

    def now(self) -> Any:
        now = perf_counter() - overhead.seconds
        if now > self.last:
            self.last = now
        return self.last

    def add(self, slot: "Slot", start: Any, end: Any) -> None:
        slot.seconds += end - start

    def finish(self, slot: "Slot", hook_started: float) -> None:
        """`add` up to `now`, at the end of a post hook, whose length is a sample of the unit."""
        now, unit = perf_counter(), overhead.unit
        if (sample := now - hook_started) > overhead.longest:
            sample = overhead.longest
        overhead.unit += (sample * overhead.scale - unit) * 0.0625
        now -= overhead.seconds + INSIDE_UNITS * unit
        overhead.seconds += (INSIDE_UNITS + OUTSIDE_UNITS) * unit
        if now > self.last:
            self.last = now
        slot.seconds += self.last - slot.since

    def settle(self) -> None:
        """Make every interval added so far show in its slot."""


class DeviceClock(HostClock):
    """Events in an accelerator's stream. Nothing waits for the device until `settle`."""

    __slots__ = ("make_event", "pending")
    MOST_PENDING = 4096  # beyond this, those that the device has passed are read and dropped

    def __init__(self, make_event: Any) -> None:
        self.make_event = make_event
        self.pending: deque[tuple[Slot, Any, Any]] = deque()
        self.now()

    def now(self) -> Any:
        self.last = event = self.make_event()
        return event

    def add(self, slot: "Slot", start: Any, end: Any) -> None:
        self.pending.append((slot, start, end))
        while len(self.pending) > self.MOST_PENDING and self.pending[0][2].query():
            self._read_oldest()

    def finish(self, slot: "Slot", hook_started: float) -> None:
        overhead.seconds += overhead.unit  # which is also how a reader knows that anything ran
        self.add(slot, slot.since, self.now())

    def settle(self) -> None:
        while self.pending:
            self._read_oldest()

    def _read_oldest(self) -> None:
        slot, start, end = self.pending.popleft()
        end.synchronize()  # only the first wait takes any time
        slot.seconds += max(start.elapsed_time(end), 0.0) / 1000


def clock_for(device: torch.device | None) -> HostClock:
    """The clock for a model on `device`. With no device given, a GPU is used if one is in use."""
    if device is None and torch.cuda.is_initialized():
        device = torch.device("cuda")
    accelerator = None if device is None or device.type in ("cpu", "meta") else device
    if accelerator is None or not torch.accelerator.is_available():
        return HostClock()
    if accelerator.index is None:
        accelerator = torch.device(accelerator.type, torch.accelerator.current_device_index())

    def make_event() -> torch.Event:
        event = torch.Event(accelerator, enable_timing=True)
        event.record(torch.accelerator.current_stream(accelerator))
        return event

    return DeviceClock(make_event)
