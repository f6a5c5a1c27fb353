"""Estimates of the bytes that a call moves through memory, from its result and arguments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .tensors import stored, tensors_in

Estimate = Callable[[Any, tuple[Any, ...]], int]

_LEAVES = frozenset({int, float, bool, str, type(None)})


def size_of(value: Any) -> int:
    return sum(stored(tensor) * tensor.element_size() for tensor in tensors_in(value))


def reads_and_writes(result: Any, args: tuple[Any, ...]) -> int:
    try:
        moved = result.nbytes
        for arg in args:
            kind = type(arg)
            if kind is Tensor or kind is Parameter:
                moved += arg.nbytes
            elif kind not in _LEAVES and not (kind is tuple and arg and type(arg[0]) is int):
                moved += size_of(arg)
    except (AttributeError, RuntimeError):  # several results, or a sparse tensor
        return size_of(result) + size_of(args)
    return moved


def writes(result: Any, args: tuple[Any, ...]) -> int:
    try:
        return result.nbytes
    except (AttributeError, RuntimeError):
        return size_of(result)


def copies(result: Any, args: tuple[Any, ...]) -> int:
    """Only what is written was read: a lookup does not read its whole table."""
    return 2 * writes(result, args)


def converts(result: Any, args: tuple[Any, ...]) -> int:
    """A conversion with nothing to do returns its input."""
    return 0 if not args or result is args[0] else writes(result, args) + writes(args[0], args)


def updates(result: Any, args: tuple[Any, ...]) -> int:
    """A write into part of a tensor moves about as much as its other arguments hold."""
    return 2 * size_of(args[1:])
