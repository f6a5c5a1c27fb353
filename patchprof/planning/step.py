"""One way to train a model: its peak and its time at any batch, by arithmetic."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..api.result import Profile
from ..hardware import devices, estimate
from ..hardware.estimate import STRETCHES, Costs, Estimator
from ..results.layout import Layout, Stage
from ..results.records import BACKWARD, FORWARD, Work
from ..results.setup import Setup
from ..sizing import pipeline
from ..sizing.parts import scaled
from ..sizing.request import Request
from . import transfers
from .cluster import Cluster
from .holdings import Engine
from .outlines import Outlines
from .peaks import Peak, Peaks, Rank, ranks_of
from .pieces import EXPERTS, Piece
from .sampler import EVERY_EXPERT

_PHASES = [phase for stretch in STRETCHES for phase in stretch]
Key = tuple[object, ...]  # all that some work depends on
ByPhase = list[Costs]  # in the order of `_PHASES`


class Time(NamedTuple):
    """The seconds of an update, by cause."""

    compute: float
    recomputation: float
    communication: float  # that compute does not hide
    bubble: float


class Clock:
    """Times work on a cluster. Most set-ups share most of theirs, which is timed once."""

    def __init__(self, outlines: Outlines, cluster: Cluster) -> None:
        self.outlines, self.cluster = outlines, cluster
        outlines.operators |= transfers.OPERATORS | outlines.operators
        peaks = devices.peaks_for(outlines.first, cluster.device)
        self._estimator = Estimator(outlines.operators, peaks, cluster.efficiencies, trains=True)
        self._known: dict[Key, ByPhase] = {}

    def costs(self, work: Iterable[Work], key: Key) -> ByPhase:
        """With a `key` that it has met, `work` is not read."""
        if (found := self._known.get(key)) is None:
            chosen, costs = [one for one in work if one.calls], self._estimator.costs
            found = self._known[key] = [costs(w for w in chosen if w.phase == p) for p in _PHASES]
        return found


class Step:
    def __init__(self, request: Request, clock: Clock) -> None:
        self.request, self._clock = request, clock
        self._engine = Engine(request, clock.outlines.update)
        self.layout: Layout = self._engine.layout
        self.pieces = clock.outlines.pieces(request)
        self._ranks = ranks_of(self.pieces, self._engine)
        self._held = {piece: self._engine.holdings(piece.weights) for piece in set(self.pieces)}
        self._peaks = Peaks(self._ranks, self._engine, self._held)
        self._hidden = max((p.output_bytes for p in self._held if p.is_block), default=0)
        for held in self._ranks[0].holdings:
            clock.outlines.operators |= held.update.operators

    def peak(self, batch: int, micro_batches: int) -> Peak:
        return self._peaks.highest(batch, micro_batches)

    def time(self, batch: int, micro_batches: int) -> Time:
        clock, layout = self._clock, self.layout
        by_piece = {
            piece: _sum((clock.costs(work, key), 1) for key, work in self._work(piece, batch))
            for piece in self._held
        }
        stages = []
        for rank in self._ranks:
            weights = tuple(held[:-1] for held in rank.holdings)
            key = weights, layout, self._engine.name, rank.index, batch, micro_batches
            once = clock.costs(self._once(rank, batch, micro_batches), key)
            each = ((by_piece[piece], n * micro_batches) for piece, n in rank.runs)
            stages += [self._elapsed(_sum([(once, 1), *each]), micro_batches)] * rank.alike
        passes = [seconds for seconds, _ in stages]
        slowest = stages[passes.index(max(passes))][1]
        return slowest._replace(bubble=estimate.bubble(passes, layout, micro_batches))

    def _elapsed(self, costs: ByPhase, micro_batches: int) -> tuple[float, Time]:
        """A stage's seconds in its passes, and in all."""
        forward, redone, backward, update = costs
        stretches = forward, _sum([([redone], 1), ([backward], 1)])[0], update
        overlap, window = (
            self._clock.cluster.efficiencies.overlap,
            estimate.window(self.layout, micro_batches),
        )
        seconds = [one.elapsed(overlap, window) for one in stretches]
        busy = sum(one.computing for one in stretches)
        again = stretches[1].computing - backward.computing
        return sum(seconds[:2]), Time(busy - again, again, sum(seconds) - busy, 0.0)

    def _work(self, piece: Piece, batch: int) -> Iterator[tuple[Key, Iterable[Work]]]:
        """A piece's in one micro-batch, in groups that depend on different things."""
        layout, engine, style = self.layout, self._engine, self.request.checkpointing
        samples, outlines = batch / layout.cp, self._clock.outlines
        yield (piece, samples, layout.tp), piece.work_at(layout, samples, of_experts=False)
        yield (
            (piece, samples, layout.tp, layout.ep),
            piece.work_at(layout, samples, of_experts=True),
        )
        yield (
            (piece, samples, layout.tp, layout.ep, layout.cp, style),
            transfers.of_activations(piece, layout, samples, self._hidden, style),
        )
        if layout.tp > 1 and piece is self.pieces[-1] and outlines.sampler.structure.head:
            tokens, is_chunked = (
                samples * (outlines.first.input.seq or 1),
                self.request.chunked_loss,
            )
            loss = transfers.of_the_loss(layout, tokens, bool(is_chunked))
            yield (loss,), [loss]
        for held in self._held[piece]:
            key = held[:-1], engine.name, layout.shard, piece.is_block
            yield key, transfers.of_weights(held, engine, piece.is_block)

    def _once(self, rank: Rank, batch: int, micro_batches: int) -> Iterator[Work]:
        layout = self.layout
        for held in rank.holdings:
            yield from transfers.of_an_update(held, self._engine, micro_batches)
        if layout.pp > 1:
            size = round(self._hidden * batch / (layout.cp * layout.tp))
            yield from pipeline.transfers(rank.index, layout, size, micro_batches)

    def profile(self, batch: int, micro_batches: int) -> Profile:
        """The work of an update, in the form that estimates take."""
        stages: list[Stage] = []
        for rank in self._ranks:
            each = (
                scaled(one, n * micro_batches)
                for piece, n in Counter(rank.pieces).items()
                for _, work in self._work(piece, batch)
                for one in work
            )
            work = tuple(
                one for one in (*each, *self._once(rank, batch, micro_batches)) if one.calls
            )
            stages += [Stage(sum(p.is_block for p in rank.pieces), 0, work)] * rank.alike
        outlines = self._clock.outlines
        return replace(
            outlines.first,
            modules=(outlines.first.modules[0]._replace(work=stages[0].work),),
            operators=outlines.operators,
            layout=self.layout,
            asked=(outlines.first.asked or Setup())._replace(accumulation=micro_batches),
            stages=tuple(stages) if self.layout.pp > 1 else (),
        )

    def model_work(self) -> list[Work]:
        """That of one sample on one GPU, for the MFU: no recomputation, and no unchosen expert."""
        sampler = self._clock.outlines.sampler
        chosen = sampler.chosen_share if EVERY_EXPERT in sampler.notes else 1
        return [
            scaled(work.at(1), count * (chosen if division == EXPERTS else 1))
            for piece, count in Counter(self.pieces).items()
            for division, work in piece.work
            if work.kind.phase in (FORWARD, BACKWARD)
        ]


def _sum(terms: Iterable[tuple[ByPhase, float]]) -> ByPhase:
    """Of costs, each some number of times."""
    sums: list[list[float]] = []
    for costs, times in terms:
        sums = sums or [[0.0] * len(Costs._fields) for _ in costs]
        for found, (kernels, host, blocking, background) in zip(sums, costs, strict=True):
            found[0] += times * kernels
            found[1] += times * host
            found[2] += times * blocking
            found[3] += times * background
    return [Costs(*found) for found in sums]
