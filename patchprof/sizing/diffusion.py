"""Models of the diffusers library, built from a config, and the inputs of one denoising step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from ..extras import require
from ..results import names
from .huggingface import setting_in
from .media import Arguments, parameters_of
from .shapes import GUESSED_SIZE, Guess, Input

DENOISERS = ("unet", "transformer")  # a pipeline's names for the model that runs at every step
_SHRINK = 8  # the pixels a side that the usual autoencoder makes into one latent
_USUAL_LATENT = 128  # a side, for an image of 1,024 pixels
_CLIP_TOKENS, _T5_TOKENS = 77, 512
_USUAL_FRAMES = 16
_TEXT_WIDTHS = ("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim")
_TEXT_WIDTHS += ("text_dim", "context_in_dim", "cross_attention_dim")
_TIME_IDS = 6  # SDXL's original size, crop and target size


def builder(settings: dict[str, Any]) -> Callable[[], Module]:
    diffusers = require("diffusers")
    name = settings["_class_name"]
    kind = getattr(diffusers, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, Module)):
        raise names.unknown("diffusers model", name, [n for n in dir(diffusers) if "Model" in n])
    return lambda: kind.from_config(settings)  # type: ignore[attr-defined]


def guesses(model: Any, batch: int, seq: int | None, sides: Any) -> Iterator[Guess]:
    """`seq` is the prompt's tokens, and `sides` the image's height and width in pixels."""
    config, accepted = model.config, parameters_of(model.forward)
    is_denoiser = any(name.startswith("timestep") for name in accepted)
    stated = _stated_sides(config)
    shrink = _SHRINK if is_denoiser and _channels(config) != 3 else 1
    height, width = (
        [max(side // shrink, 1) for side in sides] if sides else stated or [_USUAL_LATENT] * 2
    )
    notes = []
    if shrink > 1 and sides:
        notes.append(f"the autoencoder is taken to shrink each side {shrink} times")
    if not (sides or stated):
        notes.append(GUESSED_SIZE)
    tokens = seq or (_T5_TOKENS if "Transformer" in type(model).__name__ else _CLIP_TOKENS)
    for shape in _sample_shapes(config, accepted, height, width):
        made = {next(iter(accepted)): torch.randn(batch, *shape)}
        made |= _conditions(config, made[next(iter(accepted))], tokens, (height, width))
        if not seq and "encoder_hidden_states" in made.keys() & accepted:
            notes = [*dict.fromkeys([*notes, "the prompt's length is a guess; set it with --seq"])]
        yield Guess([Input.of(made[name], name) for name in made if name in accepted], tuple(notes))


def _stated_sides(config: Any) -> list[int] | None:
    size = config.get("sample_size") or [config.get("sample_height"), config.get("sample_width")]
    sides = [size, size] if isinstance(size, int) else list(size)[-2:]
    return sides if all(sides) else None


def _channels(config: Any) -> int:
    return config.get("in_channels") or 3


def _sample_shapes(
    config: Any, accepted: Any, height: int, width: int
) -> Iterator[tuple[int, ...]]:
    """An image, patches of 2x2 laid end to end, a video in either order, or a sound."""
    channels, frames = _channels(config), config.get("num_frames") or _USUAL_FRAMES
    if "img_ids" in accepted or "img_shapes" in accepted:
        yield height // 2 * (width // 2), channels
    yield channels, height, width
    yield channels, frames, height, width
    yield frames, channels, height, width
    yield channels, width


def _conditions(config: Any, sample: Any, tokens: int, sides: tuple[int, int]) -> Arguments:
    batch = len(sample)
    axes = len(config.get("axes_dims_rope") or ())
    made: Arguments = {
        "timestep": torch.full((batch,), 500),
        "img_ids": torch.zeros(sample.shape[1], axes),
        "txt_ids": torch.zeros(tokens, axes),
        "img_shapes": [[(1, sides[0] // 2, sides[1] // 2)]] * batch,
        "controlnet_cond": torch.empty(batch, 3, *(_SHRINK * side for side in sides)).fill_(0.5),
    }
    widths = [config.get(key) for key in _TEXT_WIDTHS]
    if width := next(filter(None, widths), None):
        width = width if isinstance(width, int) else width[0]
        made["encoder_hidden_states"] = torch.randn(batch, tokens, width)
        made["encoder_attention_mask"] = (
            torch.ones(batch, tokens) if "text_embed_dim" in config else None
        )
    if pooled := setting_in([config], ("pooled_projection_dim",)):
        made["pooled_projections"] = torch.randn(batch, pooled)
    if config.get("guidance_embeds"):
        made["guidance"] = torch.full((batch,), 3.5)
    if config.get("num_class_embeds") or (config.get("num_embeds_ada_norm") and not width):
        made["class_labels"] = torch.zeros(batch, dtype=torch.int64)
    if config.get("addition_embed_type") == "text_time":
        pooled = (
            config.projection_class_embeddings_input_dim
            - _TIME_IDS * config.addition_time_embed_dim
        )
        added = {
            "text_embeds": torch.randn(batch, pooled),
            "time_ids": torch.ones(batch, _TIME_IDS),
        }
        made["added_cond_kwargs"] = added
    elif config.get("norm_type") == "ada_norm_single":
        added = {"resolution": torch.ones(batch, 2), "aspect_ratio": torch.ones(batch, 1)}
        made["added_cond_kwargs"] = added
    return {name: value for name, value in made.items() if value is not None}
