"""The few sizings behind a plan: on one GPU, and if possible of a short copy of the model."""

import math
from collections.abc import Iterable
from dataclasses import fields, replace
from functools import cached_property
from typing import NamedTuple

from torch.nn import Module

from ..api.result import Profile
from ..reports.remarks import shortfall
from ..results.records import INPUT_NOTE, Row
from ..results.setup import ModelFacts
from ..results.ties import distinct_weights
from ..sizing.errors import ImpossibleError, NeedsValuesError
from ..sizing.options import Progress
from ..sizing.parts import parts_of
from ..sizing.request import Request
from ..sizing.size import run, survey
from ..sizing.structure import parent_of
from .growth import BATCHES, GrowingRow

EVERY_EXPERT = "every_expert"  # the code of the note on a model that does not route its tokens
_OF_THE_WHOLE = ("mostly_unpacked",)  # notes that a short copy, which is mostly tables, gets wrong


class GrowingPart(NamedTuple):
    is_block: bool
    rows: tuple[GrowingRow, ...]


class Sample(NamedTuple):
    profile: Profile  # at the larger batch
    parts: list[GrowingPart]  # those that were sized
    order: list[int]  # the whole model's, as places in `parts`


class Sampler:
    def __init__(self, model: str | Module, request: Request, progress: Progress) -> None:
        """`request` is for one GPU. Each sizing changes some of its options."""
        self._model, self.request, self._progress = model, request, progress
        progress("building the model")
        self.structure = survey(model, request)
        self.facts = self.structure.family.facts()
        self.params = sum(weight.numel() for weight in self.structure.model.parameters())
        self.notes: dict[str, str] = {}  # by code
        self.warnings: dict[str, None] = {}
        self._profiles: dict[str, Profile] = {}
        self.depth = _short_depth(self.facts) if isinstance(model, str) else None

    @cached_property
    def chosen_share(self) -> float:
        """Of the experts, for one token."""
        modules, active = self.structure.modules, self.facts.active_params
        stacks = (w for name in self.structure.experts for w in modules[name].parameters())
        stacked = sum(weight.numel() for weight in stacks)
        return 1 - (self.params - active) / stacked if active and stacked else 1.0

    def start(self, **changes: object) -> Profile:
        """The first sizing, which also shows whether a short copy stands for the model."""
        if self.depth and not self._is_like_the_whole(changes):
            self.depth, self.notes = None, {}
        return self.profile(**changes)

    def profile(self, **changes: object) -> Profile:
        request = replace(self.request, **{"layers": self.depth} | changes)  # type: ignore[arg-type]
        if (key := _key(request)) not in self._profiles:
            self._progress(_describe(request))
            try:
                self._profiles[key] = run(self._model, request)
            except NeedsValuesError as error:  # a plan cannot run for real
                raise ImpossibleError(error.finding) from error
            self._take_notes(self._profiles[key])
        return self._profiles[key]

    def sample(self, scale: int = 1, **changes: object) -> Sample:
        """With a `scale`, each of its samples stands for that many."""
        small, large = (self.profile(batch=scale * batch, **changes) for batch in BATCHES)

        smaller = {row.name: row for row in small}

        def growing(rows: Iterable[Row]) -> tuple[GrowingRow, ...]:
            return tuple(GrowingRow.through(smaller.get(row.name, row), row) for row in rows)

        parts = parts_of(large, self.structure.blocks)
        grown = [GrowingPart(part.is_block, growing(part.rows)) for part in parts]
        return Sample(large, grown, self._order(large))

    def _order(self, profile: Profile) -> list[int]:
        """Each block that the short copy lacks is like the one a whole period before it."""
        missing = [name for name in self.structure.blocks if name not in profile]
        parts = parts_of(profile, self.structure.blocks)
        order = list(range(len(parts)))
        if missing and self.depth:
            stack, period = parent_of(missing[0]), self.facts.layer_period or 1
            ends = (
                n for n, p in enumerate(parts) if p.is_block and parent_of(p.rows[0].name) == stack
            )
            end = max(ends, default=0) + 1
            order[end:end] = (end - period + n % period for n in range(len(missing)))
        return order

    def _is_like_the_whole(self, changes: dict[str, object]) -> bool:
        try:
            profile = self.profile(**changes)
        except ImpossibleError:  # the model has no one setting for its depth, or needs every layer
            return False
        parts, order = parts_of(profile, self.structure.blocks), self._order(profile)
        added = [parts[place] for place in order]
        for part in parts:
            added.remove(part)
        return self.params == sum(map(_own_params, [profile.modules, *(p.rows for p in added)]))

    def _take_notes(self, profile: Profile) -> None:
        # Only where bitsandbytes leaves the experts alone is a whole model mostly unpacked.
        skips_experts = self.structure.experts and self.request.quantize in ("nf4", "int8")
        for code, text in profile.coded_notes:
            is_partial = self.depth and code in _OF_THE_WHOLE
            if code != INPUT_NOTE and (skips_experts or not is_partial):
                source = f", from {self.depth} layers" if is_partial else ""
                self.notes[code] = f"Note{source}: {text}."
        if profile.uncounted and not self.warnings:
            self.warnings |= dict.fromkeys(shortfall(profile))


def _own_params(rows: Iterable[Row]) -> int:
    """Without buffers and adapters."""
    weights = distinct_weights(row for row in rows if ".lora_" not in row.name)
    return sum(math.prod(weight.shape) for weight in weights if weight.role != "buffer")


def _short_depth(facts: ModelFacts) -> int | None:
    """One that leads to the model's own by whole periods. None if it would save nothing.

    The first block is not copied, since it alone holds what the blocks share.
    """
    layers, period = facts.all_layers, facts.layer_period
    if not (layers and period):
        return None
    least = (facts.leading_layers or 1) + period
    short = least + (layers - least) % period
    return short if short < layers else None


def _key(request: Request) -> str:
    """A plan never changes the inputs, which may be tensors."""
    return repr([getattr(request, one.name) for one in fields(request) if one.name != "inputs"])


def _describe(request: Request) -> str:
    parts = [
        "a decode step" if request.decode else "a prefill" if request.prefill else "a step",
        request.checkpointing and "checkpointing",
        request.lora and "LoRA",
        request.quantize != "none" and request.quantize,
        f"batch {request.batch or 1}",
    ]
    return f"sizing {', '.join(part for part in parts if part)}"
