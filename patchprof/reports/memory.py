"""The peak in words: when it falls, and what it is made of."""

from ..results import units
from ..results.measurements import Measurements, explained_peak
from ..results.peak import USES, LiveTensor, Peak
from ..results.records import OPTIMIZER, OUTSIDE_NAME
from ..results.totals import bytes_by_use

_WORTH_LISTING = 0.005  # of the peak
_LARGE = 0.05  # a tensor with this share of the peak is named


def sentences(profile: Measurements) -> list[str]:
    if (peak := explained_peak(profile)) is None:
        return [_at_their_largest(profile)]
    whole = profile.peak_bytes or 0
    if not whole:
        return []
    listed = ", ".join(f"{title} {units.size(size)}" for title, size in _main_uses(peak).items())
    details = [_by_phase(peak), _largest(peak, whole), _allocator(profile, peak)]
    return [
        f"Memory: the peak is {units.size(whole)}, {when(peak)}. Live at the peak: {listed}.",
        " ".join(filter(None, details)),
    ]


def when(peak: Peak) -> str:
    phase = "the optimizer's step" if peak.phase == OPTIMIZER else peak.phase
    is_placed = peak.module != OUTSIDE_NAME
    parts = [f"in {phase}", *[f"at {peak.op}"] * bool(peak.op)]
    return ", ".join(parts) + f" in {module_title(peak.module)}" * is_placed


def module_title(name: str) -> str:
    return f"module {name}" if name.isdigit() else name or "(model)"


def use_title(use: str) -> str:
    return USES.get(use, use)  # a later release may know more uses


def largest_first(peak: Peak) -> dict[str, int]:
    return dict(sorted(peak.by_use.items(), key=lambda item: -item[1]))


def _main_uses(peak: Peak) -> dict[str, int]:
    """By title. Several small ones are summed, so that the list still adds up."""
    least = _WORTH_LISTING * sum(peak.by_use.values())
    small = [use for use, size in peak.by_use.items() if size < least]
    small = small if len(small) > 1 else []
    listed = {use_title(use): n for use, n in largest_first(peak).items() if use not in small}
    return listed | ({"the rest": sum(peak.by_use[use] for use in small)} if small else {})


def _by_phase(peak: Peak) -> str:
    listed = ", ".join(f"{phase} {units.size(size)}" for phase, size in peak.by_phase.items())
    return f"Peak by phase: {listed}." if len(peak.by_phase) > 1 else ""


def _largest(peak: Peak, whole: int) -> str:
    if not (peak.tensors and peak.tensors[0].bytes >= _LARGE * whole):
        return ""
    return f"Largest live tensor: {_described(peak.tensors[0])}."


def _described(tensor: LiveTensor) -> str:
    shape, size = units.shape(tensor.shape), units.size(tensor.bytes)
    return f"{shape} {tensor.dtype}, {size}, of {module_title(tensor.module)}"


def _allocator(profile: Measurements, peak: Peak) -> str:
    if not profile.allocator_peak_bytes:
        return ""
    said = f"The allocator's own peak is {units.size(profile.allocator_peak_bytes)}"
    if peak.untouched_bytes:
        said += f", and it held {units.size(peak.untouched_bytes)} that the block never touched"
    return f"{said}."


def _at_their_largest(profile: Measurements) -> str:
    """For a profile that does not know what was alive at its peak."""
    memory = profile.memory()
    parts = {
        **bytes_by_use(memory),
        "peak": memory.peak,
        "the allocator's own peak": profile.allocator_peak_bytes,
    }
    listed = ", ".join(f"{name} {units.size(size)}" for name, size in parts.items() if size)
    return f"Memory: {listed}." if listed else ""
