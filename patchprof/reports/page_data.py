"""What a page's script reads: columns of each row's own figures, which the script adds up."""

from dataclasses import replace

from ..hardware import roofline
from ..hardware.devices import Peaks
from ..results.figures import COLUMN, FIGURES, MEASURE, MEMORY_USES, Figure, figures
from ..results.measurements import Measurements
from ..results.records import OPTIMIZER, OUTSIDE, SUMMARY, Row, Weight, Work
from ..results.rows import Line, is_tracked
from ..results.totals import Totals, bytes_by_use, parents_of, without_masked
from . import bounds, header
from .columns import COLUMNS
from .escaping import printable
from .folding import Tree, preorder
from .readable import containers, totals_within, within_scopes

OPTIMIZER_NAME = "(optimizer)"
_OPERATOR_KEYS = ("calls", "seconds", *(figure.key for figure in figures(COLUMN, Work)))

Data = dict[str, object]  # an object in JSON


def measures(profile: Measurements) -> list[Figure]:
    """The figures that the page can draw, besides time and memory's uses."""
    return [figure for figure in figures(MEASURE) if is_tracked(profile, figure)]


def memory_uses(profile: Measurements) -> dict[str, int]:
    """Bytes by use, for the uses that have any."""
    memory = profile.memory()
    uses = bytes_by_use(memory)
    return {use: size for use, size in uses.items() if size}


def of(profile: Measurements, convention: str, roof: Peaks | None, plots_times: bool) -> Data:
    profile = replace(profile, modules=_with_optimizer_apart(profile.modules))
    rows, lines, ran = profile.modules, profile.rows(convention=convention), header.phases(profile)
    untimed = [index for index, line in enumerate(lines) if line["seconds"] is None]
    uses = list(memory_uses(profile))
    return {
        "modules": {
            "name": [printable(row.name) for row in rows],
            "parent": parents_of(rows),
            "paramsWithTied": [line["params"] for line in lines],
        },
        "folded": _folded(profile, lines),
        "type": [printable(row.type) for row in rows],
        "calls": [
            None if is_container else row.calls
            for row, is_container in zip(rows, containers(profile), strict=True)
        ],
        "untimed": untimed if profile.timed else [],
        "shapes": _shapes(rows),
        "held": _held(profile, uses),
        "uses": uses,
        "measures": {figure.key: [figure.title, figure.unit] for figure in measures(profile)},
        "phases": {
            phase: _phase(profile, phase, convention, roof) for phase in _timed_too(rows, ran)
        },
        "operators": {
            phase or "all": _operators(profile, phase, convention) for phase in [None, *ran]
        },
        "ranks": max(len(profile.ranks), 1),
        "hasMasks": any(work.masked_macs for row in rows for work in row.work),
        "timed": profile.timed,
        "isBenchmark": profile.timing is not None,
        "isSummary": profile.kind == SUMMARY,
        "timedOn": printable(profile.device) if plots_times else None,
        "peaks": roof and [roof.flops, roof.bandwidth],
    }


def _timed_too(rows: tuple[Row, ...], ran: list[str]) -> list[str]:
    """A phase can take time though it calls no operator."""
    return list(dict.fromkeys([*ran, *(phase for row in rows for phase in row.seconds)]))


def _with_optimizer_apart(rows: tuple[Row, ...]) -> tuple[Row, ...]:
    """The optimizer's step leaves the row for what is outside, and an empty one is dropped."""
    kept: list[Row] = []
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        if row.role != OUTSIDE or (following and following.depth) or len(rows) == 1:
            kept.append(row)
            continue
        for name, is_optimizer in ((OPTIMIZER_NAME, True), (row.name, False)):
            part = row._replace(
                name=name,
                work=tuple(w for w in row.work if (w.phase == OPTIMIZER) == is_optimizer),
                seconds={p: s for p, s in row.seconds.items() if (p == OPTIMIZER) == is_optimizer},
                saved_bytes=0 if is_optimizer else row.saved_bytes,
                seconds_within={} if is_optimizer else row.seconds_within,
            )
            if part.work or part.seconds or part.saved_bytes or part.seconds_within:
                kept.append(part)
    return tuple(kept)


def _folded(profile: Measurements, lines: list[Line]) -> Data | None:
    """The tree of groups, and the group that each row is in. None if nothing repeats."""
    groups = list(preorder(Tree(profile, lines, keep=set(range(len(lines)))).opened()))
    if len(groups) == len(lines):
        return None
    group_of, parents = [0] * len(lines), parents_of(profile.modules)
    for number, group in enumerate(groups):
        for member in group.members:
            group_of[member] = number
    above = (parents[group.members[0]] for group in groups)
    return {
        "name": [printable(group.name) for group in groups],
        "parent": [group_of[parent] if parent >= 0 else -1 for parent in above],
        "paramsWithTied": [group.line["params"] for group in groups],
        "nodeOf": group_of,
    }


def _shapes(rows: tuple[Row, ...]) -> dict[str, list[str]]:
    return {
        COLUMNS[key].title: [COLUMNS[key].show(getattr(row, key)) for row in rows]
        for key in ("input_shapes", "output_shapes")
        if any(getattr(row, key) for row in rows)
    }


def _held(profile: Measurements, uses: list[str]) -> dict[str, list[int]]:
    """The figures that belong to no phase. Memory's uses go by their titles."""
    totals = Totals(profile.modules, profile.operators)
    keys = {figure.key: figure.key for figure in figures(MEASURE, Weight, Row)}
    keys |= {FIGURES[key].title: key for key in MEMORY_USES if FIGURES[key].title in uses}
    return {name: totals.own(key) for name, key in keys.items()}


def _phase(profile: Measurements, phase: str, convention: str, roof: Peaks | None) -> Data:
    """Only ``seconds`` includes a row's children."""
    totals = Totals(profile.modules, profile.operators, phase, convention)
    within = totals_within(profile, phase, convention)
    found: Data = {
        **{figure.key: totals.own(figure.key) for figure in figures(COLUMN, Work)},
        "roofline_flops": [sum(without_masked(w).flops for w in work) for work in totals.work],
        "seconds": [round(row.seconds.get(phase, 0.0), 9) for row in profile.modules],
        "within": within,
    }
    if roof:
        splits = [roofline.split_of(profile, work, roof, phase) for work in totals.work]
        found |= zip(bounds.KEYS, zip(*splits, strict=True), strict=True)
        for index, work, _ in within_scopes(profile, phase):
            split = roofline.split_of(profile, work, roof, phase)
            within[index] |= zip(bounds.KEYS, split, strict=True)
    return found


def _operators(profile: Measurements, phase: str | None, convention: str) -> list[Line]:
    return [
        {"name": printable(row["operator"])} | {key: row[key] for key in _OPERATOR_KEYS}
        for row in profile.rows("operator", phase=phase, convention=convention)
        if row["flops"] or row["macs"] or row["uncounted"] or row.get("seconds")
    ]
