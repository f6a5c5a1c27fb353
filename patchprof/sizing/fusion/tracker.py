"""The observer that notes a step's kernels, and gives its profile the fused figures."""

import weakref
from collections import Counter
from collections.abc import Container

import torch
from torch import Tensor
from torch.nn import Module

from ... import compat
from ...api.batches import named_tensors
from ...capture import (
    Contents,
    Fields,
    History,
    Inputs,
    MemoryTracker,
    Node,
    OperatorTotals,
    PricedCall,
    StackView,
    bytes_of,
    name_of,
    storages_of,
)
from ...compat import Overload, Result
from ...results.records import COLLECTIVE, OPTIMIZER
from ...rules import recurrent, traffic
from ...rules.lookup import builtin_rule
from ...rules.tensors import tensors_in
from . import groups, memory, operators, saving
from .graph import Access, Buffer, Kernel, Value


class _Watch(weakref.ref):
    """On a storage, to learn when the eager run frees it."""

    key: int
    buffer: Buffer


class FusingTracker(MemoryTracker):
    """The forward pass is taken for one graph, and the backward pass for another."""

    def __init__(self, model: Module, device: torch.device, unfused: Container[Module]) -> None:
        """The own operators of the modules in `unfused` are left as they are."""
        super().__init__()
        self._model, self._device, self._unfused = model, device, unfused
        self._eager = self.allocations.devices[str(device)].history
        self._eager.can_thin = False
        self._kernels: list[Kernel] = []
        self._priced = 0  # the kernels that know their call
        self._last_backward = 0  # the kernels that ran before the latest backward pass ended
        self._buffers: list[Buffer] = []
        self._watches: dict[int, _Watch] = {}
        self._freed: list[_Watch] = []
        self._outputs: list[tuple[Contents, int]] = []  # those with gradients, and their bytes
        self._costs = groups.Costs(Counter(), Counter())
        self._saved_by: Counter[Node] = Counter()
        self._over_images: set[OperatorTotals] = set()  # the 2D convolutions
        self._most_live: dict[OperatorTotals, int] = {}

    def kernel_ran(self, inputs: Inputs, result: Result, operator: Overload | None) -> None:
        super().kernel_ran(inputs, result, operator)
        self._note_freed()
        if operator is not None:
            self._note_kernel(operator, inputs, result)

    def call_priced(self, stack: StackView, call: PricedCall) -> None:
        super().call_priced(stack, call)
        for kernel in self._kernels[self._priced :]:
            kernel.place, kernel.totals = call.place, call.totals
            if call.totals.rule.kind == recurrent.KIND or call.place.node.module() in self._unfused:
                kernel.can_fuse = False
            if call.place.phase == OPTIMIZER:  # which is not compiled
                kernel.can_fuse = False
                for write in kernel.writes:
                    write.value.escapes = True
        self._priced = len(self._kernels)
        is_convolution = call.totals.rule.kind == "convolution"
        if is_convolution and max((t.dim() for t in tensors_in(call.inputs)), default=0) == 4:
            self._over_images.add(call.totals)

    def module_returned(self, stack: StackView, result: Result) -> None:
        super().module_returned(stack, result)
        if stack.token is self._model and self._model not in self._unfused:
            self._note_freed()
            outputs = {id(tensor): tensor for _, tensor in named_tensors(result)}.values()
            self._outputs = [
                (storage.contents, bytes_of(output))
                for output in outputs
                for storage in self.allocations.known(output)[: output.requires_grad]
            ]
            for access in self._accesses(list(outputs)):
                access.value.escapes = True

    def backward_ended(self, outputs: object, keeps_graph: bool) -> None:
        super().backward_ended(outputs, keeps_graph)
        self._last_backward = len(self._kernels)

    def _note_freed(self) -> None:
        while self._freed:
            watch = self._freed.pop()
            watch.buffer.freed = len(self._kernels)
            del self._watches[watch.key]

    def _note_kernel(self, operator: Overload, inputs: Inputs, result: Result) -> None:
        name, (args, kwargs) = name_of(operator), inputs
        rule = builtin_rule(name)
        if rule.kind == "view" or (rule.kind == "bookkeeping" and result is None):
            return
        reads = self._accesses((args[operators.ignores_first(name) :], kwargs))
        changed = self._accesses(compat.written_arguments(operator, args, kwargs))
        known = len(self._buffers)
        made = self._accesses(result, is_temporary=rule.kind != "bookkeeping")
        made = [access for access in made if access.value.buffer in self._buffers[known:]]
        if rule.kind == "bookkeeping" or not (made or changed or rule.kind == COLLECTIVE):
            return
        if rule.traffic is traffic.copies:  # a lookup reads only what it takes
            most = sum(access.bytes for access in made + changed)
            reads = [read._replace(bytes=min(read.bytes, most)) for read in reads]
        can_fuse = operators.can_fuse(name)
        kernel = Kernel(
            time=len(self._kernels),
            reads=reads + [access._replace(bytes=0) for access in changed],
            can_fuse=can_fuse,
            can_repeat=torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()),
            passes=operators.passes(name, args),
            traffic=int(rule.traffic(result, args, -1)) if rule.traffic else 0,
            position=self._eager.clock - 1,
        )
        for read in kernel.reads:
            read.value.readers.append(kernel)
        for access in made + changed:
            buffer = access.value.buffer
            # No graph spans the end of a backward pass, so a sum over several is written each time.
            escapes = buffer.first_seen < self._last_backward
            buffer.values.append(Value(buffer, kernel, escapes))
            kernel.writes.append(access._replace(value=buffer.values[-1]))
        self._kernels.append(kernel)

    def _accesses(self, tensors: object, is_temporary: bool = False) -> list[Access]:
        """`is_temporary` is for the storages that have not been met before."""
        return [
            Access(self._buffer(raw, is_temporary).values[-1], *_extent(tensor, raw))
            for tensor in tensors_in(tensors)
            for raw in storages_of(tensor)
            if raw.device == self._device
        ]

    def _buffer(self, raw: torch.UntypedStorage, is_temporary: bool) -> Buffer:
        key = compat.storage_key(raw)
        if key not in self._watches:
            storage = self.allocations.see_storage(raw)
            buffer = Buffer(storage, raw.nbytes(), len(self._kernels), is_temporary)
            buffer.values.append(Value(buffer))
            self._buffers.append(buffer)
            watch = self._watches[key] = _Watch(raw, self._freed.append)
            watch.key, watch.buffer = key, buffer
        buffer = self._watches[key].buffer
        if raw.nbytes() != buffer.size:  # as FSDP resizes them, which no compiler would manage
            buffer.size, buffer.is_temporary = max(buffer.size, raw.nbytes()), False
        return buffer

    def history_and_peak(self, device: str) -> tuple[History, int]:
        """A snapshot asks for these before any other field, so the step is fused here."""
        kernels = self._kernels[: self._priced]
        self._note_freed()
        for watch in self._watches.values():
            watch.buffer.values[-1].escapes = True
        self._watches.clear()
        groups.set_depths(kernels)
        saving.rewire_backward(kernels)
        self._costs = groups.fuse(kernels)
        self._saved_by = memory.saved_bytes(kernels)
        if not kernels:
            return super().history_and_peak(device)
        history = memory.fused_history(self._eager, kernels, self._buffers, self._outputs)
        for kernel, live in zip(kernels, history.totals(), strict=True):
            self._most_live[kernel.totals] = max(self._most_live.get(kernel.totals, 0), live)
        return history, max(self._most_live.values())

    def row_fields(self, node: Node) -> Fields:
        return super().row_fields(node) | {"saved_bytes": self._saved_by[node]}

    def work_fields(self, totals: OperatorTotals) -> Fields:
        fields = super().work_fields(totals) | {"peak_bytes": self._most_live.get(totals, 0)}
        if totals.rule.kind not in (COLLECTIVE, recurrent.KIND):  # cuDNN runs a recurrent layer
            fields["bytes"] = self._costs.traffic[totals]
            fields["score_bytes"] = fields["score_bytes"] * fields["bytes"] // (totals.bytes or 1)
            fields["fused_calls"] = max(totals.calls - self._costs.launches[totals], 0)
        if totals in self._over_images:  # a compiler lays their tensors out for cuDNN
            fields["nhwc_macs"] = totals.macs
        return fields


def _extent(tensor: Tensor, raw: torch.UntypedStorage) -> tuple[int, int]:
    """The offset and the bytes of the part of a storage that a tensor views."""
    return int(tensor.storage_offset()), min(traffic.size_of(tensor), raw.nbytes())
