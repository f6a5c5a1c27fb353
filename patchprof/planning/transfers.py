"""The collectives and copies that a layout adds to a piece's work. Tests hold them to `size`."""

from collections.abc import Iterator, Sequence

from ..hardware.routes import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, RECEIVE, REDUCE_SCATTER, SEND
from ..results.layout import CP, EP, TP, Layout
from ..results.records import BACKWARD, COLLECTIVE, FORWARD, OPTIMIZER, RECOMPUTE, Operator, Work
from ..sizing import losses
from ..sizing.checkpointing import SELECTIVE
from ..sizing.request import BUFFERS, DDP, FSDP
from .holdings import Engine, Holding, Replicas
from .pieces import Piece

COPY, BROADCAST = "copy", "c10d::broadcast"
_COLLECTIVES = ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, SEND, RECEIVE, BROADCAST
OPERATORS = {COPY: Operator("copy", False)} | dict.fromkeys(
    _COLLECTIVES, Operator(COLLECTIVE, False)
)
_FLOAT32 = 4  # bytes
_BUCKET = 25 * 2**20  # bytes, in DDP
_MOST_BUCKETS = 200  # since one holds at least a whole matrix


def collective(phase: str, op: str, calls: float, size: float, group: Replicas) -> Work:
    """`calls` of `size` bytes each."""
    counts = round(calls), 0, 0, round(calls * size), 0
    return Work(
        phase, op, *counts, "", group_size=group.size, axis=group.axis, group_stride=group.spacing
    )


def copy(phase: str, calls: int, size: float) -> Work:
    """Kernels that read and write `size` bytes in all."""
    return Work(phase, COPY, calls, 0, 0, round(size), 0, "")


def along(axis: str, layout: Layout) -> Replicas:
    return Replicas(layout.sizes[axis], 1, layout.spacing(axis), axis)


def of_activations(
    piece: Piece, layout: Layout, samples: float, hidden: float, style: bool | str | None
) -> Iterator[Work]:
    """`hidden` is the bytes of one sample's hidden states. `style` is the checkpointing."""
    # A selective checkpoint keeps the results of scatters and all-to-alls, but gathers again.
    gathering = (FORWARD, BACKWARD, RECOMPUTE)[: 2 + bool(style and piece.is_block)]
    scattering = gathering[:2] if style == SELECTIVE else gathering
    if layout.tp > 1:
        yield from _of_tensor_axis(piece, layout, samples, hidden, gathering, scattering)
    if layout.cp > 1 and piece.key_value_bytes:
        group, size = along(CP, layout), piece.key_value_bytes * samples * layout.cp / layout.tp / 2
        yield from (collective(phase, ALL_GATHER, 2, size, group) for phase in gathering)
        yield collective(BACKWARD, REDUCE_SCATTER, 2, size, group)
    if layout.ep > 1 and piece.routed_bytes:
        group, size = along(EP, layout), piece.routed_bytes * samples / layout.tp
        yield from (collective(phase, ALL_TO_ALL, 2, size, group) for phase in scattering)


def _of_tensor_axis(
    piece: Piece,
    layout: Layout,
    samples: float,
    hidden: float,
    gathering: Sequence[str],
    scattering: Sequence[str],
) -> Iterator[Work]:
    """The model's two ends have one gather and one scatter between them, in each pass."""
    group = along(TP, layout)
    calls, size = (piece.regions, hidden * samples) if piece.is_block else (1, hidden * samples / 2)
    for phase in gathering:
        yield collective(phase, ALL_GATHER, calls, size, group)
        op = REDUCE_SCATTER if phase == BACKWARD else ALL_GATHER
        yield from (collective(phase, op, 1, one * samples, group) for one in piece.gathered)
    for phase in scattering:
        stops_early = phase == RECOMPUTE and calls and not piece.routed_bytes  # before the last
        yield collective(phase, REDUCE_SCATTER, calls - stops_early, size, group)


def of_the_loss(layout: Layout, tokens: float, is_chunked: bool) -> Work:
    """With the vocabulary split, the ranks share some statistics of each token's logits."""
    chunks = losses.CHUNKS if is_chunked else 1
    calls, size = losses.STATISTICS * chunks, _FLOAT32 * tokens / chunks
    return collective(FORWARD, ALL_REDUCE, calls, size, along(TP, layout))


def of_weights(held: Holding, engine: Engine, is_block: bool) -> Iterator[Work]:
    """In each micro-batch."""
    if engine.name == BUFFERS:
        yield copy(BACKWARD, 1, held.working_gradients + 2 * held.reduced)
    if engine.name != FSDP:
        return
    count, shards, spacing, _ = held.replicas
    group = Replicas(shards, 1, spacing)
    is_gathered_again = is_block and engine.layout.shard == "fsdp"
    for phase in (FORWARD, BACKWARD)[: 1 + is_gathered_again]:
        yield collective(phase, ALL_GATHER, 1, held.working, group)
        yield copy(phase, 2, 2 * held.working + 2 * held.weights)
    if held.reduced:
        yield collective(BACKWARD, REDUCE_SCATTER, 1, held.reduced, group)
        yield collective(
            BACKWARD, ALL_REDUCE, 1, held.gradients, Replicas(count // shards, 1, spacing * shards)
        )


def of_an_update(held: Holding, engine: Engine, micro_batches: int) -> Iterator[Work]:
    """Once, whatever the number of micro-batches."""
    group, is_sharded = held.replicas, held.replicas.shards > 1
    yield from held.update.work_for(held.stepped)
    if engine.name == BUFFERS:
        yield collective(
            OPTIMIZER, REDUCE_SCATTER if is_sharded else ALL_REDUCE, 1, held.reduced, group
        )
        yield collective(OPTIMIZER, ALL_GATHER, is_sharded, held.working_gradients, group)
        yield copy(
            OPTIMIZER,
            2,
            held.reduced + engine.widens * (held.reduced + held.working_gradients) / group.shards,
        )
        return
    yield copy(BACKWARD, 1, 3 * held.gradients * (micro_batches - 1))  # adding them up
    if engine.name == DDP:
        buckets = min(max(held.reduced // _BUCKET, 1), _MOST_BUCKETS)
        yield collective(BACKWARD, ALL_REDUCE, buckets, held.reduced / buckets, group)
        yield copy(BACKWARD, 1, 6 * held.reduced)  # into the buckets, to their mean, and out again
        yield collective(OPTIMIZER, BROADCAST, is_sharded, held.reduced, group)
