"""What a transformers model's config says of it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from torch.nn import Module, ModuleList

from ....results.setup import ModelFacts
from ..family import ORDINARY_IDS
from ..hub import setting_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOICES = (
    *("num_experts_per_tok", "num_selected_experts", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k"),
)
_IN_EXPERTS = re.compile(r"\.experts\.(?!router|bias$)")


def per_layer_lists(config: PreTrainedConfig) -> dict[str, list[object]]:
    lists = {key: value for key, value in vars(config).items() if isinstance(value, list | tuple)}
    return {
        key: list(value)
        for key, value in lists.items()
        if len(value) == config.num_hidden_layers and not key.endswith(("architectures", "_id"))
    }


def facts(model: Module) -> ModelFacts:
    heads, shared = (_setting(model, (f"num_{kind}_heads",)) for kind in ("attention", "key_value"))
    return _layers(model)._replace(
        heads=heads, kv_heads=heads and (shared or heads), active_params=_active_params(model)
    )


def stack_of(model: Module) -> ModuleList | None:
    """The text model's layers."""
    count = getattr(text_config(model), "num_hidden_layers", None)
    stacks = [m for m in model.modules() if isinstance(m, ModuleList) and len(m) == count]
    return max(stacks, key=lambda one: sum(w.numel() for w in one.parameters()), default=None)


def _layers(model: Module) -> ModelFacts:
    """How many layers there are, and how they repeat."""
    config = text_config(model)
    if not (stack := stack_of(model)):
        return ModelFacts()
    shapes = [[weight.shape for weight in layer.parameters()] for layer in stack]
    # A list of every layer's number, such as those that have experts, tells none apart.
    settings = (one for one in per_layer_lists(config).values() if one != list(range(len(one))))
    kinds = list(zip(shapes, *settings, strict=True))
    _, leading, period = min(
        (leading + 2 * period, leading, period)
        for leading in range(len(kinds))
        for period in range(1, len(kinds) - leading + 1)
        if kinds[leading:-period] == kinds[leading + period :]
    )
    return ModelFacts(
        layers=len(kinds), all_layers=len(kinds), leading_layers=leading, layer_period=period
    )


def config_of(model: Module) -> PreTrainedConfig:
    """None unless it is transformers' kind. A user's own may answer to any name, or raise."""
    config = getattr(model, "config", None)
    return config if hasattr(type(config), "get_text_config") else None


def text_config(model: Module) -> PreTrainedConfig:
    config = config_of(model)
    return None if config is None else config.get_text_config()


def longest_sequence(model: PreTrainedModel) -> int | None:
    return _setting(model, ("max_position_embeddings",))


def by_layer(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """A config whose layers differ refuses to give one value for them all."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def parts_of(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """A config, and those inside it. Where layers differ, the first one's stands for them."""
    inner = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return [
        by_layer(config)[0],
        *(part for one in inner if one is not None for part in parts_of(one)),
    ]


def ordinary_ids(model: Module) -> list[int]:
    parts = parts_of(config_of(model))
    settings = [item for part in parts for item in getattr(part, "__dict__", {}).items()]
    sizes = [size for key, size in settings if key.endswith("vocab_size") and type(size) is int]
    limit = min([ORDINARY_IDS, *(size for size in sizes if size > 4)])
    special = [value for key, value in settings if key.endswith(("_token_id", "_token_index"))]
    special = [one for value in special for one in (value if type(value) is list else [value])]
    return [one for one in range(1, limit) if one not in special]


def _setting(model: Module, keys: tuple[str, ...]) -> int | None:
    """The least, where layers differ."""
    configs = by_layer(text_config(model))
    found = (setting_in([one, getattr(one, "ffn_config", None)], keys) for one in configs)
    return min(filter(None, found), default=None)


def routing(model: Module) -> tuple[int, int]:
    """The experts that a token meets, and all of them. Each is 0 if it is not known."""
    chosen = _setting(model, _CHOICES) or int(bool(_setting(model, ("expert_capacity",))))
    return chosen, _setting(model, _EXPERTS) or 0


def _active_params(model: Module) -> int | None:
    """The parameters that one token meets, in a mixture of experts."""
    chosen, experts = routing(model)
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
