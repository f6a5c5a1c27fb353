"""From any spelling of an operator to its name, and from its name to its built-in rule."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from .. import compat
from ..results.records import UNKNOWN
from . import collectives, elementwise, free, reductions, traffic
from .registry import FINDERS, RULES, Rule, make_rule

NO_RULE = make_rule(UNKNOWN, None, None)
_FOREACH = "_foreach_"
_OPERATORS = {
    f"__{side}{symbol}__": name
    for symbol, name in {
        **{name: name for name in ("add", "sub", "mul", "div", "matmul", "pow", "neg", "abs")},
        **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
        **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
        "truediv": "div",
        "floordiv": "floor_divide",
        "mod": "remainder",
        "invert": "bitwise_not",
        "lshift": "bitwise_left_shift",
        "rshift": "bitwise_right_shift",
    }.items()
    for side in ("", "r", "i")
}


def operator_name(spelling: str) -> str:
    """One name for ``add``, ``add_``, ``__radd__`` and ``aten::add.Tensor``."""
    name = spelling.partition(".")[0].removeprefix("aten::")
    if "::" in name:
        return collectives.KINDS.get(name, name)
    return _OPERATORS.get(name) or (name if name.endswith("__") else name.removesuffix("_"))


def overloads(name: str) -> list[Any]:
    """The dispatcher's operators that go by this name."""
    namespace, _, base = name.rpartition("::")
    library = getattr(torch.ops, namespace or "aten")
    packets = [getattr(library, spelling, None) for spelling in (base, f"{base}_")]
    found = [packet for packet in packets if hasattr(packet, "overloads")]
    return [getattr(packet, overload) for packet in found for overload in packet.overloads()]  # type: ignore[union-attr]


@cache
def builtin_rule(name: str) -> Rule:
    if name in RULES:
        return RULES[name]
    if name.startswith(_FOREACH):
        return _for_each(builtin_rule(name.removeprefix(_FOREACH)))
    if name.startswith("prims::"):  # what Python decompositions end in
        namesake = builtin_rule(name.removeprefix("prims::"))
        if namesake.price in (elementwise.per_output, reductions.per_input):
            return namesake
    if found := next(filter(None, (find(name) for find in FINDERS)), None):
        return found
    operators = overloads(name)
    tags = {tag for operator in operators for tag in operator.tags}
    if torch.Tag.inplace_view in tags or any(operator.is_view for operator in operators):
        return free.VIEW
    if torch.Tag.view_copy in tags:
        return free.COPY
    if compat.REDUCTION_TAG in tags:
        return RULES["sum"]
    if torch.Tag.pointwise in tags:
        return RULES["sub"]
    return NO_RULE


def _for_each(single: Rule) -> Rule:
    estimate = single.traffic and traffic.over_lists(single.traffic)
    if single.price is None:
        return replace(single, traffic=estimate)
    if single.price in (elementwise.per_output, reductions.per_input, reductions.extremum):
        return make_rule(single.kind, elementwise.per_listed_element, estimate, single.deepspeed)
    return NO_RULE
