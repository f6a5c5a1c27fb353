"""Naming an option as its caller spells it: ``train=True`` in Python, ``--train`` in a shell."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The first two take one value each, and are repeated. The flag --output names a file.
_FLAGS = {"inputs": "--input", "efficiencies": "--efficiency", "output": "--output-tokens"}
_is_command = ContextVar("is_command", default=False)


@contextmanager
def as_flags() -> Iterator[None]:
    """For a command's own work, and not for a script that it runs."""
    token = _is_command.set(True)
    try:
        yield
    finally:
        _is_command.reset(token)


def flag_of(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def spelled(name: str, value: object = None) -> str:
    """An option, with a value if one is given."""
    if _is_command.get():
        return flag_of(name) if value is None or value is True else f"{flag_of(name)} {value}"
    return f"{name}=" if value is None else f"{name}={value!r}"


def spelled_together(**values: object) -> str:
    return either(", ", " ").join(spelled(name, value) for name, value in values.items())


def either(in_python: str, in_a_command: str) -> str:
    """For what the two do in different ways."""
    return in_a_command if _is_command.get() else in_python
