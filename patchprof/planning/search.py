"""The set-ups that a training plan tries, each at its best batch."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeVar

from torch.nn import Module

from ..hardware.routes import UnknownLinksError
from ..results.layout import CP, EP, PP, SHARDINGS, TP, Layout
from ..results.spelling import spelled
from ..sizing.checkpointing import SELECTIVE
from ..sizing.errors import ImpossibleError
from ..sizing.request import FSDP, MASTER, Request
from . import basis
from .cluster import Cluster
from .outlines import Outlines
from .peaks import Peak
from .request import PlanOptions
from .result import Omissions
from .sampler import Sampler
from .step import Clock, Step, Time

_WIDEST_TP = 8  # wider groups leave each GPU too little of a layer
_DEEPEST_PP = 32
_SHORTEST_SHARE = 4096  # tokens of a sequence on a context-parallel rank, if samples are many
_DDP_BYTES = 12  # for each weight in mixed precision: itself, its gradient and its bucket
_GROUP_HOSTS = 1, 8  # the sizes of FSDP's groups to try
_ROUNDS = 4  # of micro-batches through a pipeline, where nothing says how many there are
_LARGEST_BATCH = 2**20
WORTH_IT = 1.02  # the speed for which a less usual choice is made
NEARLY = 0.85  # of the best speed, for a set-up that may be wanted for its room
_OPTIMISM = 1.05  # what less checkpointing may gain beyond the recomputation itself
_Choice = TypeVar("_Choice")
Kind = tuple[frozenset[str], str | None]


def kind_of(layout: Layout) -> Kind:
    """Its axes, and its sharding."""
    return frozenset(layout.splits), layout.shard


def is_megatrons(request: Request) -> bool:
    return request.precision == MASTER and bool(request.layout.splits)


class Saving(NamedTuple):
    """The options that trade time for memory in any layout."""

    checkpointing: bool | str
    chunked_loss: bool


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
    given: PlanOptions  # a choice that it makes is the only one to try
    is_frugal: bool = False  # try only the choices that save the most memory

    def __post_init__(self) -> None:
        self.omissions = Omissions()
        self._sampler, self._cluster = self.clock.outlines.sampler, self.clock.cluster
        self._structure, self._seq = self._sampler.structure, self.clock.outlines.first.input.seq
        self._savings = self._ways_to_save()

    @staticmethod
    def of(
        model: str | Module, given: PlanOptions, cluster: Cluster, is_frugal: bool = False
    ) -> "Search":
        """A full training is in mixed precision, from weights that are not quantised."""
        precision = cluster.half if given.lora else f"{cluster.half}-mixed"
        quantize = given.quantize or (None if given.lora else "none")
        base = basis.on_one_gpu(given, precision, quantize=quantize, train=True)
        sampler = Sampler(model, replace(base, passes_only=True), given.progress)
        usual = base if basis.gpus_of(given) == 1 else replace(base, gpus=2, shard="fsdp")
        return Search(Clock(Outlines(sampler, usual), cluster), base, given, is_frugal)

    @cached_property
    def _fsdp_refusal(self) -> ImpossibleError | None:
        try:
            self._structure.check_fsdp()
        except ImpossibleError as error:
            return error
        return None

    def candidates(self, gpus: int) -> Iterator[list[Candidate]]:
        """Those of each layout that has any, simplest first."""
        records: defaultdict[Kind | None, float] = defaultdict(float)  # None is for every kind
        for layout in self._layouts(gpus):
            for shard, group in self._shardings(layout):
                try:
                    request = self._request(layout, shard, group)
                    kind = kind_of(request.layout)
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
        *others, frugal = self._savings
        if is_megatrons(request):  # which has no checkpointing like torchtitan's selective one
            others = [saving for saving in others if saving.checkpointing != SELECTIVE]
        if not (last := self._best(replace(request, **frugal._asdict()))):
            return []
        least = sum(last.time) - last.time.recomputation if last.time else math.inf
        if not last.time or _OPTIMISM * last.samples / least < rate_to_beat:
            return [last]
        found = (self._best(replace(request, **saving._asdict())) for saving in others)
        return [*filter(None, found), last]

    @property
    def _may_use_master(self) -> bool:
        """ZeRO-1 is run with a master copy, unless the precision was chosen."""
        return self.base.precision == "bf16-mixed" and not self.given.precision

    def _request(self, layout: Layout, shard: str | None, group: int | None) -> Request:
        is_master = shard == "zero1" and self._may_use_master
        return replace(
            self.base,
            **{axis: layout.sizes[axis] for axis in (TP, CP, PP, EP)},  # type: ignore[arg-type]
            gpus=layout.gpus,
            sequence_parallel=layout.tp > 1,
            virtual_stages=layout.virtual_stages,
            accumulation=layout.pp,  # any number that it takes; `_batches` has those to try
            shard=shard,
            shard_group=group,
            precision=MASTER if is_master else self.base.precision,
        )

    def _ways_to_save(self) -> list[Saving]:
        """Simplest first."""
        outlines, given = self.clock.outlines, self.given

        def check(saving: Saving) -> object:
            return outlines.pieces(replace(outlines.usual, **saving._asdict()))

        style = replace(self.base, checkpointing=given.checkpointing).checkpointing or False
        styles = self._allowed(
            "checkpointing",
            None if given.checkpointing is None else [style],
            (False, SELECTIVE, True),
            lambda one: check(Saving(one, False)),
        )
        chunks = self._allowed(
            "loss",
            None if given.chunked_loss is None else [given.chunked_loss],
            (False, True) if self._structure.head and self._seq else (False,),
            lambda one: check(Saving(styles[-1], one)),
        )
        ways = [Saving(*way) for way in product(styles, chunks)]
        return ways[-1:] if self.is_frugal else ways

    def _allowed(
        self,
        axis: str,
        chosen: list[_Choice] | None,
        usual: Iterable[_Choice],
        check: Callable[[_Choice], object],
    ) -> list[_Choice]:
        """What the model refuses is noted, unless the user chose it, when it is an error."""
        allowed = []
        for value in chosen or usual:
            try:
                check(value)
                allowed.append(value)
            except ImpossibleError as error:
                if chosen:
                    raise
                self.omissions.add(axis, error)
        return allowed

    def _sizes(self, axis: str, usual: Iterable[int], check: Callable[[int], object]) -> list[int]:
        chosen = getattr(self.given, axis)
        return self._allowed(axis, chosen and [chosen], usual, lambda n: n == 1 or check(n))

    def _layouts(self, gpus: int) -> Iterator[Layout]:
        structure, given = self._structure, self.given
        divisors, blocks = [n for n in range(1, gpus + 1) if not gpus % n], len(structure.blocks)
        widest, experts = (
            min(self._cluster.peaks.host_size, _WIDEST_TP),
            min(structure.experts.values(), default=1),
        )
        is_batch_small = (given.global_batch or gpus) < gpus
        shares = (self._seq or 0) // _SHORTEST_SHARE * (4 if is_batch_small else 1)
        for tp, cp, pp, ep in product(
            self._sizes(
                TP, (n for n in divisors if n <= widest), structure.check_sequence_parallel
            ),
            self._sizes(CP, (n for n in divisors if n <= max(shares, 1)), self._check_context),
            self._sizes(
                PP,
                (n for n in divisors if n <= min(max(blocks, 2), _DEEPEST_PP)),
                lambda _: structure.require_blocks("a pipeline"),
            ),
            self._sizes(
                EP, (n for n in divisors if not experts % n), structure.check_expert_parallel
            ),
        ):
            if gpus % (tp * cp * pp) or gpus // pp % ep:
                continue
            if (self._seq or tp * cp) % (tp * cp):
                cause = f"a sequence of {self._seq:,} cannot be split evenly over {tp * cp} GPUs"
                self.omissions.add("seq", ImpossibleError(cause))
                continue
            interleaves = pp > 1 and 2 * pp <= blocks
            for runs in (
                [given.virtual_stages] if given.virtual_stages else (1, 2)[: 1 + interleaves]
            ):
                if runs == 1 or pp > 1:
                    yield Layout(
                        tp=tp, cp=cp, pp=pp, ep=ep, dp=gpus // (tp * cp * pp), virtual_stages=runs
                    )

    def _check_context(self, ranks: int) -> None:
        operators = self.clock.outlines.first.operators.values()
        if not any(operator.kind == "attention" for operator in operators):
            raise ImpossibleError(f"the model has no fused attention, so {spelled('cp')} must be 1")

    def _shardings(self, layout: Layout) -> list[tuple[str | None, int | None]]:
        """Each with the size of FSDP's groups. Only FSDP is usual beside another axis."""
        chosen = (
            replace(self.base, gpus=2, shard=self.given.shard).shard if self.given.shard else None
        )
        if group := self.given.shard_group:
            return [(chosen or "fsdp", group)]
        if layout.copies == 1:
            return [(chosen or "fsdp" if layout.splits else None, None)]
        usual = ["zero1" if self.base.precision == MASTER else "fsdp"]
        if layout.pp > 1 and self._may_use_master:  # Megatron's pipelines take less memory
            usual.append("zero1")
        if not (layout.splits or self.is_frugal):
            least = _DDP_BYTES * self._sampler.params * bool(self.base.mixed and not self.base.lora)
            usual = list(
                SHARDINGS[not self._cluster.holds(least) :]
            )  # DDP takes sizings of its own
        found: list[tuple[str | None, int | None]] = [
            (one, None) for one in ([chosen] if chosen else usual)
        ]
        if ("fsdp", None) in found and layout.pp == 1 and not self.is_frugal:
            ranks = (hosts * self._cluster.peaks.host_size for hosts in _GROUP_HOSTS)
            groups = (n // layout.tp for n in ranks if not n % layout.ep)
            found += [
                ("fsdp", n) for n in groups if 1 < n < layout.copies and not layout.copies % n
            ]
        return found

    def _best(self, request: Request) -> Candidate | None:
        """A pipeline may be quicker with smaller micro-batches, since it then has more of them."""
        step = Step(request, self.clock)
        if not (batches := self._batches(step.layout)):
            return None

        def peak(batch: int) -> Peak:
            return step.peak(batch, self._micro_batches(batch, step.layout))

        def candidate(batch: int, fits: bool) -> Candidate:
            count = self._micro_batches(batch, step.layout)
            return Candidate(
                step, batch, count, peak(batch), step.time(batch, count) if fits else None
            )

        fitting = _leading(batches, lambda batch: self._cluster.holds(peak(batch).bytes))
        if not fitting:
            return candidate(batches[0], fits=False)
        if request.layout.pp == 1:
            return candidate(batches[fitting - 1], fits=True)
        best = candidate(batches[0], fits=True)
        for batch in batches[1:fitting]:
            if (larger := candidate(batch, fits=True)).rate < WORTH_IT * best.rate:
                break
            best = larger
        return best

    def _batches(self, layout: Layout) -> range | list[int]:
        """The micro-batches' sizes that keep to what was given, smallest first."""
        given = self.given
        if not given.global_batch:
            doublings = [2**n for n in range(_LARGEST_BATCH.bit_length())]
            sizes = (
                [given.batch]
                if given.batch
                else doublings
                if layout.pp > 1
                else range(1, _LARGEST_BATCH + 1)
            )
            is_in_rounds = not (given.accumulation or 0) % layout.pp
            return sizes if layout.virtual_stages == 1 or is_in_rounds else []
        each, left = divmod(given.global_batch, layout.dp)
        return [
            batch
            for batch in ([] if left else divisors_of(each))
            if given.batch in (None, batch) and given.accumulation in (None, each // batch)
            if layout.virtual_stages == 1 or not each // batch % layout.pp
        ]

    def _micro_batches(self, batch: int, layout: Layout) -> int:
        if self.given.global_batch:
            return self.given.global_batch // (batch * layout.dp)
        return self.given.accumulation or (_ROUNDS * layout.pp if layout.pp > 1 else 1)


def divisors_of(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if not number % n]
    return sorted({*small, *(number // n for n in small)})


def _leading(batches: range | list[int], fits: Callable[[int], bool]) -> int:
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
