"""What is alive at the peak, held to arithmetic and to torch's own tracker."""

import gc
import json
import weakref

import mistakes
import numpy
import pytest
import torch
from helpers import Custom
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import patchprof
from patchprof.capture.observers import history

MIB = 2**20
WEIGHT, ROWS = 4 * 256 * 256, 4 * 1024 * 256  # bytes of one layer's weight, and of its output


def stack(depth=2):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(256, 256, bias=False), nn.Tanh()) for _ in range(depth))
    )


def adds_up(p):
    highest = max(moment.bytes for moment in p.memory_timeline)
    return sum(p.at_peak.by_use.values()) == p.peak_bytes == highest


def test_a_peak_in_backward_by_arithmetic():
    model, x = stack(), torch.ones(1024, 256)
    with patchprof.profile(model, memory=True) as p:
        model(x).sum().backward()
    peak = p.at_peak
    # The last linear layer has its output's gradient, and makes its input's and its weight's.
    assert (peak.phase, peak.module, peak.op) == ("backward", "1.0", "mm")
    assert peak.by_use == {
        "weights": 2 * WEIGHT,
        "inputs": ROWS,
        "gradients": WEIGHT,
        "saved": ROWS,
        "temporary": 2 * ROWS + 8,
    }
    assert peak.by_phase == {"forward": 2 * WEIGHT + 4 * ROWS, "backward": p.peak_bytes}
    made = [(one.module, one.op, one.use) for one in peak.tensors if one.shape == (1024, 256)]
    assert ("0.1", "tanh", "saved") in made and len(made) == 4


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_peak_in_the_optimizer_agrees_with_torchs_tracker(earlier_steps):
    def prepare():
        model, x = stack(4), torch.ones(1, 256)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

        def step():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        for _ in range(earlier_steps):
            step()
        return model, optimizer, step

    model, _, step = prepare()
    with patchprof.profile(model, memory=True) as p:
        step()
    *held, step = prepare()
    (tracker := MemTracker()).track_external(*held)
    with tracker:
        step()
    theirs = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]
    theirs, ours = {getattr(k, "value", k): v for k, v in theirs.items()}, p.at_peak.by_use
    assert (ours["weights"], ours["gradients"]) == (theirs["Parameter"], theirs["Gradient"])
    assert ours["optimizer"] + ours["optimizer_temporary"] == theirs["Optstate"]
    assert (ours["optimizer_temporary"], p.at_peak.phase) == (4 * WEIGHT, "optimizer")
    assert "saved" not in ours and adds_up(p)


def test_logits_and_their_gradients_are_the_loss():
    model, x = nn.Linear(8, 4096, bias=False), torch.ones(64, 8)
    with patchprof.profile(model, memory=True) as p:
        logits = model(x)
        F.cross_entropy(logits, torch.zeros(64, dtype=torch.long)).backward()
    # The logits, their log-softmax, and a gradient for each
    assert p.at_peak.by_use["loss"] == pytest.approx(4 * MIB, abs=16)


def test_a_cache_is_known_by_its_name_or_its_class():
    class GrowingCache:
        def __init__(self):
            self.layers = [torch.ones(MIB // 4), torch.ones(MIB // 4)]

    def grow(m, x, state):
        state.layers = [torch.cat([layer, x]) for layer in state.layers]

    model, state = Custom(grow, k_cache=nn.Buffer(torch.ones(MIB // 4))), GrowingCache()
    with patchprof.profile(model, memory=True) as p:
        model(torch.ones(1), state)
    assert p.at_peak.by_use["kv_cache"] == 5 * MIB + 8


def test_a_gradient_buffer_counts_as_gradients():
    model = nn.Linear(256, 256, bias=False)
    model.weight.main_grad = torch.zeros(256, 256)
    with patchprof.profile(model, memory=True) as p:
        pass
    assert p.at_peak.by_use == {"weights": WEIGHT, "gradients": WEIGHT}


@pytest.mark.parametrize("most", [60, 75, 90, 100])
def test_a_long_run_is_kept_in_bounded_space_and_loses_nothing_of_its_peak(monkeypatch, most):
    def profiled():
        model, table, sizes = stack(), torch.ones(1000), numpy.random.default_rng(0)
        with patchprof.profile(model, memory=True) as p:
            for rows in sizes.integers(1, 300, 40):
                model.zero_grad()
                model(torch.from_numpy(numpy.ones((rows, 256), "float32"))).sum().backward()
            table.sum()
        return p

    whole, held, thin = profiled(), [], history.History._thin
    monkeypatch.setattr(history, "MOST_MARKS", most)
    monkeypatch.setattr(history, "_STRETCHES_WHILE_RUNNING", 8)
    monkeypatch.setattr(history.History, "_thin", lambda h: (held.append(len(h.stays)), thin(h)))
    thinned = profiled()
    assert thinned.at_peak == whole.at_peak and whole.at_peak.by_use["other"] == 4000
    assert len(held) > 5 and max(held) < 150
    assert len(whole.memory_timeline) <= 2 * history.STRETCHES < whole.memory_timeline[-1].position


@pytest.mark.parametrize("options", [{}, dict(by_hand=True), dict(checkpoints=True)], ids=str)
def test_a_sizing_explains_its_peak_as_a_real_run_does(options):
    options |= dict(vocabulary=512, chunks=1)
    real, sized = mistakes.run(**options), mistakes.sized(**mistakes.SMALL | options)
    assert sized.at_peak[:3] == real.at_peak[:3]
    assert sized.at_peak.by_use == pytest.approx(real.at_peak.by_use, rel=0.01)


def test_a_compiled_sizing_keeps_only_what_fusing_leaves():
    model = nn.Sequential(nn.Linear(256, 256), *(nn.Tanh() for _ in range(8)), nn.Linear(256, 1))
    eager, fused = (
        patchprof.size(model, inputs="1024x256", train=True, compile=compile)
        for compile in (False, True)
    )
    assert eager.at_peak.by_use["saved"] == 8 * ROWS
    # The first layer's output, from which the rest is redone, and the last layer's input
    assert fused.at_peak.by_use["saved"] == pytest.approx(2 * ROWS, abs=4)
    assert adds_up(fused)


@pytest.mark.parametrize("compile", [False, True])
def test_a_decode_step_has_its_cache_from_the_start(tmp_path, compile):
    pytest.importorskip("transformers")
    from architectures import config

    config("llama").save_pretrained(tmp_path)
    p = patchprof.size(f"hf:{tmp_path}", decode=True, seq=100, batch=4, compile=compile)
    cache = 2 * 2 * (4 * 100 * 2 * 8 * 4)  # layers, keys and values, and one tensor's bytes
    assert p.memory_timeline[0].by_use["kv_cache"] == cache and adds_up(p)
    # One tensor is copied as it grows, so the peak has it twice.
    assert p.at_peak.by_use["kv_cache"] == pytest.approx(1.25 * cache, rel=0.02)


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="FSDP2 needs a GPU here")
def test_gathered_weights_are_weights_even_if_a_child_returns_first():
    def layer():
        return Custom(lambda m, x: m.act(x @ m.big), act=nn.Tanh(), big=big())

    def big():
        return nn.Parameter(torch.ones(256, 256))

    model = nn.Sequential(*(layer() for _ in range(4)))
    p = patchprof.size(model, inputs="2x256", train=True, gpus=4, shard="fsdp", optimizer="sgd")
    assert p.memory().saved == 5 * 4 * 2 * 256 and adds_up(p)
    assert p.at_peak.by_use["weights"] >= 4 * WEIGHT / 4 + WEIGHT


def test_it_is_saved_merged_and_traced(tmp_path):
    model, profiles = stack(), []
    for rows in (8, 1024):
        with patchprof.profile(model, memory=True, trace=True) as p:
            model(torch.ones(rows, 256)).sum().backward()
        profiles.append(p)
    p.save(tmp_path / "p.json")
    assert patchprof.load(tmp_path / "p.json") == p
    assert patchprof.merge(profiles).at_peak == p.at_peak
    p.save(tmp_path / "p.trace.json")
    events = json.loads((tmp_path / "p.trace.json").read_text())["traceEvents"]
    top = max((e for e in events if e["name"] == "memory"), key=lambda e: e["args"]["bytes"])
    backward = next(event for event in events if event["name"] == "backward")
    assert top["args"]["bytes"] == p.peak_bytes
    assert backward["ts"] < top["ts"] < backward["ts"] + backward["dur"]


def fail(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.\nMore")


class FailsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(fail)


class FailingOptimizer(torch.optim.SGD):
    def step(self):
        fail()


def in_recomputation(m, x):
    if m.ran:
        fail()
    m.ran = True
    return x.exp()


@pytest.mark.parametrize(
    ("body", "place"),
    [
        (fail, "in module 1 at"),
        (lambda m, x: FailsInBackward.apply(x), "in the backward pass of module 1 at"),
        (in_recomputation, "in the recomputation of module 1 at"),
        (lambda m, x: x, "in the optimizer's step at"),
    ],
)
def test_a_block_that_raised_says_what_and_where(body, place):
    model = nn.Sequential(nn.Linear(256, 256, bias=False), Custom(body, ran=False))
    optimizer = FailingOptimizer(model.parameters())
    with pytest.raises(torch.OutOfMemoryError), patchprof.profile(model, memory=True) as p:
        checkpoint(model, torch.ones(1024, 256), use_reentrant=False).sum().backward()
        optimizer.step()
    [note] = p.coded_notes
    assert note.code == "out_of_memory" and "Tried to allocate 2 GiB)" in note.text
    assert f"raised OutOfMemoryError {place} test_peak.py:" in note.text
    assert p.peak_bytes > 2 * ROWS and adds_up(p)


def test_an_earlier_error_is_not_the_blocks_and_a_caught_one_frees_its_tensors():
    model, held = Custom(lambda m, x: 1 / 0), torch.ones(1)
    watch = weakref.ref(held)
    gc.disable()
    try:
        try:
            with patchprof.profile(model) as failed:
                model(held)
        except ZeroDivisionError:
            with patchprof.profile(model) as retried:
                pass
        del held
        assert watch() is None
    finally:
        gc.enable()
    assert ([note.code for note in failed.coded_notes], retried.notes) == (["raised"], ())
