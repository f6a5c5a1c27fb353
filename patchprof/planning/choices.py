"""The values that a training plan tries for each choice. One that was given is the only one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, TypeVar

from ..results.layout import CP, EP, PP, SHARDINGS, TP, Layout
from ..results.spelling import spelled
from ..sizing.checkpointing import SELECTIVE
from ..sizing.errors import ImpossibleError
from ..sizing.request import MASTER, Request
from .cluster import Cluster
from .outlines import Outlines
from .request import PlanOptions
from .result import Omissions

_WIDEST_TP = 8  # wider groups leave each GPU too little of a layer
_DEEPEST_PP = 32
_SHORTEST_SHARE = 4096  # tokens of a sequence on a context-parallel rank, if samples are many
_DDP_BYTES = 12  # for each weight in mixed precision: itself, its gradient and its bucket
_GROUP_HOSTS = 1, 8  # the sizes of FSDP's groups
_ROUNDS = 4  # of micro-batches through a pipeline, where nothing says how many there are
_LARGEST_BATCH = 2**20
_Value = TypeVar("_Value")


class Saving(NamedTuple):
    """The options that trade time for memory in any layout."""

    checkpointing: bool | str
    chunked_loss: bool


@dataclass
class Choices:
    outlines: Outlines
    cluster: Cluster
    base: Request  # with no layout
    given: PlanOptions
    is_frugal: bool  # only those that save the most memory

    def __post_init__(self) -> None:
        self.omissions = Omissions()
        self._structure, self._seq = self.outlines.sampler.structure, self.outlines.first.input.seq
        self._shard = self.given.shard and replace(self.base, gpus=2, shard=self.given.shard).shard
        # ZeRO-1 is run with a master copy, unless the precision was chosen.
        self._may_use_master = self.base.precision == "bf16-mixed" and not self.given.precision
        self.savings = self._savings()

    def _allowed(
        self,
        what: str,
        given: _Value | None,
        usual: Iterable[_Value],
        check: Callable[[_Value], object],
    ) -> list[_Value]:
        """A refusal is an error for a value that was given, and is otherwise noted."""
        if given is not None:
            check(given)
            return [given]
        allowed = []
        for value in usual:
            try:
                check(value)
                allowed.append(value)
            except ImpossibleError as error:
                self.omissions.add(what, error)
        return allowed

    def _savings(self) -> list[Saving]:
        """Simplest first."""
        outlines, given = self.outlines, self.given

        def check(saving: Saving, name: str) -> None:
            try:
                outlines.pieces(replace(outlines.usual, **saving._asdict()))
            except ImpossibleError as error:
                raise ImpossibleError(f"with {name}, {error}") from error

        styles = self._allowed(
            "checkpointing",
            None
            if given.checkpointing is None
            else replace(self.base, checkpointing=given.checkpointing).checkpointing,
            (False, SELECTIVE, True),
            lambda one: check(Saving(one, False), spelled("checkpointing", one)),
        )
        chunks = self._allowed(
            "loss",
            given.chunked_loss,
            (False, True) if self._structure.head and self._seq else (False,),
            lambda one: check(Saving(styles[-1], one), "a chunked loss"),
        )
        ways = [Saving(*way) for way in product(styles, chunks)]
        return ways[-1:] if self.is_frugal else ways

    def requests(self, gpus: int) -> Iterator[Request]:
        """Each layout with each of its shardings."""
        for layout in self._layouts(gpus):
            for shard, group in self._shardings(layout):
                is_master = shard == "zero1" and self._may_use_master
                try:
                    yield replace(
                        self.base,
                        gpus=gpus,
                        tp=layout.tp,
                        cp=layout.cp,
                        pp=layout.pp,
                        ep=layout.ep,
                        sequence_parallel=layout.tp > 1,
                        virtual_stages=layout.virtual_stages,
                        accumulation=layout.pp,  # any that it takes; `batches` has those to try
                        shard=shard,
                        shard_group=group,
                        precision=MASTER if is_master else self.base.precision,
                    )
                except ImpossibleError as error:
                    self.omissions.add("layout", error)

    def _layouts(self, gpus: int) -> Iterator[Layout]:
        structure, given, divisors = self._structure, self.given, divisors_of(gpus)
        widest = min(self.cluster.peaks.host_size, _WIDEST_TP)
        deepest = min(max(len(structure.blocks), 2), _DEEPEST_PP)
        experts = min(structure.experts.values(), default=1)
        is_batch_small = (given.global_batch or gpus) < gpus
        shares = (self._seq or 0) // _SHORTEST_SHARE * (4 if is_batch_small else 1)
        axes: dict[str, tuple[Iterable[int], Callable[[int], object]]] = {
            TP: ((n for n in divisors if n <= widest), structure.check_sequence_parallel),
            CP: ((n for n in divisors if n <= max(shares, 1)), self._check_context),
            PP: (
                (n for n in divisors if n <= deepest),
                lambda _: structure.require_blocks("a pipeline"),
            ),
            EP: ((n for n in divisors if not experts % n), structure.check_expert_parallel),
        }
        for tp, cp, pp, ep in product(*(self._sizes(axis, *how) for axis, how in axes.items())):
            if not (gpus % (tp * cp * pp) or gpus // pp % ep):
                layout = Layout(tp=tp, cp=cp, pp=pp, ep=ep, dp=gpus // (tp * cp * pp))
                yield from (layout._replace(virtual_stages=n) for n in self._interleavings(layout))

    def _sizes(self, axis: str, usual: Iterable[int], check: Callable[[int], object]) -> list[int]:
        """Of an axis that can be used, the sizes that cannot are not worth a note."""
        allowed = self._allowed(
            axis, getattr(self.given, axis), usual, lambda n: n == 1 or check(n)
        )
        if max(allowed) > 1:
            self.omissions.causes.pop(axis, None)
        return allowed

    def _check_context(self, ranks: int) -> None:
        if not any(one.kind == "attention" for one in self.outlines.first.operators.values()):
            raise ImpossibleError(f"the model has no fused attention, so {spelled('cp')} must be 1")

    def _interleavings(self, layout: Layout) -> Iterable[int]:
        """Many virtual stages pay only where there are few micro-batches."""
        if runs := self.given.virtual_stages:
            return [runs] if runs == 1 or layout.pp > 1 else []
        are_few = 0 < (self.given.global_batch or 0) < _ROUNDS * layout.pp * layout.dp
        usual = (1, 2, 4) if are_few else (1, 2)
        return (n for n in usual if n == 1 or n < n * layout.pp <= len(self._structure.blocks))

    def _shardings(self, layout: Layout) -> list[tuple[str | None, int | None]]:
        """Each with the size of FSDP's groups."""
        given = self.given
        if given.shard_group:
            return [(self._shard or "fsdp", given.shard_group)]
        if layout.copies == 1:
            is_forced = layout.gpus == (given.tp or 1) * (given.pp or 1)
            usual = "zero1" if self.base.precision == MASTER else "fsdp"
            shard = (self._shard or usual) if layout.splits else None
            return [(shard, None)] if is_forced or not self._shard else []
        shards = [self._shard] if self._shard else self._usual_shardings(layout)
        groups = self._groups(layout) if "fsdp" in shards else []
        return [*((shard, None) for shard in shards), *(("fsdp", size) for size in groups)]

    def _usual_shardings(self, layout: Layout) -> Sequence[str]:
        if not (layout.splits or self.is_frugal):
            is_cast = self.base.mixed and not self.base.lora
            is_too_large = is_cast and not self.cluster.holds(
                _DDP_BYTES * self.outlines.sampler.params
            )
            return SHARDINGS[1:] if is_too_large else SHARDINGS  # DDP takes sizings of its own
        if layout.pp > 1 and self._may_use_master:  # Megatron's pipelines take less memory
            return "fsdp", "zero1"
        return ["zero1" if self.base.precision == MASTER else "fsdp"]

    def _groups(self, layout: Layout) -> list[int]:
        if layout.pp > 1 or self.is_frugal:
            return []
        ranks = (hosts * self.cluster.peaks.host_size for hosts in _GROUP_HOSTS)
        sizes = (n // layout.tp for n in ranks if not n % layout.ep)
        return [n for n in sizes if 1 < n < layout.copies and not layout.copies % n]

    def batches(self, layout: Layout) -> Sequence[int]:
        """The sizes of a micro-batch, smallest first."""
        given = self.given
        if not given.global_batch:
            if not self._suits(self.micro_batches(1, layout), layout):
                return []
            doublings = [2**n for n in range(_LARGEST_BATCH.bit_length())]
            usual = doublings if layout.pp > 1 else range(1, _LARGEST_BATCH + 1)
            return [given.batch] if given.batch else usual
        each, left = divmod(given.global_batch, layout.dp)
        return [
            batch
            for batch in ([] if left else divisors_of(each))
            if given.batch in (None, batch) and given.accumulation in (None, each // batch)
            if self._suits(each // batch, layout)
        ]

    def _suits(self, micro_batches: int, layout: Layout) -> bool:
        """torch's 1F1B needs a micro-batch for each stage, and interleaving needs whole rounds."""
        if layout.virtual_stages > 1:
            return not micro_batches % layout.pp
        return micro_batches >= layout.pp

    def micro_batches(self, batch: int, layout: Layout) -> int:
        if self.given.global_batch:
            return self.given.global_batch // (batch * layout.dp)
        return self.given.accumulation or (_ROUNDS * layout.pp if layout.pp > 1 else 1)


def divisors_of(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if not number % n]
    return sorted({*small, *(number // n for n in small)})
