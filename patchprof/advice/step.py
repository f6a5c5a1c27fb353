"""A profiled step on a device, and what a change to it would save."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..hardware.devices import Peaks
from ..hardware.estimate import USUAL, Efficiencies, UnknownLinksError, likely_time
from ..results.measurements import Measurements, has_raised, timeline_of
from ..results.peak import SAVED, SCORES, Moment
from ..results.records import (
    COLLECTIVE,
    OPTIMIZER,
    Operator,
    Row,
    Work,
)

LEAST_GAIN = 0.02  # of the time, or of the peak
Change = Callable[[Row, Work], Work | None]  # gives what the work becomes, or None if it goes
_SIZES = (
    *("macs", "flops", "bytes", "masked_macs", "unaligned_macs", "vector_macs", "nhwc_macs"),
    *("tiled_macs", "score_bytes"),
)


class Advice(NamedTuple):
    """One change, and an estimate of its gain if it were the only one.

    Attributes:
        code: its kind, such as "unfused_attention".
        module: the name of the module that it concerns most. ``""`` is the model.
        text: the evidence, and the change to make.
        seconds: the time that it would save. It is negative if the change costs time.
        bytes: how much lower the peak would be.
    """

    code: str
    module: str
    text: str
    seconds: float = 0.0
    bytes: int = 0


class Step:
    def __init__(self, profile: Measurements, peaks: Peaks) -> None:
        # A pipeline's rows are those of its fullest stage, so gains are that stage's.
        self.profile = replace(profile, stages=())
        self.other_peaks = sorted(stage.peak_bytes for stage in profile.stages)[:-1]
        self.peaks, self.timeline = peaks, timeline_of(profile)
        try:
            self.seconds = self.seconds_with(USUAL)
        except UnknownLinksError:  # no finding changes a collective, so gains are still known
            self.profile = self._changed(lambda _, w: None if self.kind(w) == COLLECTIVE else w)
            self.seconds = self.seconds_with(USUAL)

    def work(self) -> Iterator[tuple[Row, Work]]:
        return ((row, work) for row in self.profile.modules for work in row.work)

    def kind(self, work: Work) -> str:
        return self.profile.operators[work.op].kind

    def has_note(self, code: str) -> bool:
        return any(note.code == code for note in self.profile.coded_notes)

    @property
    def has_raised(self) -> bool:
        return has_raised(self.profile)

    @property
    def passes(self) -> int:
        """How often the model ran. A loop may call only its parts."""
        return next((row.calls for row in self.profile.modules if row.calls), 1)

    @property
    def in_flight(self) -> float:
        """The micro-batches whose saved tensors a pipeline's stage holds. Its rows give one's."""
        one = sum(row.saved_bytes for row in self.profile.modules)
        most = max((moment.held(SAVED, SCORES) for moment in self.timeline), default=0)
        return max(most / one, 1) if self.other_peaks and one else 1

    def seconds_with(self, efficiencies: Efficiencies, phase: str | None = None) -> float:
        return likely_time(self.profile, self.peaks, efficiencies, phase).seconds

    def seconds_saved(self, change: Change, **new_operators: Operator) -> float:
        """By the time model, so work that the host's pace hides saves nothing."""
        changed = self._changed(change)
        changed.operators = changed.operators | new_operators
        return self.seconds - likely_time(changed, self.peaks).seconds

    def rebatched(self, row: Row, work: Work, factor: float) -> Work:
        """For that many times as many tokens. Weights are still read and updated once."""
        if work.phase == OPTIMIZER or self.kind(work) == COLLECTIVE:
            return work
        weights = work.calls * sum(weight.bytes for weight in row.weights) if work.macs else 0
        fixed = min(weights, work.bytes)
        return scaled(work, factor)._replace(bytes=fixed + round(factor * (work.bytes - fixed)))

    def after(self, change: Change) -> "Step":
        return Step(self._changed(change), self.peaks)

    def seconds_added(self, more: Callable[[Row], Iterable[Work]]) -> float:
        rows = (row._replace(work=(*row.work, *more(row))) for row in self.profile.modules)
        longer = replace(self.profile, modules=tuple(rows))
        return likely_time(longer, self.peaks).seconds - self.seconds

    def bytes_saved(self, freed: Callable[[Moment], float], in_every_stage: bool = True) -> int:
        """How far the peak falls if each moment holds that much less. Another may then set it."""
        before = [moment.bytes for moment in self.timeline]
        after = [moment.bytes - freed(moment) for moment in self.timeline]
        after += [] if in_every_stage else self.other_peaks
        return max(round(max(before, default=0) - max(after, default=0)), 0)

    def shares(self, advice: Advice) -> tuple[float, float]:
        """What it saves of the time, and of the peak."""
        of_time = advice.seconds / self.seconds if self.seconds else 0.0
        return of_time, advice.bytes / (self.profile.peak_bytes or 1)

    def _changed(self, change: Change) -> Measurements:
        rows = (
            row._replace(work=tuple(filter(None, (change(row, work) for work in row.work))))
            for row in self.profile.modules
        )
        return replace(self.profile, modules=tuple(rows))


def scaled(work: Work, factor: float) -> Work:
    """The same kernels, on that many times as much data."""
    sizes = {name: round(getattr(work, name) * factor) for name in _SIZES}
    return work._replace(**sizes)


def width_of(work: Work) -> int:
    """The bytes in an element of its results."""
    return {"float32": 4, "float64": 8}.get(work.dtype, 2)
