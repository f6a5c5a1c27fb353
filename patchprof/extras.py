"""Importing a library that patchprof does not require."""

import importlib
import re
import warnings
from typing import Any, NamedTuple


class Library(NamedTuple):
    """A release outside those tried gets a warning only if something is known to differ in it."""

    tried: str
    oldest: tuple[int, ...] = ()
    before_that: str = ""  # what differs in a release older than `oldest`


LIBRARIES = {
    "deepspeed": Library("0.20"),
    "diffusers": Library("0.43"),
    "lightning": Library("2.6", (2, 0), "its hooks and import paths are those of another API"),
    "peft": Library("0.22"),
    "timm": Library("1.0"),
    "torchvision": Library("0.29", (0, 14), "it cannot build a model from its name"),
    "transformers": Library("4.51, 4.57 and 5.27"),
}


def require(name: str) -> Any:
    package = name.partition(".")[0]
    known = LIBRARIES[package]
    try:
        library = importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"this needs {package}, which is not installed: pip install {package}"
        raise ModuleNotFoundError(message, name=package) from None
    if tuple(map(int, re.findall(r"\d+", library.__version__))) < known.oldest:
        warnings.warn(
            f"patchprof may not work with {package} {library.__version__}: {known.before_that}."
            f" It has been tried with {known.tried}",
            stacklevel=2,
        )
    return importlib.import_module(name)
