"""A plan for training: its lines, and why the first is chosen."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch.nn import Module

from ..hardware import devices, roofline
from ..hardware.estimate import Estimate, likely_time
from ..reports import outlook
from ..reports.columns import Column
from ..results import units
from ..results.layout import AXES, CP, EP, PP, TP
from ..results.rows import Line
from ..results.setup import Setup
from ..results.spelling import spelled
from ..sizing.errors import ImpossibleError
from ..sizing.request import MASTER
from . import basis, launching, remedies, result, sentences
from .cluster import Cluster
from .request import PlanOptions
from .result import WHOLE, Card, Plan
from .sampler import EVERY_EXPERT
from .search import Candidate, Search
from .sentences import counted, rough
from .shortlist import shortlist

_CAUSES = {
    "compute_seconds": "compute",
    "recompute_seconds": "recomputation",
    "communication_seconds": "communication",
    "bubble_seconds": "the pipeline's bubble",
}
_USES = {
    "weight_bytes": "weights",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activation_bytes": "activations and temporaries",
}
_DATA_ONLY = ("precision", "optimizer", "sequence_parallel", *_CAUSES, *_USES)
_ONES = (TP, CP, PP, EP, "virtual_stages", "accumulation")
_USUAL = {**dict.fromkeys(_ONES, 1), "chunked_loss": False, "fits": True}  # not worth a column
_MUCH = 0.25  # of a step, in communication
_TOKENS_TIMED = 10**6


def _style(checkpointing: bool | str) -> str:
    return {"False": "no", "True": "full"}.get(str(checkpointing), str(checkpointing))


_COLUMNS = {
    "shard": Column("shard", str, is_text=True),
    "shard_group": Column("group", str),
    **{axis: Column(axis, str) for axis in (TP, CP, PP)},
    "virtual_stages": Column("virtual", str),
    EP: Column(EP, str),
    "checkpointing": Column("recompute", _style, is_text=True),
    "chunked_loss": Column("loss", lambda on: "chunked" if on else "whole", is_text=True),
    "batch": Column("batch", WHOLE),
    "accumulation": Column("accum.", WHOLE),
    "global_batch": Column("global", WHOLE),
    **result.FIT_COLUMNS,
    "seconds": Column("step", units.rough_duration),
    "samples_per_second": Column("samples/s", rough),
    "tokens_per_second": Column("tokens/s", rough),
    "mfu": Column("MFU", "{:.0%}".format),
    "days": Column("days", rough),
    "gpu_hours": Column("GPU-hours", rough),
    "cost": Column("cost", rough),
    "best_at": Column("note", str, is_text=True),
    **{key: Column(key, str) for key in _DATA_ONLY},
}


@dataclass
class Training:
    model: str | Module
    options: PlanOptions
    cluster: Cluster
    tokens: float | None

    def __post_init__(self) -> None:
        self.gpus = basis.gpus_of(self.options)
        self.search = Search.of(self.model, self.options, self.cluster)
        outlines = self.search.clock.outlines
        self.first, self.sampler, self.seq = (
            outlines.first,
            outlines.sampler,
            outlines.first.input.seq,
        )
        self.peaks = devices.peaks_for(self.first, self.cluster.device)
        if self.tokens and not self.seq:
            raise ValueError(
                f"this model's input is not tokens, so {spelled('tokens')} does not apply"
            )

    def plan(self) -> Plan:
        self.options.progress("trying each set-up")
        layouts = list(self.search.candidates(self.gpus))
        if not layouts:
            raise self._no_set_up()
        chosen = shortlist(layouts)
        lines = [self._line(one) | {"best_at": virtues} for one, virtues in chosen]
        best, tried = chosen[0][0], sum(map(len, layouts))
        time = self._estimate(best) if best.time else None
        answers = self._reasons(best, lines[0], time, tried) if time else self._remedies(best)
        legends = *self._cautions(best), self._legend(best), self.cluster.legend(time)
        usual = _USUAL | {"global_batch": lines[0].get("global_batch")}
        return Plan(
            self._heading(),
            _COLUMNS,
            lines,
            [*answers, *legends, *self.search.omissions.notes(), *self.sampler.notes.values()],
            [*self.sampler.warnings, *outlook.unfused_attention(self.first, self.cluster.peaks)],
            paper=False,
            data_only=("room_bytes", *_DATA_ONLY, *result.constant(lines, usual)),
            verbatim=launching.for_training(best, self.seq, self.sampler.structure) if time else "",
            cards=[
                self._card(one, line, one is best)
                for (one, _), line in zip(chosen, lines, strict=True)
            ],
            timed="a million tokens" if self.seq else "one sample",
            answers=len(answers),
        )

    def _no_set_up(self) -> ValueError:
        options, refusals, causes = self.options, self.search.omissions.causes, []
        if batch := options.global_batch:
            usual = self.gpus * (options.batch or 1) * (options.accumulation or 1)
            causes.append(
                f"{spelled('global_batch', batch)} must be the replicas times the batch times the"
                " micro-batches" + f", as a multiple of {usual:,} can be" * bool(batch % usual)
            )
        if (options.pp or 1) > 1 or (options.virtual_stages or 1) > 1:
            causes.append(
                "a pipeline needs a block for each stage, as many micro-batches as stages, and a"
                " multiple of that to interleave"
            )
        causes += (str(refusals[kind]) for kind in sorted(refusals, key=lambda kind: kind in AXES))
        said = "; ".join(causes)
        said = said or "they do not go together"
        return ImpossibleError(f"no set-up can run{self._with_given()}: {said}")

    def _with_given(self) -> str:
        given = [spelled(name) for name in basis.CHOICES if getattr(self.options, name) is not None]
        return f" with the given {', '.join(given)}" if given else ""

    def _cautions(self, best: Candidate) -> Iterator[str]:
        layout, batch = best.step.layout, self.options.global_batch or 0
        if (self.seq or 0) % (ranks := layout.tp * layout.cp):
            yield f"The sequence is split over {ranks} GPUs, so pad it to a multiple of that."
        waits = best.time and best.time.communication > _MUCH * sum(best.time)
        if waits and layout.tp * layout.ep > 1:
            yield (
                "Compute is taken to wait for all tensor- and expert-parallel communication. A"
                " trainer that overlaps the two would be quicker."
            )
        if EVERY_EXPERT in self.sampler.notes:
            yield (
                "These times are those of code that runs every expert on every token, and the MFU"
                " counts only the chosen ones. A trainer that routes tokens would be much quicker."
            )
        if any(work.score_bytes for row in self.first for work in row.work):
            yield "This code holds attention's scores in memory. A fused kernel would be quicker."
        if batch > self.gpus and batch % self.gpus:
            yield f"A global batch that is a multiple of {self.gpus:,} would allow more layouts."

    def _line(self, one: Candidate) -> Line:
        request, layout = one.step.request, one.step.layout
        choices = "checkpointing", "chunked_loss", "precision", "optimizer"
        line = {
            **{key: value for key, value in layout._asdict().items() if key in _COLUMNS},
            **{key: getattr(request, key) for key in choices},
            "shard": request.shard or "none",
            "batch": one.batch if one.time else 0,
            "accumulation": one.micro_batches,
            **self.cluster.fit(one.peak.bytes),
            **dict(zip(_USES, map(round, one.peak), strict=True)),
        }
        if not one.time:
            return line
        gpus = Counter({self.peaks: layout.gpus})
        line |= {
            "global_batch": one.samples,
            "seconds": sum(one.time),
            **dict(zip(_CAUSES, one.time, strict=True)),
            "mfu": roofline.utilization(one.step.model_work(), gpus, 1 / one.rate, False),
        }
        if not self.seq:
            return line | {"samples_per_second": one.rate}
        line["tokens_per_second"] = rate = one.rate * self.seq
        if self.tokens:
            hours, price = self.tokens / rate / 3600 * layout.gpus, self.cluster.price
            line |= {
                "days": hours / layout.gpus / 24,
                "gpu_hours": hours,
                "cost": price and price * hours,
            }
        return line

    def _card(self, one: Candidate, line: Line, is_best: bool) -> Card:
        """Steps differ in their batch, so their time is drawn for the same amount of work."""
        steps = (_TOKENS_TIMED / self.seq if self.seq else 1) / one.samples
        causes = {words: line.get(key, 0.0) * steps for key, words in _CAUSES.items()}
        rate = f"{rough(one.rate * (self.seq or 1))} {'tokens' if self.seq else 'samples'}/s"
        figure = f"{rate}, MFU {line['mfu']:.0%}" if one.time else ""
        tags, gpu = result.tags_of(line, is_best and bool(one.time)), self.cluster
        return Card(_described(one), tags, figure, causes, _uses(one), gpu.memory, gpu.usable)

    def _estimate(self, one: Candidate) -> Estimate:
        work = one.step.profile(one.batch, one.micro_batches)
        return likely_time(work, self.peaks, self.cluster.efficiencies)

    def _reasons(self, best: Candidate, line: Line, time: Estimate, tried: int) -> list[str]:
        causes = {words: line[key] for key, words in _CAUSES.items()}
        among = f"the best of {counted(tried, 'set-up')}"
        return [
            f"Choose the first line, {among}: {_described(best)}.",
            sentences.time(f"Its step of {counted(best.samples, 'sample')}", causes, time),
            sentences.memory(_uses(best), line["room_bytes"]),
        ]

    def _remedies(self, nearest: Candidate) -> list[str]:
        found = remedies.for_training(self.model, self.search, self.gpus)
        remedy = remedies.sentence(found, "more GPUs, LoRA or QLoRA")
        return [
            f"Nothing fits{self._with_given()}. {remedy}",
            f"The nearest is {_described(nearest)}. {sentences.memory(_uses(nearest), None)}",
        ]

    def _legend(self, best: Candidate) -> str:
        macs = roofline.macs_by_precision(best.step.model_work())
        peak = roofline.mfu_peak(macs, Counter([self.peaks])).name if macs and best.time else ""
        fusing = f" The code runs eagerly; {spelled('compile', True)} plans for fused kernels."
        return (
            "The batch is one replica's micro-batch, and the peak is that of the fullest GPU."
            + " A step is a whole optimizer update, and rates are for all the GPUs."
            * bool(best.time)
            + f" The MFU is a share of the peak of the {peak}." * bool(peak)
            + fusing * (not self.options.compile)
        )

    def _heading(self) -> str:
        base, asked, batch = (
            self.search.base,
            self.first.asked or Setup(),
            self.options.global_batch,
        )
        shapes = (
            f"{one.name} {units.shape(one.shape[1:])}".strip() for one in self.first.input.arguments
        )
        parts = [
            f"{self.seq:,} tokens a sequence" if self.seq else f"a sample is {', '.join(shapes)}",
            batch and f"{counted(batch, 'sample')} an update",
            base.precision or asked.precision,
            asked.quantize and f"weights in {asked.quantize}",
            base.lora and f"LoRA of rank {base.lora}",
            base.compile and "small operators fused",
            base.optimizer,
            self.tokens and f"{units.count(self.tokens)} tokens in all",
        ]
        gpus = f"{self.gpus:,} x {self.cluster.name}"
        return sentences.heading("Training", self.first, self.sampler.params, gpus, parts)


def _described(one: Candidate) -> str:
    request, layout = one.step.request, one.step.layout
    groups = f" in groups of {layout.shard_group}" if layout.shard_group else ""
    batches = f"{one.micro_batches:,} micro-batches" if one.micro_batches > 1 else "a batch"
    return sentences.listed(
        [
            layout.shard and f"{layout.shard} over {layout.copies:,} ranks{groups}",
            *(f"{AXES[axis].title} over {size}" for axis, size in layout.splits.items()),
            layout.virtual_stages > 1 and f"{layout.virtual_stages} virtual stages a GPU",
            request.precision == MASTER and MASTER,
            f"{_style(request.checkpointing or False)} checkpointing",
            request.chunked_loss and "a chunked loss",
            f"{batches} of {one.batch:,}",
        ]
    )


def _uses(one: Candidate) -> dict[str, float]:
    return dict(zip(_USES.values(), one.peak, strict=True))
