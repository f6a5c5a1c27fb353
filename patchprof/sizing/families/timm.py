"""Models of timm, at the input size in their own settings or the one that is asked for."""

from functools import partial

from torch.nn import Module

from ...compat.libraries import require
from ...results import names
from ..inputs import Guess
from ..request import Request
from .family import Caller, Family, Source, image


def find(name: str, request: Request) -> Source:
    timm = require("timm")
    if not timm.is_model(name):
        raise names.unknown("timm model", name, timm.list_models())
    options: dict[str, object] = {}
    settings = timm.models.get_pretrained_cfg(name) if request.sides else None
    if request.sides and settings and settings.fixed_input_size:
        # A ViT is built for one size. Some take only a square's side.
        height, width = request.sides
        options["img_size"] = height if height == width else (height, width)
    return Source(partial(timm.create_model, name, **options))


class Timm(Family):
    @staticmethod
    def recognises(model: Module) -> bool:
        return hasattr(model, "pretrained_cfg")

    def guesses(self, request: Request, call: Caller) -> list[Guess]:
        settings = getattr(self.model, "pretrained_cfg", {})
        return [Guess([image(settings["input_size"], request)], is_sure=True)]

    def enable_checkpointing(self, is_reentrant: bool) -> bool:
        switch = None if is_reentrant else getattr(self.model, "set_grad_checkpointing", None)
        if switch:
            switch()
        return bool(switch)
