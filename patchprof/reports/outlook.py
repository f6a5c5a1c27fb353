"""What a profile's work would take on a device: its time, and whether it fits."""

from collections import defaultdict
from contextlib import suppress

from ..hardware import estimate, fitting, roofline
from ..hardware.datasheets import fuses_shared_keys
from ..hardware.devices import Peaks, is_widened
from ..hardware.estimate import Estimate
from ..results import units
from ..results.measurements import Measurements, has_raised
from ..results.records import SIZING
from ..results.rows import Line
from ..results.setup import TRAIN, Setup
from ..results.spelling import spelled
from .columns import Column

_FITS = {fitting.FITS: True, fitting.TIGHT: fitting.TIGHT, fitting.DOES_NOT_FIT: False}
_NEGLIGIBLE = 0.005  # a share that rounds to 0%
# A matmul can be memory-bound too, so "memory traffic" would read as the whole of that time.
_PART_NAMES = {"matmuls": "matmuls and convolutions", "memory traffic": "small operators"}
COLUMNS = {
    "least_seconds": Column("least time (est.)", units.duration),
    "estimated_seconds": Column("likely time (est.)", units.rough_duration),
    "fits": Column("fits (est.)", lambda fits: {True: "yes", False: "no"}.get(fits, str(fits))),
}


def figures(profile: Measurements, peaks: Peaks) -> Line:
    """The values of `COLUMNS`, as far as the device's limits are known."""
    found: Line = {}
    if peaks.bandwidth:
        found["least_seconds"] = roofline.least_seconds(profile, peaks) / sharers(profile)
        with suppress(estimate.UnknownLinksError):
            found["estimated_seconds"] = estimate.likely_time(profile, peaks).seconds
    if peaks.memory and profile.peak_bytes is not None:
        fits = _FITS[fitting.verdict(highest_peak(profile), peaks.memory)]
        found["fits"] = None if fits and has_raised(profile) else fits
    return found


def highest_peak(profile: Measurements) -> int:
    """A decode step needs its prefill to have fitted too."""
    return max(profile.peak_bytes or 0, profile.generation.prefill_peak_bytes or 0)


def legend(*peaks: Peaks) -> list[str]:
    """What a table with `COLUMNS` says of them, given one device's peaks for each of its rows."""
    first = peaks[0]
    name = first.name
    if any(one.name != name for one in peaks):
        name = f"{name.rpartition(' (')[0] or name}, at each row's own precision"
    return [f"Estimates are for {name}.", *([room(first.memory)] if first.memory else [])]


def room(memory: int) -> str:
    return (
        f"A peak fits in {units.size(memory)} if it leaves {fitting.room(memory)}, and is tight"
        " if it leaves less."
    )


def sentences(profile: Measurements, peaks: Peaks, phase: str | None) -> list[str]:
    timed = _times(profile, peaks, phase) if peaks.bandwidth else []
    if not peaks.memory or profile.peak_bytes is None:
        return timed
    where = "Estimate" if timed else f"Estimate for {peaks.name},"
    said = _verdict(profile, profile.peak_bytes, peaks.memory)
    return [
        *timed,
        f"{where} of memory: {said}.{mixed_precision(profile, peaks.memory)}",
        *unfused_attention(profile, peaks),
    ]


def likely(time: Estimate) -> str:
    """Its seconds, its range, and its parts from the largest down."""
    seconds, low, high = map(units.rough_duration, (time.seconds, time.low, time.high))
    parts = sorted(time.parts.items(), key=lambda part: -part[1])
    shares = (
        f"{part / time.seconds:.0%} in {_PART_NAMES.get(name, name)}"
        for name, part in parts
        if part > _NEGLIGIBLE * time.seconds
    )
    return f"likely {seconds} ({low} to {high}), with {', '.join(shares)}"


def basis(time: Estimate, peaks: Peaks) -> str:
    """Where the estimate does not rest on this device's own measurements. It may be empty."""
    if not peaks.curves:
        return "This device's kernels were not benchmarked, so typical efficiencies are assumed."
    kinds = defaultdict(list)
    for kind, source in time.borrowed.items():
        kinds[source].append(kind)
    said = "; ".join(f"{', '.join(names)} from the {source}" for source, names in kinds.items())
    return said and f"Efficiencies not measured on this GPU are borrowed: {said}."


def widening(profile: Measurements, peaks: Peaks) -> str:
    """Where quantised matmuls do not have the rate that their type suggests. It may be empty."""
    used = roofline.macs_by_precision(work for row in profile.modules for work in row.work)
    lacking = " or ".join(precision for precision in used if is_widened(precision, peaks))
    return lacking and f"No {lacking} peak is known for it, so the 16-bit one is used."


def unfused_attention(profile: Measurements, peaks: Peaks) -> list[str]:
    """A sizing takes attention to be fused. GPUs that lack bfloat16 also lack FlashAttention."""
    is_old = "fp16" in (peaks.rates or ()) and "bf16" not in (peaks.rates or ())
    work = (one for row in profile.modules for one in row.work)
    dtypes = {one.dtype for one in work if profile.operators[one.op].kind == "attention"}
    if not (is_old and dtypes and profile.kind == SIZING):
        return []
    lacks = "this GPU has no fused kernel for grouped-query attention"
    if "bfloat16" in dtypes:
        cause = "This GPU has no fused attention in bfloat16"
    elif profile.model_facts.heads == profile.model_facts.kv_heads:
        return []
    elif fuses_shared_keys(profile.torch_version):
        cause = f"With torch before 2.14, {lacks}"
    else:
        cause = f"With torch {profile.torch_version}, {lacks}"
    return [f"{cause}. Unfused attention holds every score, which can double the peak or more."]


def sharers(profile: Measurements) -> int:
    return len(roofline.device_names(profile))


def at_least(profile: Measurements, split: roofline.Split) -> str:
    """The roofline's time, and what bounds it."""
    least = sum(split)
    condition = " if attention skips no masked position" * _has_unknown_masks(profile)
    extent = f" for {max(split) / least:.0%} of that" * (min(split) >= _NEGLIGIBLE * least)
    time = units.duration(least / sharers(profile))
    return f"at least {time}{condition}, {split.bound}-bound{extent}"


def _times(profile: Measurements, peaks: Peaks, phase: str | None) -> list[str]:
    split = roofline.least_split(profile, peaks, phase)
    if not (least := sum(split)):
        return []
    said = f"Estimate for {peaks.name}: {at_least(profile, split)}"
    try:
        time = estimate.likely_time(profile, peaks, phase=phase)
    except estimate.UnknownLinksError as error:
        return [f"{said}. There is only this lower bound: {error}."]
    is_cached = units.rounded(time.seconds) < units.rounded(least / sharers(profile))
    remarks = [
        "That is below the least time, since small kernels were measured running from the cache."
        * is_cached,
        widening(profile, peaks),
        basis(time, peaks),
        "Recurrent layers take longer, as each step waits for the last." * _recurs(profile),
    ]
    return [" ".join([f"{said}; {likely(time)}.", *filter(None, remarks)])]


def _recurs(profile: Measurements) -> bool:
    """Whether one call runs through a whole sequence."""
    operators = profile.operators.items()
    return any(one.kind == "recurrent" and "_cell" not in name for name, one in operators)


def _has_unknown_masks(profile: Measurements) -> bool:
    return any(work.unread_masks for row in profile.modules for work in row.work)


def _verdict(profile: Measurements, peak: int, memory: int) -> str:
    size, room = units.size(memory), fitting.room(memory)
    verdict = fitting.verdict(peak, memory)
    if has_raised(profile) and verdict != fitting.DOES_NOT_FIT:
        return f"the block raised, so it is not known whether all its work fits in {size}"
    said = {
        fitting.FITS: f"the peak fits in {size}, leaving {room}",
        fitting.TIGHT: f"the peak is tight in {size}, since it does not leave {room}",
        fitting.DOES_NOT_FIT: f"the peak does not fit in {size}",
    }[verdict]
    prefill = fitting.verdict(max(peak, profile.generation.prefill_peak_bytes or 0), memory)
    if prefill != verdict:
        outcome = "is tight" if prefill == fitting.TIGHT else "does not fit"
        said += f", but that of an unchunked prefill {outcome}"
    held = profile.memory()
    kept = {
        "weights": held.trainable + held.frozen,
        "gradients": held.gradients or 0,
        "optimizer": held.optimizer_state or 0,
    }
    if params := profile.params(local=True):
        *others, last = [name for name, amount in kept.items() if amount] or ["weights"]
        listed = f"{', '.join(others)} and {last}" if others else last
        said += f"; {listed} take {sum(kept.values()) / params:.3g} bytes per parameter"
    return said


def mixed_precision(profile: Measurements, memory: int) -> str:
    """Few train in pure 16 bits, so a verdict for that alone would mislead."""
    held, asked = profile.memory(), profile.asked or Setup()
    if asked.task != TRAIN or asked.precision not in ("bf16", "fp16") or asked.lora:
        return ""
    state = (held.optimizer_state or 0) * (1 if asked.optimizer == "adamw-8bit" else 2)
    needed = held.frozen + 2 * (held.trainable + (held.gradients or 0)) + state
    mixed = spelled("precision", f"{asked.precision}-mixed")
    alone = ", which alone does not fit" if needed > memory else " before any activation"
    return (
        f" That is pure 16-bit training: mixed precision ({mixed})"
        f" would need {needed / profile.params(local=True):.3g} bytes per parameter,"
        f" {units.size(needed)}{alone}."
    )
