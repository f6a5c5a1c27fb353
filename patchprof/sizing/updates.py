"""The counts of a whole update, from those of the few passes that differ."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..api.result import Profile
from ..results.records import OPTIMIZER, Row, Work
from .parts import added, scaled
from .structure import Structure, is_within

_FP8_MULTIPLE = 16  # FP8 kernels take only matrices whose sides are multiples of this


def accumulated(last: Profile, times: int, earlier: Sequence[tuple[Profile, int]] = ()) -> Profile:
    """`last` has the final passes, which count `times` times, and the optimizer's step.

    Its memory stands for them all, since it is the one that starts with gradients.
    """

    def whole(row: Row) -> Row:
        others = [(run[row.name], count) for run, count in earlier if row.name in run]
        work = (
            one if one.phase == OPTIMIZER else scaled(one, count)
            for own, count in ((row, times), *others)
            for one in own.work
        )
        return row._replace(
            work=added(work),
            calls=sum(own.calls * count for own, count in ((row, times), *others)),
            activation_bytes=row.activation_bytes * (times + sum(n for _, n in earlier)),
        )

    operators = {name: one for run, _ in earlier for name, one in run.operators.items()}
    return replace(
        last, modules=tuple(map(whole, last.modules)), operators=operators | last.operators
    )


def in_fp8(profile: Profile, structure: Structure) -> Profile:
    """The matmuls of the blocks' linear layers and experts run in FP8. All else stays as it was."""

    def narrowed(work: Iterable[Work]) -> Iterable[Work]:
        for one in work:
            is_matmul = one.macs and profile.operators[one.op].kind == "matmul"
            yield one._replace(precision="fp8") if is_matmul else one

    def is_converted(row: Row) -> bool:
        sides = [side for one in row.weights if len(one.shape) > 1 for side in one.shape[-2:]]
        is_inside = is_within(row.name, structure.blocks) or not structure.blocks
        is_router = is_within(row.name, structure.routers)
        is_aligned = sides and (
            row.name in structure.experts or not any(n % _FP8_MULTIPLE for n in sides)
        )
        return bool(is_inside and is_aligned and not is_router)

    rows = (r._replace(work=tuple(narrowed(r.work))) if is_converted(r) else r for r in profile)
    return replace(profile, modules=tuple(rows))
