"""From a recording's running sums to a profile's `Measurements`."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .. import compat
from ..hardware.datasheets import distinct_name
from ..results.figures import WORK_COUNTS, combined, kind_of
from ..results.measurements import Measurements
from ..results.records import MODULE, Note, Operator, OptimizerUse, Row, Work
from ..rules.syncs import ON_THEIR_DEVICE
from . import overhead, threads
from .failures import failure_note
from .libraries import is_from_library
from .meshes import name_world_axis
from .recorder import Recorder
from .recording import WEIGHTLESS, Recording
from .tree import Forest, Node, PhaseTotals

Times = tuple[dict[str, float], dict[str, dict[str, float]]]  # by phase, and by scope and phase
_LEAST_LEFT = 1 / 64  # the share of a measured time that no correction takes, so none reads as zero
_REPLAYED = Note(
    "cuda_graph", "the time of a CUDA graph's replay is its caller's, and is not split by module"
)
_ONEDNN = Note(
    "onednn", "optimised TorchScript runs oneDNN kernels unseen, so the totals may be short"
)


def take_snapshot(
    recorder: Recorder, error: BaseException | None = None
) -> tuple[Measurements, dict[Node, str]]:
    """The profile so far, and the name that each node has in it. `error` is what ended the run."""
    return threads.unobserved(_snapshot, recorder, error)


def _snapshot(
    recorder: Recorder, error: BaseException | None
) -> tuple[Measurements, dict[Node, str]]:
    recording = recorder.recording
    forest, observers, clock = recording.forest, recording.observers, recording.clock
    if recording.is_live and (stack := threads.stack_of(recording)):
        stack.pop_finished_frames()
        if stack.timeline in clock.timelines:
            stack.timeline.switch(stack.top)
    clock.settle()
    forest.refresh()
    trees = {root: list(root.descendants()) for root in forest.roots()}
    recorder.weights.read(node for tree in trees.values() for node in tree)
    labels = _root_labels(forest)
    nodes = [node for root in labels for node in trees[root]]
    names, fields = _names(nodes, labels), dict[str, Any](peak_bytes=None, calls=(), spans=())
    for listener in recording.listeners["profile_fields"]:
        fields |= listener(names)
    work, operators, busy = _work_by_node(recording, nodes)
    name_world_axis(work)
    timed = not recording.is_weightless()
    accelerators = sorted(busy.keys() - {"", "cpu", WEIGHTLESS})
    # Overhead on the host may or may not have kept a device waiting, so it is not taken out.
    # Nor is it beside compiled graphs, whose operators are counted off the clock.
    is_corrected = not (accelerators or recording.is_compiled)
    corrected = overhead.corrector(overhead.pace(recording) if is_corrected else 0.0)
    seconds = inclusive_seconds(
        recording, nodes, lambda place: corrected(place) + place.device_lag, _LEAST_LEFT
    )
    rows = tuple(
        _row(recording, node, names[node], seconds[node], tuple(work[node]), timed)
        for node in nodes
    )
    devices = {d: _device_name(d) for d in [d for d in accelerators if busy[d]] or accelerators}
    notes = [*sorted(recording.notes), *(note for one in observers for note in one.notes())]
    notes[:0] = [] if error is None else [failure_note(error, recording, names)]
    notes += [_REPLAYED] * bool(recording.replays)
    notes += [Note("fault", recording.fault)] * bool(recording.fault)
    if "to_mkldnn" in operators and any(row.type == "RecursiveScriptModule" for row in rows):
        notes.append(_ONEDNN)
    profile = Measurements(
        modules=rows,
        operators=dict(sorted(operators.items())),
        torch_version=str(torch.__version__),
        device=next(iter(devices.values()), "cpu") if timed else WEIGHTLESS,
        devices=(devices or {"cpu": "cpu"}) if timed else {},
        timed=timed,
        coded_notes=(*notes, *(Note("torch_lacks", text) for text in compat.loss_notes())),
        rank=_rank(),
        optimizers=tuple(
            OptimizerUse(*key, steps) for key, steps in (+recording.optimizers).items()
        ),
        **fields,
    )
    return profile, names


def _row(
    recording: Recording, node: Node, name: str, times: Times, work: tuple[Work, ...], timed: bool
) -> Row:
    seconds, within = times
    if not timed:
        seconds, within = {}, {scope: {} for scope in within}
    row = Row(
        name=name,
        type=node.type,
        role=node.role,
        depth=node.depth,
        calls=node.calls,
        seconds=seconds,
        work=work,
        weights=node.weights,
        in_graph=node in recording.in_graphs,
    )
    if any(one.syncs for one in work):
        row = row._replace(syncs_in_library=is_from_library(node.module()))
    if within:
        row = row._replace(seconds_within=within)
    for listener in recording.listeners["row_fields"]:
        row = row._replace(**listener(node))
    return row


def _work_by_node(
    recording: Recording, nodes: list[Node]
) -> tuple[dict[Node, list[Work]], dict[str, Operator], dict[str, bool]]:
    """Each node's work, the operators' descriptions, and whether each device did any MACs."""
    found: dict[Node, list[Work]] = {node: [] for node in nodes}
    operators: dict[str, Operator] = {}
    busy: dict[str, bool] = {}
    listeners, may_repeat = recording.listeners["work_fields"], set()
    host_reads: list[tuple[Node, int]] = []  # the positions of those that read the host's tensors
    for node in nodes:
        for stage, place in list(node.totals.items()):
            for totals in place.every_operator():
                if not totals.calls:  # it was only captured in a CUDA graph
                    continue
                work = totals.work(stage)
                for listener in listeners:
                    work = work._replace(**listener(totals))
                if work.syncs and totals.device == "cpu" and work.op in ON_THEIR_DEVICE:
                    host_reads.append((node, len(found[node])))
                found[node].append(work)
                if totals.error or work.op not in operators:
                    operators[work.op] = recording.describe(totals)
                busy[totals.device] = busy.get(totals.device) or work.macs > 0
                if totals.others:
                    may_repeat.add(node)
    if busy.keys() - {"", "cpu"}:  # the model is elsewhere, so those wait for nothing
        for node, position in host_reads:
            found[node][position] = found[node][position]._replace(syncs=0)
    for (capture, caller), replays in list(recording.replays.items()):
        for module, work, operator, device in capture:
            counts: Any = {field: replays * getattr(work, field) for field in WORK_COUNTS}
            may_repeat.add(node := recording.forest.find(module and module()) or caller.node)
            found[node].append(work._replace(**counts, within=caller.within))
            operators.setdefault(work.op, operator)
            busy[device] = busy.get(device) or work.macs > 0
    return found | {node: _combined(found[node]) for node in may_repeat}, operators, busy


def _combined(records: list[Work]) -> list[Work]:
    by_kind: dict[Hashable, Work] = {}
    for work in records:
        known = by_kind.get(kind := kind_of(work))
        by_kind[kind] = combined(known, work) if known else work
    return list(by_kind.values())


def inclusive_seconds(
    recording: Recording, nodes: list[Node], own: Callable[[PhaseTotals], float], least: float = 0
) -> dict[Node, Times]:
    """Each node's seconds with its children's: by phase, and by scope and phase."""
    sums: dict[Node, dict[tuple[str, str | None], _Sum]] = {
        node: defaultdict(_Sum) for node in nodes
    }
    overlaps, found = recording.clock.overlaps, {}
    for node in reversed(nodes):
        mine = sums[node]  # by phase and scope (None: any)
        for place in list(node.totals.values()):
            seconds = own(place)
            for scope in (None, *place.within):
                total = mine[place.phase, scope]
                total.corrected += seconds
                total.read += place.seconds
        by_scope: dict[Any, dict[str, float]] = {None: {}}
        for key, total in mine.items():
            (phase, scope), seconds = key, max(total.corrected, least * total.read)
            if overlaps and (whole := mine[phase, None].read):  # time shared by threads counts once
                seconds *= 1 - min(overlaps.get((node, phase), 0) / whole, 1)
            times = by_scope.setdefault(scope, {})
            if seconds := max(seconds, total.longest_child):
                times[phase] = seconds
            if node.parent is not None:
                sums[node.parent][key].add_child(total, seconds)
        found[node] = by_scope.pop(None), by_scope
    return found


class _Sum:
    """A node's seconds with its children's."""

    corrected = read = longest_child = 0.0

    def add_child(self, child: "_Sum", seconds: float) -> None:
        self.corrected += child.corrected
        self.read += child.read
        if seconds > self.longest_child:
            self.longest_child = seconds


def _root_labels(forest: Forest) -> dict[Node, str]:
    labels = {root: root.label for root in forest.roots()}
    if not forest.named:
        # One model among losses and the like, which hold no weights, is "the model".
        with_weights = [r for r in forest.found if any(node.weights for node in r.descendants())]
        if len(models := with_weights or list(forest.found)) == 1:
            labels = {models[0]: ""} | {root: root.label for root in labels if root not in models}
    return labels


def _names(nodes: list[Node], root_labels: dict[Node, str]) -> dict[Node, str]:
    names: dict[Node, str] = {}
    taken: dict[str, int] = {}
    # Modules choose first, so that a scope never takes the name of one.
    for node in sorted(nodes, key=lambda node: node.role != MODULE):
        if node.parent is None:
            name = root_labels[node]
        else:
            name = f"{names[node.parent]}.{node.label}" if names[node.parent] else node.label
        while name in taken:
            taken[name] += 1
            name = f"{name}#{taken[name]}"
        names[node], taken[name] = name, 1
    return names


def _device_name(device: str) -> str:
    if not device.startswith("cuda"):
        return device.split(":")[0]
    properties = torch.cuda.get_device_properties(device)
    return distinct_name(properties.name, properties.total_memory)


def _rank() -> int | None:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else None
