"""What a run was: what was asked for, its input, and facts of its model.

``docs/file-format.rst`` describes each field. What does not apply, or is not known, is None.
"""

from typing import NamedTuple

from . import units
from .records import Shape

FORWARD_PASS, TRAIN, PREFILL, DECODE = TASKS = ("forward", "train", "prefill", "decode")


class Setup(NamedTuple):
    """What was asked for, as it was applied."""

    task: str = FORWARD_PASS
    precision: str | None = None
    quantize: str | None = None
    optimizer: str | None = None
    checkpointing: str | None = None  # "reentrant", "non-reentrant" or "selective"
    lora: int | None = None  # the adapters' rank
    compile: bool = False  # whether small operators were taken to be fused
    accumulation: int = 1  # the micro-batches in an update, which the counts are all of
    chunked_loss: bool = False


class Argument(NamedTuple):
    """A tensor that went into the model."""

    name: str  # empty if it was passed by position
    shape: Shape


class ModelInput(NamedTuple):
    arguments: tuple[Argument, ...] = ()
    batch: int | None = None  # one replica's
    seq: int | None = None
    tokens: int | None = None  # those that the step processes

    def __str__(self) -> str:
        return ", ".join(f"{one.name} {units.shape(one.shape)}".strip() for one in self.arguments)


class ModelFacts(NamedTuple):
    """What a model's config says of it."""

    layers: int | None = None  # those that were built
    all_layers: int | None = None  # those in the config
    leading_layers: int | None = None  # those before the layers start to repeat
    layer_period: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    active_params: int | None = None  # those that one token meets, in a mixture of experts


class Generation(NamedTuple):
    """A prompt's cache and, for a decode step, the cost of the prefill that made it."""

    context: int | None = None
    kv_cache_bytes: int | None = None
    prefill_macs: int | None = None
    prefill_flops: int | None = None
    prefill_peak_bytes: int | None = None


class Sparsity(NamedTuple):
    """What is left of a pruned model."""

    nonzero_params: int
    nonzero_macs: int | None  # without those of zero weights. None for a training step.
