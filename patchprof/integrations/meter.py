"""What the training callbacks share: count some steps, time the others, and work out the rates."""

import os
import statistics
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import torch.distributed as dist
from torch.nn import Module

from ..api import profile
from ..reports.profile import SUFFIXES, TRACE_SUFFIX, Profile, path_for_rank, suffix_of
from ..results import devices
from ..results.devices import Peaks
from ..results.records import RECOMPUTE
from .guard import Guarded, guarded, warn

_TIMED_STEPS = 100


class StepMeter(Guarded):
    """A step is one optimizer update, with all of its micro-batches. The first is step 1."""

    def __init__(
        self,
        steps: int | Iterable[int],
        every: int | None,
        device: str | Peaks | None,
        save: str | os.PathLike[str] | None,
    ) -> None:
        self._chosen = frozenset([steps] if isinstance(steps, int) else steps)
        for number in (*self._chosen, *([] if every is None else [every])):
            if not isinstance(number, int) or number < 1:
                raise ValueError(f"steps are counted from 1, so {number!r} is not one")
        if device is not None:
            devices.check_device(device)
        self._wants_trace = save is not None and suffix_of(save, SUFFIXES) == TRACE_SUFFIX
        self._every, self._device, self._save = every, device, save
        self._running = ExitStack()
        self.reset()

    def reset(self) -> None:
        self.abandon()
        self.step = self._profiled = 0
        self.profile: Profile | None = None  # of the latest step that was profiled
        self.has_failed = False
        self._sums = dict.fromkeys(("flops", "macs", "recomputed", "uncounted"), 0)
        self._intervals: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._last_end: float | None = None
        self._peak: float | None = None

    def abandon(self) -> None:
        self._pending: Profile | None = None
        self._running.close()

    def end_run(self) -> None:
        self.abandon()
        if not (self._profiled or self.has_failed):
            warn(f"nothing was profiled, since training ended at step {self.step}")

    def postpone(self) -> None:
        """Profile the next step in place of this one, into which other work is coming."""
        if self._pending is not None:
            self._chosen |= {self.step + 1}
            self.abandon()

    @guarded
    def begin_step(self, model: Module) -> None:
        self.abandon()
        self.step += 1
        if self.step in self._chosen or (self._every and self.step % self._every == 0):
            self._pending = self._running.enter_context(profile(model, trace=self._wants_trace))

    @guarded
    def end_step(self) -> bool:
        """Returns whether the step was profiled."""
        finished = self._pending
        if finished is not None:
            self.abandon()
            self._take(finished)
        elif self._last_end is not None:
            # From end to end, so that loading data counts. Nothing waits for the device.
            self._intervals.append(perf_counter() - self._last_end)
        self._last_end = perf_counter()
        return finished is not None

    @guarded
    def metrics(self) -> dict[str, float]:
        """For this rank: the mean of the profiled steps, over the median time of the others."""
        if not self._profiled:
            return {}
        mean = {key: _exact_mean(total, self._profiled) for key, total in self._sums.items()}
        found = {"flops_per_step": mean["flops"], "macs_per_step": mean["macs"]}
        if mean["uncounted"]:
            found["uncounted_calls"] = mean["uncounted"]
        if self._intervals:
            found["seconds_per_step"] = seconds = statistics.median(self._intervals)
            found["flops_per_second"] = mean["flops"] / seconds
            if self._peak:
                found["mfu"] = 2 * (mean["macs"] - mean["recomputed"]) / (seconds * self._peak)
                found["hfu"] = 2 * mean["macs"] / (seconds * self._peak)
        return {f"patchprof/{key}": value for key, value in found.items()}

    def _take(self, step: Profile) -> None:
        self.profile = step
        self._profiled += 1
        counts = step.flops(), step.macs(), step.macs(phase=RECOMPUTE), sum(step.uncounted.values())
        if step.uncounted and not self._sums["uncounted"]:
            warn(f"the logged FLOPs are short, and leave out {', '.join(step.uncounted)}")
        for key, count in zip(self._sums, counts, strict=True):
            self._sums[key] += count
        if self._profiled == 1:
            try:
                self._peak = devices.peaks_for(step, self._device).flops
            except ValueError:
                warn(
                    f"no MFU is logged, since no peak is known for this step on {step.device!r};"
                    ' give the callback device="H100" or device=patchprof.Peaks(flops=...)'
                )
        if self._save is not None:
            path = Path(os.fspath(self._save).replace("{step}", str(self.step)))
            is_one_of_many = step.rank is not None and dist.get_world_size() > 1
            step.save(path_for_rank(path, step.rank or 0) if is_one_of_many else path)


class MeteredCallback:
    def __init__(
        self,
        steps: int | Iterable[int] = 1,
        *,
        every: int | None = None,
        device: str | Peaks | None = None,
        save: str | os.PathLike[str] | None = None,
    ) -> None:
        """
        Args:
            steps: which optimizer steps to profile, counted from 1 at the start of this run.
            every: also profile each step whose number is a multiple of this.
            device: a device's name or its `Peaks`, for MFU. The default is the one in use.
            save: where to save each profile. ``{step}`` in it becomes the step's number.
        """
        self._meter = StepMeter(steps, every, device, save)

    @property
    def profile(self) -> Profile | None:
        """That of the latest step that was profiled."""
        return self._meter.profile


def _exact_mean(total: int, number: int) -> float:
    return total / number if total % number else total // number
