"""Setting a model up for one training step."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch.distributed import ProcessGroup
from torch.nn import Module, MultiheadAttention
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..compat.libraries import require
from ..results.records import Note
from ..results.spelling import spelled
from ..rules.tensors import tensors_in
from .errors import ImpossibleError, blaming, name_of
from .families.family import Family
from .families.transformers.architecture import config_of
from .optimizers import make_optimizer

Setting = Callable[[], AbstractContextManager[object]]  # in which a step's passes run
_ALL_LINEAR = "all-linear"
_IN_ATTENTION = re.compile(r"\w*(attn|attention)\w*\..+")


def add_adapters(family: Family, rank: int, targets: Sequence[str] | None) -> list[Note]:
    """peft puts them into the model itself. Its wrapper is dropped, so modules keep their names."""
    peft, notes = require("peft"), []
    named = [targets] if isinstance(targets, str) else list(targets or ())
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    named = named or list(usual.get(getattr(config_of(family.model), "model_type", None), ()))
    if not named:
        named = _in_attention(family) or [_ALL_LINEAR]
        text = (
            f"peft has no usual layers to adapt in this model, so the adapters are on"
            f" {', '.join(named)};"
            f" choose others with {spelled('lora_targets')}"
        )
        notes.append(Note("guessed_lora_targets", text))
    chosen = _ALL_LINEAR if named == [_ALL_LINEAR] else named
    with blaming(f"peft cannot adapt this model; name its layers with {spelled('lora_targets')}"):
        peft.get_peft_model(family.model, peft.LoraConfig(r=rank, target_modules=chosen))
    return notes


def _in_attention(family: Family) -> list[str]:
    """Its linear layers, by their names from there on. ``all-linear`` would adapt experts too."""
    matches = (
        _IN_ATTENTION.search(f"{path}.{name}")
        for path, owner in family.model.named_modules()
        if not isinstance(owner, MultiheadAttention)  # which never calls its linear layer
        for name, child in owner.named_children()
        if family.is_linear(child)
    )
    return list(dict.fromkeys(match[0] for match in matches if match))


class Trainer:
    """The usual loop: the model's output stays alive until the optimizer has stepped.

    Without `keeps_output`, only the loss does, as in a pipeline. `vocabulary` is that of a language
    model.
    """

    def __init__(
        self,
        model: Module,
        forward: Callable[[Module], object],
        keeps_output: bool,
        vocabulary: int | None = None,
        settings: Sequence[Setting] = (),
    ) -> None:
        self.runner, self._forward = model, forward
        self._keeps_output, self._vocabulary, self._settings = keeps_output, vocabulary, settings
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer: Optimizer | None = None
        if not self.weights:
            raise ImpossibleError(f"{name_of(model)} has no trainable parameters")

    @property
    def has_unused_weights(self) -> bool:
        """Whether the last step left any without a gradient."""
        return any(weight.grad is None for weight in self.weights)

    def replicate(self, group: ProcessGroup) -> None:
        """DDP must be told of unused weights. It sorts its buckets again after its first step."""
        from .parallel.data_parallel import replicate

        self.step()
        self.runner = replicate(self.runner, group, self.has_unused_weights)
        self.step()

    def warm_up(
        self, optimizer: str, shard_over: ProcessGroup | None, is_quick: bool = False
    ) -> None:
        """Make the optimizer's state. `is_quick`: run no model, and take every weight as used."""
        self.optimizer = make_optimizer(optimizer, self.weights, shard_over)
        if not is_quick:
            self.step()
        elif self.optimizer:
            for weight in self.weights:
                weight.grad = torch.empty_like(weight)
            self.optimizer.step()
        self.runner.zero_grad()

    def drop_gradients(self) -> None:
        for weight in self.weights:
            weight.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))

    def step(self, micro_batches: int = 1) -> None:
        self.runner.zero_grad()
        for _ in range(micro_batches - 1):
            self.accumulate()
        self.finish()

    def accumulate(self) -> None:
        """A micro-batch that is not the last, whose gradients DDP does not reduce."""
        is_ddp = isinstance(self.runner, DistributedDataParallel)
        with self.runner.no_sync() if is_ddp else nullcontext():  # type: ignore[operator]
            self._passes()

    def finish(self) -> None:
        """The last micro-batch, and the optimizer's step."""
        output = self._passes()
        if self.optimizer:
            self.optimizer.step()
        del output

    def _passes(self) -> object:
        with torch.enable_grad(), ExitStack() as entered:
            for setting in self._settings:
                entered.enter_context(setting())
            output = self._forward(self.runner)
            loss = _loss(output, self._vocabulary)
            output = output if self._keeps_output else None
            loss.backward()
        return output


def _loss(output: object, vocabulary: int | None) -> torch.Tensor:
    """The model's own, or the cross-entropy of a language model's logits, or else a sum."""
    if (own := getattr(output, "loss", None)) is not None:
        return own
    results = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if not results:
        raise ImpossibleError("no output of the model depends on its parameters, so nothing trains")
    if results[0].shape[2:] == (vocabulary,) and all(one.dim() for one in results):
        logits = results[0].flatten(0, 1).float()
        targets = logits.new_zeros(len(logits), dtype=torch.int64)
        return torch.nn.functional.cross_entropy(logits, targets)
    parts = [tensor.sum() for tensor in results]
    return sum(parts[1:], parts[0])
