"""What an inference server does with a model, worked out from sizings of its own code on one GPU.

A server splits attention by its heads and every other large matrix by its width, whatever the
model's own plan says. It also replaces the code of attention and of the experts.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.nn import Module

from ..api.result import Profile
from ..hardware.routes import ALL_GATHER, ALL_REDUCE
from ..results import names
from ..results.layout import TP, Layout
from ..results.records import FORWARD, Row, Work
from ..results.setup import Setup
from ..results.spelling import spelled
from ..results.ties import distinct_weights
from ..rules.alignment import tiling
from ..sizing.errors import ImpossibleError, name_of
from ..sizing.meta.packed import FUSED_ROWS
from ..sizing.parts import parts_of, scaled
from ..sizing.structure import is_within, parent_of
from . import basis, transfers
from .growth import BATCHES, GrowingRow
from .request import PlanOptions
from .sampler import Sample, Sampler

PREFILL_CHUNK = 8192  # the most tokens of a prompt that it takes at once
_CACHE_TYPES = ("auto", "fp8")
_KEYS_OR_VALUES = re.compile(r"\.([kv]_proj|key|value)$")
_CACHE_COPY = "cat"  # how transformers appends to a cache, where a server writes in place
_BESIDE_EXPERTS = 4  # kernels: two that sort the tokens, the activation and the weighted sum
_LOGIT_COPIES = 3  # as 16-bit logits, for those and a float32 copy to sample from


@dataclass
class Model:
    """The sizings behind every set-up. `context` is a sequence's mean length as it decodes."""

    sampler: Sampler
    context: int | None
    longest: int | None
    cache_share: float  # of the bytes that the model's own code gives its cache

    def __post_init__(self) -> None:
        self.prefill = self.sampler.start(batch=1)
        self.structure, self.asked = self.sampler.structure, self.prefill.asked or Setup()
        self.operators = transfers.OPERATORS | self.prefill.operators

    @staticmethod
    def of(model: str | Module, options: PlanOptions, half: str) -> "Model":
        cache = names.check("cache type", str(options.cache_dtype or "auto").lower(), _CACHE_TYPES)
        request = basis.on_one_gpu(options, half, compile=True, prefill=True)
        sampler = Sampler(model, request, options.progress)
        seq, output = options.seq, options.output or 0
        if output and not seq:
            seq = sampler.start(batch=1).input.seq
        width = (request.given_dtype or torch.bfloat16).itemsize
        share = 1 / width if cache == "fp8" else 1.0
        return Model(sampler, seq and seq + output // 2, seq and seq + output, share)

    @cached_property
    def decode(self) -> Sample:
        sample = self.sampler.sample(decode=True, seq=self.context)
        self.operators |= sample.profile.operators
        return sample

    @cached_property
    def unpacking(self) -> dict[str, GrowingRow]:
        """By name, at `FUSED_ROWS` times the usual batches, for which nf4 is unpacked first."""
        sample = self.sampler.sample(FUSED_ROWS, decode=True, seq=1)
        self.operators |= sample.profile.operators
        return {one.row.name: one for part in sample.parts for one in part.rows}

    @property
    def holds_scores(self) -> bool:
        """Whether its attention could not be replaced by a fused one."""
        operators = self.prefill.operators
        is_fused = any(operator.kind == "attention" for operator in operators.values())
        return not is_fused and any("softmax" in name for name in operators)

    @cached_property
    def cache_bytes(self) -> float:
        """Of one sequence at its longest. Each further period of layers adds as much."""
        sampler, period = self.sampler, self.sampler.facts.layer_period or 1
        size = sampler.profile(batch=1, seq=self.longest).generation.kv_cache_bytes or 0
        if sampler.depth:
            less = sampler.profile(batch=1, seq=self.longest, layers=sampler.depth - period)
            periods = ((sampler.facts.all_layers or 0) - sampler.depth) // period
            size += periods * (size - (less.generation.kv_cache_bytes or 0))
        return size * self.cache_share

    @cached_property
    def expansions(self) -> dict[str, Row]:
        """Latent attention's layers that widen the whole cache at each step, by their parents."""
        profile = self.decode.profile
        return {
            parent_of(row.name): row
            for row in profile
            if any(len(weight.shape) == 2 for weight in row.weights)
            and sum(work.macs for work in row.work)
            > 2 * BATCHES[1] * sum(w.whole for w in row.weights)
            and any(self.is_attention(work) for work in profile[parent_of(row.name)].work)
        }

    @cached_property
    def merged(self) -> set[str]:
        """The linear layers that join an earlier one with the same input, as keys join queries."""
        siblings: dict[str, list[Row]] = {}
        for row in self.prefill:
            if any(len(weight.shape) == 2 for weight in row.weights) and row.calls:
                siblings.setdefault(parent_of(row.name), []).append(row)
        return {
            row.name
            for rows in siblings.values()
            for place, row in enumerate(rows[:-1])
            if any(row.input_shapes == earlier.input_shapes for earlier in rows[:place])
        }

    def is_attention(self, work: Work) -> bool:
        return self.operators[work.op].kind == "attention"


class Server:
    """One replica."""

    def __init__(self, model: Model, layout: Layout) -> None:
        self.model, self.layout, self._structure = model, layout, model.structure
        facts, tp = model.sampler.facts, layout.tp
        heads, shared = facts.heads or 0, facts.kv_heads or 0
        if tp > 1 and (not heads or heads % tp or (shared % tp and tp % shared)):
            raise ImpossibleError(
                f"{spelled('tp', tp)} does not suit the {heads or 'unknown'} attention heads and"
                f" {shared or 'unknown'} key and value heads of {name_of(self._structure.model)}"
            )
        if layout.ep > 1:
            self._structure.check_expert_parallel(layout.ep)
        # Where ranks outnumber the key and value heads, each has a copy of one.
        self._cache_ranks = 1 if model.expansions else min(tp, shared or 1)
        self.cache_bytes = round(model.cache_bytes / self._cache_ranks)
        self._shares = {row.name: self._share(row) for row in model.prefill}

    def _share(self, row: Row) -> float:
        """Of a module's work and matrices, on one rank."""
        structure, name = self._structure, row.name
        is_matrix = any(len(weight.shape) > 1 for weight in row.weights)
        if _KEYS_OR_VALUES.search(name):
            return 1 / self._cache_ranks
        is_latent = parent_of(name) in self.model.expansions
        if is_within(name, structure.routers) or (is_latent and name in structure.unsplit):
            return 1.0
        is_inner = is_within(parent_of(parent_of(name)), structure.blocks)
        is_composite = parent_of(name) in structure.blocks and (is_matrix or not row.weights)
        return 1 / self.layout.tp if is_inner or is_composite or name in structure.tables else 1.0

    @cached_property
    def weight_bytes(self) -> int:
        profile = self.model.prefill
        parts = parts_of(profile, self._structure.blocks)
        copies = Counter(self.model.decode.order)
        times = {row.name: copies[place] for place, part in enumerate(parts) for row in part.rows}
        distinct = set(map(id, distinct_weights(profile.modules)))
        return round(
            sum(
                times[row.name] * weight.bytes * (self._shares[row.name] if weight.shape[1:] else 1)
                for row in profile
                for weight in row.weights
                if id(weight) in distinct
            )
        )

    def peak_bytes(self, batch: int) -> int:
        """Beside the weights and the caches, a piece of one prompt or the batch's logits."""
        model = self.model
        prefill, memory = model.prefill, model.prefill.memory()
        held = memory.trainable + memory.frozen + memory.buffers
        passing = (prefill.peak_bytes or 0) - held - (prefill.generation.kv_cache_bytes or 0)
        piece = min(PREFILL_CHUNK / (prefill.input.seq or 1), 1) if self._has_attention else 1
        head = self._structure.head
        logits = model.decode.profile[head].activation_bytes / BATCHES[1] if head else 0
        beside = max(passing * piece, _LOGIT_COPIES * logits * batch)
        return round(self.weight_bytes + batch * self.cache_bytes + beside)

    @cached_property
    def _has_attention(self) -> bool:
        return any(self.model.is_attention(w) for row in self.model.prefill for w in row.work)

    def prefill(self) -> Profile:
        """Of one prompt."""
        profile = self.model.prefill
        parts = parts_of(profile, self._structure.blocks)
        tokens = profile.input.seq or 1
        work = [
            [one for row in part.rows for one in self._served(row, row.work, tokens)]
            + list(self._collectives(part.is_block, part.rows, 1))
            for part in parts
        ]
        return self._whole(profile, work)

    def decode(self, batch: int) -> Profile:
        """A step of `batch` sequences."""
        sample, work = self.model.decode, []
        for part in sample.parts:
            rows = [one.row for one in part.rows]
            own = (
                w for one in part.rows for w in self._served(one.row, self._step(one, batch), batch)
            )
            work.append([*own, *self._collectives(part.is_block, rows, batch / BATCHES[1])])
        return self._whole(sample.profile, work)

    def _whole(self, profile: Profile, by_part: list[list[Work]]) -> Profile:
        copies = Counter(self.model.decode.order)
        work = tuple(
            scaled(w, copies[place]) for place, own in enumerate(by_part) for w in own if w.calls
        )
        root = profile.modules[0]._replace(work=work)
        return replace(profile, modules=(root,), operators=self.model.operators, layout=self.layout)

    def _step(self, growing: GrowingRow, batch: int) -> Iterator[Work]:
        """A module's work in a decode step, on one GPU."""
        model, row = self.model, growing.row
        work = [one.at(batch) for one in growing.work]
        if batch > FUSED_ROWS and row.weights and model.asked.quantize == "nf4":
            work = [one.at(batch / FUSED_ROWS) for one in model.unpacking[row.name].work]
        if expansion := model.expansions.get(row.name):
            yield from self._latent_attention(work, expansion, batch)
        elif any(row.name == one.name for one in model.expansions.values()):
            # It is folded into the queries and the result, so it meets only the new token.
            matrix = sum(weight.whole for weight in row.weights)
            once = max(work, key=lambda one: one.macs)
            size = sum(weight.bytes for weight in row.weights)
            yield _matmul(once, 2, batch * matrix, size)
        else:
            is_cached = any(map(model.is_attention, work))
            for one in work:
                if model.is_attention(one):
                    ranks = self.layout.tp / self._cache_ranks
                    yield one._replace(bytes=round(one.bytes * ranks * model.cache_share))
                else:
                    yield one._replace(bytes=0) if is_cached and one.op == _CACHE_COPY else one

    def _latent_attention(self, work: list[Work], expansion: Row, batch: int) -> Iterator[Work]:
        """Every head attends to the one latent cache, and nothing else reads that."""
        model, tp = self.model, self.layout.tp
        heads, keys = model.sampler.facts.heads or 1, model.decode.profile.generation.context or 1
        size = (
            (model.decode.profile.generation.kv_cache_bytes or 0)
            / BATCHES[1]
            / len(model.expansions)
        )
        width = size / keys / 2  # of a key, in 16 bits
        macs = round(batch * heads * keys * (width + expansion.weights[0].shape[-1]))
        for one in work:
            if model.is_attention(one):
                tiled = round(macs * tiling(heads // tp, 1, keys, round(width)))
                read = round(batch * size * tp * model.cache_share)
                counts = {"macs": macs, "vector_macs": macs, "tiled_macs": tiled, "flops": 2 * macs}
                yield one._replace(**counts, masked_macs=0, bytes=read)  # type: ignore[arg-type]
            else:
                yield one._replace(bytes=0, flops=0)

    def _served(self, row: Row, work: Iterable[Work], tokens: int) -> Iterator[Work]:
        """One rank's share of it."""
        work = list(work)
        if row.name in self._structure.experts and any(one.macs for one in work):
            work = list(self._experts(row, max(work, key=lambda one: one.macs), tokens))
        elif is_within(row.name, self._structure.experts):
            return
        for one in work:
            fused = one.calls if row.name in self.model.merged else one.fused_calls
            yield scaled(one, self._shares.get(row.name, 1))._replace(
                calls=one.calls, fused_calls=fused
            )

    def _experts(self, row: Row, matmul: Work, tokens: int) -> Iterator[Work]:
        """Only those that some token chose are read, and the busiest rank sets the pace."""
        count, share, ranks = (
            self._structure.experts[row.name],
            self.model.sampler.chosen_share,
            self.layout.ep,
        )
        used = 1 - (1 - share) ** tokens
        spread = math.sqrt(2 * math.log(ranks) * used * (1 - used) * ranks / count)
        stacks = [weight for weight in row.weights if len(weight.shape) == 3]
        read = sum(weight.bytes for weight in stacks) * min(used + spread, 1)
        routed = 2 * tokens * share * count * sum(sum(weight.shape[1:]) for weight in stacks)
        macs = tokens * share * sum(weight.whole for weight in stacks)
        yield _matmul(matmul, len(stacks), macs, read + routed)
        yield transfers.copy(FORWARD, _BESIDE_EXPERTS, routed)

    def _collectives(self, is_block: bool, rows: Iterable[Row], scale: float) -> Iterator[Work]:
        """Attention and the MLP each end in an all-reduce. So does the embedding."""
        group, structure = transfers.along(TP, self.layout), self._structure
        for row in rows if self.layout.tp > 1 else ():
            size = row.activation_bytes * scale
            if is_block and row.name in structure.blocks:
                children = structure.modules[row.name].children()
                sums = sum(any(w.dim() > 1 for w in child.parameters()) for child in children)
                yield transfers.collective(FORWARD, ALL_REDUCE, min(sums, 2), size, group)
            elif row.name in structure.tables:
                op = ALL_GATHER if row.name == structure.head else ALL_REDUCE
                yield transfers.collective(FORWARD, op, 1, size, group)


def _matmul(like: Work, calls: int, macs: float, size: float) -> Work:
    counts = calls, round(macs), round(2 * macs), round(size), 0
    return Work(FORWARD, like.op, *counts, like.dtype, like.precision)
