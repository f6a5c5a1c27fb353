"""A plan for training: its lines, why the first is chosen, and what to do if nothing fits."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from torch.nn import Module

from ..hardware import devices, roofline
from ..hardware.estimate import Estimate, likely_time
from ..reports import header, outlook
from ..reports.columns import Column
from ..results import units
from ..results.layout import AXES, CP, EP, PP, TP
from ..results.rows import Line
from ..results.setup import Setup
from ..results.spelling import spelled, spelled_together
from ..sizing.errors import ImpossibleError
from ..sizing.limits import MOST_GPUS
from ..sizing.options import ModelOptions, values_of
from ..sizing.request import FP8, MASTER, Request, check_count
from . import launching, result
from .cluster import Cluster
from .outlines import Outlines
from .request import PlanOptions
from .result import WHOLE, Plan, rough
from .sampler import Sampler
from .search import Candidate, Search
from .shortlist import shortlist
from .step import Clock

_USUAL_RANK = 16  # of the adapters in a remedy
_DOUBLINGS = 10  # of the GPUs, to try where nothing fits
_SEARCHED = (
    *("gpus", "shard", "shard_group", TP, CP, PP, EP, "virtual_stages", "sequence_parallel"),
    *("batch", "accumulation", "global_batch", "checkpointing", "chunked_loss"),
)
_TIMES = {
    "compute_seconds": "computing",
    "recompute_seconds": "recomputing",
    "communication_seconds": "waiting for communication",
    "bubble_seconds": "in the pipeline's bubble",
}
_USES = {
    "weight_bytes": "of weights",
    "gradient_bytes": "of gradients",
    "optimizer_bytes": "of optimizer state",
    "activation_bytes": "of activations and temporaries",
}
_COLUMNS = {
    "shard": Column("shard", str, is_text=True),
    "shard_group": Column("group", str),
    **{axis: Column(axis, str) for axis in (TP, CP, PP)},
    "virtual_stages": Column("virtual", str),
    EP: Column(EP, str),
    "checkpointing": Column(
        "recompute", lambda on: {False: "no", True: "full"}.get(on, on), is_text=True
    ),
    "chunked_loss": Column("loss", lambda on: "chunked" if on else "whole", is_text=True),
    "batch": Column("batch", WHOLE),
    "accumulation": Column("accum.", WHOLE),
    **result.FIT_COLUMNS,
    "seconds": Column("step", units.rough_duration),
    "samples_per_second": Column("samples/s", rough),
    "tokens_per_second": Column("tokens/s", rough),
    "mfu": Column("MFU", "{:.0%}".format),
    "days": Column("days", rough),
    "gpu_hours": Column("GPU-hours", rough),
    "cost": Column("cost", rough),
    "best_at": Column("note", str, is_text=True),
    **{
        key: Column(key, str)
        for key in ("global_batch", "precision", "optimizer", "sequence_parallel", *_TIMES, *_USES)
    },
}
_DATA_ONLY = (
    "room_bytes",
    "global_batch",
    "precision",
    "optimizer",
    "sequence_parallel",
    *_TIMES,
    *_USES,
)
_USUAL = {
    **dict.fromkeys((TP, CP, PP, EP, "virtual_stages", "accumulation"), 1),
    "chunked_loss": False,
    "fits": True,
}


def plan(model: str | Module, options: PlanOptions, cluster: Cluster, tokens: float | None) -> Plan:
    return _Training(model, options, cluster, tokens).plan()


def _search(
    model: str | Module, options: PlanOptions, cluster: Cluster, is_frugal: bool = False
) -> Search:
    given = {
        k: v
        for k, v in values_of(options, ModelOptions).items()
        if k not in (*_SEARCHED, "progress")
    }
    if not (options.precision or options.dtype):
        given["precision"] = cluster.half if options.lora else f"{cluster.half}-mixed"
    if options.image is None and options.inputs is None and options.seq:
        given["image"] = "none"
    base = Request(
        **given | {"quantize": options.quantize or (None if options.lora else "none")}, train=True
    )
    sampler = Sampler(model, replace(base, passes_only=True), options.progress)
    is_alone = _checked(options).layout.gpus == 1
    outlines = Outlines(sampler, base if is_alone else replace(base, gpus=2, shard="fsdp"))
    return Search(Clock(outlines, cluster), base, options, is_frugal)


@dataclass
class _Training:
    model: str | Module
    options: PlanOptions
    cluster: Cluster
    tokens: float | None

    def __post_init__(self) -> None:
        self.gpus = _checked(self.options).layout.gpus
        self.search = _search(self.model, self.options, self.cluster)
        self.outlines = self.search.clock.outlines
        self.seq = self.outlines.first.input.seq
        if self.tokens and not self.seq:
            raise ValueError(
                f"this model's input is not tokens, so {spelled('tokens')} does not apply"
            )

    def plan(self) -> Plan:
        self.options.progress("trying each set-up")
        layouts = [alike for alike in self.search.candidates(self.gpus) if alike]
        if not layouts:
            raise self._no_set_up()
        chosen = shortlist(layouts)
        lines = [self._line(one) | {"best_at": virtue} for one, virtue in chosen]
        best, sampler = chosen[0][0], self.outlines.sampler
        time = self._estimate(best) if best.time else None
        tried = sum(map(len, layouts))
        notes = [
            *(self._reasons(best, lines[0], time, tried) if time else [self._remedies(best)]),
            self._legend(best),
            self.cluster.legend(time),
            *self.search.omissions.notes(),
            *sampler.notes.values(),
        ]
        warnings = [
            *sampler.warnings,
            *outlook.unfused_attention(self.outlines.first, self.cluster.peaks),
        ]
        return Plan(
            self._heading(),
            _COLUMNS,
            lines,
            notes,
            warnings,
            paper=False,
            data_only=(*_DATA_ONLY, *result.constant(lines, _USUAL)),
            verbatim=launching.for_training(best, self.seq, sampler.structure) if time else "",
        )

    def _no_set_up(self) -> ValueError:
        causes = list(self.search.omissions.causes.values())
        if self.options.global_batch:
            wanted = spelled("global_batch", self.options.global_batch)
            causes.insert(
                0,
                ImpossibleError(f"no layout of the {self.gpus:,} GPUs shares {wanted} out evenly"),
            )
        if len(causes) == 1:
            return causes[0]
        return ImpossibleError(
            f"no set-up can run: {'; '.join(map(str, causes)) or 'the options given do not go together'}"
        )

    def _line(self, one: Candidate) -> Line:
        request, layout = one.step.request, one.step.layout
        line = {
            **{key: value for key, value in layout._asdict().items() if key in _COLUMNS},
            "shard": layout.shard or "none",
            "checkpointing": request.checkpointing,
            "chunked_loss": request.chunked_loss,
            "precision": request.precision,
            "optimizer": request.optimizer,
            "batch": one.batch if one.time else 0,
            "accumulation": one.micro_batches,
            **self.cluster.fit(one.peak.bytes),
            **dict(zip(_USES, map(round, one.peak), strict=True)),
        }
        if not one.time:
            return line
        work, peaks = (
            one.step.model_work(),
            devices.peaks_for(self.outlines.first, self.cluster.device),
        )
        line |= {
            "global_batch": one.samples,
            "seconds": sum(one.time),
            **dict(zip(_TIMES, one.time, strict=True)),
            "mfu": roofline.utilization(work, Counter({peaks: layout.gpus}), 1 / one.rate, False),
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

    def _estimate(self, one: Candidate) -> Estimate:
        work = one.step.profile(one.batch, one.micro_batches)
        peaks = devices.peaks_for(self.outlines.first, self.cluster.device)
        return likely_time(work, peaks, self.cluster.efficiencies)

    def _reasons(self, best: Candidate, line: Line, time: Estimate, tried: int) -> list[str]:
        low, high = map(units.rough_duration, (time.low, time.high))
        times = {words: line[key] / line["seconds"] for key, words in _TIMES.items()}
        return [
            f"Choose the first line, the fastest of {tried:,} set-up{'s' * (tried > 1)}: {_described(best)}.",
            f"Its step of {best.samples:,} samples likely takes {units.rough_duration(line['seconds'])}"
            f" ({low} to {high}): {result.shares(times, '{:.0%}'.format)}.",
            f"{_memory(best)} That leaves {units.size(line['room_bytes'])} of room.",
        ]

    def _legend(self, best: Candidate) -> str:
        macs = roofline.macs_by_precision(best.step.model_work())
        peaks = devices.peaks_for(self.outlines.first, self.cluster.device)
        peak = roofline.mfu_peak(macs, Counter([peaks])).name if macs and best.time else ""
        return (
            "The batch is one replica's micro-batch, and a step is a whole update. The peak is the"
            " fullest GPU's. Rates are for all the GPUs."
            + f" The MFU is a share of the peak of the {peak}." * bool(peak)
            + f" The code runs eagerly; {spelled('compile', True)} plans for fused kernels."
            * (not self.options.compile)
        )

    def _heading(self) -> str:
        first, base = self.outlines.first, self.search.base
        asked, batch = first.asked or Setup(), self.options.global_batch
        sample = ", ".join(
            f"{one.name} {units.shape(one.shape[1:])}".strip() for one in first.input.arguments
        )
        parts = [
            f"{self.seq:,} tokens a sequence" if self.seq else f"a sample is {sample}",
            batch and f"{batch:,} samples an update",
            base.precision or asked.precision,
            asked.quantize and f"weights in {asked.quantize}",
            base.lora and f"LoRA of rank {base.lora}",
            base.compile and "small operators fused",
            base.optimizer,
            self.tokens and f"{units.count(self.tokens)} tokens in all",
        ]
        return (
            f"Training {header.title(first)} ({units.count(self.outlines.sampler.params)} parameters) on"
            f" {self.gpus:,} x {self.cluster.name}: {', '.join(part for part in parts if part)}."
        )

    def _remedies(self, nearest: Candidate) -> str:
        chosen = [
            spelled(name)
            for name in _SEARCHED[1:]
            if name != "sequence_parallel" and getattr(self.options, name) is not None
        ]
        found = "; or ".join(self._what_would_fit())
        return (
            f"Nothing fits{' with the given ' + ', '.join(chosen) if chosen else ''}. The nearest is"
            f" {_described(nearest)}. {_memory(nearest)} "
            + (
                f"What would fit: {found}."
                if found
                else f"Nor would more GPUs, LoRA or QLoRA. A shorter {spelled('seq')} might."
            )
        )

    def _what_would_fit(self) -> Iterator[str]:
        """Each is tried in the set-ups that need the least memory."""
        options, search = self.options, self.search
        free = replace(
            options, **dict.fromkeys(set(_SEARCHED) - {"sequence_parallel", "global_batch"})
        )
        frugal = Search(search.clock, search.base, free, is_frugal=True)
        if _fits(frugal, self.gpus):
            yield "leaving those choices to the plan"
            return
        frugal = Search(search.clock, search.base, replace(free, global_batch=None), is_frugal=True)
        more = (self.gpus * 2**n for n in range(1, _DOUBLINGS + 1) if self.gpus * 2**n <= MOST_GPUS)
        if gpus := next((count for count in more if _fits(frugal, count)), None):
            yield f"{result.gpus(gpus)} ({spelled('gpus', gpus)})"
        rank = options.lora or _USUAL_RANK
        for name, changes in (
            ("LoRA", {"lora": rank}),
            ("QLoRA", {"lora": rank, "quantize": "nf4"}),
        ):
            if any(getattr(options, key) != value for key, value in changes.items()):
                adapted = replace(free, precision=None, dtype=None, checkpointing=True, **changes)  # type: ignore[arg-type]
                with suppress(ImpossibleError, ImportError):
                    if _fits(_search(self.model, adapted, self.cluster, is_frugal=True), self.gpus):
                        yield f"{name} ({spelled_together(**changes)})"
                        return


def _checked(options: PlanOptions) -> Request:
    """The options as one set-up, so that those which cannot go together are refused at once."""
    given = values_of(options, ModelOptions) | {"sequence_parallel": False}
    for name in ("global_batch", "accumulation", "virtual_stages", "shard_group"):
        check_count(name, given.pop(name))  # these must suit a layout, which is not yet chosen
    return Request(**given, train=True)


def _fits(search: Search, gpus: int) -> bool:
    return any(one.time for alike in search.candidates(gpus) for one in alike)


def _described(one: Candidate) -> str:
    request, layout = one.step.request, one.step.layout
    style = "full" if request.checkpointing is True else request.checkpointing
    parts = [
        layout.shard
        and f"{layout.shard} over {layout.copies:,} ranks"
        + f" in groups of {layout.shard_group}" * bool(layout.shard_group),
        *(f"{AXES[axis].title} over {size}" for axis, size in layout.splits.items()),
        layout.virtual_stages > 1 and f"{layout.virtual_stages} virtual stages a GPU",
        request.precision in (MASTER, FP8) and request.precision,
        f"{style or 'no'} checkpointing",
        request.chunked_loss and "a chunked loss",
        f"{one.micro_batches:,} micro-batches of {one.batch:,}"
        if one.micro_batches > 1
        else f"a batch of {one.batch:,}",
    ]
    return ", ".join(part for part in parts if part)


def _memory(one: Candidate) -> str:
    uses = result.shares(dict(zip(_USES.values(), one.peak, strict=True)), units.size)
    return f"Its peak of {units.size(one.peak.bytes)} has {uses}."
