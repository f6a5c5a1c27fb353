"""From a recorder's running sums to a `Profile`."""

import torch

from ..reports.profile import Profile
from ..results.records import FORWARD, MODULE, Call, Operator, Row, Span, Work
from ..rules.registry import UNKNOWN
from .recorder import Recorder
from .threads import local
from .tree import Forest, Node


def snapshot(recorder: Recorder) -> tuple[Profile, dict[Node, str]]:
    """The profile so far, and the name that each node has in it."""
    forest, watcher = recorder.forest, recorder.watcher
    recorder.clock.settle()
    forest.refresh()
    labels = _root_labels(forest)
    nodes = [node for root in labels for node in root.descendants()]
    names, seconds = _names(nodes, labels), _seconds(nodes)
    rest = recorder.whole.seconds - sum(sum(seconds[root].values()) for root in labels)
    if rest > 0:  # the time that no model, scope, backward pass or optimizer accounts for
        seconds[forest.outside][FORWARD] = seconds[forest.outside].get(FORWARD, 0.0) + rest
    operators: dict[str, Operator] = {}
    timed = not recorder.is_weightless
    local.state.unobserved(recorder.weights.read, nodes)
    rows = tuple(
        Row(
            names[node],
            node.type,
            node.role,
            node.depth,
            node.calls,
            seconds[node] if timed else {},
            _work(node, operators, recorder.reasons),
            node.weights,
            node.output_shapes,
            node.activation_bytes,
            node.saved_bytes,
        )
        for node in nodes
    )
    calls, spans = (watcher.calls.entries, watcher.spans.entries) if watcher else ([], [])
    profile = Profile(
        modules=rows,
        operators=dict(sorted(operators.items())),
        torch_version=str(torch.__version__),
        device=_device_name(recorder),
        timed=timed,
        peak_bytes=recorder.memory.peak if recorder.memory else None,
        calls=tuple(Call(names[node], *rest) for node, *rest in calls),
        spans=tuple(Span(names[node], *rest) for node, *rest in spans),
        notes=(
            *sorted(recorder.notes),
            *_blind_spots(rows, operators),
            *(watcher.notes() if watcher else ()),
        ),
        rank=_rank(),
    )
    return profile, names


def _blind_spots(rows: tuple[Row, ...], operators: dict[str, Operator]) -> list[str]:
    if "to_mkldnn" in operators and any(row.type == "RecursiveScriptModule" for row in rows):
        return ["optimised TorchScript runs oneDNN kernels unseen, so the totals may be short"]
    return []


def _root_labels(forest: Forest) -> dict[Node, str]:
    labels = {root: root.label for root in (*forest.named, *forest.found)}
    if not forest.named:
        # One model among losses and the like, which hold no weights, is "the model".
        with_weights = [r for r in forest.found if any(node.weights for node in r.descendants())]
        if len(models := with_weights or forest.found) == 1:
            labels = {models[0]: ""} | {root: root.label for root in labels if root not in models}
    return labels | {root: root.label for root in (*forest.scopes.values(), forest.outside)}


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


def _seconds(nodes: list[Node]) -> dict[Node, dict[str, float]]:
    seconds = {
        node: {phase: slot.seconds for phase, slot in list(node.slots.items()) if slot.seconds}
        for node in nodes
    }
    for node in reversed(nodes):  # a parent that is still running has not had its time added
        if node.parent:
            above = seconds[node.parent]
            for phase, spent in seconds[node].items():
                if spent > above.get(phase, 0.0):
                    above[phase] = spent
    return seconds


def _work(node: Node, operators: dict[str, Operator], reasons: dict[str, str]) -> tuple[Work, ...]:
    found = []
    for phase, slot in list(node.slots.items()):
        for name, cell in list(slot.cells.items()):
            has_rule = cell.rule.kind != UNKNOWN
            if name not in operators:
                reason = reasons.get(name, "") if has_rule else "it has no rule"
                operators[name] = Operator(cell.rule.kind, cell.rule.deepspeed, reason)
            uncounted = cell.failed if has_rule else cell.calls
            sums = cell.calls, cell.macs, cell.flops, cell.bytes
            found.append(Work(phase, name, *sums, uncounted, cell.dtype))
    return tuple(found)


def _device_name(recorder: Recorder) -> str:
    if recorder.is_weightless:
        return "meta"
    device = next((d for d in sorted(recorder.devices, key=str) if d.type != "cpu"), None)
    if device is None:
        return "cpu"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _rank() -> int | None:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else None
