"""From a spec such as ``torchvision:resnet50`` to a model and its usual inputs."""

import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Module

from ..extras import require
from ..results import names
from . import huggingface
from .shapes import Input

_FORMS = "hf:FOLDER, torchvision:NAME, timm:NAME, package.module:factory or file.py:factory"


class Source(NamedTuple):
    """Finding a model is apart from building it, so that no import runs on the meta device."""

    build: Callable[[], Any]
    usual_inputs: Callable[[Any, int | None], list[Input]]  # from the model and a length
    is_shared: bool = False  # the model is someone else's, so it must be copied


def existing(model: Any) -> Source:
    return Source(lambda: model, inputs_of_any, is_shared=True)


def find(spec: str, trust_remote_code: bool, layers: int | None = None) -> Source:
    kind, _, name = spec.partition(":")
    if not name:
        hint = f"; perhaps hf:{spec}" if "/" in spec and not spec.endswith(".py") else ""
        raise ValueError(f"{spec!r} names no model; write {_FORMS}{hint}")
    if kind == "hf":
        build = huggingface.builder(name, trust_remote_code, layers)
        return Source(build, huggingface.usual_inputs)
    if kind in ("torchvision", "timm"):
        return _torchvision(name) if kind == "torchvision" else _timm(name)
    return _factory(*spec.rsplit(":", 1))


def inputs_of_any(model: Module, seq: int | None) -> list[Input]:
    if hasattr(model, "main_input_name"):
        return huggingface.usual_inputs(model, seq)
    if hasattr(model, "pretrained_cfg"):
        return _images(model.pretrained_cfg["input_size"], seq)  # type: ignore[index]
    raise ValueError(
        f"the inputs of {type(model).__name__} are not known; give their shapes, as in"
        " --input 1x3x224x224 (inputs=['1x3x224x224'])"
    )


def _images(shape: Any, seq: int | None) -> list[Input]:
    if seq is not None:
        raise ValueError("an image model has no sequence length; set its size with --input 1x3xHxW")
    return [Input((1, *shape))]


def _torchvision(name: str) -> Source:
    models = require("torchvision.models")
    builder = models.get_model_builder(
        names.check("torchvision model", name.lower(), models.list_models())
    )
    # Neither may download anything, nor warn of a slow initialisation.
    options: dict[str, Any] = {"weights": None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None
    if name.lower() in ("googlenet", "inception_v3"):
        options["init_weights"] = False

    def usual_inputs(model: Any, seq: int | None) -> list[Input]:
        transforms = next(iter(models.get_model_weights(name))).transforms
        size = getattr(
            model, "image_size", getattr(transforms, "keywords", {}).get("crop_size", 224)
        )
        sides = (size, size) if isinstance(size, int) else tuple(size)
        frames = (16,) if ".video." in builder.__module__ else ()
        return _images((3, *frames, *sides), seq) * (
            2 if ".optical_flow." in builder.__module__ else 1
        )

    return Source(lambda: builder(**options), usual_inputs)


def _timm(name: str) -> Source:
    timm = require("timm")
    if not timm.is_model(name):
        raise names.unknown("timm model", name, timm.list_models())
    return Source(lambda: timm.create_model(name), inputs_of_any)


def _factory(place: str, name: str) -> Source:
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise FileNotFoundError(f"there is no file {place}")
    folder = str(Path(place).resolve().parent) if is_file else os.getcwd()
    if folder not in sys.path:  # as Python does for a script; its imports may come late
        sys.path.insert(0, folder)
    try:
        members = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    except ModuleNotFoundError as error:
        if is_file or not f"{place}.".startswith(f"{error.name}."):
            raise
        raise ValueError(f"there is no module {place!r}; a model is {_FORMS}") from None
    head, _, rest = name.partition(".")
    if head not in members:
        public = [key for key, member in members.items() if callable(member) and key[0] != "_"]
        raise names.unknown("factory", name, public, f"{place} has none by that name")
    found = attrgetter(rest)(members[head]) if rest else members[head]
    is_factory = callable(found) and not isinstance(found, Module)
    return Source(found, inputs_of_any) if is_factory else existing(found)
