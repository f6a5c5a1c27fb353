"""What a recording tells the observers that its options add."""

from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from ..compat import Args, GraphNode, Kwargs, Overload, Result
from ..results.records import Note
from .accumulators import OperatorTotals
from .clocks import Timeline
from .tree import Forest, Node, PhaseTotals

Inputs = tuple[Args, Kwargs]
Fields = dict[str, Any]  # values for a record of a profile, by field
# An entry below a stack's top: the one below it in turn, then its token, frame and place.
Entry = tuple["Entry | None", object, FrameType | None, PhaseTotals]


class RecordingView(Protocol):
    """What an observer may ask of its `Recording`."""

    forest: Forest

    def is_weightless(self) -> bool: ...
    def note_fault(self, error: Exception) -> None: ...


class StackView(Protocol):
    """What an observer may ask of a thread's `Stack`."""

    top: PhaseTotals
    token: object
    frame: FrameType | None
    beneath: Entry | None
    timeline: Timeline
    muted: int

    def tokens(self) -> list[object]: ...
    def owner_of(self, graph_node: GraphNode) -> Node: ...


class PricedCall(NamedTuple):
    """What observers are told of a call."""

    name: str
    inputs: Inputs
    result: Result
    place: PhaseTotals
    totals: OperatorTotals
    counts: tuple[int, ...]  # its MACs, FLOPs and fvcore's terms


class Observer:
    """An option's view of a run. It owns its state, and overrides the events that it needs."""

    needs_counts = False  # whether it must have each call's counts, even if a device must wait

    def started(self, recording: RecordingView, undo: ExitStack) -> None: ...
    def guest_came(self, stack: StackView) -> None: ...
    def entered(self, stack: StackView) -> None: ...
    def leaving(self, stack: StackView) -> None: ...
    def model_found(self, root: Node) -> None: ...
    def module_called(self, stack: StackView, inputs: object) -> None: ...
    def module_returned(self, stack: StackView, result: Result) -> None: ...
    def kernel_ran(self, inputs: Inputs, result: Result, operator: Overload | None) -> None: ...
    def storage_resized(self, storage: UntypedStorage, had: int) -> None: ...
    def call_priced(self, stack: StackView, call: PricedCall) -> None: ...
    def backward_began(self, stack: StackView, outputs: object) -> None: ...
    def backward_ended(self, outputs: object, keeps_graph: bool) -> None: ...
    def compiled_code_ran(self, stack: StackView, graph_caller: FrameType | None) -> None: ...
    def optimizer_seen(self, optimizer: Optimizer) -> None: ...

    def released(self) -> None: ...

    def weight_fields(self, weight: Tensor) -> Fields:
        return {}

    def row_fields(self, node: Node) -> Fields:
        return {}

    def work_fields(self, totals: OperatorTotals) -> Fields:
        return {}

    def profile_fields(self, names: dict[Node, str]) -> Fields:
        return {}

    def notes(self) -> list[Note]:
        return []
