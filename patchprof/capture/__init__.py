"""Watching a run. The layers above use only what this file offers."""

from ..compat import Site
from .accumulators import OperatorTotals
from .bystanders import can_rehearse
from .callers import frames, receiver
from .compiled.graphs import CompilerWatch
from .compiled.source import hearing_compiled_calls
from .events import Fields, Inputs, Observer, PricedCall, StackView
from .mps import Mps
from .observers.allocations import Storage
from .observers.contents import Contents
from .observers.history import History, Stay
from .observers.memory import MemoryTracker, name_of
from .observers.shapes import shapes_in
from .recorder import Recorder, calibrate, is_profiling
from .snapshot import inclusive_seconds, take_snapshot
from .sources.dispatch import count_as_run
from .sources.functions import (
    disable_functional_hooks,
    disable_tensor_hooks,
    enable_functional_hooks,
    enable_tensor_hooks,
)
from .sources.scopes import Scope
from .stopwatch import MARK, Reading, Stopwatch
from .storages import bytes_of, storages_of
from .swap import Swap
from .threads import unobserved
from .tree import Forest, Node, PhaseTotals

__all__ = [
    "MARK",
    "CompilerWatch",
    "Contents",
    "Fields",
    "Forest",
    "History",
    "Inputs",
    "MemoryTracker",
    "Mps",
    "Node",
    "Observer",
    "OperatorTotals",
    "PhaseTotals",
    "PricedCall",
    "Reading",
    "Recorder",
    "Scope",
    "Site",
    "StackView",
    "Stay",
    "Stopwatch",
    "Storage",
    "Swap",
    "bytes_of",
    "calibrate",
    "can_rehearse",
    "count_as_run",
    "disable_functional_hooks",
    "disable_tensor_hooks",
    "enable_functional_hooks",
    "enable_tensor_hooks",
    "frames",
    "hearing_compiled_calls",
    "inclusive_seconds",
    "is_profiling",
    "name_of",
    "receiver",
    "shapes_in",
    "storages_of",
    "take_snapshot",
    "unobserved",
]
