"""What sizing asks of a model's library. The answers here are those for a plain module."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ...results.measurements import Measurements
from ...results.records import Note
from ...results.setup import ModelFacts
from ...results.spelling import spelled
from ..errors import ImpossibleError
from ..inputs import Guess, Input
from ..quantization.schemes import Scheme
from ..request import Request

Arguments = dict[str, Any]  # the keywords of a model's call
# Calls a method of the model, on arguments that are first moved to its device
Caller = Callable[[Callable[..., object], Arguments], object]

ORDINARY_IDS = 100  # the first ids, which every vocabulary and codebook has


class Source(NamedTuple):
    """Finding a model is apart from building it, so that no import runs on the meta device."""

    build: Callable[[], Module]
    family: Callable[[Module], "Family"] | None = None  # None: whichever recognises the model
    is_shared: bool = False  # the model is someone else's, so it must be copied


class NextStep(NamedTuple):
    """What a prefill leaves for the decode step after it."""

    call: Arguments
    context: int
    cache_bytes: int


class Family:
    """One model, as its library knows it."""

    def __init__(self, model: Module) -> None:
        self.model = model

    @staticmethod
    def recognises(model: Module) -> bool:
        """Whether a module from anywhere, such as a user's factory, is of this family."""
        return False

    def facts(self) -> ModelFacts:
        return ModelFacts()

    # Setting it up

    def prepare(self, device: torch.device) -> None:
        """Replace what cannot run on this device."""

    def fuse_attention(self) -> None:
        """Make attention run as a server's does, if the model lets that be chosen."""

    def make_steps_alike(self) -> list[Note]:
        """Turn off whatever makes training skip work at random."""
        return []

    def enable_checkpointing(self, is_reentrant: bool) -> bool:
        """Returns whether the model has a switch for this kind."""
        return False

    def enable_selective_checkpointing(self, contexts: Callable[[], object]) -> bool:
        """`contexts` is the ``context_fn`` of torch's ``checkpoint``."""
        return False

    def quantized_dtype(self) -> torch.dtype | None:
        """The type of a quantised model's other weights, if loading would change it."""
        return None

    def keep_in_float32(self, dtype: torch.dtype) -> None:
        """Widen the weights that loading in `dtype` would not narrow."""

    # Its quantisation

    def quantization(self) -> Scheme | None:
        """The one that its config names."""
        return None

    def never_packed(self, scheme: Scheme) -> list[str]:
        """Patterns for the modules that its library exempts."""
        return []

    def decoder_layers(self) -> Module:
        return self.model

    def saved_names(self) -> Callable[[str], str]:
        """From a weight's name here to its name in a checkpoint."""
        return str

    def is_linear(self, module: Module) -> bool:
        return isinstance(module, torch.nn.Linear)

    def output_head(self) -> Module | None:
        return None

    # Its inputs

    def guesses(self, request: Request, call: Caller) -> Iterable[Guess]:
        """Likeliest first."""
        return (
            [Guess([image((3, *sides), request)], is_sure=True)] if (sides := request.sides) else []
        )

    def with_names(self, inputs: list[Input]) -> list[Input]:
        """Names the inputs that were given by position, where the library needs that."""
        return inputs

    def ordinary_ids(self) -> Sequence[int]:
        """Token ids that are no padding, end or place for an image."""
        return range(1, ORDINARY_IDS)

    def closing_id(self) -> int | None:
        """The token that must end its text, if any must."""
        return None

    # Calling it

    def call_options(self, kwargs: Arguments, train: bool) -> Arguments:
        """Keywords to pass beside the inputs."""
        return {}

    def prefill_options(self, last_logits_only: bool) -> Arguments:
        raise ImpossibleError(
            f"{type(self.model).__name__} does not generate, so it has no decode step"
        )

    def next_step(self, kwargs: Arguments, output: Any) -> NextStep:
        """Only for a model that has `prefill_options`."""
        raise NotImplementedError

    # What its report should say

    def checkpoint_notes(self, is_as_saved: bool) -> list[Note]:
        """`is_as_saved`: the request has not changed the weights' types or their number."""
        return []

    def work_notes(self, result: Measurements) -> list[Note]:
        """On work that its code does and a server would not."""
        return []

    def input_notes(self, inputs: list[Input]) -> list[Note]:
        return []

    def idle_notes(self, result: Measurements) -> list[Note]:
        """On the parts of the model that its input never reached."""
        return []


def image(shape: Sequence[int], request: Request) -> Input:
    """One image of the usual `shape`, or with the sides that the request gives."""
    if request.seq is not None:
        raise no_sequence()
    return Input((1, *shape[:-2], *(request.sides or shape[-2:])))


def no_sequence() -> ValueError:
    return ValueError(
        f"an image model has no sequence length; set its size with {spelled('image', 'HxW')}"
    )
