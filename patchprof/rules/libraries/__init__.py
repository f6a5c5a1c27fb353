"""Prices for other libraries' kernels, a file a library. No library is ever imported.

Operators go in the one table, by name. A kernel that bypasses the dispatcher is priced through the
function that launches it, once that function's module has been imported.
"""

import sys
from typing import Any

from ..custom import Method
from ..registry import Rule
from . import apex, bitsandbytes, deepspeed, flash_attn, liger, mamba, torchao, xformers  # noqa: F401
from .launchers import LAUNCHERS


def library_rules() -> dict[Any, Rule]:
    """Rules for the functions, methods and Triton kernels of the libraries that are imported.

    A `Method`'s owner is a class or a Python module. Its rule gets the call's result and arguments
    (with ``self`` or ``ctx``), and whatever runs inside the call is not counted again.
    """
    found: dict[Any, Rule] = {}
    for module in filter(sys.modules.__contains__, LAUNCHERS):
        for launcher in LAUNCHERS[module]:
            *path, attribute = launcher.path.split(".")
            owner: Any = sys.modules[module]
            for name in path:
                owner = getattr(owner, name, None)
            if (function := getattr(owner, attribute, None)) is not None:  # releases differ
                target = function if launcher.is_triton else Method(owner, attribute, launcher.name)
                found[target] = launcher.rule
    return found
