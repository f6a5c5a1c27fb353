"""The storages that are alive, and the most bytes that they have held at once on each device."""

import weakref
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ... import compat
from ..storages import parts_in
from .contents import Contents, Occasion
from .history import History, Stay

# Where a storage that is seen for the first time came from
NEW = "an operator made it"
OLD = "it dates from before the profile"
UNKNOWN = "it is either old, or came from numpy or another process"


class _Arrival(NamedTuple):
    """A storage of unknown age."""

    peak_before: int
    earlier: Stay  # from the start until it was first seen


class DeviceMemory:
    """Old bytes were there at every earlier peak, so they are kept apart and added at the end."""

    def __init__(self) -> None:
        self.old = self.live = self.highest = 0  # the last two are counted from `old`
        self.arrivals: dict[int, _Arrival] = {}
        self.history = History()

    def peak(self) -> int:
        """An arrival that is still alive is taken to be old, and one that has gone to be new."""
        highest, later = self.highest, 0
        for before, earlier in reversed(self.arrivals.values()):
            later += earlier.size
            highest = max(highest, before + later)
        return self.old + highest

    def add_old(self, contents: Contents, size: int) -> Stay:
        self.old += size
        return self.history.begin(contents, size, is_old=True)

    def add_arrival(self, key: int, contents: Contents, size: int) -> None:
        earlier = self.history.begin(contents, size, is_old=True)
        self.history.end(earlier)
        earlier.may_change = True
        self.arrivals[key] = _Arrival(self.highest, earlier)


class Storage(weakref.ref):
    key = size = 0
    memory: DeviceMemory
    contents: Contents
    stay: Stay | None = None  # None while it is empty, and once it is freed
    is_weight = is_saved = False

    def set_saved(self, is_saved: bool) -> None:
        """It was saved from its start, but after its graph has gone it is not."""
        self.is_saved = is_saved
        if self.stay and is_saved:
            self.stay.is_saved = True
        elif self.stay:
            self.restart()

    def restart(self) -> None:
        """End its stay, and begin another unless it is empty."""
        history = self.memory.history
        if self.stay:
            history.end(self.stay)
        self.stay = history.begin(self.contents, self.size) if self.size else None


class Allocations:
    def __init__(self) -> None:
        self.devices: defaultdict[str, DeviceMemory] = defaultdict(DeviceMemory)
        self.occasion = Occasion()  # the call that is running
        self._storages: dict[int, Storage] = {}
        # A builtin fills this, since a callback written in Python would swallow Ctrl-C.
        self._freed: list[Storage] = []

    def see(self, value: object, origin: str) -> list[Storage]:
        return [self.see_storage(raw, origin, part) for part, raw in parts_in(value)]

    def known(self, value: object) -> list[Storage]:
        """Those of a value's storages that have been seen already."""
        self.forget_freed()
        found = (self._storages.get(compat.storage_key(raw)) for _, raw in parts_in(value))
        return [storage for storage in found if storage is not None]

    def see_storage(
        self, raw: torch.UntypedStorage, origin: str = UNKNOWN, tensor: Tensor | None = None
    ) -> Storage:
        if self._freed:  # first, since a new storage may have a freed one's key
            self.forget_freed()
        key, size = compat.storage_key(raw), raw.nbytes()
        storage = self._storages.get(key)
        if storage is None:
            storage = Storage(raw, self._freed.append)
            storage.key, storage.memory = key, self.devices[str(raw.device)]
            storage.contents = contents = _contents_of(tensor)
            self._storages[key] = storage
            if origin is OLD:
                storage.stay, storage.size = storage.memory.add_old(contents, size), size
            elif origin is UNKNOWN:
                storage.memory.add_arrival(key, contents, size)
            else:
                contents.maker = self.occasion
        if size != storage.size:
            memory = storage.memory
            memory.live += size - storage.size
            memory.highest, storage.size = max(memory.highest, memory.live), size
            storage.restart()
        return storage

    def forget_freed(self) -> None:
        while self._freed:
            if storage := self._storages.pop(self._freed.pop().key, None):
                storage.memory.live -= storage.size
                if arrival := storage.memory.arrivals.pop(storage.key, None):
                    arrival.earlier.size, arrival.earlier.may_change = 0, False
                if storage.stay:
                    storage.memory.history.end(storage.stay)
                    storage.stay = None

    def close(self) -> None:
        self.forget_freed()
        self._storages.clear()  # and with them the callbacks on the user's tensors


def _contents_of(tensor: Tensor | None) -> Contents:
    if tensor is None:
        return Contents()
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return Contents(shape if all(type(size) is int for size in shape) else (), tensor.dtype)
