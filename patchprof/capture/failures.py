"""What a profiled block raised, and where."""

import os
import traceback
from contextlib import suppress
from types import FrameType

import torch
from torch.optim import Optimizer

from .. import compat
from ..results.records import (
    BACKWARD,
    FORWARD,
    OPTIMIZER,
    OUT_OF_MEMORY_NOTE,
    RAISED_NOTE,
    RECOMPUTE,
    Note,
)
from .accumulators import describe
from .callers import receiver
from .recording import Recording
from .tree import Node

_LIBRARIES = tuple(
    folder + os.sep
    for folder in (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
)
_DOING = {
    FORWARD: "",
    RECOMPUTE: "the recomputation of ",
    BACKWARD: "the backward pass of ",
}


def failure_note(error: BaseException, recording: Recording, names: dict[Node, str]) -> Note:
    steps = list(traceback.walk_tb(error.__traceback__))
    own = [step for step in steps if not step[0].f_code.co_filename.startswith(_LIBRARIES)]
    parts = [f"the block raised {type(error).__name__}"]
    parts += filter(None, [_place([frame for frame, _ in steps], recording, names)])
    parts += (f"at {os.path.basename(f.f_code.co_filename)}:{line}" for f, line in own[-1:])
    message = _message(error)
    said = " ".join(parts) + f" ({message})" * bool(message)
    causes = filter(None, (error, error.__cause__))  # a trainer may wrap it in an error of its own
    code = OUT_OF_MEMORY_NOTE if any(map(_is_out_of_memory, causes)) else RAISED_NOTE
    return Note(code, f"{said}, so these figures end there")


def _message(error: BaseException) -> str:
    with suppress(Exception):  # an error's own __str__ may raise
        return describe(error).partition(": ")[2].rstrip(". ")
    return ""


def _is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and MPS raise a plain RuntimeError."""
    is_said = any(words in _message(error) for words in ("out of memory", "can't allocate memory"))
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _place(frames: list[FrameType], recording: Recording, names: dict[Node, str]) -> str:
    """`frames` are from the outermost to the one that raised."""
    phase, node = FORWARD, None
    for frame in frames:
        if frame.f_code is compat.ENGINE_CODE:
            phase, node = BACKWARD, recording.failed_in_backward
        elif isinstance(owner := receiver(frame), Optimizer):
            phase, node = OPTIMIZER, None
        elif found := recording.forest.find(owner):
            phase, node = RECOMPUTE if phase in (BACKWARD, RECOMPUTE) else FORWARD, found
    if phase == OPTIMIZER:
        return "in the optimizer's step"
    if node not in names or not node.in_model:
        return "" if phase == FORWARD else "in the backward pass"
    name = names[node] or "the model"
    return f"in {_DOING[phase]}{'module ' * name.isdigit()}{name}"
