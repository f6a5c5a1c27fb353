from dataclasses import replace

import pytest
import torch
from helpers import Custom, batch, run, square
from torch import nn
from torch.utils.checkpoint import checkpoint

from patchprof import Peaks
from patchprof.results import units


def layer(rows, dtype=torch.bfloat16):
    with torch.device("meta"):
        model = nn.Linear(4096, 4096, bias=False, dtype=dtype)
        return run(model, torch.empty(rows, 4096, dtype=dtype))


@pytest.mark.parametrize("rows, bound", [(1, "memory"), (4096, "compute")])
def test_a_linear_layer(rows, bound):
    flops, moved = 2 * rows * 4096**2, 2 * (4096**2 + 2 * rows * 4096)
    assert layer(rows).roofline("H100")[0] == {
        "module": "",
        "flops": flops,
        "bytes_moved": moved,
        "intensity": flops / moved,
        "bound": bound,
        "least_seconds": pytest.approx(max(flops / 989.4e12, moved / 3350e9)),
    }
    assert f"{bound}-bound" in layer(rows).report(device="H100").partition("Estimate for H100")[2]


@pytest.mark.parametrize(
    "device, dtype, peak",
    [
        ("A100", torch.bfloat16, 312e12),
        ("a100", torch.float32, 19.5e12),
        ("A100:tf32", torch.float32, 156e12),
        (None, torch.bfloat16, 989.4e12),
        (Peaks(1e12), torch.float64, 1e12),
    ],
)
def test_the_peak_follows_the_device_and_the_precision(device, dtype, peak):
    p = replace(layer(8, dtype), device="NVIDIA H100 80GB HBM3")
    assert p.mfu(device, seconds=0.5) == pytest.approx(2 * 8 * 4096**2 / 0.5 / peak)


def test_recomputation_counts_for_hfu_only():
    model = Custom(lambda m, x: checkpoint(m.inner, x, use_reentrant=True), inner=square())
    p = run(lambda: model(batch(requires_grad=True)).sum().backward())
    assert p.mfu(Peaks(1), seconds=1, recompute=True) / p.mfu(Peaks(1), seconds=1) == 4 / 3


@pytest.mark.parametrize("device", [None, "H900", "T4"])
def test_no_peak_is_guessed(device):
    with pytest.raises(ValueError, match=r"Peaks\(flops="):
        layer(1).roofline(device)


def test_a_weightless_profile_needs_a_time_for_mfu():
    with pytest.raises(ValueError, match="seconds="):
        layer(1).mfu("H100")


@pytest.mark.parametrize(
    "text, amount", [("4.2G", 4_200_000_000), ("1e9", 10**9), ("16 GiB", 2**34), ("1,000", 1000)]
)
def test_quantities_as_people_type_them(text, amount):
    assert units.parse_quantity(text) == amount
