"""How far measured times were from their estimates. ``docs/accuracy.rst`` has the sources."""

import math

from ..results.measurements import Measurements
from ..results.records import BACKWARD
from ..results.setup import DECODE, Setup

Factors = tuple[float, float]  # the 10th and 90th percentiles of measured over estimated time
_KERNEL, _EAGER, _FUSED = (0.83, 1.31), (0.88, 1.18), (0.84, 1.17)
_TRAINING, _DECODING, _DECODING_EXPERTS = (0.96, 1.26), (0.8, 1.2), (0.77, 1.55)
_BORROWED = 0.77, 1.26  # a GPU's kernels, by the curves of another
_HOST = 0.5, 2.0  # assumed: the time to issue a kernel depends on the CPU and on the Python code
_FEW_KERNELS = 3


def trains(profile: Measurements) -> bool:
    return any(work.phase == BACKWARD for row in profile.modules for work in row.work)


def factors(profile: Measurements, borrowed: float, waiting: float) -> Factors:
    """The shares of the time that rest on borrowed curves, and on the host, widen the range."""
    sources = (_of_its_kind(profile), 1), (_BORROWED, borrowed), (_HOST, waiting)
    low, high = (
        math.hypot(*(share * math.log(ends[end]) for ends, share in sources)) for end in (0, 1)
    )
    return math.exp(-low), math.exp(high)


def _of_its_kind(profile: Measurements) -> Factors:
    asked = profile.asked or Setup()
    if trains(profile):
        return _TRAINING
    if asked.task == DECODE:
        return _DECODING_EXPERTS if profile.model_facts.active_params else _DECODING
    calls = sum(work.calls for row in profile.modules for work in row.work if work.macs)
    return _KERNEL if calls <= _FEW_KERNELS else _FUSED if asked.compile else _EAGER
