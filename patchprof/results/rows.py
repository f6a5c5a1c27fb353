"""A profile as lists of plain dictionaries, for tables and data frames."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Protocol

from .records import BUFFER, Call, Operator, Row, Timing
from .totals import Totals, flops_of, parents_of, subtree_totals

Rows = list[dict[str, Any]]


class Records(Protocol):
    """The fields of a profile that rows are made from."""

    modules: tuple[Row, ...]
    operators: dict[str, Operator]
    calls: tuple[Call, ...]
    timed: bool
    timing: Timing | None
    peak_bytes: int | None


def seconds_of(row: Row, phase: str | None) -> float:
    return sum(row.seconds.values()) if phase is None else row.seconds.get(phase, 0.0)


def is_timed(profile: Records, row: Row) -> bool:
    """A benchmark has no time for a module that ran inside compiled code."""
    return profile.timed and (profile.timing is None or bool(row.seconds))


def own_totals(profile: Records, row: Row, phase: str | None, convention: str) -> Totals:
    """The work that a row did itself, without its children's."""
    own = Totals()
    for work in row.work:
        if phase in (None, work.phase):
            own.add_work(work, profile.operators[work.op], convention)
    return own


def by_module(profile: Records, phase: str | None, convention: str) -> Rows:
    tracked = profile.peak_bytes is not None
    has_inputs = any(row.input_shapes for row in profile.modules)
    has_outputs = tracked or any(row.output_shapes for row in profile.modules)
    totals = subtree_totals(profile.modules, profile.operators, phase, convention)
    rows = []
    for row, total in zip(profile.modules, totals, strict=True):
        own = own_totals(profile, row, phase, convention)
        rows.append(
            {
                "module": row.name,
                "type": row.type,
                "depth": row.depth,
                "calls": row.calls,
                "params": total.params,
                "trainable": total.trainable,
                "macs": total.macs,
                "flops": total.flops,
                "own_macs": own.macs,
                "own_flops": own.flops,
                "seconds": seconds_of(row, phase) if is_timed(profile, row) else None,
                "bytes_moved": total.bytes,
                "param_bytes": total.param_bytes,
                "buffer_bytes": total.buffer_bytes,
                "saved_bytes": total.saved_bytes if tracked else None,
                "activation_bytes": row.activation_bytes if tracked else None,
                "output_shapes": row.output_shapes if has_outputs else None,
                "uncounted": total.uncounted,
                "input_shapes": row.input_shapes if has_inputs else None,
            }
        )
    return rows


def by_type(profile: Records, phase: str | None, convention: str) -> Rows:
    """Each type's own work, without its children's, so that the rows add up to the whole."""
    own_seconds = [seconds_of(row, phase) for row in profile.modules]
    for row, parent in zip(profile.modules, parents_of(profile.modules), strict=True):
        if parent >= 0:
            own_seconds[parent] -= seconds_of(row, phase)
    totals: defaultdict[str, Totals] = defaultdict(Totals)
    modules: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    untimed = {row.type or row.name for row in profile.modules if not is_timed(profile, row)}
    seen = set()
    for row, spent in zip(profile.modules, own_seconds, strict=True):
        kind = row.type or row.name
        totals[kind].add(own_totals(profile, row, phase, convention))
        modules[kind] += 1
        calls[kind] += row.calls
        seconds[kind] += max(spent, 0.0)
        for weight in row.weights:
            if weight.key not in seen:
                seen.add(weight.key)
                totals[kind].add_weight(weight)
    return _largest_first(
        [
            {
                "type": kind,
                "modules": modules[kind],
                "calls": calls[kind],
                "params": total.params,
                "macs": total.macs,
                "flops": total.flops,
                "seconds": None if kind in untimed else seconds[kind],
                "bytes_moved": total.bytes,
                "uncounted": total.uncounted,
            }
            for kind, total in totals.items()
        ]
    )


def by_operator(profile: Records, phase: str | None, convention: str) -> Rows:
    totals: defaultdict[str, Totals] = defaultdict(Totals)
    calls: Counter[str] = Counter()
    seconds: dict[str, float] = {}  # only a benchmark times operators
    for work in (work for row in profile.modules for work in row.work):
        if phase in (None, work.phase):
            totals[work.op].add_work(work, profile.operators[work.op], convention)
            calls[work.op] += work.calls
            if work.seconds is not None:
                seconds[work.op] = seconds.get(work.op, 0.0) + work.seconds
    return _largest_first(
        [
            {
                "operator": op,
                "kind": profile.operators[op].kind,
                "calls": calls[op],
                "macs": total.macs,
                "flops": total.flops,
                "bytes_moved": total.bytes,
                "uncounted": total.uncounted,
                "seconds": seconds.get(op),
            }
            for op, total in totals.items()
        ]
    )


def by_parameter(profile: Records, phase: str | None, convention: str) -> Rows:
    """A module's own work stands beside its first parameter, so that the columns add up."""
    rows: Rows = []
    first_names: dict[int, str] = {}
    for row in profile.modules:
        own = own_totals(profile, row, phase, convention)
        lines: Rows = []
        for weight in (weight for weight in row.weights if weight.role != BUFFER):
            name = f"{row.name}.{weight.name}" if row.name else weight.name
            first = first_names.setdefault(weight.key, name)
            tied_to = "" if first == name else first
            lines.append(_parameter(name, weight.shape, weight.dtype, tied_to, weight.whole))
        if not lines and (own.flops or own.macs):
            lines.append(_parameter(row.name or row.type, None, "", "", 0))
        if lines:
            lines[0].update(macs=own.macs, flops=own.flops)
        rows += lines
    return rows


def by_call(profile: Records, phase: str | None, convention: str) -> Rows:
    return [
        {key: value for key, value in call._asdict().items() if key != "fvcore_flops"}
        | {"flops": flops_of(call, profile.operators[call.op], convention)}
        for call in profile.calls
        if phase in (None, call.phase)
    ]


def _parameter(name: str, shape: Any, dtype: str, tied_to: str, elements: int) -> dict[str, Any]:
    return {
        "parameter": name,
        "shape": shape,
        "dtype": dtype,
        "tied_to": tied_to,
        "params": 0 if tied_to else elements,
        "macs": 0,
        "flops": 0,
    }


def _largest_first(rows: Rows) -> Rows:
    return sorted(rows, key=lambda row: (-row["flops"], -row["calls"], next(iter(row.values()))))


MAKERS: dict[str, Callable[[Records, str | None, str], Rows]] = {
    "module": by_module,
    "type": by_type,
    "operator": by_operator,
    "parameter": by_parameter,
    "call": by_call,
}
