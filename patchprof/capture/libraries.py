"""Telling the code that a user installed from the code that they wrote."""

import sys
from pathlib import PurePath

from torch.nn import Module

_INSTALLED = {"site-packages", "dist-packages"}


def is_from_library(module: Module | None) -> bool:
    """torch's own layers do not count, since what else runs in them is a user's hook."""
    home = getattr(getattr(type(module), "forward", None), "__module__", None) or ""
    file = getattr(sys.modules.get(home), "__file__", None) or ""
    return not home.startswith("torch.") and not _INSTALLED.isdisjoint(PurePath(file).parts)
