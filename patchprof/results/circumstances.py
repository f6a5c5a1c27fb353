"""What makes two profiles' figures unlike, apart from their models."""

from collections import Counter
from collections.abc import Sequence

from . import units
from .measurements import Measurements
from .records import BACKWARD, BUFFER, OPTIMIZER, Shape
from .setup import DECODE, PREFILL
from .ties import distinct_weights

INPUT, TASK = "input", "task"
_MOST_SHAPES = 3
_WORTH_NAMING = 0.1  # of the parameters


def input_of(profile: Measurements) -> str | None:
    """The shapes that went into the model, if they are known."""
    return _as_text(profile, _given_shapes(profile) or _seen_shapes(profile))


def weight_types(profile: Measurements) -> str | None:
    """Those that hold a fair share of the parameters, the largest first."""
    if profile.asked and profile.asked.quantize:
        return profile.asked.quantize
    params: Counter[str] = Counter()
    for weight in distinct_weights(profile.modules):
        params[weight.dtype] += weight.whole * (weight.role != BUFFER)
    least = _WORTH_NAMING * params.total()
    return ", ".join(dtype for dtype, count in params.most_common() if count > least) or None


def matmul_type(profile: Measurements) -> str | None:
    """That in which most MACs gave their result, which under autocast is not the weights'."""
    macs: Counter[str] = Counter()
    for work in (work for row in profile.modules for work in row.work if work.macs):
        macs[work.dtype] += work.macs
    return macs.most_common(1)[0][0] if macs else None


def differences(old: Measurements, new: Measurements) -> dict[str, tuple[str, str]]:
    """By name, each circumstance that is known of both and is not the same."""
    # A sizing adds labels and masks to what it was given, so the two records are never mixed.
    read = _given_shapes if old.input.arguments and new.input.arguments else _seen_shapes
    before, after = ({INPUT: _as_text(p, read(p), most=None), **_others(p)} for p in (old, new))
    pairs = {name: (before[name], after.get(name)) for name in before}
    return {
        name: (one, other) for name, (one, other) in pairs.items() if one and other and one != other
    }


def _given_shapes(profile: Measurements) -> list[Shape]:
    return [argument.shape for argument in profile.input.arguments]


def _seen_shapes(profile: Measurements) -> Sequence[Shape]:
    return profile[""].input_shapes if "" in profile else ()


def _as_text(
    profile: Measurements, shapes: Sequence[Shape], most: int | None = _MOST_SHAPES
) -> str | None:
    text, others = ", ".join(map(units.shape, shapes[:most])), len(shapes) - len(shapes[:most])
    text += f" and {others} more" * bool(others)
    batches, timing = len(profile.batch_macs), profile.timing
    if text and timing and timing.generates and timing.tokens:
        text += f" and {timing.tokens:,} new tokens"
    return text and text + f" (the first of {batches:,} batches)" * (batches > 1) or None


def _others(profile: Measurements) -> dict[str, str | None]:
    found = {
        TASK: task(profile),
        "weight dtype": weight_types(profile),
        "matmul dtype": matmul_type(profile),
    }
    if asked := profile.asked:
        found |= {
            name: str(value or "none") for name, value in asked._asdict().items() if name != TASK
        }
    if layout := profile.layout:
        found |= {name: str(value or "none") for name, value in layout._asdict().items()}
    if timing := profile.timing:
        threads = str(timing.threads) if timing.threads else None
        found |= {"device": profile.device, "processor": timing.processor, "threads": threads}
        found["gradients"] = {True: "on", False: "off", None: None}[timing.has_gradients]
    return found


def task(profile: Measurements) -> str:
    if profile.asked and profile.asked.task in (PREFILL, DECODE):
        return f"a {profile.asked.task} step"
    phases = {work.phase for row in profile.modules for work in row.work}
    return "training" if phases & {BACKWARD, OPTIMIZER} else "a forward pass"
