"""Models of the transformers library, built from a config alone."""

import inspect
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, ModuleList

from ..capture import bytes_of
from ..extras import require
from ..rules.tensors import tensors_in
from .shapes import Input

USUAL_LENGTH = 128
# For a config that names no architecture, the first of these that fits it
_HEADS = (
    *("SpeechSeq2Seq", "Seq2SeqLM", "MaskedLM", "CausalLM"),
    *("ImageClassification", "VideoClassification"),
)
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOICES = (
    *("num_experts_per_tok", "num_selected_experts", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k"),
)
_IN_EXPERTS = re.compile(r"\.experts\.(?!router|bias$)")
_patterns: dict[str, dict[str, int]] = {}


def builder(
    source: str, trust_remote_code: bool, layers: int | None = None
) -> Callable[[], Module]:
    transformers = require("transformers")
    config = _config(transformers, source, trust_remote_code)
    if layers:
        _keep_layers(config.get_text_config(), layers)
    config.architectures = config.architectures or []  # some auto classes iterate over it
    if re.search(
        "flash|flex", str(config._attn_implementation)
    ):  # it costs the same, and needs a GPU
        config._attn_implementation = None
    for name in config.architectures:
        kind = getattr(transformers, name, None)
        if isinstance(config, getattr(kind, "config_class", None) or ()):
            return lambda: kind._from_config(config)  # type: ignore[union-attr]
    heads = (getattr(transformers, f"AutoModelFor{head}") for head in _HEADS)
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    fitting = (h for h in heads if type(config) in h._model_mapping or h.__name__ in remote)
    auto = next(fitting, transformers.AutoModel)
    return lambda: auto.from_config(config, trust_remote_code=trust_remote_code)


def _config(transformers: Any, source: str, trust_remote_code: bool) -> Any:
    path = Path(source).expanduser()
    file = path / "config.json" if path.is_dir() else path
    if path.is_dir() and not file.exists():
        raise FileNotFoundError(f"{source} holds no config.json")
    if not path.exists() and (source.startswith((".", "~")) or os.path.isabs(source)):
        raise FileNotFoundError(f"there is no folder {source}")
    if file.exists():
        settings = _settings(file)
        if settings["model_type"] in transformers.CONFIG_MAPPING and not trust_remote_code:
            return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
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
            f"{source} needs its own code to be run; if you trust it, add --trust-remote-code"
        ) from error


def _settings(file: Path) -> dict[str, Any]:
    """Read here, since transformers refuses a file that was saved with a BOM or as UTF-16."""
    if file.stat().st_size > 2**26:
        raise ValueError(f"{file} is larger than the limit of 64 MiB for a config")
    try:
        settings = json.loads(file.read_bytes(), object_hook=_special_float)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise ValueError(f'{file} has no "model_type", so it is not a transformers config')
    return settings


def _special_float(value: dict[str, Any]) -> Any:
    """How transformers writes an infinity."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _per_layer_lists(config: Any) -> dict[str, list[Any]]:
    lists = {key: value for key, value in vars(config).items() if isinstance(value, list | tuple)}
    return {
        key: list(value)
        for key, value in lists.items()
        if len(value) == config.num_hidden_layers and not key.endswith(("architectures", "_id"))
    }


def _keep_layers(config: Any, layers: int) -> None:
    if type(getattr(config, "num_hidden_layers", None)) is not int or config.is_encoder_decoder:
        raise ValueError(f"{type(config).__name__} has no one setting for its number of layers")
    layers = min(layers, config.num_hidden_layers)
    vars(config).update({key: value[:layers] for key, value in _per_layer_lists(config).items()})
    try:
        config.num_hidden_layers = layers
    except (AttributeError, NotImplementedError) as error:
        raise ValueError(f"{type(config).__name__} works out its number of layers") from error


def layer_pattern(model: Module) -> dict[str, int]:
    """How a model's layers repeat: after `leading_layers` others, with a `layer_period`."""
    config = _text_config(model)
    count = getattr(config, "num_hidden_layers", None)
    stacks = [m for m in model.modules() if isinstance(m, ModuleList) and len(m) == count]
    if not stacks:
        return {}
    stack = max(stacks, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))
    shapes = [[weight.shape for weight in layer.parameters()] for layer in stack]
    kinds = list(zip(shapes, *_per_layer_lists(config).values(), strict=True))
    _, leading, period = min(
        (leading + 2 * period, leading, period)
        for leading in range(len(kinds))
        for period in range(1, len(kinds) - leading + 1)
        if kinds[leading:-period] == kinds[leading + period :]
    )
    return {"all_layers": len(kinds), "leading_layers": leading, "layer_period": period}


def whole_pattern(source: str, trust_remote_code: bool) -> dict[str, int]:
    """The `layer_pattern` of a config. A plan asks many times, and building takes a second."""
    settings = _config(require("transformers"), source, trust_remote_code).to_json_string()
    if settings not in _patterns:
        with torch.device("meta"):
            _patterns[settings] = layer_pattern(builder(source, trust_remote_code)())
    return _patterns[settings]


def head_counts(model: Module) -> dict[str, int]:
    heads = _setting(model, ("num_attention_heads",))
    shared = _setting(model, ("num_key_value_heads",))
    return {"heads": heads, "kv_heads": shared or heads} if heads else {}


def lacks_dtype(model: Any) -> bool:
    """Whether a transformers model is in float32 only because its config names no type."""
    return _text_config(model) is not None and model.config.dtype is None


def usual_inputs(model: Any, seq: int | None) -> list[Input]:
    config, main = model.config, model.main_input_name
    main = main if isinstance(main, str) else main[0]
    accepted = inspect.signature(model.forward).parameters
    length = seq or min(USUAL_LENGTH, longest_sequence(model) or USUAL_LENGTH)
    if main == "input_ids":
        inputs = [Input((1, length), "int64", main)]
        if "pixel_values" in accepted and not model.can_generate():  # such as CLIP
            inputs.append(_pixels(config))
    elif main == "pixel_values":
        if seq is not None and not config.is_encoder_decoder:
            raise ValueError("an image model has no sequence length; use --input 1x3xHxW")
        inputs = [_pixels(config)]
    elif main == "input_values" and hasattr(config, "num_mel_bins"):
        inputs = [Input((1, config.max_length, config.num_mel_bins), None, main)]
    elif main == "input_values":
        inputs = [Input((1, seq or 16_000), None, main)]
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = [Input((1, config.num_mel_bins, 2 * config.max_source_positions), None, main)]
    else:
        raise ValueError(
            f"the shape of {main} is not known; give it, as in --input {main}=1x80x100"
        )
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs.append(Input((1, length), "int64", "decoder_input_ids"))
    return inputs


def _pixels(config: Any) -> Input:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(vision, "image_size", 224)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    return Input((1, *frames, getattr(vision, "num_channels", 3), *sides), None, "pixel_values")


def _text_config(model: Any) -> Any:
    config = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None  # type: ignore[union-attr]


def longest_sequence(model: Any) -> int | None:
    longest = getattr(_text_config(model), "max_position_embeddings", None)
    return longest if isinstance(longest, int) and longest > 0 else None


def ordinary_token(model: Any) -> int:
    """An id that is neither padding nor the end of a sequence."""
    config = _text_config(model)
    special = [getattr(config, f"{kind}_token_id", None) for kind in ("pad", "eos", "bos")]
    return next(token for token in range(1, 5) if token not in special)


def generated_ids(kwargs: dict[str, Any]) -> str:
    return "decoder_input_ids" if "decoder_input_ids" in kwargs else "input_ids"


def call_options(model: Any, kwargs: dict[str, Any], train: bool) -> dict[str, Any]:
    """No cache is built, and a language model computes its own loss."""
    options: dict[str, Any] = {}
    if hasattr(_text_config(model), "use_cache") and "input_ids" in kwargs:
        accepted = inspect.signature(model.forward).parameters
        options = {"use_cache": False} if "use_cache" in accepted else {}
    has_head = _text_config(model) is not None and model.get_output_embeddings() is not None
    targets = kwargs.get(generated_ids(kwargs))
    if train and has_head and targets is not None:
        options["labels"] = targets
    return options


def prefill_options(model: Any, last_logits_only: bool) -> dict[str, Any]:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise ValueError(f"{type(model).__name__} does not generate, so it has no decode step")
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
    return {"use_cache": True} | ({"logits_to_keep": 1} if last_logits_only and can_skip else {})


def _setting(model: Module, keys: tuple[str, ...]) -> int | None:
    """The first of these that is a whole number in the config, or in a part of it."""
    config = _text_config(model)
    parts = [config, getattr(config, "ffn_config", None)]
    values = (getattr(part, key, None) for key in keys for part in parts)
    return next((value for value in values if type(value) is int and value > 0), None)


def active_params(model: Module) -> int | None:
    """The parameters that one token meets, in a mixture of experts."""
    experts = _setting(model, _EXPERTS)
    chosen = _setting(model, _CHOICES) or bool(_setting(model, ("expert_capacity",)))
    if not (experts and chosen):
        return None
    routed = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if _IN_EXPERTS.search(name)
        or (weight.dim() == 3 and len(weight) == experts and "conv" not in name)
    )
    idle = routed * (experts - chosen) // experts
    return sum(weight.numel() for weight in model.parameters()) - idle if idle > 0 else None


def turn_off_layer_drop(model: Module) -> bool:
    """It skips layers at random. Returns whether it was on."""
    holders = [part for module in model.modules() for part in (module, vars(module).get("config"))]
    settings = [vars(holder) for holder in holders if hasattr(holder, "__dict__")]
    rates = [
        (own, key) for own in settings for key in own if key.endswith("layerdrop") and own[key]
    ]
    for own, key in rates:
        own[key] = 0.0
    return bool(rates)


def next_token_call(kwargs: dict[str, Any], output: Any) -> tuple[dict[str, Any], int]:
    """The arguments of the decode step after a prefill, and the bytes of its cache."""
    names = ("cache", "past_key_values", "cache_params")  # by release and by architecture
    key = next((name for name in names if output.get(name) is not None), None)
    if key is None:
        raise ValueError("this model returned no cache, so it has no decode step")
    ids = generated_ids(kwargs)
    call = {ids: kwargs[ids][:, -1:], key: output[key], "use_cache": True}
    if ids == "decoder_input_ids":
        call["encoder_outputs"] = (output["encoder_last_hidden_state"],)
    return call, _cache_bytes(output[key])


def _cache_bytes(cache: Any) -> int:
    parts = [*vars(cache).values(), *getattr(cache, "layers", ())]
    held = sum(bytes_of(t) for t in tensors_in(vars(cache)) if t.is_floating_point())
    return held + sum(_cache_bytes(part) for part in parts if "cache" in type(part).__module__)
