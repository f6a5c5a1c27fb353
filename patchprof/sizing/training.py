"""Setting a model up for one training step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import Module

from ..extras import require
from ..rules.tensors import tensors_in

OPTIMIZERS: dict[str, Callable[[Any], Any]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adafactor": torch.optim.Adafactor,
    "sgd": torch.optim.SGD,
    "momentum": lambda weights: torch.optim.SGD(weights, momentum=0.9),
    "none": lambda weights: None,
}


def enable_checkpointing(model: Any, reentrant: bool) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        newer = getattr(model, "activation_checkpointing_enable", None)
        (newer or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    elif hasattr(model, "set_grad_checkpointing") and not reentrant:
        model.set_grad_checkpointing()
    else:
        raise ValueError(
            f"{type(model).__name__} has no switch for this kind of checkpointing; call"
            " torch.utils.checkpoint in a factory of your own"
        )


def with_lora(model: Module, rank: int, targets: Sequence[str] | None) -> Module:
    """The adapters go into the model itself, so its modules keep their names."""
    peft = require("peft")
    config = peft.LoraConfig(r=rank, target_modules=list(targets) if targets else None)
    try:
        return peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise ValueError(f"name the layers to adapt with --lora-targets: {error}") from error


def training_step(
    model: Module, forward: Callable[[], Any], optimizer_name: str
) -> Callable[[], None]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError(f"{type(model).__name__} has no trainable parameters")
    optimizer = OPTIMIZERS[optimizer_name](weights)

    def step() -> None:
        with torch.enable_grad():
            _loss(forward()).backward()
        if optimizer:
            optimizer.step()

    return step


def _loss(output: Any) -> torch.Tensor:
    if getattr(output, "loss", None) is not None:
        return output.loss
    parts = [tensor.sum() for tensor in tensors_in(output) if tensor.requires_grad]
    if not parts:
        raise ValueError("no output of the model depends on its parameters, so nothing trains")
    return sum(parts[1:], parts[0])
