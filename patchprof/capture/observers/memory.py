"""Memory tracking: the peak on each device, and what is in it."""

from collections import Counter
from contextlib import ExitStack
from functools import cache
from time import perf_counter

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ... import compat
from ...compat import Function, Overload, Result
from ...results.records import BACKWARD, COLLECTIVE, RECOMPUTE
from ...rules import syncs
from ...rules.lookup import builtin_rule, operator_name
from ...rules.tensors import tensors_in
from .. import threads
from ..accumulators import OperatorTotals
from ..events import Fields, Inputs, Observer, PricedCall, RecordingView, StackView
from ..recording import WEIGHTLESS
from ..storages import bytes_of
from ..swap import Swap
from ..tree import Node, PhaseTotals
from .allocations import NEW, OLD, UNKNOWN, Allocations, DeviceMemory
from .chains import Chains
from .contents import Occasion
from .history import History
from .padding import by_name, is_model_call
from .reach import Reach
from .roles import Roles, gradient_of
from .saved import SavedTensors


class MemoryTracker(Observer):
    """Follows each storage that a kernel touches, by weak reference, until it is freed.

    `origin` is the time at which a trace's clock starts, if there is one.
    """

    def __init__(self, origin: float | None = None) -> None:
        self.allocations = Allocations()
        self._saved, self._roles = SavedTensors(self.allocations), Roles(self.allocations)
        self._chains, self._reach = Chains(), Reach()
        self._gradients: dict[int, int] = {}  # bytes, by the id of their parameter
        self._states: dict[int, int] = {}
        self._recent: dict[str, int] = {}  # by device: the most alive since the last priced call
        self._highs: dict[OperatorTotals, dict[str, int]] = {}  # the same, over those calls
        self._syncs: Counter[OperatorTotals] = Counter()  # those that no operator's name shows
        self._has_synced = False  # in the running call
        self._passes = 0  # the backward passes that are running, since checkpoints nest them
        self._allocators: dict[str, _Allocator] = {}
        self._main, self._origin = "cpu", origin

    def started(self, recording: RecordingView, undo: ExitStack) -> None:
        self._recording = recording
        undo.callback(self._stop)
        undo.callback(self._settle_roles)
        _STORAGES.install(undo)
        self._allocators = {str(d): _Allocator(d) for d in compat.accelerators_in_use()}
        for root in recording.forest.named:
            self.model_found(root)

    def model_found(self, root: Node) -> None:
        self._roles.see_model(root)

    def kernel_ran(self, inputs: Inputs, result: Result, operator: Overload | None) -> None:
        read = self.allocations.see(inputs, UNKNOWN)
        written = self.allocations.see(result, NEW)
        if not (read or written):  # such as the marker that torch puts around an optimizer's step
            return
        self._roles.see_read(read)
        name = name_of(operator) if operator else ""
        if (kind := builtin_rule(name).kind) != "view":
            keys = {storage.key for storage in read}
            self._chains.kernel_ran(name, kind, read, [s for s in written if s.key not in keys])
            self._reach.kernel_ran(read, written)
            self._has_synced |= syncs.by_arguments(name, *inputs, result)
        self._note_highs()

    def storage_resized(self, storage: torch.UntypedStorage, had: int) -> None:
        self.allocations.see_storage(storage, UNKNOWN if had else NEW)
        self._note_highs()

    def _note_highs(self) -> None:
        seconds = None if self._origin is None else perf_counter() - self._origin
        for device, memory in self.allocations.devices.items():
            memory.history.mark(self.allocations.occasion, seconds)
            self._recent[device] = max(memory.live, self._recent.get(device, memory.live))
            if device.startswith("cuda"):
                allocator = self._allocators.get(device) or _Allocator(torch.device(device))
                self._allocators[device] = allocator
                allocator.sample(memory.highest)

    def call_priced(self, stack: StackView, call: PricedCall) -> None:
        highs = self._highs.setdefault(call.totals, {})
        while self._recent:
            device, live = self._recent.popitem()
            highs[device] = max(live, highs.get(device, live))
        self._end_occasion(call.place, call.name)
        self._chains.call_priced(totals := call.totals)
        is_sync = self._has_synced or call.name in syncs.ALWAYS
        self._reach.call_priced(
            call.place, escapes=is_sync or totals.is_opaque or totals.rule.kind == COLLECTIVE
        )
        if self._has_synced:
            self._syncs[totals] += 1
            self._has_synced = False

    def _end_occasion(self, place: PhaseTotals, op: str) -> None:
        ended, self.allocations.occasion = self.allocations.occasion, Occasion(place)
        ended.place, ended.op = place, op

    def module_called(self, stack: StackView, inputs: object) -> None:
        self.allocations.occasion.place = stack.top  # in case its first operator raises
        if is_model_call(stack):
            self._roles.see_inputs(inputs)
            module = stack.top.node.module()
            self._roles.see_caches(inputs if module is None else by_name(module, inputs))
        elif stack.top.node.children:
            self._roles.see_caches(inputs)

    def module_returned(self, stack: StackView, result: Result) -> None:
        for token in stack.tokens():  # a caller's weights may be in this module's graph already
            if isinstance(token, Module):
                self._roles.see_gathered(token, self._recording.forest.find(token))
        if is_model_call(stack):
            given = compat.call_inputs(stack.frame) if stack.frame else None  # it may have grown
            self._roles.see_caches([result, given])
        if stack.top.phase != RECOMPUTE:
            self._saved.see_graph(result, stack.owner_of)

    def backward_began(self, stack: StackView, outputs: object) -> None:
        self._passes += 1
        self._reach.backward_began(self.allocations.known(outputs))
        if sum(token is BACKWARD for token in stack.tokens()) == 1:
            self._saved.see_graph(outputs, stack.owner_of)

    def backward_ended(self, outputs: object, keeps_graph: bool) -> None:
        if not keeps_graph:
            self._saved.release_graph(outputs)
        self._passes -= 1
        if not self._passes:
            self._roles.see_gradients(self._recording.forest)

    def optimizer_seen(self, optimizer: Optimizer) -> None:
        for parameter in (weight for group in optimizer.param_groups for weight in group["params"]):
            if state := list(tensors_in(optimizer.state.get(parameter))):  # a wrapper has none
                self.allocations.see(state, OLD)
                self._states[id(parameter)] = sum(map(bytes_of, state))
            self._gradients[id(parameter)] = self.weight_fields(parameter)["gradient_bytes"]
        self._roles.see_optimizer(optimizer, self._recording.forest)

    def _settle_roles(self) -> None:
        try:
            threads.unobserved(self._roles.close, self._recording.forest)
        except Exception as error:
            self._recording.note_fault(error)

    def _stop(self) -> None:
        self.allocations.close()
        for device, allocator in self._allocators.items():
            allocator.stop(self.allocations.devices[device])
        self._reach.close()
        self._saved.close()

    def weight_fields(self, weight: Tensor) -> Fields:
        gradient = gradient_of(weight)
        size = self._gradients.get(id(weight), 0) if gradient is None else bytes_of(gradient)
        return {"gradient_bytes": size, "state_bytes": self._states.get(id(weight), 0)}

    def profile_fields(self, names: dict[Node, str]) -> Fields:
        peaks = {device: memory.peak() for device, memory in self.allocations.devices.items()}
        peaks = {device: peak for device, peak in sorted(peaks.items()) if peak}
        accelerators = [device for device in peaks if device not in ("cpu", WEIGHTLESS)]
        host = WEIGHTLESS if self._recording.is_weightless() else "cpu"
        otherwise = host if host in peaks else next(iter(peaks), host)
        self._main = max(accelerators, key=peaks.__getitem__, default=otherwise)
        allocator = self._allocators.get(self._main)
        history, peak = self.history_and_peak(self._main)
        at_peak, timeline = history.explain(peak, names)
        untouched = allocator.untouched if allocator else None
        return {
            "peak_bytes": peak,
            "peak_bytes_by_device": peaks | ({self._main: peak} if peak else {}),
            "allocator_peak_bytes": allocator.peak if allocator else None,
            "at_peak": at_peak._replace(untouched_bytes=untouched),
            "memory_timeline": timeline,
        }

    def history_and_peak(self, device: str) -> tuple[History, int]:
        memory = self.allocations.devices[device]
        return memory.history, memory.peak()

    def row_fields(self, node: Node) -> Fields:
        return {"saved_bytes": self._saved.bytes_of(node), "is_unused": self._reach.is_unused(node)}

    def work_fields(self, totals: OperatorTotals) -> Fields:
        fields: Fields = {"score_bytes": min(self._chains.score_bytes[totals], totals.bytes)}
        if (high := self._highs.get(totals, {}).get(self._main)) is not None:
            fields["peak_bytes"] = self.allocations.devices[self._main].old + high
        if totals in self._syncs:
            fields["syncs"] = self._syncs[totals]
        return fields


@cache
def name_of(operator: Overload) -> str:
    return operator_name(compat.qualified_name(operator))


class _Allocator:
    """The peak of CUDA's allocator, without resetting the user's statistics.

    If its record rose during the profile, that is the peak. Otherwise the peak is the most that it
    held at the moments when ours rose, which leaves out kernels' scratch space.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._ours = device, -1
        self.peak: int | None = None
        self.untouched: int | None = None  # what it holds at the end beyond the tensors we saw
        self._record = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None

    def sample(self, ours: int) -> None:
        if ours > self._ours:
            self._ours = ours
            self.peak = max(self.peak or 0, torch.cuda.memory_allocated(self._device))

    def stop(self, ours: DeviceMemory) -> None:
        # In a forked child, CUDA is no longer initialised.
        if self._record is not None and torch.cuda.is_initialized():
            record = torch.cuda.max_memory_allocated(self._device)
            self.peak = record if record > self._record else self.peak
            held = torch.cuda.memory_allocated(self._device)
            self.untouched = max(held - ours.old - ours.live, 0)


def _resizing(resize: Function) -> Function:
    """FSDP frees and gathers weights by resizing their storage, which is no operator."""

    def watched(storage: torch.UntypedStorage, size: int) -> object:
        had = storage.nbytes()
        for stack in (stacks := threads.current().stacks):
            threads.notify(stack, "storage_resized", storage, had)
        result = resize(storage, size)
        for stack in stacks:
            threads.notify(stack, "storage_resized", storage, had)
        return result

    return watched


_STORAGES = Swap(
    lambda: compat.sites("torch:UntypedStorage.resize_", _resizing) + compat.saved_hook_sites()
)
