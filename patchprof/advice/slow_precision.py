"""A large matmul in float32 among 16-bit ones, or with TF32 off."""

from collections.abc import Iterator

from ..hardware.devices import precision_of
from ..hardware.roofline import macs_by_precision
from ..results.records import Row, Work
from . import places
from .step import Advice, Step

CODE = "slow_precision"
_HALVES = {"bf16": "bfloat16", "fp16": "float16"}
_AMONG = 0.1  # with this share of the MACs in 16 bits, the model has chosen them
_CUDNNS = ("convolution", "recurrent")  # the kinds that have a switch of their own


def find(step: Step) -> Iterator[Advice]:
    macs, rates = macs_by_precision(work for _, work in step.work()), step.peaks.rates
    half = max(_HALVES, key=lambda precision: macs[precision])
    if macs[half] and macs[half] >= _AMONG * macs.total():
        yield from _narrowing(step, half)
    elif rates.get("tf32", 0) > rates.get("fp32", step.peaks.flops):
        yield from _allowing_tf32(step)


def _narrowing(step: Step, half: str) -> Iterator[Advice]:
    def is_slow(work: Work) -> bool:
        return bool(work.macs) and precision_of(work) in ("fp32", "tf32")

    def narrowed(row: Row, work: Work) -> Work:
        changed = work._replace(precision=half, dtype=_HALVES[half], bytes=work.bytes // 2)
        return changed if is_slow(work) else work

    if slow := places.summed((row.name, w.macs) for row, w in step.work() if is_slow(w)):
        text = (
            f"Matmuls in {places.spoken(slow)} run in float32, among {_HALVES[half]} ones; run them"
            f" in {_HALVES[half]} too, as autocast does while their weights stay float32"
        )
        yield Advice(CODE, places.main(slow), text, step.seconds_saved(narrowed))


def _allowing_tf32(step: Step) -> Iterator[Advice]:
    def is_slow(work: Work) -> bool:
        return bool(work.macs) and precision_of(work) == "fp32" and step.kind(work) != "attention"

    def allowed(row: Row, work: Work) -> Work:
        return work._replace(precision="tf32") if is_slow(work) else work

    if slow := [(row, work) for row, work in step.work() if is_slow(work)]:
        group = places.summed((row.name, work.macs) for row, work in slow)
        switches = {
            "set torch.backends.cudnn.allow_tf32"
            if step.kind(work) in _CUDNNS and "cell" not in work.op
            else 'call torch.set_float32_matmul_precision("high")'
            for _, work in slow
        }
        text = (
            f"Matmuls in {places.spoken(group)} run in float32 with TF32 off, so without tensor"
            f" cores; {' and '.join(sorted(switches))}, or use autocast to gain more"
        )
        yield Advice(CODE, places.main(group), text, step.seconds_saved(allowed))
