"""One profile from three kinds of run: counted, bare and lightly instrumented."""

import gc
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from statistics import median

import torch
from torch.nn import Identity, Module, Sequential

from .. import compat
from ..api.profiling import by_label
from ..api.result import Profile, to_profile
from ..capture import (
    CompilerWatch,
    Node,
    PhaseTotals,
    Reading,
    Stopwatch,
    can_rehearse,
    inclusive_seconds,
    is_profiling,
)
from ..results.measurements import Measurements, with_notes
from ..results.records import BENCHMARK, FORWARD, Kernel, Note, Row, Timing
from ..results.setup import ModelInput
from ..results.totals import parents_of
from .compiled import Split, graph_breaks, split_graphs, with_shared_rows
from .counting import Count, Rules, changing_cost, count_step
from .events import Trace
from .generation import time_generation
from .host import processor_name
from .latency import Latency, check_runs, time_once, wait_for_device
from .operators import busy_seconds, operator_seconds, with_operator_times

_Times = tuple[dict[str, float], dict[str, dict[str, float]]]  # by phase; by scope and phase

_MOST_NAMED = 3
_RUNS_A_TURN = 5  # the first bare run after an instrumented one finds the processor's caches cold
_TIMED_SECONDS = 5.0  # for the bare runs, where their number is not given
_USUAL_HOOK_COSTS = 1.9e-6, 4.3e-6  # seconds, for when someone else's hooks would see ours measured
_BESIDE_PROFILER = Note(
    "torch_profiler",
    "torch.profiler was running, so the times include its cost, and operators have none",
)
_MOST_COLDER = 4  # a hook takes longer in a real model than in a loop, but not by more than this


def benchmark(
    step: Callable[[], object],
    model: Module | Mapping[str, Module] | None = None,
    *,
    runs: int = 20,
    warm_up: int = 3,
    memory: bool = False,
    samples: int | None = None,
    tokens: int | None = None,
    rules: Rules | None = None,
) -> Profile:
    """What one call of `step` costs, with times that hold none of the profiler's own.

    The total is the median of `runs` plain calls. As many lightly instrumented ones split it by
    module, and ``torch.profiler`` splits it by operator. Compiled code stays compiled, and is
    split by its kernels. `step` may change weights, so ``timing.step_calls`` says how often it ran:
    at most ``warm_up + 3 * runs + 5`` times.

    Args:
        step: a function of no arguments, such as ``lambda: model(x)`` or a whole training step.
        model: the model that it runs, or a dictionary of several, as for `profile`.
        runs: how many calls of each kind to time.
        warm_up: how many calls come first, untimed.
        memory: track memory in the call that is counted.
        samples: how many one call handles. By default they are read from the model's input, if
            that leaves no doubt.
        tokens: likewise. For a step that calls ``generate``, the default is the new tokens.
        rules: formulas, as for `profile`.
    """
    check_runs(step, warm_up, runs)
    for name, amount in (("samples", samples), ("tokens", tokens)):
        if amount is not None and not (isinstance(amount, Integral) and amount > 0):
            raise ValueError(f"{name} is a whole number from 1 up, not {amount!r}")
    if isinstance(step, Module) and not isinstance(model, Module | Mapping | None):
        raise TypeError("give a step and then its model: benchmark(lambda: model(x), model)")
    if is_profiling():
        raise RuntimeError("a benchmark times unprofiled runs, so it cannot run inside a profile")
    models, calls = by_label((model,)), 0

    def counting_calls() -> object:
        nonlocal calls
        calls += 1
        return step()

    with CompilerWatch():
        for _ in range(warm_up):
            counting_calls()
        count = count_step(counting_calls, models, rules, memory)
        counted, names = count.profile, count.names
        if not counted.timed:
            raise ValueError("meta and fake tensors take no time, so there is nothing to benchmark")
        stopwatch = Stopwatch(models, count.recorder.recording.forest)
        has_phases = any(work.phase != FORWARD for row in counted for work in row.work)
        latency, own, is_steady = _time_places(stopwatch, counting_calls, runs, has_phases)
        traced = min(runs, 3 - count.is_eager)
        rows, kernels, busy, notes = _timed_rows(count, stopwatch, own, counting_calls, traced)
        model_calls = count.model_calls
        generation = (
            None if has_phases else time_generation(counting_calls, model_calls.calls, runs)
        )
        notes += changing_cost(count, counting_calls, models, rules, is_steady)
    root = next(node for node in names if names[node] == rows[0].name)
    found = generation.amounts if generation else model_calls.amounts(root, counted)
    first = next(iter(model_calls.of(root)), None)
    timing = Timing(
        median=latency.median,
        low=latency.low,
        high=latency.high,
        runs=runs,
        step_calls=calls,
        idle_seconds=None if busy is None else max(latency.median - busy, 0.0),
        samples=found.samples if samples is None else int(samples),
        tokens=found.tokens if tokens is None else int(tokens),
        processor=processor_name(),
        threads=torch.get_num_threads(),
        first_token_seconds=generation.first_token_seconds if generation else None,
        generates=generation is not None,
        has_gradients=first.has_gradients if first else None,
        kernels=tuple(sorted(kernels, key=lambda kernel: -kernel.seconds)),
        graph_breaks=graph_breaks(stopwatch, names),
    )
    given = source.input if (source := generation or first) else ModelInput()
    timed = replace(counted, kind=BENCHMARK, modules=tuple(rows), timing=timing, input=given)
    return to_profile(with_notes(timed, *notes))


def runs_to_time(step: Callable[[], object], most: int) -> int:
    """How many runs take a few seconds, by the time of one."""
    return min(int(_TIMED_SECONDS / time_once(step)) or 1, most)


def _timed_rows(
    count: Count,
    stopwatch: Stopwatch,
    own: dict[PhaseTotals, float],
    step: Callable[[], object],
    runs: int,
) -> tuple[list[Row], list[Kernel], float | None, list[Note]]:
    """Also compiled code's kernels, the seconds in which a device was busy, and the notes."""
    counted, callers, split, trace = count.profile, stopwatch.graphs.callers, Split(), None
    if _is_torch_profiling():  # starting a second would end it
        notes = [_BESIDE_PROFILER]
    else:
        on_device = any(device != "cpu" for device in counted.devices)
        trace = Trace(stopwatch, step, runs, on_device, with_shapes=bool(callers))
        split = split_graphs(trace, callers, count.calls, own, stopwatch.forest, count.names)
        notes = trace.notes + split.notes()
    counted, names = with_shared_rows(counted, count.names, split)
    moved = own | {place: max(own.get(place, 0) + s, 0) for place, s in split.moved.items()}
    times = inclusive_seconds(stopwatch.recording, list(names), lambda place: moved.get(place, 0.0))
    timed = {names.get(place.node) for place in moved}
    unsplit = _inside_compiled_code(counted, timed)
    rows = [
        row._replace(seconds={}, seconds_within={name: {} for name in row.seconds_within})
        if row.name in unsplit
        else row._replace(seconds={FORWARD: 0.0} | seconds, seconds_within=within)
        for row, (seconds, within) in zip(counted, _in_order(counted, names, times), strict=True)
    ]
    if trace:
        seconds = operator_seconds(trace, own, but=callers)
        rows = with_operator_times(rows, names, seconds | split.by_operator, trace)
    explained = {names[node] for node in names if not split.callers.isdisjoint(node.lineage())}
    explained |= {names[node] for node in split.explained}
    notes = _where_the_split_ends(counted, unsplit - explained) + notes
    return rows, list(split.kernels.values()), busy_seconds(trace) if trace else None, notes


def _is_torch_profiling() -> bool:
    """A scheduled profiler that is warming up has its session open, though no flag says so."""
    kind = torch.profiler.profile
    profilers = (one for one in gc.get_referrers(kind) if type(one) is kind)
    warming_up = torch.profiler.ProfilerAction.WARMUP
    return compat.torch_profiler_is_on() or any(
        one.profiler is not None and one.current_action is warming_up for one in profilers
    )


def _in_order(
    profile: Measurements, names: dict[Node, str], times: dict[Node, _Times]
) -> list[_Times]:
    by_name = {names[node]: figures for node, figures in times.items()}
    return [by_name[row.name] for row in profile]


def _time_places(
    stopwatch: Stopwatch, step: Callable[[], object], runs: int, has_phases: bool
) -> tuple[Latency, dict[PhaseTotals, float], bool]:
    """The kinds of run take turns, so that a machine whose speed drifts treats them alike.

    Also returns whether every run called the same number of modules.
    """
    bare, by_phase, by_place = [], defaultdict(list), defaultdict(list)
    structures = set[int]()  # how many module calls and passes each run made
    for done in range(runs):
        if done % _RUNS_A_TURN == 0:
            bare += [time_once(step) for _ in range(min(_RUNS_A_TURN, runs - done))]
        if has_phases:
            for phase, seconds in _phases_of(stopwatch.time_phases(step)).items():
                by_phase[phase].append(seconds)
        wait_for_device()
        readings = stopwatch.time_modules(step)
        structures.add(sum(reading.intervals for reading in readings.values()))
        for place, reading in readings.items():
            by_place[place].append(reading)
    latency = Latency.of(bare)
    typical = {
        place: [
            median([*figures, *[0] * (runs - len(figures))]) for figures in zip(*found, strict=True)
        ]
        for place, found in by_place.items()
    }
    # Without hooks, recomputation cannot be told from the backward pass that it is in.
    shares = {phase: median(seconds) for phase, seconds in by_phase.items()} or {FORWARD: 1.0}
    costs, own = _hook_costs(), dict[PhaseTotals, float]()
    for phase, share in shares.items():
        own_readings = {p: reading for p, reading in typical.items() if _group(p, shares) == phase}
        own |= _fitted(own_readings, latency.median * share / sum(shares.values()), costs)
    return latency, own, len(structures) == 1


def _phases_of(readings: dict[PhaseTotals, Reading]) -> dict[str, float]:
    found: defaultdict[str, float] = defaultdict(float)
    for place, reading in readings.items():
        found[place.phase] += reading.seconds
    return found


def _group(place: PhaseTotals, phases: Mapping[str, float]) -> str:
    return next(phase for phase in (place.phase, "backward", FORWARD) if phase in phases)


def _fitted(
    readings: dict[PhaseTotals, list[float]], total: float, costs: tuple[float, float]
) -> dict[PhaseTotals, float]:
    """What the readings have above `total` is the instruments' cost, which each interval shares."""
    inside, between = costs
    # Every interval of a leaf lies inside its call. Nearly all of a parent's lie between two.
    cost = {
        place: intervals * (between if place.node.children or place.phase != FORWARD else inside)
        for place, (_, intervals) in readings.items()
    }
    low, high = 0.0, float(_MOST_COLDER)
    for _ in range(24):  # bisect for the multiple of that cost which leaves `total`
        factor = (low + high) / 2
        own = {place: max(found[0] - factor * cost[place], 0) for place, found in readings.items()}
        low, high = (factor, high) if sum(own.values()) > total else (low, factor)
    scale = total / (sum(own.values()) or 1)  # any difference that is left is noise
    return {place: seconds * scale for place, seconds in own.items()}


def _hook_costs() -> tuple[float, float]:
    """What hooks add to an empty module's call: inside its own interval, and in its parent's."""
    if not can_rehearse():
        return _USUAL_HOOK_COSTS
    model = Sequential(*(Identity() for _ in range(50)))
    stopwatch, inside, between = Stopwatch({"": model}), list[float](), list[float]()
    for _ in range(9):
        bare = min(time_once(lambda: model(None)) for _ in range(2))
        readings = stopwatch.time_modules(lambda: model(None))
        inside.append(sum(r.seconds for p, r in readings.items() if p.node.depth) - bare)
        between += (r.seconds for p, r in readings.items() if p.node.children)
    return max(median(inside), 0) / len(model), median(between) / len(model)


def _inside_compiled_code(profile: Measurements, timed: set[str | None]) -> set[str]:
    """The rows that did work when they were counted, and that no hook saw when they were timed."""
    rows, parents = profile.modules, parents_of(profile.modules)
    ran = [bool(row.calls) or any(work.phase == FORWARD for work in row.work) for row in rows]
    seen = [row.name in timed for row in rows]
    for index in reversed(range(len(rows))):
        if (parent := parents[index]) >= 0:
            ran[parent], seen[parent] = ran[parent] or ran[index], seen[parent] or seen[index]
    return {row.name for row, did, was in zip(rows, ran, seen, strict=True) if did and not was}


def _where_the_split_ends(profile: Measurements, unsplit: set[str]) -> list[Note]:
    rows = profile.modules
    above = (
        rows[parent].name or "the model" if parent >= 0 else "(outside)"
        for row, parent in zip(rows, parents_of(rows), strict=True)
        if row.name in unsplit and (parent < 0 or rows[parent].name not in unsplit)
    )
    if not (ends := list(dict.fromkeys(above))):
        return []
    more = f" and {len(ends) - _MOST_NAMED} more" if ends[_MOST_NAMED:] else ""
    text = (
        f"the split of time ends at {', '.join(ends[:_MOST_NAMED])}{more}: some modules inside have"
        " counts but no times, since they ran as compiled code or no timed run called them"
    )
    return [Note("unsplit_time", text)]
