"""The opt-in lists of single events. Each is capped, so memory stays bounded."""

from functools import cache
from typing import Any

from torch import Tensor

from ..results.records import Shape
from ..rules.tensors import tensors_in

DEFAULT_CAP = 100_000


class CappedLog:
    def __init__(self, option: str, cap: bool | int) -> None:
        if not isinstance(cap, int) or cap < 0:
            raise ValueError(f"{option} is True, False or the most entries to keep, not {cap!r}")
        self.option = option
        self.cap = DEFAULT_CAP if cap is True else int(cap)
        self.entries: list[tuple[Any, ...]] = []
        self.dropped = 0

    def has_room(self) -> bool:
        """Ask once for each event: one that finds no room is counted as dropped."""
        if len(self.entries) < self.cap:
            return True
        self.dropped += bool(self.cap)
        return False

    def notes(self) -> list[str]:
        if not self.dropped:
            return []
        return [
            f"{self.option} reached its cap of {self.cap:,} entries, so the last {self.dropped:,}"
            " are not listed; the totals include them"
        ]


def shapes_in(value: Any) -> tuple[Shape, ...]:
    return tuple(map(_shape, tensors_in(value)))


def _shape(tensor: Tensor) -> Shape:
    """A ragged or symbolic dimension is -1."""
    if tensor.is_nested and type(tensor) is Tensor:
        return (tensor.size(0), *[-1] * (tensor.dim() - 1))
    return tuple(size if type(size) is int else -1 for size in tensor.shape)


def dtype_name(tensor: Tensor | None) -> str:
    return "" if tensor is None else _name_of(tensor.dtype)


@cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
