"""Kernels' curves, ranges and parts, on profiles and devices whose every figure is chosen."""

import json
import pickle
from dataclasses import replace

import numpy
import pytest
from synthetic import profile_of, row

import patchprof
from patchprof import Peaks
from patchprof.hardware import curves
from patchprof.hardware.curves import Curve, Curves, Link
from patchprof.hardware.datasheets import DEVICES
from patchprof.hardware.devices import peaks_at
from patchprof.hardware.regression import fit_curve
from patchprof.results.records import Operator, Work
from patchprof.results.setup import Setup

KINDS = {"linear": "matmul", "conv": "convolution", "attend": "attention", "add": "elementwise"}
PLAIN, LINK = Curve(0, 1, 1, 1), Link(0, 0, 1, 1)


def work(op, macs=0, moved=0, phase="forward", calls=1, dtype="bfloat16", **more):
    return Work(phase, op, calls, macs, 2 * macs, moved, 0, dtype, **more)


def profile(*works, **fields):
    operators = {each.op: Operator(KINDS.get(each.op, "collective"), False) for each in works}
    return replace(profile_of(row("", 0, *works)), operators=operators, **fields)


def gpu(kernels=(), links=(), link=1e12, launch=0, **more):
    """100 FLOP/s on tensor cores, a quarter of that without, and 10 bytes a second."""
    kernels = dict.fromkeys(curves.KERNELS, PLAIN) | dict(kernels)
    own = Curves(kernels, dict.fromkeys(curves.LINKS, LINK) | dict(links), launch, **more)
    rates = {"fp32": 25, "bf16": 100, "fp8": 200}
    return Peaks(100, 10, link=link, network=1e9, host_size=4, rates=rates, curves=own)


def header(p, device):
    return " ".join(p.report(device=device).split())


def test_a_kernel_has_a_fixed_cost_and_a_soft_maximum_of_its_two_limits():
    device = gpu({curves.MATMUL: Curve(0.5, 0.5, 0.25, 2)})
    time = profile(work("linear", 75, moved=10, calls=4)).estimate(device)
    assert time.seconds == pytest.approx(4 * 0.5 + 5)  # its limits take 3 s and 4 s
    assert {name: part for name, part in time.parts.items() if part} == pytest.approx(
        {"matmuls": 5, "launches": 2}
    )


@pytest.mark.parametrize(
    "kind, one, seconds",
    [
        (curves.MATMUL, work("linear", 50), 1),
        (curves.FP32_MATMUL, work("linear", 50, dtype="float32", unaligned_macs=50), 4),
        (curves.FP8_MATMUL, work("linear", 50, precision="fp8"), 0.5),
        (curves.UNALIGNED_MATMUL, work("linear", 50, unaligned_macs=50), 1),
        (curves.CONVOLUTION, work("conv", 50), 1),
        (curves.NHWC, work("conv", 50, nhwc_macs=50), 1),
        (curves.DEPTHWISE, work("conv", 50, vector_macs=50), 4),
        (curves.NHWC_DEPTHWISE, work("conv", 50, vector_macs=50, nhwc_macs=50), 4),
        (curves.UNALIGNED_CONVOLUTION, work("conv", 50, unaligned_macs=50), 1),
        (curves.ATTENTION, work("attend", 50), 1),
        (curves.ATTENTION, work("attend", 50, phase="backward"), 5 / 4 * 73 / 63),
        (curves.ATTENTION, work("attend", 100, masked_macs=50, tiled_macs=300), 3),
        (curves.DECODING, work("attend", 50, vector_macs=50), 1),
        (curves.OTHER, work("add")._replace(flops=100), 4),
    ],
)
def test_each_kind_of_kernel_follows_its_own_curve(kind, one, seconds):
    assert profile(one).estimated_seconds(gpu()) == pytest.approx(seconds)
    slow = gpu({kind: PLAIN._replace(compute=0.1)})
    assert profile(one).estimated_seconds(slow) == pytest.approx(10 * seconds)


def test_calls_of_two_kinds_share_their_time():
    device = gpu({curves.UNALIGNED_MATMUL: PLAIN._replace(compute=0.25)})
    p = profile(work("linear", 200, unaligned_macs=50))
    assert p.estimated_seconds(device) == pytest.approx(3 + 1 / 0.25)


def test_a_report_without_masked_pairs_has_the_same_likely_time():
    p = profile(work("attend", 100, masked_macs=50, vector_macs=100, tiled_macs=300))
    assert "likely 3 s" in header(p, gpu())
    assert "likely 3 s" in " ".join(p.report(device=gpu(), skip_masked=True).split())


def test_fused_calls_are_not_launched():
    device = gpu({curves.OTHER: PLAIN._replace(fixed=2)})
    p = profile(work("add", moved=10, calls=5, fused_calls=3))
    assert p.estimated_seconds(device) == pytest.approx(1 + 2 * 2)
    assert p.estimated_seconds(gpu(), launch=1) == pytest.approx(2)


def test_only_training_runs_at_the_sustained_rate():
    device, forward = gpu(sustained=0.5), work("linear", 50)
    assert profile(forward).estimated_seconds(device) == 1
    assert profile(forward, work("linear", 100, phase="backward")).estimated_seconds(device) == 6


def test_given_efficiencies_replace_the_devices_own():
    device = gpu({curves.MATMUL: Curve(7, 0.1, 0.1, 1)})
    p = profile(work("linear", 100, moved=10))
    assert p.estimated_seconds(device, matmul=0.5) == pytest.approx(7 + 2 / 0.5 + 1 / 0.1)
    assert p.estimated_seconds(device, matmul=0.5, memory=0.5) == pytest.approx(2 / 0.5)


@pytest.mark.parametrize(
    "kind, link, ranks, sending",
    [
        (curves.NVLINK, 1e12, 4, 2 * 3 / 4 / 1e12),
        (curves.PCIE, 1e10, 4, 2 * 3 / 4 / (1e10 / 3)),  # the other cards share its bridge
        (curves.NETWORK, 1e12, 8, 2 * 7 / 8 / 4e9),
    ],
)
def test_a_collective_follows_the_curve_of_its_slowest_link(kind, link, ranks, sending):
    device = gpu(links={kind: Link(5, 2, 0.5, 1)}, link=link)
    p = profile(work("c10d::all_reduce", moved=10**12, group_size=ranks))
    expected = 5 + 2 * 2 * (ranks - 1) + 1e12 * sending / 0.5
    assert p.estimate(device).parts["communication"] == pytest.approx(expected)


def test_a_report_gives_two_digits_the_range_and_the_parts():
    p = profile(work("linear", 6170), work("attend", 2000), work("add", moved=366))
    time = p.estimate(gpu())
    assert time.seconds == pytest.approx(200) and time.low * 1.0001 >= 123.4 + 40 + 36.6
    assert time.low <= time.seconds < time.high < 2 * time.seconds
    parts = "with 62% in matmuls and convolutions, 20% in attention, 18% in small operators"
    assert f"likely 200 s (200 s to {round(time.high, -1):.0f} s), {parts}." in header(p, gpu())


def test_a_borrowed_curve_is_named_and_widens_the_range():
    p = profile(work("linear", 10**12, moved=10**9), work("add", moved=10))
    own, relative = p.estimate("H100"), p.estimate("H800")
    assert (own.borrowed, relative.borrowed) == ({}, {curves.MATMUL: "H100 SXM"})
    assert relative.low <= own.low < own.seconds == relative.seconds < own.high < relative.high
    assert "matmul from the H100 SXM" in header(p, "H800")
    assert " from the " not in header(p, "H100")
    assert "typical efficiencies" in header(p, "MI300X")


@pytest.mark.parametrize("name", [name for name in DEVICES if not name.startswith("MI")])
def test_every_nvidia_device_has_curves_that_stay_below_its_peaks(name):
    kernels = peaks_at(name, {"fp16": 1}).curves.kernels
    assert all(0 < curve.compute <= 1 >= curve.bandwidth > 0 for curve in kernels.values())
    assert kernels[curves.UNALIGNED_MATMUL].compute < kernels[curves.MATMUL].compute


def test_a_gpu_without_fp8_widens_a_quantised_models_weights():
    asked = Setup(quantize="fp8")
    narrow = profile(work("linear", 10**12, precision="fp8"), asked=asked)
    wide = profile(work("linear", 10**12))
    assert narrow.estimated_seconds("A100") == wide.estimated_seconds("A100")
    assert narrow.roofline("H100")[0]["least_seconds"] == pytest.approx(2 / 1979)
    assert narrow.mfu("A100", seconds=1) == pytest.approx(2 / 312)


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_finds_the_curve_that_made_the_times(seed):
    random = numpy.random.default_rng(seed)
    true = Curve(*random.uniform([2e-6, 0.2, 0.2, 1.2], [2e-5, 0.9, 0.9, 3]))
    arithmetic, traffic = 10 ** random.uniform(-7, -3, (2, 60))
    seconds = numpy.maximum(true.seconds(arithmetic, traffic), launch := 1.2 * true.fixed)
    assert fit_curve(arithmetic, traffic, seconds, launch=launch) == pytest.approx(true, rel=0.05)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("peaks", [Peaks(1e12), gpu(launch=1e-5), peaks_at("L4", {"fp16": 1})])
def test_saved_peaks_load_as_they_were(peaks, encoding, tmp_path):
    peaks.save(path := tmp_path / "gpu.json")
    path.write_text(path.read_text(), encoding=encoding)
    assert Peaks.load(path) == peaks


@pytest.mark.parametrize(
    "damage, said",
    [
        (lambda file: file.pop("flops"), "'flops' is missing"),
        (lambda file: file.update(bandwidth="fast"), "'bandwidth' should be a number"),
        (lambda file: file.update(bandwith=1), "unknown key 'bandwith'.*'bandwidth'"),
        (lambda file: file.update(flops=0), "flops must be a positive number"),
        (lambda file: file["curves"]["kernels"].pop("matmul"), "curve for matmul is missing"),
        (lambda file: file["curves"]["kernels"]["matmul"].update(compute=0), "out of range"),
        (lambda file: file.update(format="patchprof"), "patchprof peaks"),
    ],
)
def test_a_damaged_file_of_peaks_is_refused_with_its_cause(damage, said, tmp_path):
    gpu().save(path := tmp_path / "gpu.json")
    damage(file := json.loads(path.read_text()))
    path.write_text(json.dumps(file))
    with pytest.raises(ValueError, match=f"cannot load .*gpu.json.*{said}"):
        Peaks.load(path)


def test_peaks_that_the_first_release_pickled_still_load():
    state = pickle.dumps({"flops": 1e12, "bandwidth": 1e11, "memory": None, "name": "old"}, 0)
    old = b"cpatchprof.results.devices\nPeaks\n)\x81" + state.removesuffix(b".") + b"b."
    assert pickle.loads(old) == Peaks(1e12, 1e11, name="old")


def test_peaks_are_no_profile(tmp_path):
    gpu().save(tmp_path / "gpu.json")
    with pytest.raises(ValueError, match="no profile"):
        patchprof.load(tmp_path / "gpu.json")


def test_a_type_that_a_gpu_lacks_follows_its_16_bit_curve_and_is_named():
    narrow = profile(work("linear", 10**12, precision="fp4"), asked=Setup(quantize="fp4"))
    wide = profile(work("linear", 10**12))
    assert narrow.estimated_seconds("H100") == wide.estimated_seconds("H100")
    said = "No fp4 peak is known"
    assert said in header(narrow, "H100") and said not in header(narrow, "B200")


@pytest.mark.parametrize("ran_in", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize("forced", ["fp32", "tf32", "bf16", "fp8"])
def test_a_suffix_gives_the_time_of_work_in_that_precision(ran_in, forced):
    def model(precision):
        depthwise = work("conv", 10**10, vector_macs=10**10, precision=precision)
        return profile(work("linear", 10**12, precision=precision), depthwise, work("add", 0, 99))

    time, real = model(ran_in).estimate(f"L4:{forced}"), model(forced).estimate("L4")
    assert time.seconds == pytest.approx(real.seconds)
    assert set(time.borrowed.values()) == set(real.borrowed.values())


def test_no_kernel_passes_the_peak_rate_and_one_that_passes_the_bandwidth_is_explained():
    device = gpu(dict.fromkeys(curves.KERNELS, Curve(0, 2, 2, 1)))
    product, copy = profile(work("linear", 50)), profile(work("add", moved=10))
    assert (product.estimated_seconds(device), copy.estimated_seconds(device)) == (1, 0.5)
    assert "the cache" in header(copy, device) and "the cache" not in header(product, device)


def test_a_report_says_why_it_has_no_likely_time():
    p = profile(work("linear", 50), work("c10d::all_reduce", moved=10, group_size=2))
    assert "only this lower bound: the links" in header(p, gpu(link=None))


def test_a_file_of_peaks_is_no_device_name():
    with pytest.raises(ValueError, match=r"give Peaks.load\('mine.json'\)"):
        profile(work("linear", 50)).estimate("mine.json")
