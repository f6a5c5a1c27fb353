"""The memory of a training set-up, by arithmetic from its pieces. Tests hold it to `size`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from ..results.layout import Layout
from ..sizing import pipeline
from ..sizing.checkpointing import SELECTIVE
from ..sizing.request import BUFFERS, DDP, FSDP
from .growth import Growth
from .holdings import Engine, Holding
from .pieces import Division, Piece


class Peak(NamedTuple):
    """The bytes that are alive at the highest point, by use."""

    weights: float
    gradients: float
    optimizer: float
    activations: float  # with temporaries, and what the engine has in transit

    @property
    def bytes(self) -> int:
        return round(sum(self))


class Rank:
    """The pieces that one or more ranks of a pipeline hold."""

    def __init__(self, index: int, pieces: Sequence[Piece], engine: Engine) -> None:
        self.index, self.pieces, self._engine = index, pieces, engine
        self.runs = [(piece, len(list(alike))) for piece, alike in groupby(pieces)]
        self.alike = 1  # how many ranks it stands for

    @cached_property
    def holdings(self) -> list[Holding]:
        weights = (
            one._replace(
                bytes=n * one.bytes, trained=n * one.trained, trained_bytes=n * one.trained_bytes
            )
            for piece, n in self.runs
            for one in piece.weights
        )
        return self._engine.holdings(weights)


def ranks_of(pieces: Sequence[Piece], engine: Engine) -> list[Rank]:
    """Of middle ranks that hold the same, the first has the most micro-batches in flight."""
    layout = engine.layout
    places = (
        pipeline.ranks_of([p.is_block for p in pieces], layout)
        if layout.pp > 1
        else [0] * len(pieces)
    )
    held: list[list[Piece]] = [[] for _ in range(layout.pp)]
    for piece, place in zip(pieces, places, strict=True):
        held[place].append(piece)
    found: dict[tuple[int, ...], Rank] = {}
    for index, own in enumerate(held):
        if (key := tuple(map(id, own))) in found:
            found[key].alike += 1
        else:
            found[key] = Rank(index, own, engine)
    return list(found.values())


class _Sizes(NamedTuple):
    """The bytes of one piece."""

    saved: float
    early: float
    late: float


class _Transit(NamedTuple):
    """The bytes of a piece's weights in the forms that come and go."""

    gathered: float  # by FSDP
    made: float  # its gradients, until FSDP has reduced them
    reduced: float
    kept: float  # its gradients from then on


class Peaks:
    def __init__(
        self, ranks: list[Rank], engine: Engine, held: Mapping[Piece, list[Holding]]
    ) -> None:
        self._ranks, self._engine, self._layout = ranks, engine, engine.layout
        self._last = ranks[-1].pieces[-1]
        self._transits = {piece: self._transit(holdings) for piece, holdings in held.items()}

    def _transit(self, holdings: list[Holding]) -> _Transit:
        kept = sum(one.gradients for one in holdings)
        if self._engine.name != FSDP:
            return _Transit(0, 0, 0, kept)
        figures = ((one.working, one.working_gradients, one.reduced) for one in holdings)
        gathered, made, reduced = map(sum, zip((0, 0, 0), *figures, strict=True))
        return _Transit(gathered, made, reduced, kept)

    def highest(self, batch: int, micro_batches: int) -> Peak:
        samples = batch / self._layout.cp
        sizes = {piece: self._sizes(piece, samples) for piece in self._transits}
        return max((self._of(rank, sizes, samples, micro_batches) for rank in self._ranks), key=sum)

    def _sizes(self, piece: Piece, samples: float) -> _Sizes:
        layout, style = self._layout, self._engine.request.checkpointing
        saved = sum(_each_at(piece.saved, layout, samples))
        early, late = (
            max(_each_at(r, layout, samples), default=0)
            for r in (piece.early_rises, piece.late_rises)
        )
        # A region keeps the input that it gathered, and makes a whole output before it is scattered.
        rest = piece.output_bytes * samples * (1 - 1 / layout.tp) * piece.is_block
        inputs = piece.regions * rest
        if (
            style == SELECTIVE and layout.tp > 1
        ):  # which keeps a scattered sum, and every other part
            kept = piece.regions * (rest / 2 + piece.output_bytes * samples / layout.tp)
            return _Sizes(saved + kept, early + kept + rest, late + kept + inputs + rest)
        return _Sizes(saved + inputs * (not style), early + inputs + rest, late + inputs + rest)

    def _of(self, rank: Rank, sizes: Mapping[Piece, _Sizes], samples: float, count: int) -> Peak:
        engine = self._engine
        weights, gradients, state, temporary = (
            sum(getattr(one, use) for one in rank.holdings)
            for use in ("weights", "gradients", "state", "temporary")
        )
        beside = gradients * (engine.name == DDP)  # its buckets
        if engine.name != BUFFERS and not (engine.request.chunked_loss or self._layout.tp > 1):
            beside += self._last.output_bytes * samples
        waiting = sum(sizes[piece].saved * n for piece, n in rank.runs if piece is not self._last)
        beside += (pipeline.in_flight(rank.index, self._layout, count) - 1) * waiting
        are_there = engine.name == BUFFERS or count > 1
        points = [
            (gradients if are_there else min(made, gradients), rest)
            for made, rest in self._points(rank, sizes)
        ]
        made, rest = max(*points, (gradients, temporary), key=sum)
        return Peak(weights, made, state, rest + beside)

    def _points(self, rank: Rank, sizes: Mapping[Piece, _Sizes]) -> Iterable[tuple[float, float]]:
        """At each high point of the passes: the gradients made so far, and all that will go again.

        FSDP has the weights outside the blocks whole throughout. Beside the block that is running,
        it has the next one's weights and the last one's gradients in transit.
        """
        transits, stays = self._transits, self._layout.shard == "zero2"
        outside = [transits[piece] for piece in rank.pieces if not piece.is_block]
        root = _Transit(*map(sum, zip((0, 0, 0, 0), *outside, strict=True)))
        block = max((transits[p] for p, _ in rank.runs if p.is_block), default=_Transit(0, 0, 0, 0))
        is_fsdp = self._engine.name == FSDP
        later = sum(transits[p].kept * n for p, n in rank.runs if p.is_block or not is_fsdp)
        before, ahead, tail = root.gathered, block.gathered * (not stays), transits[self._last].made
        for piece, count in rank.runs:
            size, own = sizes[piece], transits[piece]
            step = size.saved + own.gathered * (stays and piece.is_block)
            kept = own.kept * (piece.is_block or not is_fsdp)
            for passed in {0, count - 1}:
                base, made = before + passed * step, later - (passed + 1) * kept
                if piece.is_block:
                    yield 0, base + size.early + 3 * own.gathered
                    running = base + tail + ahead + own.made + own.reduced
                    yield (
                        made + kept * (not is_fsdp),
                        running + own.gathered + size.late - own.made / 2,
                    )
                    yield made + kept, running
                else:
                    is_last = piece is self._last
                    yield 0, base + size.early + ahead * is_last
                    yield made, base + size.late + (ahead if is_last else tail + block.reduced)
            before, later = before + count * step, later - count * kept
        everything = sum(transits[piece].kept * n for piece, n in rank.runs)
        yield everything, root.made + root.reduced
        yield 0, 2 * root.gathered


def _each_at(
    growths: Iterable[tuple[Division, Growth]], layout: Layout, samples: float
) -> Iterable[float]:
    return (growth.at(*division.shares(layout, samples)) for division, growth in growths)
