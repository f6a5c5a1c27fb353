"""The facts at the head of a report, in words."""

from collections import Counter
from statistics import mean, pstdev

from ..hardware.devices import Peaks
from ..results import units
from ..results.layout import AXES, Layout
from ..results.measurements import Measurements
from ..results.records import MODULE, PHASES
from ..results.setup import DECODE, TRAIN, Setup
from . import memory, outlook

_WORTH_LISTING = 2**20  # bytes. A host holds a few scalars for any device.
_CONVENTIONS = {
    "all": "FLOPs count all operators (2 per MAC).",
    "matmul": "FLOPs count only matmuls and convolutions (2 per MAC).",
    "deepspeed": "FLOPs count only the operators that DeepSpeed counts (2 per MAC).",
    "fvcore": "FLOPs are counted as fvcore counts them (1 per MAC).",
}


def title(profile: Measurements) -> str:
    models = [row.type for row in profile.walk(depth=0) if row.role == MODULE]
    if "" in profile:
        return profile[""].type
    return ", ".join(models[:3]) + (", ..." if len(models) > 3 else "") or "No model"


def what_flops_count(convention: str) -> str:
    return _CONVENTIONS[convention]


def setting(profile: Measurements, convention: str) -> str:
    params, trainable = profile.params(), profile.params(trainable=True)
    parts = [f"{units.count(params)} parameters"]
    if trainable != params:
        parts[0] += f" ({units.count(trainable)} trainable)"
    if active := profile.model_facts.active_params:
        parts.append(f"{units.count(active)} active per token")
    if (local := profile.params(local=True)) != params:
        parts.append(f"{units.count(local)} per rank")
    if profile.rank is not None:
        parts.append(f"rank {profile.rank}")
    return f"{', '.join([*parts, platform(profile)])}. {what_flops_count(convention)}"


def platform(profile: Measurements) -> str:
    place = "run without weights" if profile.device == "meta" else f"on {profile.device}"
    return f"{place}, torch {profile.torch_version}"


def phases(profile: Measurements) -> list[str]:
    """Those in which anything ran."""
    seen = {work.phase for row in profile.modules for work in row.work}
    return [phase for phase in PHASES if phase in seen] or [PHASES[0]]


def facts(profile: Measurements, peaks: Peaks | None, phase: str | None = None) -> list[str]:
    first = (_setup, _sparsity, _timing, _batches, _generation, reprocessing)
    found = [tell(profile) for tell in first] + memory.sentences(profile)
    found += [tell(profile) for tell in (_peaks, _collectives, _ranks)]
    return list(filter(None, found + (outlook.sentences(profile, peaks, phase) if peaks else [])))


def cautions(profile: Measurements, peaks: Peaks | None) -> list[str]:
    """Those of the `facts` without which the totals would mislead."""
    found = [tell(profile) for tell in (_setup, _sparsity, reprocessing, _ranks)]
    return list(filter(None, found + (outlook.unfused_attention(profile, peaks) if peaks else [])))


def _setup(profile: Measurements) -> str:
    """What a sizing chose, unless it was a plain forward pass."""
    asked, layout = profile.asked or Setup(), profile.layout or Layout()
    if asked.task != TRAIN and not (asked.quantize or asked.compile) and layout.gpus == 1:
        return ""
    parts = [
        asked.precision,
        asked.quantize and f"weights in {asked.quantize}",
        asked.lora and f"LoRA of rank {asked.lora}",
        asked.optimizer != "none" and asked.optimizer,
        asked.checkpointing and f"{asked.checkpointing} checkpointing",
        asked.compile and "small operators fused",
        asked.chunked_loss and "chunked loss",
        asked.accumulation > 1 and f"{asked.accumulation:,} micro-batches per update",
        layout.shard_group and f"{layout.shard} in groups of {layout.shard_group}" or layout.shard,
        *(f"{AXES[axis].title} over {size}" for axis, size in layout.splits.items()),
        layout.sequence_parallel and "sequence parallel",
        layout.virtual_stages > 1 and f"{layout.virtual_stages} virtual stages per GPU",
    ]
    whose = f" The figures are for one of {layout.gpus:,} GPUs." if layout.gpus > 1 else ""
    if peaks := [stage.peak_bytes for stage in profile.stages]:
        fullest = len(peaks) - peaks[::-1].index(max(peaks))
        whose += (
            f" It runs the pipeline stage with the highest peak, {fullest} of {len(peaks)}."
            " Times are for the whole pipeline."
        )
    return f"Set-up: {', '.join(part for part in parts if part)}.{whose}"


def _sparsity(profile: Measurements) -> str:
    if profile.sparsity is None:
        return ""
    params, macs = profile.sparsity
    parts = [f"{units.count(params)} parameters ({units.share(params, profile.params())})"]
    if macs is not None:
        parts.append(f"in {units.count(macs)} MACs ({units.share(macs, profile.macs())})")
    others = "The other figures include the zeros, unless a kernel was sparse."
    return f"Non-zero after pruning: {', '.join(parts)}. {others}"


def _timing(profile: Measurements) -> str:
    if (timing := profile.timing) is None:
        return ""
    median, low, high = map(units.duration, (timing.median, timing.low, timing.high))
    spread = f"interquartile range {low} to {high}"
    runs = f"the median of {timing.runs} runs without the profiler ({spread})"
    parts = [f"{median}, {runs if timing.runs > 1 else 'in 1 run without the profiler'}"]
    tokens = "new tokens" if timing.generates else "tokens"
    if timing.first_token_seconds is not None:
        parts.append(f"the first token after {units.duration(timing.first_token_seconds)}")
    for amount, name in ((timing.samples, "samples"), (timing.tokens, tokens)):
        if amount and timing.median:
            parts.append(f"{units.count(amount / timing.median)} {name}/s")
    if timing.idle_seconds is not None:
        idle = units.share(timing.idle_seconds, timing.median)
        parts.append(f"the device is idle for {units.duration(timing.idle_seconds)} ({idle})")
    threads = f"{timing.threads} thread{'s' * (timing.threads != 1)}"
    host = f" Processor: {timing.processor}, {threads}." if timing.processor else ""
    calls = f"With warm-up and profiling, the code was run {timing.step_calls} times."
    return f"Time: {'; '.join(parts)}. {calls}{host}"


def _batches(profile: Measurements) -> str:
    if len(macs := profile.batch_macs) < 2:
        return ""
    usual, spread, least, most = map(units.count, (mean(macs), pstdev(macs), min(macs), max(macs)))
    if min(macs) == max(macs):
        return f"Batches: each of {len(macs):,} takes {usual} MACs."
    return (
        f"Batches: the mean of {len(macs):,} is {usual} MACs, with a standard deviation of"
        f" {spread}, from {least} to {most}."
    )


def _generation(profile: Measurements) -> str:
    _, cache_bytes, prefill_macs, prefill_flops, peak_bytes = profile.generation
    if cache_bytes is None or prefill_macs is None or prefill_flops is None or peak_bytes is None:
        return ""
    macs, flops = units.count(prefill_macs), units.count(prefill_flops)
    peak, cache = units.size(peak_bytes), units.size(cache_bytes)
    prefill = f"{macs} MACs, {flops} FLOPs, peak {peak}"
    return f"Prefill, which is not in the figures above: {prefill}. KV cache: {cache}."


def reprocessing(profile: Measurements) -> str:
    """A layer in a decode step should meet each sequence's new token once, and no earlier one."""
    if not profile.asked or profile.asked.task != DECODE:
        return ""
    excess: Counter[str] = Counter()
    for row in profile.modules:
        once = (profile.input.batch or 1) * sum(weight.whole for weight in row.weights)
        macs = sum(w.macs for w in row.work if profile.operators[w.op].kind == "matmul")
        if any(len(weight.shape) > 1 for weight in row.weights) and macs > 2 * once:
            excess[row.name.rpartition(".")[2]] += macs - once
    if sum(excess.values()) <= profile.macs() / 4:
        return ""
    [(layer, _)] = excess.most_common(1)
    return (
        f"This code re-expands its whole cache at each decode step, in {layer}. A server would not,"
        " so it would decode faster and in less memory."
    )


def _peaks(profile: Measurements) -> str:
    by_device = profile.peak_bytes_by_device.items()
    peaks = {place: size for place, size in by_device if size >= _WORTH_LISTING}
    listed = ", ".join(f"{place} {units.size(size)}" for place, size in sorted(peaks.items()))
    return f"Peak by device: {listed}." if len(peaks) > 1 else ""


def _collectives(profile: Measurements) -> str:
    listed = ", ".join(
        f"{name.removeprefix('c10d::')} x{sums['calls']:,} ({units.size(sums['bytes'])})"
        for name, sums in sorted(profile.collectives.items())
    )
    return f"Collectives: {listed}." if listed else ""


def _ranks(profile: Measurements) -> str:
    if not profile.ranks:
        return ""
    parts = []
    for figure, label in (("flops", "FLOPs"), ("seconds", "time"), ("peak_bytes", "memory")):
        if figure in profile.imbalance:
            busiest = max(profile.ranks, key=lambda rank: getattr(rank, figure))
            parts.append(f"{label} +{profile.imbalance[figure]:.1%} (rank {busiest.rank})")
    return (
        f"Ranks: {len(profile.ranks):,}. Counts are summed; time and memory are the worst rank's."
        f" Worst rank over the mean: {', '.join(parts)}."
    )
