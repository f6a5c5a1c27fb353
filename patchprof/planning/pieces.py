"""A part of a training step, as the figures from which any layout's follow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..results.layout import Layout
from ..results.records import FORWARD, TRAINABLE, Work
from ..results.setup import Setup
from ..results.ties import holdings
from ..sizing.parts import held_bytes
from ..sizing.structure import GATHERED, Structure, is_within
from .growth import GrowingRow, GrowingWork, Growth, total
from .sampler import GrowingPart, Sample


class Division(NamedTuple):
    """How a layout divides a module. Under tensor parallelism the sequence is split too."""

    weights: str  # the axis that divides them, or none
    splits_tokens: bool  # whether a tensor-parallel rank has only a share of the activations

    def shares(self, layout: Layout, samples: float) -> tuple[float, float]:
        """The arguments of `Growth.at`."""
        own = samples / layout.tp if self.splits_tokens else samples
        return own, 1 / getattr(layout, self.weights) if self.weights else 1.0


SPLIT, EXPERTS = Division("tp", True), Division("ep", True)
BETWEEN = Division("", True)  # such as a norm between attention and the MLP
REPEATED = Division("", False)  # each tensor-parallel rank does all of it


class Weights(NamedTuple):
    division: Division
    key: int | None  # of one that several modules share
    bytes: int
    trained: int  # elements
    trained_bytes: int


@dataclass(frozen=True, eq=False)
class Piece:
    """Like blocks share one, which is worked out once. Sizes are for one sample, and on one GPU."""

    is_block: bool
    work: tuple[tuple[Division, GrowingWork], ...]
    saved: tuple[tuple[Division, Growth], ...]
    # What else is alive at each of its high points, in the forward pass and after it
    early_rises: tuple[tuple[Division, Growth], ...]
    late_rises: tuple[tuple[Division, Growth], ...]
    weights: tuple[Weights, ...]
    output_bytes: float  # the hidden states that a block puts out, or the model's own output
    regions: int  # the modules that gather their input from the tensor-parallel ranks
    gathered: tuple[float, ...]  # the output of each layer that the model's plan gathers
    routed_bytes: float  # the tokens that go to its experts
    key_value_bytes: float
    cast_bytes: float  # autocast's copies of its weights, if they last only for the forward pass

    def work_at(self, layout: Layout, samples: float, of_experts: bool) -> Iterator[Work]:
        for division, work in self.work:
            if (division == EXPERTS) == of_experts:
                yield work.at(*division.shares(layout, samples))


def pieces_of(sample: Sample, structure: Structure, shared_heads: float) -> list[Piece]:
    """The whole model's. `shared_heads` is the keys' share of the heads of queries and keys."""
    reader, found = _Reader(sample, structure, shared_heads), dict[tuple[object, ...], Piece]()
    earlier, pieces = Growth(held_bytes(sample.profile.modules), 0), list[Piece]()
    for part in sample.parts:
        piece = reader.piece(part, earlier, casts=sum(one.cast_bytes for one in pieces))
        pieces.append(found.setdefault(tuple(vars(piece).values()), piece))
        earlier = total([earlier, *(one.saved for one in part.rows)])
    return [pieces[place] for place in sample.order]


class _Reader:
    def __init__(self, sample: Sample, structure: Structure, shared_heads: float) -> None:
        self._profile, self._structure, self._shared_heads = sample.profile, structure, shared_heads
        self._tied = {h.weight.key for h in holdings(sample.profile.modules) if h.earlier_row >= 0}
        self._gathered = [n for n, style in structure.split_layers.items() if style == GATHERED]

    def piece(self, part: GrowingPart, earlier: Growth, casts: float) -> Piece:
        """`earlier` is what was alive when it began, and `casts` what else was in forward."""
        structure = self._structure
        rows = [(self._division(one), one) for one in part.rows]
        named = {one.row.name: one for one in part.rows}
        output = part.rows[0] if part.is_block else named.get("")
        rises: dict[bool, list[tuple[Division, Growth]]] = {True: [], False: []}
        for division, one in rows:
            for work, mark in zip(one.work, one.marks, strict=True):
                is_early = work.kind.phase == FORWARD
                fixed = mark.fixed - earlier.fixed - casts * is_early
                rises[is_early].append((division, Growth(fixed, mark.each - earlier.each)))
        weights, asked = tuple(self._weights(rows)), self._profile.asked or Setup()
        is_cast = part.is_block and asked.checkpointing and str(asked.precision).endswith("-mixed")
        return Piece(
            is_block=part.is_block,
            work=tuple((division, work) for division, one in rows for work in one.work),
            saved=tuple((division, one.saved) for division, one in rows if any(one.saved)),
            early_rises=_highest(rises[True]),
            late_rises=_highest(rises[False]),
            weights=weights,
            cast_bytes=sum(2 * one.trained for one in weights) if is_cast else 0,
            output_bytes=output.output.each if output else 0,
            regions=sum(name in named for name in structure.regions),
            gathered=tuple(named[name].output.each for name in self._gathered if name in named),
            routed_bytes=sum(_routed(named[name]) for name in structure.experts if name in named),
            key_value_bytes=self._shared_heads * sum(map(self._attention_bytes, part.rows)),
        )

    def _division(self, one: GrowingRow) -> Division:
        name, structure = one.row.name, self._structure
        if is_within(name, structure.experts):
            return EXPERTS
        if is_within(name, (*structure.split_layers, *structure.tables)):
            return SPLIT
        if is_within(name, structure.unsplit):
            return REPEATED
        return BETWEEN

    def _weights(self, rows: Iterable[tuple[Division, GrowingRow]]) -> Iterator[Weights]:
        for division, one in rows:
            for weight in one.row.weights:
                is_trained, key = (
                    weight.role == TRAINABLE,
                    weight.key if weight.key in self._tied else None,
                )
                yield Weights(
                    division,
                    key,
                    weight.bytes,
                    weight.whole * is_trained,
                    weight.bytes * is_trained,
                )

    def _attention_bytes(self, one: GrowingRow) -> float:
        """Its queries, keys, values and result."""
        work = (work for work in one.work if work.kind.phase == FORWARD)
        is_attention = (w for w in work if self._profile.operators[w.kind.op].kind == "attention")
        return sum(w.at(2).bytes - w.at(1).bytes for w in is_attention)


def _routed(experts: GrowingRow) -> float:
    """They are called with the tokens, and with each one's choice of experts."""
    shapes = experts.row.input_shapes
    return experts.output.each * (shapes[1][-1] if shapes[1:] else 1)


def _highest(rises: Iterable[tuple[Division, Growth]]) -> tuple[tuple[Division, Growth], ...]:
    """Without those that lie below another at every batch."""
    kept: list[tuple[Division, Growth]] = []
    for division, rise in sorted(set(rises), reverse=True):
        if not kept or kept[-1][0] != division or rise.each > kept[-1][1].each:
            kept.append((division, rise))
    return tuple(kept)
