"""A pipeline's stages, worked out from one run of all the blocks.

The schedule is 1F1B, which is interleaved if each rank has several runs of blocks. Gradients have
buffers that last, so within a step only activations and temporaries come and go.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from ..api.result import Profile
from ..hardware.routes import RECEIVE, SEND
from ..results.layout import PP, Layout, Stage
from ..results.peak import BUFFERS, GRADIENTS, SAVED, STATE, TEMPORARY, UPDATE, WEIGHTS, Peak
from ..results.records import BACKWARD, BUFFER, COLLECTIVE, FORWARD, OPTIMIZER, Operator, Row, Work
from ..results.spelling import spelled
from ..results.ties import distinct_weights
from .errors import ImpossibleError
from .parts import Part, condensed, held_bytes, parts_of, scaled
from .request import MASTER, Request


def run_lengths(blocks: int, layout: Layout) -> list[int]:
    """The blocks of each stage. Spare ones go to the middle, since the ends have the tables too."""
    runs = layout.pp * layout.virtual_stages
    if blocks < runs:
        raise ImpossibleError(
            f"{spelled('pp', layout.pp)} needs a block for each of its {runs} stages, and the model"
            f" has {blocks}"
        )
    each, spare = divmod(blocks, runs)
    longer = range(first := (runs - spare) // 2, first + spare)
    return [each + (run in longer) for run in range(runs)]


def ranks_of(is_block: Sequence[bool], layout: Layout) -> list[int]:
    """For each part."""
    lengths = enumerate(run_lengths(sum(is_block), layout))
    ranks = [run % layout.pp for run, length in lengths for _ in range(length)]
    return [ranks[max(passed - 1, 0)] for passed in accumulate(map(int, is_block))]


def in_flight(rank: int, layout: Layout, micro_batches: int) -> float:
    """How many micro-batches' activations a rank holds at the most, for all of its blocks."""
    later, runs = layout.pp - rank - 1, layout.virtual_stages
    warm_up = later if runs == 1 else 2 * later + (runs - 1) * layout.pp
    return min(warm_up + 1, micro_batches * runs) / runs


def transfers(rank: int, layout: Layout, size: int, micro_batches: int) -> Iterator[Work]:
    """Activations of `size` bytes go on from each run of blocks, and their gradients come back."""
    onward, back = (layout.virtual_stages - (rank == end) for end in (layout.pp - 1, 0))
    group = {"group_size": layout.pp, "axis": PP, "group_stride": layout.spacing(PP)}
    for phase, op, count in (
        *((FORWARD, SEND, onward), (FORWARD, RECEIVE, back)),
        *((BACKWARD, SEND, back), (BACKWARD, RECEIVE, onward)),
    ):
        if calls := count * micro_batches:
            yield Work(phase, op, calls, 0, 0, calls * size, 0, "")._replace(**group)  # type: ignore[arg-type]


def receiving_bytes(rank: int, request: Request, size: float, micro_batches: int) -> float:
    """torch's pipelines keep a buffer for each message that a rank gets. Megatron's keep none."""
    ends = (rank == 0) + (rank == request.layout.pp - 1)
    messages = (2 * request.layout.virtual_stages - ends) * micro_batches
    return 0 if request.precision == MASTER else messages * size


class _Run(NamedTuple):
    """The run of all the blocks."""

    profile: Profile
    parts: list[Part]
    ranks: list[int]  # of each part
    request: Request


def fullest_stage(profile: Profile, blocks: Sequence[str], request: Request) -> Profile:
    """The profile of the rank with the highest peak, which also lists every rank's work."""
    parts, layout = parts_of(profile, blocks), request.layout
    run = _Run(profile, parts, ranks_of([part.is_block for part in parts], layout), request)
    rows = [_rows_on(rank, run) for rank in range(layout.pp)]
    stages = tuple(
        Stage(
            blocks=sum(p.is_block for p, at in zip(parts, run.ranks, strict=True) if at == rank),
            peak_bytes=max(work.peak_bytes for row in own for work in row.work),
            work=condensed(own),
        )
        for rank, own in enumerate(rows)
    )
    peak, rank = max((stage.peak_bytes, rank) for rank, stage in enumerate(stages))
    return replace(
        profile,
        modules=rows[rank],
        operators=dict.fromkeys((SEND, RECEIVE), Operator(COLLECTIVE, False)) | profile.operators,
        peak_bytes=peak,
        peak_bytes_by_device=profile.peak_bytes_by_device | {"meta": peak},
        stages=stages,
        at_peak=_explained(rows[rank], profile.at_peak, _waiting(rank, run)),
        memory_timeline=(),
    )


def _explained(rows: tuple[Row, ...], whole: Peak | None, waiting: int) -> Peak:
    """A stage's peak. `waiting` is what its other micro-batches have saved."""
    marks = [(work.peak_bytes, row.name, work) for row in rows for work in row.work]
    size, module, top = max(marks, key=lambda mark: mark[0])
    weights = distinct_weights(rows)
    by_use = {
        WEIGHTS: sum(one.bytes for one in weights if one.role != BUFFER),
        BUFFERS: sum(one.bytes for one in weights if one.role == BUFFER),
        GRADIENTS: sum(one.gradient_bytes for one in weights),
        STATE: sum(one.state_bytes for one in weights),
    }
    rest = size - sum(by_use.values())
    if top.phase == OPTIMIZER:
        by_use[UPDATE] = rest
    else:  # which of its own micro-batch's tensors are alive just then is not known
        by_use[SAVED] = min(waiting + sum(row.saved_bytes for row in rows), rest)
        by_use[TEMPORARY] = rest - by_use[SAVED]
    by_phase = {work.phase: mark for mark, _, work in sorted(marks, key=lambda mark: mark[0])}
    present = {row.name for row in rows if row.calls}
    tensors = tuple(one for one in (whole.tensors if whole else ()) if one.module in present)
    is_same_moment = whole and (whole.module, whole.op) == (module, top.op)
    held = {use: part for use, part in by_use.items() if part}
    return Peak(top.phase, module, top.op, held, tensors if is_same_moment else (), by_phase)


def _own_parts(rank: int, run: _Run) -> list[Part]:
    return [part for part, at in zip(run.parts, run.ranks, strict=True) if at == rank]


def _waiting(rank: int, run: _Run) -> int:
    """The bytes that a rank's other micro-batches have saved. Each loss is freed at once."""
    saved = sum(part.saved_bytes for part in _own_parts(rank, run) if part is not run.parts[-1])
    return round((in_flight(rank, run.request.layout, run.request.micro_batches) - 1) * saved)


def _rows_on(rank: int, run: _Run) -> tuple[Row, ...]:
    """Every row, with only what this rank holds and does."""
    profile, layout, count = run.profile, run.request.layout, run.request.micro_batches
    own = _own_parts(rank, run)
    rows = [row for part in own for row in part.rows]
    shift = held_bytes(rows) - held_bytes(profile.modules) + _waiting(rank, run)
    size = next(part.rows[0].activation_bytes for part in own if part.is_block) // count
    shift += round(receiving_bytes(rank, run.request, size, count))
    found = {}
    for part, at in zip(run.parts, run.ranks, strict=True):
        for row in part.rows:
            found[row.name] = _moved(row, shift) if at == rank else _absent(row)
        shift -= part.saved_bytes * (at != rank)
    sent = transfers(rank, layout, size, count)
    keys = {weight.key for row in rows for weight in row.weights}
    root = profile.modules[0].name
    return tuple(
        _holding(found[row.name], keys)._replace(
            work=(
                *found[row.name].work,
                *_update(row, rows, profile),
                *(sent if row.name == root else ()),
            )
        )
        for row in profile.modules
    )


def _moved(row: Row, shift: int) -> Row:
    """Without the optimizer's work, and with `shift` more bytes alive."""
    passes = (work for work in row.work if work.phase != OPTIMIZER)
    return row._replace(
        work=tuple(
            w._replace(peak_bytes=w.peak_bytes and max(w.peak_bytes + shift, 0)) for w in passes
        )
    )


def _absent(row: Row) -> Row:
    return row._replace(calls=0, work=(), saved_bytes=0, activation_bytes=0)


def _holding(row: Row, keys: set[int]) -> Row:
    none = {"local": 0, "bytes": 0, "gradient_bytes": 0, "state_bytes": 0}
    weights = (one if one.key in keys else one._replace(**none) for one in row.weights)  # type: ignore[arg-type]
    return row._replace(weights=tuple(weights))


def _update(row: Row, own: list[Row], profile: Profile) -> Iterator[Work]:
    """The optimizer's work in `row`, for the weights of the rows in `own` alone."""
    if not (update := [work for work in row.work if work.phase == OPTIMIZER]):
        return
    part, whole = (
        sum(w.gradient_bytes for w in distinct_weights(r)) for r in (own, profile.modules)
    )
    held, all_held = held_bytes(own), held_bytes(profile.modules)
    for work in update:
        temporary = max(work.peak_bytes - all_held, 0) * part // whole
        yield scaled(work, part / whole)._replace(calls=work.calls, peak_bytes=held + temporary)
