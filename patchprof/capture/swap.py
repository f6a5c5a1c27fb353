"""Swapping names for stand-ins, and putting the very same objects back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from .threads import Process

_INHERITED = object()


class Site(NamedTuple):
    owner: Any
    attribute: str
    original: Any
    stand_in: Any


class Swap:
    """A set of replacements. Enabling nests, and the last disable undoes it."""

    def __init__(self, sites: Callable[[], Iterable[Site]]) -> None:
        self._sites = sites
        self._users = self._pauses = 0
        self._swapped: list[tuple[Any, str, Any, Any]] = []

    def enable(self) -> None:
        self._adjust(users=1)

    def disable(self) -> None:
        self._adjust(users=-1)

    @contextmanager
    def paused(self) -> Iterator[None]:
        try:
            self._adjust(pauses=1)
            yield
        finally:
            self._adjust(pauses=-1)

    def _adjust(self, users: int = 0, pauses: int = 0) -> None:
        with Process.lock:
            was_on = self._users and not self._pauses
            self._users = max(self._users + users, 0)
            self._pauses += pauses
            if not self._users or self._pauses:
                try:
                    self._restore()
                finally:
                    self._restore()  # what Ctrl-C cut short, if anything
            elif not was_on:
                self._install()

    def _install(self) -> None:
        for owner, attribute, original, stand_in in self._sites():
            own = vars(owner).get(attribute, _INHERITED)
            if own is original or own is _INHERITED:  # anything else is someone's patch
                self._swapped.append((owner, attribute, own, stand_in))
                setattr(owner, attribute, stand_in)

    def _restore(self) -> None:
        for owner, attribute, own, stand_in in self._swapped:
            if vars(owner).get(attribute) is not stand_in:
                continue  # someone has patched over ours, and theirs stays
            if own is _INHERITED:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, own)
        self._swapped.clear()


class Shared:
    """Something that is set up for its first user, and undone after its last."""

    def __init__(self, set_up: Callable[[ExitStack], None]) -> None:
        self._set_up, self._undo, self._users = set_up, ExitStack(), 0

    def enable(self) -> None:
        self._users += 1
        if self._users == 1:
            self._set_up(self._undo)

    def disable(self) -> None:
        self._users = max(self._users - 1, 0)
        if not self._users:
            self._undo.close()
