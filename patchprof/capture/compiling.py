"""Compiled code hides its operators, so it runs eagerly while any profile is live."""

from collections.abc import Callable

from . import internals


class _Eager:
    def __init__(self) -> None:
        self._users = 0
        self._undo: Callable[[], None] | None = None

    def enable(self) -> None:
        self._users += 1
        if self._users == 1:
            self._undo = internals.force_eager()

    def disable(self) -> None:
        self._users -= 1
        if not self._users and self._undo:
            self._undo()
            self._undo = None


EAGER = _Eager()
