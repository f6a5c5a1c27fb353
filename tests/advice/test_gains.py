"""Each code's change is made. Its advice must go, and its gain be near what was promised."""

import re
from dataclasses import replace
from functools import cache

import mistakes
import pytest
import torch
from torch import nn

import patchprof
from patchprof.advice import CODES
from patchprof.hardware import devices

FACTOR = 1.5
LOGITS = dict(vocabulary=32768, chunks=1)
# By code: the step with the mistake, the step after the change, and what the advice promises
SIZED = {
    "host_sync": (dict(reads=torch.Tensor.item), dict(reads=torch.Tensor.detach), "seconds"),
    "unaligned_product": (dict(vocabulary=50257), dict(vocabulary=50264), "seconds"),
    "slow_precision": (dict(head_dtype=torch.float32), {}, "seconds"),
    "unfused_attention": (dict(by_hand=True), {}, "seconds bytes"),
    "unfused_optimizer": (dict(optimizer="adamw", batch=1), dict(batch=1), "seconds bytes"),
    "large_logits": (LOGITS, LOGITS | dict(chunks=8), "bytes"),
    "padding": (dict(length=1280), dict(seq=1280, length=1280), "seconds bytes"),
    "unused_output": (dict(spare=True), {}, "seconds"),
    "checkpointing": (dict(batch=16), dict(batch=16, checkpoints=True), "seconds bytes"),
}
REAL = {
    "unfused_attention": (dict(by_hand=True), {}),
    "unfused_optimizer": (dict(optimizer="adamw", batch=1, seq=4), dict(batch=1, seq=4)),
    "large_logits": (dict(vocabulary=2048, chunks=1), dict(vocabulary=2048, chunks=8)),
    "padding": (dict(length=48), dict(seq=48, length=48)),
    "checkpointing": ({}, dict(checkpoints=True)),
}


@cache
def _sized(options):
    return mistakes.sized(**dict(options))


def sized(**options):
    return _sized(tuple(sorted(options.items())))


def by_code(p, device="H100"):
    return {one.code: one for one in p.advice(device)}


def check(code, before, after, figures):
    device = devices.peaks_for(before, "H100")
    if code == "checkpointing":
        device = replace(device, memory=before.peak_bytes * 9 // 10)
    promised = by_code(before, device)[code]
    found = {
        "seconds": before.estimated_seconds("H100") - after.estimated_seconds("H100"),
        "bytes": before.peak_bytes - after.peak_bytes,
    }
    assert code not in by_code(after, device)
    for figure in figures.split():
        assert 1 / FACTOR < found[figure] / getattr(promised, figure) < FACTOR


def test_every_code_is_tried():
    assert {*SIZED, "launch_bound"} == set(CODES)


@pytest.mark.parametrize("code", SIZED)
def test_by_sizing_both(code):
    before, after, figures = SIZED[code]
    check(code, sized(**before), sized(**after), figures)


@pytest.mark.parametrize("code", REAL)
def test_bytes_by_running_both(code):
    check(code, *(mistakes.run(**options) for options in REAL[code]), "bytes")


def test_allowing_tf32():
    before = sized(dtype=torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        after = mistakes.sized(dtype=torch.float32)
    finally:
        torch.set_float32_matmul_precision("highest")
    check("slow_precision", before, after, "seconds")
    assert "slow_precision" not in by_code(before, "V100")  # which has no TF32


@pytest.mark.parametrize("size", [dict(width=256, seq=64), dict(width=1024, seq=128)], ids=str)
def test_a_larger_batch_ends_the_wait_for_the_host(size):
    small = sized(**size)
    promised = by_code(small)["launch_bound"]
    factor = int(re.search(r"the batch (\d+) times as large", promised.text)[1])
    large = sized(**size, batch=4 * factor)
    found = small.estimated_seconds("H100") - large.estimated_seconds("H100") / factor
    assert 1 / FACTOR < found / promised.seconds < FACTOR
    assert "launch_bound" not in by_code(large)
    assert "launch_bound" in by_code(sized(**size, batch=max(factor, 4)))


def test_attention_in_a_compiled_step():
    before, after = sized(by_hand=True, compile=True), sized(compile=True)
    check("unfused_attention", before, after, "seconds bytes")


@pytest.mark.parametrize("options", [{}, dict(compile=True), dict(batch=16)], ids=str)
def test_a_sound_step_gets_none(options):
    assert sized(**options).advice("H100") == []


def test_the_largest_gain_comes_first_and_each_names_its_module():
    p = sized(by_hand=True, vocabulary=50257, spare=True, reads=torch.Tensor.item)
    assert [(one.code, one.module) for one in p.advice("H100")] == [
        ("unfused_attention", "blocks.0"),
        ("unaligned_product", "head"),
        ("host_sync", "blocks.0"),
    ]  # beside these, the spare layer is under 2% of the time
    assert "pad it to 50264, or better to 50304" in p.advice("H100")[1].text
    assert "6 times in blocks.0 and 5 more" in p.advice("H100")[2].text


def test_checkpointing_is_not_advised_where_the_optimizer_sets_the_peak():
    p = sized(optimizer="adamw", batch=1)
    too_small = replace(devices.peaks_for(p, "H100"), memory=p.peak_bytes // 2)
    assert p.memory().saved > 0.15 * p.peak_bytes
    assert list(by_code(p, too_small)) == ["unfused_optimizer"]


def test_a_larger_batch_is_advised_only_if_it_fits():
    small = sized(width=256, seq=64)
    factor = int(re.search(r"(\d+) times as large", by_code(small)["launch_bound"].text)[1])
    needed = sized(width=256, seq=64, batch=4 * factor).peak_bytes
    for memory, fits in ((2 * needed, True), (needed * 9 // 10, False)):
        device = replace(devices.peaks_for(small, "H100"), memory=memory)
        assert ("the batch" in by_code(small, device)["launch_bound"].text) == fits


@pytest.mark.parametrize(("spare", "outcome"), [(0.9, "not fit"), (1.02, "tight"), (1.3, "iB")])
def test_checkpointing_says_whether_the_step_would_then_fit(spare, outcome):
    def advice(memory):
        device = replace(devices.peaks_for(p, "H100"), memory=int(memory))
        return by_code(p, device)["checkpointing"]

    p = sized(batch=16)
    promised_peak = p.peak_bytes - advice(p.peak_bytes / 2).bytes
    assert advice(spare * promised_peak).text.endswith(outcome)


@pytest.mark.parametrize(
    "options",
    [
        dict(setup=(("accumulation", 32),)),
        dict(setup=(("pp", 2), ("accumulation", 4))),
        dict(checkpoints=2),
    ],
    ids=["accumulation", "pipeline", "two blocks have it"],
)
def test_checkpointing_in_other_set_ups(options):
    before, after = (sized(batch=16, **options | change) for change in ({}, dict(checkpoints=True)))
    check("checkpointing", before, after, "bytes")


@pytest.mark.parametrize(
    "setup", [dict(compile=True), dict(pp=2, accumulation=2)], ids=["compiled", "pipeline"]
)
def test_a_chunked_loss_in_other_set_ups(setup):
    model = nn.Sequential(
        nn.Embedding(65536, 512, device="meta"),
        *(nn.Sequential(nn.Linear(512, 512, device="meta"), nn.GELU()) for _ in range(2)),
        nn.Linear(512, 65536, device="meta"),
    )
    options = dict(inputs="2x2048:int64", train=True, optimizer="adamw-fused", **setup)
    before, after = (patchprof.size(model, chunked_loss=on, **options) for on in (False, True))
    check("large_logits", before, after, "bytes")
    assert by_code(before)["large_logits"].module == "3"
