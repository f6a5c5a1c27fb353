"""A model's training step in pieces, sized once for each choice that changes its operators."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from ..api.result import Profile
from ..results.records import OPTIMIZER, Operator, Work
from ..sizing.parts import held_bytes, scaled
from ..sizing.request import BUFFERS, FP8, FSDP, SHORT_NAMES, Request
from ..sizing.size import run
from .growth import BATCHES
from .pieces import Piece, pieces_of
from .sampler import Sampler

_PROBE_LAYERS, _PROBE_WIDTH = 16, 1024


class Update(NamedTuple):
    """What an optimizer asks for each element that it steps."""

    state_bytes: float
    temporary_bytes: float
    work: tuple[Work, ...]  # for `elements` of them
    elements: int
    operators: dict[str, Operator]

    def work_for(self, elements: float) -> Iterator[Work]:
        for work in self.work:
            yield scaled(work, elements / self.elements)._replace(calls=min(work.calls, 1))


class Outlines:
    def __init__(self, sampler: Sampler, usual: Request) -> None:
        """`usual` is a set-up that the plan will try."""
        self.sampler, self.usual = sampler, usual
        self._pieces: dict[tuple[object, ...], list[Piece]] = {}
        self.update = cache(_update)
        self.first: Profile = sampler.start(batch=BATCHES[0], **_run_as(usual))
        self.operators = dict(self.first.operators)

    def pieces(self, request: Request) -> list[Piece]:
        """Checkpointing changes only the blocks, and a chunked loss only the last piece."""
        pieces = self._sized(_run_as(request) | {"checkpointing": request.checkpointing})
        if not request.chunked_loss:
            return pieces
        loss = _run_as(request) | {"chunked_loss": True, "layers": self.sampler.depth and 1}
        return [*pieces[:-1], self._sized(loss)[-1]]

    def _sized(self, changes: dict[str, object]) -> list[Piece]:
        if (key := tuple(changes.items())) not in self._pieces:
            sample, facts = self.sampler.sample(1, **changes), self.sampler.facts
            if "layers" in changes:
                sample = sample._replace(order=[-1])
            heads, shared = facts.heads or 1, facts.kv_heads or facts.heads or 1
            self.operators |= sample.profile.operators
            self._pieces[key] = pieces_of(sample, self.sampler.structure, shared / (heads + shared))
        return self._pieces[key]


def _run_as(request: Request) -> dict[str, object]:
    """FSDP and a master copy run the model in 16 bits. Otherwise mixed precision is autocast."""
    is_narrowed = request.has_master_copy or (request.mixed and request.engine == FSDP)
    precision = (
        SHORT_NAMES[request.precision_dtype]
        if is_narrowed and request.precision_dtype
        else request.precision
    )
    return {
        "precision": precision,
        "dtype": None if is_narrowed else request.dtype,
        "fp8_matmuls": request.precision == FP8,
        "eager_loss": request.compile and request.engine in (FSDP, BUFFERS),
    }


def _update(optimizer: str, width: int) -> Update:
    """For weights of `width` bytes, by sizing a step of some plain layers."""
    dtype = {8: torch.float64, 4: torch.float32}.get(width, torch.bfloat16)
    layers = (
        nn.Linear(_PROBE_WIDTH, _PROBE_WIDTH, False, "meta", dtype) for _ in range(_PROBE_LAYERS)
    )
    request = Request(inputs=f"1x{_PROBE_WIDTH}", train=True, optimizer=optimizer)
    probe = run(nn.Sequential(*layers), request)
    work = tuple(one for row in probe for one in row.work if one.phase == OPTIMIZER)
    held, elements = held_bytes(probe.modules), probe.params()
    temporary = max((one.peak_bytes - held for one in work), default=0)
    state = probe.memory().optimizer_state or 0
    return Update(state / elements, temporary / elements, work, elements, probe.operators)
