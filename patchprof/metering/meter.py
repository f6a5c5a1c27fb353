"""A meter that stays on for a whole training run."""

import operator
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from threading import get_ident
from typing import TypedDict

import torch
from torch.nn import Module

from ..api.batches import holds_text
from ..api.profiling import check_model
from ..api.result import Profile
from ..capture import CompilerWatch
from ..hardware import devices
from ..hardware.devices import Peaks
from ..hardware.roofline import Peak
from .costs import Cost, Evidence, Totals
from .counting import Apart, Counts, StateWatch, counting, factorizes_in_optimizer
from .groups import Group
from .guard import Guarded, guarded
from .ledger import Ledger
from .outlines import Outlines
from .rates import Window
from .schedule import Schedule
from .witness import CALLS, UPDATES, Witness, of_this_thread

_MOST_SET_ASIDE = 8  # counts; a loop may make a new optimizer in every step


class _Pickled(TypedDict):
    model: Module
    counts: Counts
    totals: Totals
    has_failed: bool


class Meter(Guarded):
    """The work of a whole run, and its rates, with nearly every step running at full speed.

    A few steps are counted. Any other step gets the count of one that showed the same evidence of
    its work, or else a predicted cost, and is timed. If the meter fails, it warns once and stops.

    Args:
        model: the model that the steps run.
        device: a device's name or its `Peaks`, for MFU. The default is the one in use.
        skip_masked: leave out attention's masked positions, as a causal kernel does.
    """

    def __init__(
        self, model: Module, device: str | Peaks | None = None, *, skip_masked: bool = False
    ) -> None:
        check_model(model)
        if device is not None:
            devices.check_device(device)
        self._set_up(model, Counts(device, skip_masked))
        self._watch_compiler()  # code may be compiled before the first step

    def _set_up(self, model: Module, counts: Counts) -> None:
        """It does not read the model, which may be half unpickled."""
        self._model, self._counts, self._ledger = model, counts, Ledger()
        self._window = Window()
        self._schedule = Schedule(self._ledger, self._window)
        self._lock = threading.RLock()
        self._running: dict[int, Step] = {}  # by thread
        self._witness: Witness | None = None
        self._compiler: CompilerWatch | None = None
        self._outlines = Outlines(model)
        self._is_paused = True  # whether the time since the last step is no step's
        self._set_aside = 0

    def step(
        self, batch: object, *, samples: int | None = None, tokens: int | None = None
    ) -> AbstractContextManager[None]:
        """Put this around all of one step's work.

        Args:
            batch: whatever holds the step's inputs.
            samples: how many it holds, if the batch does not show that.
            tokens: likewise.
        """
        step = Step(self, batch)
        if samples is not None or tokens is not None:
            step.given = _amount("samples", samples) | _amount("tokens", tokens)
        return step

    @property
    def total_flops(self) -> int:
        """The FLOPs of every step so far."""
        return self._totals().flops

    @property
    def total_macs(self) -> int:
        """The MACs of every step so far."""
        return self._totals().macs

    @property
    def profile(self) -> Profile | None:
        """The `Profile` of the latest step that was counted."""
        return self._counts.latest

    @property
    def peak(self) -> Peak | None:
        """The peak that the MFU is a share of: ``flops`` per second, and its ``name``."""
        return self._counts.peak

    def metrics(self) -> dict[str, float]:
        """The run's totals and the latest steps' rates, for a logger. It never syncs the GPU."""
        return self._metrics() or {}

    def state_dict(self) -> dict[str, float]:
        """The totals, as plain numbers for a checkpoint."""
        return self._totals()._asdict()

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Replace the totals by those of a `state_dict`. Later steps add to them."""
        totals = Totals.from_state(state)
        with self._lock:
            self._ledger.restart_from(totals)

    def abandon(self) -> None:
        """Forget the step that is running, and put torch back as it was."""
        with self._lock:
            step = self._running.pop(get_ident(), None)
            self._window.since, self._is_paused = None, True
            if not self._running:
                self._stop_watching()
        if step is not None:
            step.stop_counting()

    def __repr__(self) -> str:
        model = type(self._model).__name__
        return f"<Meter of {model}: {'failed' if self.has_failed else self._totals()}>"

    def __getstate__(self) -> _Pickled:
        """A copy has the totals of the finished steps. It counts its own steps afresh."""
        counts = Counts(self._counts.device, self._counts.skip_masked)
        counts.latest = self.profile
        return _Pickled(
            model=self._model, counts=counts, totals=self._totals(), has_failed=self.has_failed
        )

    def __setstate__(self, state: _Pickled) -> None:
        self._set_up(state["model"], state["counts"])
        self._ledger.restart_from(state["totals"])
        self.has_failed = state["has_failed"]

    def _totals(self) -> Totals:
        with self._lock:
            return self._ledger.totals()

    @guarded
    def _metrics(self) -> dict[str, float]:
        with self._lock:
            found = self._window.metrics(self._ledger.cost_of, self.peak and self.peak.flops)
            flops, macs, predicted, error = self._ledger.totals()
        if found or flops:
            found |= {"total_flops": flops, "total_macs": macs}
            found["predicted_share"] = predicted / flops if flops else 0
            found["relative_error"] = error / flops if flops else 0
        # Floats, since loggers fail on an integer of more than 64 bits.
        return {f"patchprof/{key}": float(value) for key, value in found.items()}

    def _watch(self) -> Witness:
        """Read the model anew, since it may have gained or lost modules and weights."""
        self._watch_compiler()
        if self._witness is not None:
            self._witness.close()
        self._witness = Witness(self._model)
        return self._witness

    def _watch_compiler(self) -> None:
        self._compiler = self._compiler or CompilerWatch()

    def _stop_watching(self) -> None:
        for watcher in self._witness, self._compiler:
            if watcher is not None:
                watcher.close()
        self._witness = self._compiler = None

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # Ctrl-C
            self.abandon()
            raise error
        self.give_up(error)

    def _take_count(self, step: "Step", profile: Profile, evidence: Evidence) -> Cost:
        cost = self._counts.take(profile)
        # The first step fills caches, and an optimizer's first step fills its state.
        is_first = self._schedule.step == 0 or step.state.has_grown
        is_typical = not is_first or self._set_aside >= _MOST_SET_ASIDE
        self._set_aside += not is_typical
        self._ledger.add_counted(cost, evidence if is_typical else None)
        if factorizes_in_optimizer(profile):
            self._ledger.distrust_evidence()
        if is_typical:
            if self._counts.is_beyond(evidence, profile):
                self._ledger.distrust_evidence()
            is_suspicious = step.has_text or self._counts.may_follow_values(profile)
            self._schedule.note_count(step.outlook, evidence, is_suspicious)
        used = [device for device in profile.devices if device not in ("cpu", "meta")]
        self._window.follow(torch.device(used[0] if used else "cpu"))
        self._watch()
        return cost


class Step:
    """One batch's work. A callback makes these itself, several for an optimizer's step.

    Every step runs `__enter__` and `__exit__` with the processor's caches cold, where a call costs
    a microsecond or more. So they make few.

    Args:
        count: True or False, to overrule the meter's schedule.
    """

    given: dict[str, int] | None = None
    overlaps = has_text = False
    _counting: ExitStack | None = None
    _thread = 0

    def __init__(self, meter: Meter, batch: object, count: bool | None = None) -> None:
        self._meter, self._batch, self._count = meter, batch, count

    def __enter__(self) -> None:
        meter, running, thread = self._meter, self._meter._running, get_ident()
        if thread in running:
            raise RuntimeError("this meter is already inside a step; steps cannot be nested")
        if meter.has_failed:
            return
        try:
            with meter._lock:
                witness = self._witness = meter._witness or meter._watch()
                outline = meter._outlines.of(self._batch)
                self._outline = outline.with_amounts(self.given) if self.given else outline
                outlook = self.outlook = outline.form, witness.mode(), meter._schedule.place
                before = self._before = witness.read()
                witness.inputs.clear()
                if running:
                    for step in self, *running.values():
                        step.overlaps = True
                elif meter._is_paused or before[CALLS] != witness.latest[CALLS]:
                    meter._is_paused = False
                    meter._window.start()  # an evaluation since the last step is no step's time
                running[thread], self._thread = self, thread
                is_counted = meter._schedule.wants(outlook) if self._count is None else self._count
            if is_counted:
                self._start_counting()
            self._batch = None
        except BaseException as error:
            meter._fail(error)

    def __exit__(
        self, raised: type | None, value: object, traceback: object, is_last: bool = True
    ) -> None:
        meter = self._meter
        if meter._running.get(self._thread) is not self:
            return
        try:
            if raised or meter.has_failed:
                return meter.abandon()
            trace = self._witness.trace_since(self._before)
            if self._counting:
                self._counting.close()
            with meter._lock:
                del meter._running[self._thread]
                inputs = () if self.overlaps else (*self._witness.inputs.items(),)
                trace = of_this_thread(trace) if self.overlaps else trace
                evidence = self.outlook[0], self.outlook[1], trace, inputs
                source: Cost | Group
                if self._counting:
                    source = meter._take_count(self, self._profile, evidence)
                else:
                    source = meter._ledger.add_uncounted(evidence)
                    if not source.counts and self._count is None:
                        meter._schedule.note_miss(self.outlook, source)
                meter._schedule.note_end(trace[UPDATES] > 0)
                if self._count is not False:
                    meter._window.add((source, self._outline), is_last)
        except BaseException as error:
            meter._fail(error)

    def _start_counting(self) -> None:
        self.has_text = holds_text(self._batch)
        self._counting, self.state = ExitStack(), StateWatch()
        observers = Apart(self._meter._running), self.state
        self._profile = self._counting.enter_context(counting(self._meter._model, observers))
        self._before = self._witness.read()  # a profile's own start makes autograd nodes

    @property
    def has_updated(self) -> bool:
        """Whether an optimizer has stepped so far."""
        is_running = self._meter._running.get(self._thread) is self
        return is_running and self._witness.read()[UPDATES] != self._before[UPDATES]

    def stop_counting(self) -> None:
        if self._counting is not None:
            self._counting.close()


def _amount(name: str, given: int | None) -> dict[str, int]:
    if given is None:
        return {}
    try:
        number = operator.index(given)
    except TypeError:
        raise TypeError(f"{name}= takes a whole number, not {given!r}") from None
    if number < 0:
        raise ValueError(f"{name}= cannot be negative, and is {number}")
    return {name: number}
