"""Keeping the fallback at the bottom of a thread's dispatch modes, where the user's see no change.

It is pushed and removed directly: ``__enter__`` sets flags for the whole process.
"""

from collections.abc import Callable
from typing import Any

from ..compat import OwnMode, mode_at, mode_count, pop_mode, push_mode


class BottomMode(OwnMode):
    """torch carries a mode to the threads that it runs itself, so this one names its own."""

    def __init__(self, thread: Any) -> None:
        super().__init__()
        self.thread = thread


def put_at_bottom(bottom: BottomMode | None) -> None:
    """Remove any mode of this kind, and put `bottom` beneath the rest."""
    modes = [pop_mode(None) for _ in range(mode_count())]
    for mode in (bottom, *(mode for mode in reversed(modes) if not isinstance(mode, BottomMode))):
        if mode is not None:
            push_mode(mode)


def present() -> BottomMode | None:
    modes = map(mode_at, range(mode_count()))
    return next((mode for mode in modes if isinstance(mode, BottomMode)), None)


def is_alone() -> bool:
    return mode_count() == 1 and isinstance(mode_at(0), BottomMode)


def without_top(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    mode = mode_at(mode_count() - 1)
    try:
        pop_mode(None)
        return function(*args, **kwargs)
    finally:
        push_mode(mode)
