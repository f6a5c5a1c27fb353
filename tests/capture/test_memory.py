import numpy
import pytest
import torch
from helpers import Custom, batch, run
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import patchprof

MIB = 2**20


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


def test_saved_is_the_most_held_at_once_even_if_the_inputs_live_on():
    model, inputs = nn.Sequential(nn.Linear(256, 256), nn.Tanh()), torch.ones(4, MIB // 1024, 256)
    kept = [x.clone() for x in inputs]
    with patchprof.profile(model, memory=True) as p:
        outputs = [(y := model(x), y.sum().backward())[0] for x in kept]
        for x in kept:
            model(x)  # and a graph that is dropped
    assert [p.memory(name).saved for name in "01"] == [MIB, MIB] and len(outputs) == 4
    with patchprof.profile(model, memory=True) as p:
        sum(model(x).sum() for x in kept).backward()
    assert p.memory().saved == 8 * MIB


def test_reentrant_checkpoints_save_only_their_inputs():
    model, x = (
        nn.Sequential(*(mlp()[:2].append(nn.Linear(200, 100)) for _ in range(3))),
        torch.ones(8, 100),
    )
    with patchprof.profile(model, memory=True) as p:
        x.requires_grad_()
        for block in model:
            x = checkpoint(block, x, use_reentrant=True)
        x.sum().backward()
    assert p.memory().saved == 3 * 4 * 8 * 100


def test_what_selective_checkpointing_keeps_is_saved():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.Tanh())))
    contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])  # noqa: E731
    with patchprof.profile(model, memory=True) as p:
        checkpoint(model, batch(), use_reentrant=False, context_fn=contexts).sum().backward()
    assert p.memory().saved == (1 + 3) * 4 * 3 * 8


def test_reading_what_is_saved_runs_no_hook():
    model, unpacked = mlp()[:3], []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda x: [x], lambda x: unpacked.append(1) or x[0]
    )
    with patchprof.profile(model, memory=True) as p, hooks:
        y = model(torch.ones(64, 100))
    assert (p.memory().saved, unpacked) == (4 * 64 * 300, [])
    y.sum().backward()
    assert unpacked


def test_batches_from_numpy_are_not_all_alive_at_once():
    model, table = nn.Linear(1024, 1, bias=False), torch.ones(4 * MIB // 4)
    with patchprof.profile(model, memory=True) as p, torch.no_grad():
        for _ in range(20):
            model(torch.from_numpy(numpy.ones((256, 1024), "float32")))
        table.sum()  # this was there all along
    assert p.peak_bytes == 4 * MIB + MIB + 4 * 1024 + 4 * 256


def test_each_device_has_its_own_peak_and_a_meta_tensor_erases_no_time():
    model, x, there = nn.ReLU(), torch.ones(MIB // 4), torch.ones(MIB, device="meta")
    with patchprof.profile(model, memory=True) as p:
        model(x), there + 1
    assert (p.peak_bytes_by_device, p.peak_bytes) == ({"cpu": 2 * MIB, "meta": 8 * MIB}, 2 * MIB)
    assert p.timed and max(work.peak_bytes for row in p for work in row.work) == p.peak_bytes


def test_storage_that_is_resized_away_is_free():
    parts = [torch.ones(MIB // 4) for _ in range(5)]
    for part in parts:
        part.untyped_storage().resize_(0)
    with patchprof.profile(memory=True) as p:
        for part in parts:
            part.untyped_storage().resize_(MIB)
            part.zero_().untyped_storage().resize_(0)
    assert p.peak_bytes == MIB


def test_weights_that_share_a_storage_count_its_bytes_once():
    model, flat = (
        nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))),
        torch.ones(2, 8, 8),
    )
    for layer, view in zip(model, (flat[0], flat[1], flat[0], flat[1].T), strict=True):
        layer.weight.data = view
    assert run(model, batch()).memory().trainable == flat.nbytes


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="FSDP2 needs a GPU here")
def test_the_peak_under_fsdp2_is_that_of_torchs_tracker():
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, x = (
        nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16))),
        torch.ones(2, 256),
    )
    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (8,))
        for module in (*model, model):
            torch.distributed.fsdp.fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters())

        def step():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        with patchprof.profile(model, memory=True, strict=True) as p:
            step()
        with (tracker := FSDPMemTracker(model, optimizer)):
            step()
    finally:
        torch.distributed.destroy_process_group()
    theirs = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert p.peak_bytes == pytest.approx(theirs, rel=0.05)
    assert p.memory().saved == 16 * x.nbytes  # and no gathered weight
