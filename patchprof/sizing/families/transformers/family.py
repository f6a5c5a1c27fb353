"""How a transformers model is set up and called."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from ....capture import bytes_of
from ....results.measurements import Measurements
from ....results.records import PHASES, Note
from ....results.setup import ModelFacts
from ....rules.tensors import tensors_in
from ...errors import ImpossibleError
from ...inputs import Guess, Input
from ...quantization.methods import scheme_in
from ...quantization.schemes import Scheme
from ...request import Request
from ..family import Arguments, Caller, Family, NextStep
from . import architecture, fused_attention, prompts, renaming

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release and by architecture


class Transformers(Family):
    model: "PreTrainedModel"

    @staticmethod
    def recognises(model: Module) -> bool:
        """By its attributes, which wrappers such as peft's pass on."""
        return hasattr(model, "main_input_name") or architecture.text_config(model) is not None

    def facts(self) -> ModelFacts:
        return architecture.facts(self.model)

    def prepare(self, device: torch.device) -> None:
        if device.type != "cuda" and fused_attention.is_asked_for(
            architecture.config_of(self.model)
        ):
            fused_attention.install(self.model)

    def fuse_attention(self) -> None:
        if getattr(self.model, "_can_set_attn_implementation", bool)():
            fused_attention.install(self.model)

    def make_steps_alike(self) -> list[Note]:
        """LayerDrop skips layers at random."""
        holders = [part for m in self.model.modules() for part in (m, architecture.config_of(m))]
        settings = [vars(holder) for holder in holders if holder is not None]
        rates = [
            (own, key) for own in settings for key in own if key.endswith("layerdrop") and own[key]
        ]
        for own, key in rates:
            own[key] = 0.0
        return [Note("layer_drop", "LayerDrop is off, so that every layer counts")] * bool(rates)

    def enable_checkpointing(self, is_reentrant: bool) -> bool:
        return self._checkpoint_with(use_reentrant=is_reentrant)

    def enable_selective_checkpointing(self, contexts: Callable[[], object]) -> bool:
        return self._checkpoint_with(use_reentrant=False, context_fn=contexts)

    def _checkpoint_with(self, **options: object) -> bool:
        """Its switch also keeps a block from writing to a cache twice."""
        if not getattr(self.model, "supports_gradient_checkpointing", False):
            return False
        newer = getattr(self.model, "activation_checkpointing_enable", None)
        (newer or self.model.gradient_checkpointing_enable)(options)
        return True

    def quantized_dtype(self) -> torch.dtype | None:
        """A config that names no type is built in float32, but loaded quantised in bfloat16."""
        has_config = architecture.text_config(self.model) is not None
        return torch.bfloat16 if has_config and self.model.config.dtype is None else None

    def quantization(self) -> Scheme | None:
        """One that is named inside the text model's config is for that model alone."""
        whole, text = architecture.config_of(self.model), architecture.text_config(self.model)
        if settings := getattr(whole, "quantization_config", None):
            return scheme_in(settings)
        settings = getattr(text, "quantization_config", None)
        return scheme_in(settings)._replace(is_decoder_only=True) if settings else None

    def never_packed(self, scheme: Scheme) -> list[str]:
        """As transformers' own quantisers choose. Other libraries' configs list all they exempt."""
        if not (scheme.is_bitsandbytes or scheme.name.startswith(("fp8", "awq"))):
            return []
        names = list(getattr(self.model, "_keep_in_fp32_modules", None) or ())
        if not (scheme.packs_head or scheme.skipped):  # the last layer is taken for a head
            *_, last = (name for name, _ in self.model.named_parameters() if "lora_" not in name)
            names.append(f"re:{re.escape(last.rpartition('.')[0].removesuffix('.base_layer'))}$")
        if scheme.is_bitsandbytes:
            kinds = {type(module) for module in self.model.modules()} - {torch.nn.Linear}
            names += [f"re:{kind.__name__}$" for kind in kinds if issubclass(kind, torch.nn.Linear)]
        return names

    def decoder_layers(self) -> Module:
        return architecture.stack_of(self.model) or self.model

    def saved_names(self) -> Callable[[str], str]:
        return renaming.saved_names(self.model)

    def is_linear(self, module: Module) -> bool:
        """GPT-2's ``Conv1D`` is a linear layer whose weight is transposed."""
        return super().is_linear(module) or type(module).__name__ == "Conv1D"

    def output_head(self) -> Module | None:
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        return head if isinstance(head, Module) else None

    def guesses(self, request: Request, call: Caller) -> Iterable[Guess]:
        if not hasattr(self.model, "main_input_name"):
            return super().guesses(request, call)
        return prompts.guesses(self.model, request.seq, request.sides, call)

    def with_names(self, inputs: list[Input]) -> list[Input]:
        if len(inputs) == 1 and getattr(self.model, "main_input_name", None) == "input_ids":
            return [inputs[0]._replace(name=inputs[0].name or "input_ids")]
        return inputs

    def ordinary_ids(self) -> list[int]:
        return architecture.ordinary_ids(self.model)

    def closing_id(self) -> int | None:
        """An encoder-decoder's classifier reads the state at the text's end token."""
        config = architecture.config_of(self.model)
        end = getattr(config, "eos_token_id", None)
        is_known = type(end) is int and end < getattr(config, "vocab_size", 0)
        return end if is_known and config.is_encoder_decoder else None

    def call_options(self, kwargs: Arguments, train: bool) -> Arguments:
        """No cache is built, and a language model computes its own loss."""
        config, targets = architecture.text_config(self.model), kwargs.get(_generated_ids(kwargs))
        options: Arguments = {}
        if hasattr(config, "use_cache") and "input_ids" in kwargs and self._takes("use_cache"):
            options["use_cache"] = False
        if train and config is not None and targets is not None and self.output_head() is not None:
            options["labels"] = targets
        return options

    def prefill_options(self, last_logits_only: bool) -> Arguments:
        if not (hasattr(self.model, "can_generate") and self.model.can_generate()):
            return super().prefill_options(last_logits_only)
        skips_logits = last_logits_only and self._takes("logits_to_keep")
        return {"use_cache": True} | ({"logits_to_keep": 1} if skips_logits else {})

    def next_step(self, kwargs: Arguments, output: Any) -> NextStep:
        key = next((name for name in _CACHE_NAMES if output.get(name) is not None), None)
        if key is None:
            raise ImpossibleError("this model returned no cache, so it has no decode step")
        ids = _generated_ids(kwargs)
        call = {ids: kwargs[ids][:, -1:], key: output[key], "use_cache": True}
        if ids == "decoder_input_ids":
            call["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        return NextStep(call, context=kwargs[ids].shape[1], cache_bytes=_cache_bytes(output[key]))

    def work_notes(self, result: Measurements) -> list[Note]:
        return _unpacking_notes(result) + self._every_expert_notes(result)

    def _every_expert_notes(self, result: Measurements) -> list[Note]:
        chosen, experts = architecture.routing(self.model)
        name = next(
            (name for name, _ in self.model.named_modules() if name.endswith(".experts")), ""
        )
        if not (name and name in result and result.input.tokens and 0 < chosen < experts):
            return []
        weights = sum(weight.numel() for weight in self.model.get_submodule(name).parameters())
        rows = result.walk(name)
        macs = sum(work.macs for row in rows for work in row.work if work.phase == PHASES[0])
        text = (
            f"this code runs all {experts} experts on every token, though a token chooses"
            f" {chosen}, so code that routes tokens would do less work in less memory"
        )
        runs_all = macs / (result.input.tokens * weights) > (experts - 0.5) / experts
        return [Note("every_expert", text)] * runs_all

    def input_notes(self, inputs: list[Input]) -> list[Note]:
        ids = next((one.shape for one in inputs if one.name == "input_ids"), ())
        longest = architecture.longest_sequence(self.model)
        if not (longest and ids and ids[-1] > longest):
            return []
        text = f"the sequence is longer than the {longest:,} positions in the model's config"
        return [Note("long_input", text)]

    def idle_notes(self, result: Measurements) -> list[Note]:
        """A tower is a whole transformers model inside another."""
        idle: list[str] = []
        for name, module in self.model.named_modules():
            is_new = name in result and not name.startswith(tuple(f"{other}." for other in idle))
            if is_new and hasattr(module, "main_input_name"):
                idle += [] if any(row.calls for row in result.walk(name)) else [name]
        texts = [
            "the input holds no image, so the vision tower's work is not included"
            if re.search("vision|visual", name)
            else f"the input never reaches {name}, so its work is not included"
            for name in idle
        ]
        return [Note("idle_part", text) for text in dict.fromkeys(texts)]

    def _takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.model.forward).parameters


def _unpacking_notes(result: Measurements) -> list[Note]:
    text = (
        "the weights are packed as a server keeps them, but transformers by default unpacks"
        " compressed-tensors weights in its first forward pass"
    )
    is_unpacked = result.asked is not None and result.asked.quantize == "compressed-tensors"
    return [Note("unpacked_by_library", text)] * is_unpacked


def _generated_ids(kwargs: Arguments) -> str:
    return "decoder_input_ids" if "decoder_input_ids" in kwargs else "input_ids"


def _cache_bytes(cache: object) -> int:
    parts = [*vars(cache).values(), *getattr(cache, "layers", ())]
    held = sum(bytes_of(t) for t in tensors_in(vars(cache)) if t.is_floating_point())
    return held + sum(_cache_bytes(part) for part in parts if "cache" in type(part).__module__)
