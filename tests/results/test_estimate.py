"""The likely time, MFU and the header's verdict, on profiles whose every figure is chosen."""

from dataclasses import replace

import pytest

from patchprof import Peaks, Profile
from patchprof.results.records import Operator, Row, Timing, Weight, Work

GPU = Peaks(100, 10, 1000, link=8, network=1, host_size=4)
IDEAL = dict(matmul=1, attention=1, memory=1, link=1, overlap=1, launch=0, hop=0)
KINDS = {"linear": "matmul", "attend": "attention", "add": "elementwise"}


def work(op, macs=0, moved=0, phase="forward", calls=1, **more):
    return Work(phase, op, calls, macs, 2 * macs, moved, 0, "bfloat16", **more)


def profile(*works, weights=(), **fields):
    operators = {each.op: Operator(KINDS.get(each.op, "collective"), False) for each in works}
    row = Row("", "Net", "module", 0, 1, {}, works, tuple(weights))
    return replace(Profile((row,), operators, "2", "meta", False, None, (), (), (), None), **fields)


def header(p, device=None):
    return " ".join(p.report(device=device).split())


def test_each_kind_of_kernel_has_its_efficiency_and_masked_pairs_take_no_time():
    p = profile(work("linear", 700), work("attend", 400, masked_macs=150), work("add", moved=80))
    assert p.estimated_seconds(GPU) == pytest.approx(14 / 0.7 + 5 / 0.5 + 8 / 0.8)
    assert p.estimated_seconds(GPU, **IDEAL) == p.roofline(GPU)[0]["least_seconds"] == 27
    assert "at least 27 s, compute-bound for 70% of that; likely 40 s" in header(p, GPU)
    assert (p.mfu(GPU, seconds=44), p.mfu(GPU, seconds=38, skip_masked=True)) == (0.5, 0.5)
    assert "forward 950 " in " ".join(p.report(skip_masked=True).split())


def test_a_mask_that_was_not_read_qualifies_the_least_time():
    p = profile(work("attend", 400, unread_masks=1))
    assert "at least 8 s if attention skips no masked position" in header(p, GPU)


def test_small_kernels_wait_for_the_host():
    p = profile(work("add", moved=10, calls=50))
    assert p.estimated_seconds(GPU, **IDEAL | {"launch": 0.1}) == pytest.approx(5)


@pytest.mark.parametrize(
    "op, phase, size, extras, seconds",
    [
        ("all_reduce", "forward", 4, {}, 10 + 2 * 64 * (3 / 4) / 8),
        ("all_reduce", "forward", 8, {}, 10 + 2 * 64 * (7 / 8) / 4),  # four cards a host
        ("all_reduce", "backward", 2, {}, 10),  # DDP's, behind the compute
        ("all_reduce", "backward", 2, {"tp": 2, "gpus": 2}, 10 + 2 * 64 * (1 / 2) / 8),
        ("all_gather", "forward", 8, {}, 64 * (7 / 8) / 4),  # longer than the compute
        ("all_gather", "forward", 4, {"tp": 4, "gpus": 16}, 64 * (3 / 4) / 1),  # one card a host
        ("broadcast", "optimizer", 4, {}, 10 + 64 / 8),
    ],
)
def test_collectives_cross_their_links_and_some_overlap(op, phase, size, extras, seconds):
    sent = work(f"c10d::{op}", moved=64, phase=phase, group_size=size)
    p = profile(work("linear", 500, phase=phase), sent, extras=extras)
    assert p.estimated_seconds(GPU, **IDEAL) == pytest.approx(seconds)
    with pytest.raises(ValueError, match="links of the given peaks are not known"):
        p.estimated_seconds(Peaks(100, 10))
    assert "likely" not in header(p, Peaks(100, 10))


@pytest.mark.parametrize("wrong", [{"matmul": 0}, {"memory": 80}, {"hop": -1}, {"speed": 1}])
def test_a_bad_efficiency(wrong):
    with pytest.raises(ValueError, match="efficiency"):
        profile(work("linear", 1)).estimated_seconds(GPU, **wrong)


@pytest.mark.parametrize("fast, peak", [(9, 19.5e12), (10, 312e12), (95, 312e12)])
def test_mfu_is_against_the_fastest_precision_that_does_a_tenth_of_the_macs(fast, peak):
    p = profile(work("linear", fast, precision="bf16"), work("mm", 100 - fast, precision="fp32"))
    assert 2 * 100 / p.mfu("A100", seconds=1) == pytest.approx(peak)


def test_mfu_adds_up_the_devices():
    p = profile(
        work("linear", 312 * 10**12, precision="bf16"),
        work("linear", 39 * 10**12, precision="fp32"),
    )
    assert p.mfu("A100", seconds=12) == pytest.approx(2 * (312 + 39) / 312 / 12)
    used = {"cpu": "cpu", "cuda:0": "A100", "cuda:1": "A100"}
    assert replace(p, devices=used).mfu(seconds=12) == pytest.approx((312 + 39) / 312 / 12)
    unlike = replace(
        profile(work("linear", 10**12, precision="fp16")), devices=used | {"cuda:1": "T4"}
    )
    assert unlike.mfu(seconds=1) == pytest.approx(2 / (312 + 65))


@pytest.mark.parametrize(
    "peak, verdict", [(863, "fits"), (864, "is tight"), (1000, "is tight"), (1001, "does not fit")]
)
def test_the_verdict_leaves_room(peak, verdict):
    """863 x 1.1, and 5% of the device, make 1,000."""
    assert f"the peak {verdict} in 1000 B" in header(profile(peak_bytes=peak), GPU)


def test_pure_16_bit_training_says_what_mixed_precision_would_need():
    weight = Weight("w", 0, "trainable", (80,), "bfloat16", 80, 80, 160, 0, 160, 320)
    setup = {"task": "train", "precision": "bf16", "optimizer": "adamw"}
    p = profile(weights=[weight], peak_bytes=800, setup=setup)
    assert "optimizer take 8 bytes per parameter" in header(p, GPU)
    assert "16 bytes per parameter, 1.25 KiB, which alone does not fit" in header(p, GPU)
    assert "would need" not in header(replace(p, setup=setup | {"precision": "bf16-mixed"}), GPU)


def test_the_header_tells_of_timing_batches_and_devices():
    p = profile(
        timing=Timing(0.5, 0.4, 0.7, 20, 31, idle_seconds=0.1, samples=4, tokens=512),
        batch_macs=(10, 30),
        peak_bytes=2**31,
        allocator_peak_bytes=3 * 2**30,
        peak_bytes_by_device={"cpu": 64, "cuda:0": 2**31, "cuda:1": 2**30},
    )
    for said in (
        "500 ms, the median of 20 runs without the profiler",
        "(interquartile range 400 ms to 700 ms);",
        "8 samples/s; 1.024 K tokens/s; the device is idle for 100 ms (20.0%). With warm-up",
        "the code was run 31 times",
        "the mean of 2 is 20 MACs, with a standard deviation of 10, from 10 to 30",
        "the allocator's own peak 3 GiB. Peak by device: cuda:0 2 GiB, cuda:1 1 GiB.",
    ):
        assert said in header(p)
