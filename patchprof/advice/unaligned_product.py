"""A large matmul whose sizes miss the tensor cores."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ..results.records import Row, Work
from . import places
from .step import Advice, Step, width_of

CODE = "unaligned_product"
_ALIGNMENT, _BEST = 16, 128  # bytes in a row: what the quick kernels need, and what suits them best
_SMALLEST = 32  # padding a smaller size would add much to its work
_MOST_GROWTH = 1.05  # for the best size; beyond it, the extra work outweighs the quicker kernel
Sizes = tuple[int, ...]


def find(step: Step) -> Iterator[Advice]:
    groups: defaultdict[tuple[Sizes, int], Counter[str]] = defaultdict(Counter)
    for row, work in step.work():
        if _is_unaligned(step, work) and (sizes := _odd_sizes(step, row, width := width_of(work))):
            groups[sizes, width][row.name] += work.unaligned_macs
    largest = sorted(groups, key=lambda key: -groups[key].total())[: places.MOST_OF_A_KIND]
    for sizes, width in largest:
        yield _advice(step, groups[sizes, width], sizes, width)


def _advice(step: Step, group: Counter[str], sizes: Sizes, width: int) -> Advice:
    def padded(row: Row, work: Work) -> Work:
        is_changed = row.name in group and _is_unaligned(step, work)
        return work._replace(unaligned_macs=0) if is_changed else work

    first, *others = sizes
    text = (
        f"Matmuls in {places.spoken(group)} miss the tensor cores, since {first} is no multiple of"
        f" {_ALIGNMENT // width}; pad it to {_targets(first, width)}"
    )
    text += "".join(f"; also pad {size} to {_targets(size, width)}" for size in others)
    return Advice(CODE, places.main(group), text, step.seconds_saved(padded))


def _targets(size: int, width: int) -> str:
    least, best = (-(-size * width // unit) * unit // width for unit in (_ALIGNMENT, _BEST))
    return f"{least}, or better to {best}" if least < best <= _MOST_GROWTH * size else str(least)


def _is_unaligned(step: Step, work: Work) -> bool:
    """Scores are left to fused attention, which takes any length."""
    return bool(work.unaligned_macs and not work.score_bytes) and step.kind(work) == "matmul"


def _odd_sizes(step: Step, row: Row, width: int) -> Sizes:
    """Among its matrices' sides, its outputs' widths, or its children's, as for a tied head."""

    def sides(rows: list[Row]) -> list[int]:
        matrices = (w.shape for one in rows for w in one.weights if len(w.shape) > 1)
        return [side for shape in matrices for side in shape[-2:]]

    def choices() -> Iterator[list[int]]:
        yield sides([row])
        yield [shape[-1] for shape in row.output_shapes if shape]
        yield sides(list(step.profile.walk(row.name, depth=1)))

    for sizes in choices():
        if odd := sorted({size for size in sizes if size * width % _ALIGNMENT}, reverse=True):
            # Each side must be aligned, but of its children's it is not known which it uses.
            return tuple(odd if sides([row]) else odd[:1]) if odd[0] >= _SMALLEST else ()
    return ()
