"""Memory tracking: the peak on each device, and what is in it."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import compat
from ...compat import Function, Overload, Result
from ...results.records import BACKWARD, RECOMPUTE
from ...rules.tensors import tensors_in
from .. import threads, weights
from ..accumulators import OperatorTotals
from ..events import Fields, Inputs, Observer, PricedCall, RecordingView, StackView
from ..recording import WEIGHTLESS
from ..storages import bytes_of
from ..swap import Swap
from ..tree import Node
from .allocations import NEW, OLD, UNKNOWN, Allocations
from .saved import SavedTensors


class MemoryTracker(Observer):
    """Follows each storage that a kernel touches, by weak reference, until it is freed."""

    def __init__(self) -> None:
        self.allocations = Allocations()
        self._saved = SavedTensors(self.allocations)
        self._gradients: dict[int, int] = {}  # bytes, by the id of their parameter
        self._states: dict[int, int] = {}
        self._recent: dict[str, int] = {}  # by device: the most alive since the last priced call
        self._highs: dict[OperatorTotals, dict[str, int]] = {}  # the same, over those calls
        self._allocators: dict[str, _Allocator] = {}
        self._main = "cpu"

    def started(self, recording: RecordingView, undo: ExitStack) -> None:
        self._recording = recording
        undo.callback(self._stop)
        _STORAGES.install(undo)
        self._allocators = {str(d): _Allocator(d) for d in compat.accelerators_in_use()}
        for root in recording.forest.named:
            self.model_found(root)

    def model_found(self, root: Node) -> None:
        modules = {id(m): m for node in root.descendants() if (m := node.module()) is not None}
        for module in modules.values():
            held = list(weights.tensors_of(module))
            self._mark_as_weights(held, OLD)
            self.allocations.see([_gradient_of(weight) for weight in held], OLD)
            self.allocations.devices["cpu"].old += weights.packed_bytes(module)

    def _mark_as_weights(self, tensors: Iterable[Tensor | None], origin: str) -> None:
        for storage in self.allocations.see(list(tensors), origin):
            storage.is_weight = True

    def kernel_ran(self, inputs: Inputs, result: Result, operator: Overload | None) -> None:
        self.allocations.see(inputs, UNKNOWN)
        self.allocations.see(result, NEW)
        self._note_highs()

    def storage_resized(self, storage: torch.UntypedStorage, had: int) -> None:
        self.allocations.see_storage(storage, UNKNOWN if had else NEW)
        self._note_highs()

    def _note_highs(self) -> None:
        for device, memory in self.allocations.devices.items():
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

    def module_returned(self, stack: StackView, result: Result) -> None:
        # Under FSDP or ZeRO-3, a module that is running holds its gathered weights.
        self._mark_as_weights((w for _, w in compat.parameters(stack.token).items()), UNKNOWN)
        if stack.top.phase != RECOMPUTE:
            self._saved.see_graph(result, stack.owner_of)

    def backward_began(self, stack: StackView, outputs: object) -> None:
        if sum(token is BACKWARD for token in stack.tokens()) == 1:
            self._saved.see_graph(outputs, stack.owner_of)

    def backward_ended(self, outputs: object, keeps_graph: bool) -> None:
        if not keeps_graph:
            self._saved.release_graph(outputs)

    def optimizer_seen(self, optimizer: Optimizer) -> None:
        for parameter in (weight for group in optimizer.param_groups for weight in group["params"]):
            if state := list(tensors_in(optimizer.state.get(parameter))):  # a wrapper has none
                self.allocations.see(state, OLD)
                self._states[id(parameter)] = sum(map(bytes_of, state))
            self._gradients[id(parameter)] = self.weight_fields(parameter)["gradient_bytes"]

    def _stop(self) -> None:
        for allocator in self._allocators.values():
            allocator.stop()
        self.allocations.close()
        self._saved.close()

    def weight_fields(self, weight: Tensor) -> Fields:
        gradient = _gradient_of(weight)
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
        return {
            "peak_bytes": peaks.get(self._main, 0),
            "peak_bytes_by_device": peaks,
            "allocator_peak_bytes": allocator.peak if allocator else None,
        }

    def row_fields(self, node: Node) -> Fields:
        return {"saved_bytes": self._saved.bytes_of(node)}

    def work_fields(self, totals: OperatorTotals) -> Fields:
        high = self._highs.get(totals, {}).get(self._main)
        return (
            {} if high is None else {"peak_bytes": self.allocations.devices[self._main].old + high}
        )


def _gradient_of(weight: Tensor) -> Tensor | None:
    """Megatron adds gradients up in a buffer of its own, and leaves ``grad`` empty."""
    return getattr(weight, "main_grad", weight.grad) if weight.is_leaf else None


class _Allocator:
    """The peak of CUDA's allocator, without resetting the user's statistics.

    If its record rose during the profile, that is the peak. Otherwise the peak is the most that it
    held at the moments when ours rose, which leaves out kernels' scratch space.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._ours = device, -1
        self.peak: int | None = None
        self._record = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None

    def sample(self, ours: int) -> None:
        if ours > self._ours:
            self._ours = ours
            self.peak = max(self.peak or 0, torch.cuda.memory_allocated(self._device))

    def stop(self) -> None:
        # In a forked child, CUDA is no longer initialised.
        if self._record is not None and torch.cuda.is_initialized():
            record = torch.cuda.max_memory_allocated(self._device)
            self.peak = record if record > self._record else self.peak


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
