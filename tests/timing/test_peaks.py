import pytest
import torch
from helpers import run
from torch import nn

from patchprof import Peaks
from patchprof.timing import peaks


def test_measured_peaks_are_labelled_and_change_nothing(monkeypatch):
    monkeypatch.setattr(peaks, "_SECONDS_A_FIGURE", 0)
    monkeypatch.setattr(peaks, "_SIDES", (64,))
    monkeypatch.setattr(peaks, "_COPIED_BYTES", 2**20)
    monkeypatch.setattr(peaks, "_seconds", lambda run, device, repeats: (run(), 0.5)[1])
    state = torch.get_rng_state()
    measured = Peaks.measure("cpu")
    assert torch.equal(state, torch.get_rng_state())
    assert (measured.flops, measured.bandwidth) == (2 * 64**3 / 0.5, 2 * 2**20 / 0.5)
    assert {"fp32", "bf16"} <= measured.rates.keys()
    assert "(measured)" in run(nn.Linear(8, 8), torch.ones(8)).report(device=measured)


@pytest.mark.parametrize("device", ["H100", "meta", "cuda:99", 1.5])
def test_only_a_device_of_this_machine_can_be_measured(device):
    with pytest.raises(ValueError, match="measure"):
        Peaks.measure(device)
