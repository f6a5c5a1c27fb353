"""Importing a library that patchprof does not require."""

import importlib
import warnings
from typing import Any

# By import name: the extra that installs it, and the releases that it has been tried with
_LIBRARIES = {
    "deepspeed": ("deepspeed", "0.20"),
    "lightning": ("lightning", "2"),
    "peft": ("peft", "0"),
    "timm": ("timm", "1"),
    "torchvision": ("torchvision", "0"),
    "transformers": ("transformers", "5"),
}


def require(name: str) -> Any:
    package = name.partition(".")[0]
    extra, tried = _LIBRARIES[package]
    try:
        library = importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"this needs {package}, which is not installed: pip install {extra}"
        raise ModuleNotFoundError(message, name=package) from None
    if not f"{library.__version__}.".startswith(f"{tried}."):
        warnings.warn(
            f"patchprof has been tried with {package} {tried}.x, not with {library.__version__}",
            stacklevel=2,
        )
    return importlib.import_module(name)
