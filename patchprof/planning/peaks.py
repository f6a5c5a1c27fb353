"""The memory of a training set-up, by arithmetic from its pieces. Tests hold it to `size`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    lingering: float  # the part of `reduced` that FSDP holds while the next block runs


_NOTHING = _Transit(0, 0, 0, 0, 0)
_Point = tuple[float, float]  # the gradients made so far, and all that will go again


class Peaks:
    def __init__(
        self, ranks: list[Rank], engine: Engine, held: Mapping[Piece, list[Holding]]
    ) -> None:
        self._ranks, self._engine, self._layout = ranks, engine, engine.layout
        self._last, self._is_fsdp = ranks[-1].pieces[-1], engine.name == FSDP
        self._transits = {piece: self._transit(holdings) for piece, holdings in held.items()}
        # FSDP takes all that is outside the blocks as one unit.
        outside = (w for piece in ranks[0].pieces if not piece.is_block for w in piece.weights)
        self._root = self._transit(engine.holdings(outside)) if self._is_fsdp else _NOTHING
        self._block = max(
            (one for p, one in self._transits.items() if p.is_block), default=_NOTHING
        )

    def _transit(self, holdings: list[Holding]) -> _Transit:
        uses = "working", "working_gradients", "reduced", "gradients"
        sums = [sum(getattr(one, use) for one in holdings) for use in uses]
        # Experts with replicas of their own are a unit that is reduced before the rest of a block.
        last = (one.reduced for one in holdings if one.replicas == holdings[0].replicas)
        found = _Transit._make([*sums, sum(last)])
        return found if self._is_fsdp else _NOTHING._replace(kept=found.kept)

    def highest(self, batch: int, micro_batches: int) -> Peak:
        samples = batch / self._layout.cp
        sizes = {piece: self._sizes(piece, samples) for piece in self._transits}
        return max((self._of(rank, sizes, samples, micro_batches) for rank in self._ranks), key=sum)

    def _sizes(self, piece: Piece, samples: float) -> _Sizes:
        layout, request = self._layout, self._engine.request
        saved = sum(_each_at(piece.saved, layout, samples))
        early, late = (
            max(_each_at(rises, layout, samples), default=0)
            for rises in (piece.early_rises, piece.late_rises)
        )
        # A region keeps the input that it gathered, and makes a whole output before scattering it.
        share = piece.output_bytes * samples * piece.is_block / layout.tp
        rest = share * (layout.tp - 1)
        inputs, kept = piece.regions * rest, 0.0
        if request.checkpointing == SELECTIVE and request.compile:  # all scatters but the last
            kept = max(piece.regions - 1, 0) * share * (layout.tp > 1)
        elif request.checkpointing == SELECTIVE:
            kept = piece.regions * (rest / 2 + share) * (layout.tp > 1)
            kept += 2 * piece.routed_bytes * samples / layout.tp * (layout.ep > 1)
        beyond = kept + inputs + rest
        return _Sizes(
            saved + (kept if request.checkpointing else inputs), early + beyond, late + beyond
        )

    def _of(self, rank: Rank, sizes: Mapping[Piece, _Sizes], samples: float, count: int) -> Peak:
        weights, gradients, state, temporary = (
            sum(getattr(one, use) for one in rank.holdings)
            for use in ("weights", "gradients", "state", "temporary")
        )
        engine, layout = self._engine, self._layout
        has_logits = engine.name != BUFFERS and not (engine.request.chunked_loss or layout.tp > 1)
        output = self._last.output_bytes * samples * has_logits  # which the usual loop keeps
        later = *self._backward(rank, sizes), (gradients, temporary)
        points = (
            *((0.0, rest) for rest in self._forward(rank, sizes)),
            *((made, rest + output) for made, rest in later),
        )
        are_there = engine.name == BUFFERS or count > 1
        made, rest = max(
            ((gradients if are_there else min(made, gradients), rest) for made, rest in points),
            key=sum,
        )
        buckets = gradients * (engine.name == DDP)
        return Peak(
            weights, made, state, rest + buckets + self._in_pipeline(rank, sizes, samples, count)
        )

    def _in_pipeline(
        self, rank: Rank, sizes: Mapping[Piece, _Sizes], samples: float, count: int
    ) -> float:
        """The other micro-batches' activations, and the buffers that receive them."""
        layout, request = self._layout, self._engine.request
        waiting = sum(sizes[piece].saved * n for piece, n in rank.runs if piece is not self._last)
        hidden = max((piece.output_bytes for piece, _ in rank.runs if piece.is_block), default=0)
        receiving = pipeline.receiving_bytes(
            rank.index, request, hidden * samples / layout.tp, count
        )
        return (pipeline.in_flight(rank.index, layout, count) - 1) * waiting + receiving

    def _ends(self, rank: Rank, left: Callable[[Piece], float]) -> Iterator[tuple[Piece, float]]:
        """The ends of each run of like pieces, with the sum of `left` over those before."""
        before = 0.0
        for piece, count in rank.runs:
            yield piece, before
            yield piece, before + (count - 1) * left(piece)
            before += count * left(piece)

    def _staying(self, piece: Piece) -> float:
        """ZeRO-2 keeps a block's weights from its forward pass to its backward pass."""
        return self._transits[piece].gathered * (piece.is_block and self._layout.shard == "zero2")

    def _forward(self, rank: Rank, sizes: Mapping[Piece, _Sizes]) -> Iterator[float]:
        """Beside a block's weights, FSDP has the buffer that they came in, and the next one's."""
        root, block = self._root.gathered, self._block.gathered

        def left(piece: Piece) -> float:
            return sizes[piece].saved + self._staying(piece) + piece.cast_bytes / self._layout.tp

        yield 2 * root
        for piece, before in self._ends(rank, left):
            yield (
                root
                + before
                + sizes[piece].early
                + block * (3 if piece.is_block else piece is self._last)
            )

    def _backward(self, rank: Rank, sizes: Mapping[Piece, _Sizes]) -> Iterator[_Point]:
        """FSDP also has the next block's weights and the last one's gradients in transit."""
        root, block, transits = self._root, self._block, self._transits
        ahead, head = block.gathered * (self._layout.shard != "zero2"), transits[self._last].made

        def kept(piece: Piece) -> float:
            return transits[piece].kept * (piece.is_block or not self._is_fsdp)

        everything = sum(kept(piece) * count for piece, count in rank.runs)
        alive = self._ends(rank, lambda piece: sizes[piece].saved + self._staying(piece))
        for (piece, before), (_, unmade) in zip(alive, self._ends(rank, kept), strict=True):
            own, base, late = transits[piece], root.gathered + before, sizes[piece].late
            made = everything - unmade
            if piece is self._last:
                yield 0.0, base + late + ahead
            elif not piece.is_block:
                yield made - kept(piece), base + late + head + block.lingering
            else:  # half of its own gradients are taken to be made when its activations peak
                running = base + head + ahead + own.made
                busiest = running + own.lingering + own.gathered + late - own.made / 2
                yield made - own.kept * self._is_fsdp, busiest
                yield made, running + own.reduced
        yield everything + root.kept, root.made + root.reduced


def _each_at(
    growths: Iterable[tuple[Division, Growth]], layout: Layout, samples: float
) -> Iterable[float]:
    return (growth.at(*division.shares(layout, samples)) for division, growth in growths)
