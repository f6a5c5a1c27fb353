"""A pipeline's stages, worked out from one run of all the blocks.

The schedule is 1F1B, which is interleaved if each rank has several runs of blocks. Gradients have
buffers that last, so within a step only activations and temporaries come and go.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from ..api.result import Profile
from ..hardware.routes import RECEIVE, SEND
from ..results.layout import PP, Layout, Stage
from ..results.peak import (
    BUFFERS,
    GRADIENTS,
    LOSS,
    SAVED,
    SCORES,
    STATE,
    TEMPORARY,
    UPDATE,
    WEIGHTS,
    Moment,
    Peak,
)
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
    timeline = _timeline(rank, run, rows[rank])
    return replace(
        profile,
        modules=rows[rank],
        operators=dict.fromkeys((SEND, RECEIVE), Operator(COLLECTIVE, False)) | profile.operators,
        peak_bytes=peak,
        peak_bytes_by_device=profile.peak_bytes_by_device | {"meta": peak},
        stages=stages,
        at_peak=_explained(timeline, profile.at_peak, rows[rank]),
        memory_timeline=timeline,
    )


def _timeline(rank: int, run: _Run, rows: tuple[Row, ...]) -> tuple[Moment, ...]:
    """The moments of the whole run that are this rank's, and the highest of each of its phases."""
    whole, shifts = run.profile.memory_timeline, _shifts(rank, run)
    lasting, of_all = _lasting(rows), _lasting(run.profile.modules)
    changes = {use: lasting[use] - of_all[use] for use in lasting}

    def own(moment: Moment, size: int) -> Moment:
        """Apart from the weights' share, it differs in the saved tensors."""
        by_use = Counter(moment.by_use)
        by_use.update(changes)
        for use in (UPDATE,) if moment.phase == OPTIMIZER else (SAVED, SCORES, LOSS, TEMPORARY):
            by_use[use] = max(by_use[use] + size - by_use.total(), 0)
        return moment._replace(by_use=dict(+by_use))

    passes = (one for one in whole if one.phase != OPTIMIZER and one.module in shifts)
    found = [own(moment, moment.bytes + shifts[moment.module]) for moment in passes]
    marks = sorted((w.peak_bytes, w.phase, row.name, w.op) for row in rows for w in row.work)
    for size, phase, module, op in {mark[1]: mark for mark in marks}.values():
        alike = [one for one in whole if one.phase == phase]
        if alike and all(one.bytes < size for one in found if one.phase == phase):
            nearest = max(alike, key=lambda one: (one.module in shifts, one.bytes))
            found = [one for one in found if one.position != nearest.position]
            found.append(own(nearest._replace(module=module, op=op), size))
    return tuple(sorted(found, key=lambda one: one.position))


def _lasting(rows: Sequence[Row]) -> dict[str, int]:
    weights = distinct_weights(rows)
    return {
        WEIGHTS: sum(one.bytes for one in weights if one.role != BUFFER),
        BUFFERS: sum(one.bytes for one in weights if one.role == BUFFER),
        GRADIENTS: sum(one.gradient_bytes for one in weights),
        STATE: sum(one.state_bytes for one in weights),
    }


def _explained(timeline: tuple[Moment, ...], whole: Peak | None, rows: tuple[Row, ...]) -> Peak:
    """Its largest tensors are known only if the whole run peaked at the same moment."""
    *_, top = rising = sorted(timeline, key=lambda moment: moment.bytes)
    present = {row.name for row in rows if row.calls}
    is_same_moment = whole and (whole.module, whole.op) == (top.module, top.op)
    tensors = whole.tensors if whole and is_same_moment else ()
    own = tuple(one for one in tensors if one.module in present)
    by_phase = {moment.phase: moment.bytes for moment in rising}
    return Peak(top.phase, top.module, top.op, top.by_use, own, by_phase)


def _own_parts(rank: int, run: _Run) -> list[Part]:
    return [part for part, at in zip(run.parts, run.ranks, strict=True) if at == rank]


def _waiting(rank: int, run: _Run) -> int:
    """The bytes that a rank's other micro-batches have saved. Each loss is freed at once."""
    saved = sum(part.saved_bytes for part in _own_parts(rank, run) if part is not run.parts[-1])
    return round((in_flight(rank, run.request.layout, run.request.micro_batches) - 1) * saved)


def _message_bytes(rank: int, run: _Run) -> int:
    sent = next(part.rows[0].activation_bytes for part in _own_parts(rank, run) if part.is_block)
    return sent // run.request.micro_batches


def _shifts(rank: int, run: _Run) -> dict[str, int]:
    """For each of a rank's rows, how many more bytes are alive there than in the whole run."""
    rows = [row for part in _own_parts(rank, run) for row in part.rows]
    size, count = _message_bytes(rank, run), run.request.micro_batches
    shift = held_bytes(rows) - held_bytes(run.profile.modules) + _waiting(rank, run)
    shift += round(receiving_bytes(rank, run.request, size, count))
    found: dict[str, int] = {}
    for part, at in zip(run.parts, run.ranks, strict=True):
        if at == rank:
            found |= {row.name: shift for row in part.rows}
        else:
            shift -= part.saved_bytes
    return found


def _rows_on(rank: int, run: _Run) -> tuple[Row, ...]:
    """Every row, with only what this rank holds and does."""
    profile, request, shifts = run.profile, run.request, _shifts(rank, run)
    rows = [row for part in _own_parts(rank, run) for row in part.rows]
    found = {r.name: _moved(r, shifts[r.name]) if r.name in shifts else _absent(r) for r in profile}
    sent = transfers(rank, request.layout, _message_bytes(rank, run), request.micro_batches)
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
