"""Watching a run. The layers above use only what this file offers."""

from .calibration import calibrate as _calibrate
from .callers import frames, receiver
from .fallback import count_as_run
from .memory import bytes_of
from .recorder import Recorder
from .snapshot import snapshot
from .threads import local

__all__ = [
    "Recorder",
    "bytes_of",
    "calibrate",
    "count_as_run",
    "frames",
    "receiver",
    "running_module",
    "snapshot",
    "unobserved",
]


def calibrate() -> None:
    _calibrate(Recorder)


def unobserved(function, *args):  # type: ignore[no-untyped-def]
    return local.state.unobserved(function, *args)


def running_module() -> tuple[str, str]:
    """The dotted name and the type of the module that is running. Both may be empty."""
    if not local.state.stacks:
        return "", ""
    node = local.state.stacks[-1].locate().node
    return ".".join(reversed([above.label for above in node.lineage() if above.parent])), node.type
