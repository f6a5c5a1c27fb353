"""The time that a GPU stands idle when the host reads one of its values."""

from ..results.records import Work

_LAUNCHES = 2  # the copy and the wake-up take about one launch, and the next kernel's takes another


def stall_seconds(work: Work, launch: float) -> float:
    """The least that its syncs cost. `launch` is the seconds in which the host issues a kernel."""
    return work.syncs * _LAUNCHES * launch
