"""Trying a training plan's set-ups, each at its best batch."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple

from torch.nn import Module

from ..hardware.routes import UnknownLinksError
from ..results.layout import Layout
from ..sizing.checkpointing import SELECTIVE
from ..sizing.errors import ImpossibleError
from ..sizing.request import DDP, FP8, FSDP, MASTER, Request
from . import basis
from .choices import Choices, Saving
from .cluster import Cluster
from .outlines import Outlines
from .peaks import Peak
from .request import PlanOptions
from .sampler import Sampler
from .step import Clock, Step, Time

WORTH_IT = 1.02  # the speed for which a less usual choice is made
NEARLY = 0.85  # of the best speed, for a set-up that may be wanted for its room
_OPTIMISM = 1.05  # what less checkpointing may gain beyond the recomputation itself
Kind = tuple[frozenset[str], str | None]


def kind_of(layout: Layout) -> Kind:
    """Its axes, and its sharding."""
    return frozenset(layout.splits), layout.shard


def is_megatrons(request: Request) -> bool:
    return request.precision == MASTER and bool(request.layout.splits)


class Candidate(NamedTuple):
    step: Step
    batch: int
    micro_batches: int
    peak: Peak
    time: Time | None  # None if it does not fit

    @property
    def samples(self) -> int:
        return self.batch * self.micro_batches * self.step.layout.dp

    @property
    def rate(self) -> float:
        """Samples a second."""
        return self.samples / sum(self.time) if self.time else 0.0


@dataclass
class Search:
    clock: Clock
    base: Request  # with no layout
    given: PlanOptions
    is_frugal: bool = False  # try only the choices that save the most memory

    def __post_init__(self) -> None:
        clock = self.clock
        self._choices = Choices(
            clock.outlines, clock.cluster, self.base, self.given, self.is_frugal
        )
        self.omissions = self._choices.omissions

    @staticmethod
    def of(
        model: str | Module, given: PlanOptions, cluster: Cluster, is_frugal: bool = False
    ) -> "Search":
        """A full training is in mixed precision, from weights that are not quantised."""
        precision = cluster.half if given.lora else f"{cluster.half}-mixed"
        quantize = given.quantize or (None if given.lora else "none")
        base = basis.on_one_gpu(given, precision, quantize=quantize, train=True)
        if base.precision == FP8 and cluster.peaks.rates and "fp8" not in cluster.peaks.rates:
            raise ValueError(f"no FP8 rate is known for the {cluster.name}; plan for 16 bits")
        sampler = Sampler(model, replace(base, passes_only=True), given.progress)
        usual = base if basis.gpus_of(given) == 1 else replace(base, gpus=2, shard="fsdp")
        return Search(Clock(Outlines(sampler, usual), cluster), base, given, is_frugal)

    @cached_property
    def _fsdp_refusal(self) -> ImpossibleError | None:
        try:
            self.clock.outlines.sampler.structure.check_fsdp()
        except ImpossibleError as error:
            return error
        return None

    def candidates(self, gpus: int) -> Iterator[list[Candidate]]:
        """Those of each layout that has any, simplest first."""
        records: defaultdict[Kind | None, float] = defaultdict(float)  # None is for every kind
        for request in self._choices.requests(gpus):
            kind = kind_of(request.layout)
            try:
                found = self._of_layout(request, min(records[kind], NEARLY * records[None]))
            except (ImpossibleError, UnknownLinksError) as error:
                self.omissions.add(type(error).__name__, error)
                continue
            for one, key in product(found, (kind, None)):
                records[key] = max(records[key], one.rate)
            if found:
                yield found

    def _of_layout(self, request: Request, rate_to_beat: float) -> list[Candidate]:
        """The way that saves the most memory shows whether the others can fit, and can matter."""
        if request.engine == FSDP and self._fsdp_refusal:
            raise self._fsdp_refusal
        *others, frugal = self._savings(request)
        if not (last := self._best(replace(request, **frugal._asdict()))):
            return []
        least = sum(last.time) - last.time.recomputation if last.time else math.inf
        if not last.time or _OPTIMISM * last.samples / least < rate_to_beat:
            return [last]
        found = (self._best(replace(request, **saving._asdict())) for saving in others)
        return [*filter(None, found), last]

    def _savings(self, request: Request) -> list[Saving]:
        savings = self._choices.savings
        # Autocast would take sizings of its own, and sharding is then the cheaper way to save.
        if request.engine == DDP and request.mixed and not self.given.shard:
            return savings[:1]
        if is_megatrons(request):  # which has no checkpointing like torchtitan's selective one
            return [one for one in savings if one.checkpointing != SELECTIVE] or savings
        return savings

    def _best(self, request: Request) -> Candidate | None:
        """A pipeline may be quicker with smaller micro-batches, since it then has more of them."""
        choices, layout = self._choices, request.layout
        if not (batches := choices.batches(layout)):
            return None
        step = Step(request, self.clock)
        peak = cache(lambda batch: step.peak(batch, choices.micro_batches(batch, layout)))

        def candidate(batch: int, fits: bool = True) -> Candidate:
            count = choices.micro_batches(batch, layout)
            time = step.time(batch, count) if fits else None
            return Candidate(step, batch, count, peak(batch), time)

        fitting = _leading(batches, lambda batch: self.clock.cluster.holds(peak(batch).bytes))
        if not fitting:
            return candidate(batches[0], fits=False)
        if layout.pp == 1:
            return candidate(batches[fitting - 1])
        best = candidate(batches[0])
        for batch in batches[1:fitting]:
            if (larger := candidate(batch)).rate < WORTH_IT * best.rate:
                break
            best = larger
        return best


def _leading(batches: Sequence[int], fits: Callable[[int], bool]) -> int:
    """How many of the first ones fit. Most often few do, so the bound doubles from the start."""
    bound = 1
    while bound <= len(batches) and fits(batches[bound - 1]):
        bound *= 2
    low, high = bound // 2, min(bound - 1, len(batches))
    return bisect_left(batches, True, low, high, key=lambda batch: not fits(batch))


def preferred(alike: list[Candidate]) -> Candidate:
    """Of one layout's, the first that is about as quick as any. They come simplest first."""
    quickest = max(one.rate for one in alike)
    if not quickest:
        return min(alike, key=lambda one: one.peak.bytes)
    return next(one for one in alike if WORTH_IT * one.rate >= quickest)
