"""Building the transformers model that a config describes."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch.nn import Module

from ....compat.libraries import require
from ....results.records import Note
from ....results.spelling import spelled
from ...errors import ImpossibleError
from ...request import Request
from ..checkpoint import Checkpoint, Headers
from ..family import Source
from ..hub import Settings, saved_settings
from . import architecture, checks, fused_attention, loading, media

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# For a config that names no architecture, the first of these that fits it
_HEADS = (
    *("SpeechSeq2Seq", "ImageTextToText", "Seq2SeqLM", "MaskedLM", "CausalLM"),
    *("ImageClassification", "VideoClassification"),
)


def find(source: str, settings: Settings | None, request: Request) -> Source:
    """`settings` are those in the folder `source`, or None if it is a name on the hub."""
    checkpoint, is_trusted = Checkpoint(source), request.trust_remote_code
    settings = settings or _hub_settings(checkpoint)
    checks.check(settings)
    config, headers = _config(source, settings, is_trusted), checkpoint.headers()
    loading.complete(config, checkpoint, headers)
    notes = [] if is_trusted else _stand_in_notes(settings, config)
    if request.layers:
        _keep_layers(config.get_text_config(), request.layers)
        headers = Headers({})
    construct = _builder(config, is_trusted)

    def build() -> Module:
        with checks.blaming(settings):
            return construct()

    family = partial(loading.Loaded, settings=settings, headers=headers, notes=notes)
    return Source(build, family)


def _hub_settings(checkpoint: Checkpoint) -> Settings:
    """Its processors' files are fetched too, so that it is sized as its folder would be."""
    transformers = require("transformers")
    if (file := checkpoint.file("config.json")) is None:
        try:  # for transformers' account of the cause
            file = Path(transformers.utils.cached_file(checkpoint.source, "config.json"))
        except (OSError, TypeError) as error:
            problem = str(error).splitlines()[0]
            raise OSError(
                f"{checkpoint.source} is neither a folder nor a model on the hub: {problem}"
            ) from error
    for name in media.PROCESSOR_FILES:
        checkpoint.file(name)
    return saved_settings(str(file), parts=()) or {}


def _stand_in_notes(settings: Settings, config: PreTrainedConfig) -> list[Note]:
    """For a config that names only classes which transformers lacks."""
    names = ", ".join(map(str, config.architectures or ()))
    if not names or _named_class(config):
        return []
    checks.check_all_read(settings, config, names)
    text = (
        f"transformers has no {names} for this config, so its usual {config.model_type} model is"
        " sized, which may differ"
    )
    return [Note("unknown_architecture", text)]


def _named_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    kinds = (getattr(require("transformers"), str(name), None) for name in config.architectures)
    fitting = (k for k in kinds if isinstance(config, getattr(k, "config_class", None) or ()))
    return next(fitting, None)


def _builder(config: PreTrainedConfig, trust_remote_code: bool) -> Callable[[], Module]:
    config.architectures = config.architectures or []  # some auto classes iterate over it
    if not fused_attention.is_asked_for(config):
        return _constructor(config, trust_remote_code)
    config._attn_implementation = None
    construct = _constructor(config, trust_remote_code)
    return lambda: fused_attention.install(construct())


def _constructor(config: PreTrainedConfig, trust_remote_code: bool) -> Callable[[], Module]:
    """Each model gets its own config, since setting one up changes it."""
    transformers = require("transformers")
    if kind := _named_class(config):
        return lambda: kind._from_config(deepcopy(config))
    heads = (getattr(transformers, f"AutoModelFor{head}") for head in _HEADS)
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    fitting = (h for h in heads if type(config) in h._model_mapping or h.__name__ in remote)
    auto = next(fitting, transformers.AutoModel)
    return lambda: auto.from_config(deepcopy(config), trust_remote_code=trust_remote_code)


def _config(source: str, settings: Settings, trust_remote_code: bool) -> PreTrainedConfig:
    transformers, path = require("transformers"), Path(source).expanduser()
    if settings.get("model_type") in transformers.CONFIG_MAPPING and not trust_remote_code:
        with checks.blaming(settings):
            kind = transformers.CONFIG_MAPPING[settings["model_type"]]
            config = kind.from_dict(deepcopy(settings))
        config.name_or_path = str(path)
        return config
    try:
        where = str(path) if path.exists() else source
        return transformers.AutoConfig.from_pretrained(where, trust_remote_code=trust_remote_code)
    except OSError as error:
        problem = str(error).splitlines()[0]
        raise OSError(f"{source} is neither a folder nor a model on the hub: {problem}") from error
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"{source} needs its own code to be run; if you trust it, add"
            f" {spelled('trust_remote_code', True)}"
        ) from error


def _keep_layers(config: PreTrainedConfig, layers: int) -> None:
    if type(getattr(config, "num_hidden_layers", None)) is not int or config.is_encoder_decoder:
        raise ImpossibleError(
            f"{type(config).__name__} has no one setting for its number of layers"
        )
    layers = min(layers, config.num_hidden_layers)
    if overrides := config.to_dict().get("per_layer_config"):
        config.per_layer_config = {n: one for n, one in overrides.items() if int(n) < layers}
    vars(config).update(
        {key: value[:layers] for key, value in architecture.per_layer_lists(config).items()}
    )
    try:
        config.num_hidden_layers = layers
    except (AttributeError, NotImplementedError) as error:
        raise ImpossibleError(f"{type(config).__name__} works out its number of layers") from error
