"""Estimates of the bytes that a call moves through memory, from its result and arguments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .tensors import PLAIN, stored

# The last argument is the size of the call's arguments, or -1 if nobody has added it up yet.
Estimate = Callable[[Any, tuple[Any, ...], int], int]
_SEQUENCES = tuple, list


def size_of(value: Any) -> int:
    size = 0
    for member in value if isinstance(value, _SEQUENCES) else (value,):
        if type(member) in PLAIN or (type(member) is not int and isinstance(member, Tensor)):
            try:
                size += member.nbytes
            except RuntimeError:  # sparse, or symbolic
                size += stored(member) * member.element_size()
        elif isinstance(member, _SEQUENCES):
            size += size_of(member)
    return size


def reads_and_writes(result: Any, args: tuple[Any, ...], read: int) -> int:
    try:
        return (read if read >= 0 else size_of(args)) + result.nbytes
    except (AttributeError, RuntimeError):
        return size_of(args) + size_of(result)


def writes(result: Any, args: tuple[Any, ...], read: int) -> int:
    return size_of(result)


def copies(result: Any, args: tuple[Any, ...], read: int) -> int:
    """Only what is written was read: a lookup does not read its whole table."""
    return 2 * size_of(result)


def converts(result: Any, args: tuple[Any, ...], read: int) -> int:
    """A conversion with nothing to do returns its input."""
    return 0 if not args or result is args[0] else size_of(result) + size_of(args[0])


def updates(result: Any, args: tuple[Any, ...], read: int) -> int:
    """A write into part of a tensor moves about as much as its other arguments hold."""
    return 2 * size_of(args[1:])


def over_lists(single: Estimate) -> Estimate:
    """A kernel that changes a list of tensors in place returns nothing, but writes that list."""

    def estimate(result: Any, args: tuple[Any, ...], read: int) -> int:
        return single(args[:1] if result is None else result, args, read)

    return estimate
