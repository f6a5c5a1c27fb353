"""What sets calls of one operator apart: their type, their precision and their ranks."""

from typing import Any, NamedTuple

from .registry import Rule
from .tensors import tensors_in


class Variant(NamedTuple):
    dtype: str
    precision: str = ""
    group_size: int = 0


def variant_of(name: str, rule: Rule, result: Any, args: tuple[Any, ...]) -> Variant:
    """Asked at an operator's first call in a module, for a product whose result has another type
    than the one before, and for every collective.
    """
    output = next(tensors_in(result), None)
    return Variant("" if output is None else str(output.dtype).removeprefix("torch."))
