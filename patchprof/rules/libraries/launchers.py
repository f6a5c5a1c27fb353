"""The functions through which libraries reach kernels that the dispatcher never sees."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from .. import traffic
from ..registry import Price, Rule, make_rule

_P = TypeVar("_P", bound=Price)


class Launcher(NamedTuple):
    path: str  # inside its module
    name: str  # in reports
    rule: Rule
    is_triton: bool = False


LAUNCHERS: dict[str, list[Launcher]] = defaultdict(list)  # by the name of a Python module


def register_launchers(places: str, rule: Rule, *, is_triton: bool = False) -> None:
    """Each of `places` is ``module:function`` or ``module:Class.method``."""
    for place in places.split():
        module, _, path = place.partition(":")
        name = path if "." in path or is_triton else f"{module.partition('.')[0]}.{path}"
        LAUNCHERS[module].append(Launcher(path, name, rule, is_triton))


def launches(
    places: str,
    kind: str,
    *,
    is_triton: bool = False,
    estimate: traffic.Estimate = traffic.reads_and_writes,
) -> Callable[[_P], _P]:
    """As `prices`, for launchers. A Triton kernel's price gets the grid in place of a result."""

    def decorate(price: _P) -> _P:
        register_launchers(places, make_rule(kind, price, estimate), is_triton=is_triton)
        return price

    return decorate
