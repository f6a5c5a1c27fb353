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


LAUNCHERS: dict[str, list[Launcher]] = defaultdict(list)  # by the name of a Python module


def register_launchers(places: str, rule: Rule) -> None:
    """Each of `places` is ``module:function`` or ``module:Class.method``."""
    for place in places.split():
        module, _, path = place.partition(":")
        name = path if "." in path else f"{module.partition('.')[0]}.{path}"
        LAUNCHERS[module].append(Launcher(path, name, rule))


def launches(
    places: str,
    kind: str,
    *,
    estimate: traffic.Estimate = traffic.reads_and_writes,
) -> Callable[[_P], _P]:
    """As `prices`, for launchers."""

    def decorate(price: _P) -> _P:
        register_launchers(places, make_rule(kind, price, estimate))
        return price

    return decorate
