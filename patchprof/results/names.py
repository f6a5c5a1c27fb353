"""Refusing a name that is not known, with the closest ones that are."""

import difflib
from collections.abc import Collection

_FEW = 8
_MOST_COMPARED = 20_000  # difflib takes seconds beyond this


def unknown(what: str, name: object, known: Collection[str], problem: str = "") -> ValueError:
    """The error for a `name` that is not among `known`."""
    message = f"unknown {what} {name!r}" + (f": {problem}" if problem else "")
    choices = list(known)[:_MOST_COMPARED]
    if len(choices) <= _FEW:
        closest = difflib.get_close_matches(str(name), choices, n=_FEW, cutoff=0)
        return ValueError(f"{message}; choose from {_quoted(closest)}" if closest else message)
    closest = [choice for choice in choices if choice.endswith(f".{name}")][:3]
    closest = closest or difflib.get_close_matches(str(name), choices, cutoff=0)
    return ValueError(f"{message}; the closest are {_quoted(closest)}")


def check(what: str, name: str, known: Collection[str]) -> str:
    if not isinstance(name, str) or name not in known:
        raise unknown(what, name, known)
    return name


def _quoted(names: list[str]) -> str:
    return ", ".join(map(repr, names))
