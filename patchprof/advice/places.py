"""Naming the modules that a piece of advice is about."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from ..results.measurements import Measurements
from ..results.records import OUTSIDE_NAME

MOST_OF_A_KIND = 3  # pieces of advice with one code


def by_likeness(amounts: Iterable[tuple[str, int]]) -> list[Counter[str]]:
    """The largest few groups of modules whose names differ only in their blocks' numbers."""
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, amount in amounts:
        groups[re.sub(r"(?<![^.])\d+(?=\.|$)", "", name)][name] += amount
    return sorted(groups.values(), key=Counter.total, reverse=True)[:MOST_OF_A_KIND]


def summed(amounts: Iterable[tuple[str, int]]) -> Counter[str]:
    found: Counter[str] = Counter()
    for name, amount in amounts:
        found[name] += amount
    return found


def main(amounts: Counter[str]) -> str:
    """The first of those with the most."""
    return amounts.most_common(1)[0][0]


def spoken(amounts: Counter[str]) -> str:
    """Such as "blocks.0.attention and 11 more"."""
    name, others = main(amounts), len(amounts) - 1
    said = {"": "the model", OUTSIDE_NAME: "code outside the model"}.get(name, name)
    said = f"module {said}" if said.isdigit() else said
    return f"{said} and {others:,} more" if others else said


def whole(profile: Measurements) -> str:
    """The row for advice on the whole step."""
    return "" if "" in profile else profile.modules[0].name


def times(number: int) -> str:
    return {1: "once", 2: "twice"}.get(number, f"{number:,} times")
