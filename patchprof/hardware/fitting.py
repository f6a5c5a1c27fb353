"""Whether a peak fits a device, with room for what no tensor accounts for."""

from ..results import units

FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"
_ALLOCATOR = 0.1  # what the caching allocator reserves beyond the tensors, as a share of them
_CONTEXT, _CONTEXT_SHARE = 2**30, 0.05  # the driver and libraries take the smaller of the two


def usable_bytes(memory: int) -> int:
    """The highest peak that fits with room to spare."""
    return int((memory - _context_bytes(memory)) / (1 + _ALLOCATOR))


def verdict(peak: int, memory: int) -> str:
    return FITS if peak <= usable_bytes(memory) else TIGHT if peak <= memory else DOES_NOT_FIT


def room(memory: int) -> str:
    """What `usable_bytes` sets aside, in words."""
    context = units.size(_context_bytes(memory))
    return f"{context} for the CUDA context and {_ALLOCATOR:.0%} for the allocator"


def _context_bytes(memory: int) -> float:
    return min(_CONTEXT, _CONTEXT_SHARE * memory)
