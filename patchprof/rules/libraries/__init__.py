"""Prices for other libraries' kernels, a file a library. No library is ever imported."""

import sys

from ..custom import Method, Target
from ..lookup import builtin_rule
from ..registry import Rule


def library_rules() -> dict[Target, Rule]:
    """Rules for the methods and functions of the libraries that are imported by now.

    A `Method`'s owner is a class or a Python module. Its rule gets the call's result and arguments
    (with ``self`` or ``ctx``), and whatever runs inside the call is not counted again.
    """
    # ZeRO-3 swaps F.linear for a function of its own, which must cost the same.
    zero = getattr(
        sys.modules.get("deepspeed.runtime.zero.linear"), "LinearFunctionForZeroStage3", None
    )
    return {Method(zero, "forward", "linear"): builtin_rule("linear")} if zero else {}
