import pytest
import torch
from helpers import Custom, batch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.checkpoint import checkpoint

import patchprof


def mlp():
    return nn.Sequential(nn.Linear(100, 200), nn.ReLU(), nn.Linear(200, 50), nn.BatchNorm1d(50))


def test_weights_and_buffers_need_no_tracking():
    model = mlp()
    model[0].requires_grad_(False)
    with patchprof.profile(model) as p:
        pass
    assert p.memory()[:3] == (4 * (200 * 50 + 50 + 100), 4 * (100 * 200 + 200), 4 * 100 + 8)
    assert p.memory().peak is None
    assert (p.params(trainable=False), p.params("2", trainable=True)) == (20_200, 10_050)


def test_outputs_and_saved_tensors_by_module():
    model = mlp()[:3]
    with patchprof.profile(model, memory=True) as p:
        model(torch.randn(64, 100))
    assert (p["0"].output_shapes, p["0"].activation_bytes) == (((64, 200),), 4 * 64 * 200)
    # The last layer saves the storage that ReLU has already saved, and its own weight.
    assert [p.memory(name).saved for name in "012"] == [4 * 64 * 100, 4 * 64 * 200, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_only_its_input(reentrant):
    inner = nn.Sequential(nn.Linear(8, 500), nn.ReLU(), nn.Linear(500, 8))
    model = Custom(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=inner)
    with patchprof.profile(model, memory=True) as p:
        model(batch(requires_grad=True)).sum().backward()
    assert p.memory().saved == 4 * 3 * 8


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_step_agrees_with_arithmetic_and_with_torchs_tracker(earlier_steps):
    def prepare():
        model, x = mlp(), torch.randn(512, 100)
        optimizer = torch.optim.Adam(model.parameters())

        def step():
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(earlier_steps):
            step()
        return model, optimizer, x, step

    *held, step = prepare()
    with patchprof.profile(held[0], memory=True) as p:
        step()
    *held, step = prepare()
    tracker = MemTracker()
    tracker.track_external(*held)
    with tracker:
        step()
    memory = p.memory()
    assert (memory.gradients, memory.optimizer_state) == (4 * p.params(), 8 * p.params() + 4 * 6)
    theirs = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert memory.peak == pytest.approx(theirs, rel=0.005)


def test_tracking_keeps_autograds_check_for_changed_tensors():
    x = batch(requires_grad=True)
    with patchprof.profile(memory=True), pytest.raises(RuntimeError, match="inplace"):
        x.exp().add_(1).sum().backward()
