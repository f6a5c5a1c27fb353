"""The facts at the head of a report, in words."""

from ..results import roofline, units
from ..results.devices import Peaks
from ..results.measurements import Measurements
from ..results.records import MODULE, PHASES


def title(profile: Measurements) -> str:
    models = [row.type for row in profile.walk(depth=0) if row.role == MODULE]
    if "" in profile:
        return profile[""].type
    return ", ".join(models[:3]) + (", ..." if len(models) > 3 else "") or "No model"


def setting(profile: Measurements, convention: str) -> str:
    params, trainable = profile.params(), profile.params(trainable=True)
    parts = [f"{units.count(params)} parameters"]
    if trainable != params:
        parts[0] += f" ({units.count(trainable)} trainable)"
    if "active_params" in profile.extras:
        parts.append(f"{units.count(profile.extras['active_params'])} active for a token")
    if (local := profile.params(local=True)) != params:
        parts.append(f"{units.count(local)} on a rank")
    if profile.rank is not None:
        parts.append(f"rank {profile.rank}")
    parts.append(f"{profile.device}, torch {profile.torch_version}")
    return f'{", ".join(parts)}. FLOPs convention: "{convention}".'


def phases(profile: Measurements) -> list[str]:
    """Those in which anything ran."""
    seen = {work.phase for row in profile.modules for work in row.work}
    return [phase for phase in PHASES if phase in seen] or [PHASES[0]]


def facts(profile: Measurements, peaks: Peaks | None, phase: str | None = None) -> list[str]:
    found = [_generation(profile), _memory(profile), _collectives(profile), _ranks(profile)]
    return list(filter(None, [*found, _estimate(profile, peaks, phase) if peaks else ""]))


def _generation(profile: Measurements) -> str:
    extras = profile.extras
    if not {"prefill_macs", "prefill_flops", "prefill_peak_bytes", "kv_cache_bytes"} <= set(extras):
        return ""
    macs, flops = units.count(extras["prefill_macs"]), units.count(extras["prefill_flops"])
    peak, cache = units.size(extras["prefill_peak_bytes"]), units.size(extras["kv_cache_bytes"])
    prefill = f"{macs} MACs, {flops} FLOPs, peak {peak}"
    return f"Prefill, which is not in the figures above: {prefill}. KV cache: {cache}."


def _memory(profile: Measurements) -> str:
    memory = profile.memory()
    parts = {
        "weights": memory.trainable + memory.frozen,
        "buffers": memory.buffers,
        "gradients": memory.gradients,
        "optimizer": memory.optimizer_state,
        "activations": memory.saved,
        "peak": memory.peak,
    }
    listed = ", ".join(f"{name} {units.size(size)}" for name, size in parts.items() if size)
    return f"Memory: {listed}." if listed else ""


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
        f"Ranks: {len(profile.ranks):,}; work is their sum, time and memory the worst one's."
        f" Imbalance over the mean: {', '.join(parts)}."
    )


def _estimate(profile: Measurements, peaks: Peaks, phase: str | None) -> str:
    parts = []
    if peaks.bandwidth:
        least = roofline.least_seconds(profile, peaks, phase) / max(len(profile.ranks), 1)
        bound = roofline.bound(profile.flops(phase=phase), profile.bytes_moved(phase=phase), peaks)
        parts.append(f"at least {units.duration(least)}" + (f", {bound}-bound" if bound else ""))
    if peaks.memory and profile.peak_bytes is not None:
        verdict = "fits" if profile.peak_bytes <= peaks.memory else "does not fit"
        parts.append(f"the peak {verdict} in {units.count(peaks.memory)}B")
        if profile.peak_bytes <= peaks.memory < profile.extras.get("prefill_peak_bytes", 0):
            parts[-1] += ", but that of a prefill in one piece does not"
    return f"Estimate for {peaks.name}: {'; '.join(parts)}." if parts else ""
