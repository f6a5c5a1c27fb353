"""The likely time of work on a device. ``docs/time.rst`` gives the method."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from ..results import names
from ..results.layout import PP, TP, Layout, blocks_compute
from ..results.measurements import Measurements
from ..results.records import BACKWARD, COLLECTIVE, FORWARD, OPTIMIZER, RECOMPUTE, Operator, Work
from ..results.setup import Setup
from . import curves, errors, roofline, routes
from .curves import ATTENTION, DECODING, ROUND, Curve, Link
from .devices import Peaks
from .loads import Load, loads_of
from .routes import ALL_GATHER, ALL_REDUCE, RECEIVE, REDUCE_SCATTER
from .routes import UnknownLinksError as UnknownLinksError
from .stalls import stall_seconds

PARTS = ("matmuls", "attention", "memory traffic", "launches", "communication")
_MATMULS, _ATTENTION, _TRAFFIC, _LAUNCHES, _COMMUNICATION = PARTS
BUBBLE = "pipeline bubble"
_PART_OF = {ATTENTION: _ATTENTION, DECODING: _ATTENTION, curves.OTHER: _TRAFFIC}
# Recomputation runs inside the backward pass, so communication overlaps the two together.
STRETCHES = ((FORWARD,), (RECOMPUTE, BACKWARD), (OPTIMIZER,))
# Python stands around each tensor-parallel collective of a training step: autograd functions, or
# DTensor's dispatch. It takes the host as long as this many kernels' launches.
_TENSOR_PARALLEL_LAUNCHES = 50
_NOTABLE = 0.05  # a borrowed curve with less of the time than this is not worth a remark


@dataclass(frozen=True)
class Efficiencies:
    """Figures to use in place of the device's own, which None leaves as they are."""

    matmul: float | None = None  # the share of the peak rate that matmuls and convolutions reach
    attention: float | None = None  # that fused attention reaches, on the pairs that it computes
    memory: float | None = None  # the share of the peak bandwidth that kernels reach
    link: float | None = None  # the share of a link's rate that a collective reaches
    overlap: float = 0.8  # the share of background communication that compute can hide
    launch: float | None = None  # the seconds that the host needs to issue a kernel
    hop: float | None = None  # the seconds that a collective takes for each rank it passes

    @classmethod
    def of(cls, given: Mapping[str, float]) -> "Efficiencies":
        for name, value in given.items():
            names.check("efficiency", name, [field.name for field in fields(cls)])
            is_time = name in ("launch", "hop")
            is_number = isinstance(value, int | float) and 0 <= value <= 1
            if not is_number or not (value or is_time or name == "overlap"):
                wanted = "seconds, such as 5e-6" if is_time else "a share up to 1, such as 0.7"
                raise ValueError(f"the efficiency {name} is {wanted}; got {value!r}")
        return cls(**given)

    def compute(self, kind: str) -> float | None:
        return self.attention if kind in (ATTENTION, DECODING) else self.matmul

    def over_kernel(self, kind: str, own: Curve) -> Curve:
        """With both shares given, a kernel takes just the longer of its two times."""
        compute = self.compute(kind)
        if compute and self.memory:
            return Curve(0.0, compute, self.memory, math.inf)
        return own._replace(compute=compute or own.compute, bandwidth=self.memory or own.bandwidth)

    def over_link(self, own: Link) -> Link:
        if self.link and self.hop is not None:
            return Link(0.0, self.hop, self.link, 1.0)
        hop = own.hop if self.hop is None else self.hop
        return own._replace(hop=hop, share=self.link or own.share)


USUAL = Efficiencies()


class Estimate(NamedTuple):
    """The time that some work is likely to take on a device.

    Attributes:
        seconds: the likely time.
        low: with `high`, the range that held four in five measured times of this kind of work.
        high: the other end of that range.
        parts: the seconds in "matmuls" (with convolutions), "attention", "memory traffic" (all
            other operators), "launches" and "communication". A pipeline also has a "pipeline
            bubble". They add up to `seconds`.
        borrowed: for each kind of kernel or link that was not measured on this device, the one on
            which it was.
    """

    seconds: float
    low: float
    high: float
    parts: dict[str, float]
    borrowed: dict[str, str]


class Costs(NamedTuple):
    """The seconds that some work asks of each thing that may set its pace. They add up."""

    kernels: float = 0.0
    host: float = 0.0
    blocking: float = 0.0  # in collectives that compute waits for
    background: float = 0.0  # in those that it need not wait for

    @property
    def computing(self) -> float:
        """With the waits for the host, which runs ahead of kernels and collectives alike."""
        return max(self.kernels, self.host - self.blocking)

    def elapsed(self, overlap: float, window: float = 1.0) -> float:
        """`window` is the share of the work that runs beside the background's collectives."""
        busy = self.computing + self.blocking
        return busy + self.background - overlap * min(self.background, window * busy)


def window(layout: Layout, micro_batches: int) -> float:
    """DDP reduces the gradients during the last micro-batch alone."""
    is_ddp = layout.shard in ("ddp", "zero1") and not layout.splits
    return 1 / micro_batches if is_ddp else 1.0


def bubble(passes: Sequence[float], layout: Layout, micro_batches: int) -> float:
    """The slowest stage waits while the first micro-batch comes to it and the last goes back.

    `passes` has each stage's seconds in the forward and backward passes of a whole update.
    """
    return (sum(passes) - max(passes)) / (micro_batches * layout.virtual_stages)


def likely_time(
    profile: Measurements,
    peaks: Peaks,
    efficiencies: Efficiencies = USUAL,
    phase: str | None = None,
    is_server: bool = False,
) -> Estimate:
    """Where the profile is of several ranks or devices, they share its work evenly."""
    layout, micro_batches = profile.layout or Layout(), (profile.asked or Setup()).accumulation
    stages = [one.work for one in profile.stages] or [tuple(w for r in profile for w in r.work)]
    estimators = [Estimator.of(profile, peaks, efficiencies, is_server) for _ in stages]
    passes = [
        estimator.add([w for w in work if phase in (None, w.phase)], window(layout, micro_batches))
        for estimator, work in zip(estimators, stages, strict=True)
    ]
    slowest = estimators[passes.index(max(passes))]
    parts, by_kind = slowest.parts, slowest.by_kind
    if profile.stages:
        parts[BUBBLE] = bubble(passes, layout, micro_batches)
    total = sum(parts.values())
    borrowed = {
        kind: source
        for kind, source in slowest.curves.borrowed.items()
        if by_kind[kind] > _NOTABLE * total
    }
    unmeasured = sum(by_kind[kind] for kind in borrowed) if peaks.curves else total
    shares = (min(part / total, 1) if total else 0 for part in (unmeasured, slowest.waiting))
    low, high = errors.factors(profile, *shares)
    least = min(roofline.least_seconds(profile, peaks, phase), total)
    sharers = len(roofline.device_names(profile))
    return Estimate(
        seconds=total / sharers,
        low=max(low * total, least) / sharers,
        high=high * total / sharers,
        parts={part: seconds / sharers for part, seconds in parts.items()},
        borrowed=borrowed,
    )


@dataclass
class Estimator:
    """Gives work its seconds on a device, and keeps count of where they went."""

    operators: Mapping[str, Operator]
    peaks: Peaks
    given: Efficiencies
    trains: bool  # for minutes on end, at lower clocks
    is_server: bool = False
    ranks: int = 2  # in a collective that does not say, as none in a file of version 1 does

    def __post_init__(self) -> None:
        self.curves = self.peaks.curves or ROUND
        self._launch = self.curves.launch if self.given.launch is None else self.given.launch
        self._sustained = self.curves.sustained if self.trains else 1.0
        self.parts = dict.fromkeys(PARTS, 0.0)
        self.by_kind: defaultdict[str, float] = defaultdict(float)
        self.waiting = 0.0  # the seconds of the passes whose pace the host sets

    @staticmethod
    def of(
        profile: Measurements, peaks: Peaks, given: Efficiencies, is_server: bool = False
    ) -> "Estimator":
        ranks = profile.layout.gpus if profile.layout else max(len(profile.ranks), 2)
        return Estimator(profile.operators, peaks, given, errors.trains(profile), is_server, ranks)

    def add(self, work: Sequence[Work], window: float) -> float:
        """A whole step. Returns the seconds of its forward and backward passes."""
        forward, backward, _ = (
            self._add_stretch((one for one in work if one.phase in stretch), window)
            for stretch in STRETCHES
        )
        return forward + backward

    def _add_stretch(self, work: Iterable[Work], window: float) -> float:
        before = self.by_kind.copy()
        costs = self.costs(work)
        busy, seconds = costs.computing, costs.elapsed(self.given.overlap, window)
        self.parts[_LAUNCHES] += busy - costs.kernels
        self.parts[_COMMUNICATION] += seconds - busy
        if busy > costs.kernels:  # so no kernel's curve sets the pace
            self.waiting += costs.host
            self.by_kind.update({kind: before[kind] for kind in curves.KERNELS})
        return seconds

    def costs(self, chosen: Iterable[Work]) -> Costs:
        kernels = host = blocking = background = 0.0
        for work in chosen:
            if (kind := self.operators[work.op].kind) != COLLECTIVE:
                for load in loads_of(work, kind, self.peaks):
                    kernels += self._add_kernels(load)
                    host += load.launches * self._launch
                if work.syncs:  # the host and the GPU both wait, so nothing hides it
                    self.parts[_LAUNCHES] += (stall := stall_seconds(work, self._launch))
                    kernels, host = kernels + stall, host + stall
            elif _is_in_background(work):
                background += self._collective_seconds(work)
            else:
                blocking += self._collective_seconds(work)
                if self.trains and work.axis == TP:
                    host += work.calls * _TENSOR_PARALLEL_LAUNCHES * self._launch
        return Costs(kernels, host, blocking, background)

    def _ways(self, load: Load) -> tuple[Load, ...]:
        """Of a server's kernels for FP8 weights, one reads them as a 16-bit matmul would."""
        rates = self.peaks.rates
        if not (self.is_server and load.kind == curves.FP8_MATMUL and {"fp8", "fp16"} <= {*rates}):
            return (load,)
        arithmetic = load.arithmetic * rates["fp8"] / rates["fp16"]
        return load, load._replace(kind=curves.MATMUL, arithmetic=arithmetic)

    def _kernel_seconds(self, load: Load) -> tuple[float, float]:
        """In all, and in the fixed costs alone."""
        curve = self.given.over_kernel(load.kind, self.curves.kernels[load.kind])
        is_measured = not (self.given.compute(load.kind) or self.curves is ROUND)
        slowing = load.slowing / self._sustained if is_measured else 1
        busy = curve.busy_seconds(load.arithmetic * slowing, load.traffic)
        busy = max(busy, load.arithmetic)  # a curve fitted to small kernels may pass the peak rate
        return busy + load.launches * curve.fixed, load.launches * curve.fixed

    def _add_kernels(self, load: Load) -> float:
        (seconds, fixed), kind = min(
            (self._kernel_seconds(way), way.kind) for way in self._ways(load)
        )
        self.parts[_PART_OF.get(kind, _MATMULS)] += seconds - fixed
        self.parts[_LAUNCHES] += fixed
        self.by_kind[kind] += seconds
        return seconds

    def _collective_seconds(self, work: Work) -> float:
        size = work.group_size or self.ranks
        if size == 1 or (work.op, work.axis) == (RECEIVE, PP):  # its time is the sender's
            return 0.0
        on_a_host = max(self.peaks.host_size // max(work.group_stride, 1), 1)
        is_crowded = not (self.given.link or self.curves.links == ROUND.links)
        kind, hops, sending = routes.route(
            work.op, work.bytes, size, on_a_host, self.peaks, is_crowded
        )
        if self.is_server and (kind, work.op) == (curves.NVLINK, ALL_REDUCE):
            kind = curves.SERVER_NVLINK if curves.SERVER_NVLINK in self.curves.links else kind
        link = self.given.over_link(self.curves.links[kind])
        seconds = link.seconds(work.calls, work.calls * hops, sending)
        self.by_kind[kind] += seconds
        return seconds


def _is_in_background(work: Work) -> bool:
    """FSDP fetches the next layer, and it and DDP reduce the last, while this one runs."""
    if blocks_compute(work.axis) or work.phase == OPTIMIZER:
        return False
    is_sharding = work.op in (ALL_GATHER, REDUCE_SCATTER)
    return is_sharding or (work.op == ALL_REDUCE and work.phase == BACKWARD)
