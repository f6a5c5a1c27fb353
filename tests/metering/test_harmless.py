"""A meter changes nothing in a run, and survives what a run does to it."""

import copy
import gc
import json
import pickle
import random
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from helpers import leftovers, needs_torchscript, square
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import patchprof
from patchprof import Meter
from patchprof.metering.meter import Step

X = torch.ones(2, 8)
STEP = 2 * 2 * 64  # MACs, forward and for the weight's gradient


def train(meter, model, steps):
    for _ in range(steps):
        with meter.step(X):
            model(X).sum().backward()


def is_watched(model):
    tables = [(module._forward_pre_hooks, module._backward_hooks) for module in model.modules()]
    return any(type(table) is not OrderedDict for pair in tables for table in pair)


@pytest.mark.parametrize("end", ["dropped", "raised"])
def test_nothing_is_left_on_the_model_or_in_torch(end):
    gc.collect()
    model = nn.Sequential(square())
    model.register_forward_hook(lambda *_: None)
    meter, before = Meter(model), dict(vars(_global_optimizer_post_hooks))
    train(meter, model, 5)
    assert is_watched(model)
    if end == "raised":
        with pytest.raises(KeyboardInterrupt), meter.step(X):
            raise KeyboardInterrupt
    else:
        del meter
    assert (is_watched(model), leftovers()) == (False, [])
    assert vars(_global_optimizer_post_hooks).keys() == before.keys()
    assert "getEffectiveLevel" not in vars(torch.autograd.graph.log)
    assert type(torch._C._functorch.get_dynamic_layer_stack_depth) is type(len)


def test_a_hook_that_is_added_later_runs_and_can_be_removed():
    model, calls = nn.Sequential(square(), square()), []
    meter = Meter(model)
    train(meter, model, 5)
    handle = model[1].register_forward_pre_hook(lambda *_: calls.append(1))
    train(meter, model, 5)
    torch.compile(model, backend="eager", fullgraph=True)(X)
    del meter
    handle.remove()
    model(X).sum().backward()
    assert len(calls) == 6


def test_two_meters_can_watch_one_model():
    model = square()
    meters = Meter(model), Meter(model)
    for number in range(40):
        with meters[0].step(X), meters[1].step(X), torch.no_grad():
            for _ in range(1 + number % 2):
                model(X)
    assert [meter.total_macs for meter in meters] == [60 * 128] * 2


def test_sampling_moves_no_global_random_state():
    def states():
        return pickle.dumps(
            (random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist())
        )

    model, before = nn.Identity(), states()
    meter = Meter(model)
    for number in range(50):
        with meter.step(X):
            torch.ones(1 + number % 7, 8) @ X.T
    assert meter.metrics()["patchprof/predicted_share"] > 0
    assert states() == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("make", [square, lambda: nn.RNN(8, 8)])
def test_a_model_that_holds_its_meter_can_be_copied_in_any_step(make, duplicate):
    model = make()
    meter = model.meter = Meter(model)
    for _ in range(6):
        total = meter.total_macs
        with meter.step(X):
            model(X)
            twin = duplicate(model)
        assert (twin.meter.total_macs, is_watched(twin)) == (total, False)
    with twin.meter.step(X):
        twin(X)
    assert twin.meter.total_macs == meter.total_macs


def test_a_watched_model_can_be_exported_and_traced_by_fx():
    model = nn.Sequential(square())
    meter = Meter(model)
    train(meter, model, 4)
    for made in torch.export.export(model, (X,)).module(), torch.fx.symbolic_trace(model):
        assert torch.equal(made(X), model(X))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_watched_model_can_be_scripted_and_traced():
    model = nn.Sequential(square())
    meter = Meter(model)
    train(meter, model, 4)
    for made in torch.jit.script(model), torch.jit.trace(model, X):
        assert torch.equal(made(X), model(X))


@pytest.mark.parametrize("compiles_first", [True, False])
@pytest.mark.parametrize("has_hooks", [False, True])
def test_the_witness_makes_nothing_compile_again(compiles_first, has_hooks):
    from patchprof.metering.witness import Witness

    gc.collect()
    torch._dynamo.reset()
    graphs, model = [], nn.Sequential(square(), nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if has_hooks:
        model[0].register_forward_hook(lambda *_: None)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    forward = torch.compile(model, backend=backend, fullgraph=True)
    update = torch.compile(lambda: optimizer.step(), backend=backend)

    def step():
        forward(X).sum().backward()
        update()

    witness = None if compiles_first else Witness(model)
    step(), step()
    compiled = len(graphs)
    with torch.compiler.set_stance("fail_on_recompile"):
        witness = witness or Witness(model)
        step()
        witness.close()
        step()
    assert len(graphs) == compiled > 1


def test_dynamo_is_never_offered_a_frame_of_the_witness():
    from patchprof.metering.witness import Witness

    torch._dynamo.reset()
    layer = square()
    layer.forward = torch.compiler.disable(layer.forward)
    run = torch.compile(lambda x: layer(x + 1) + 1, backend="eager")
    run(X)
    witness = Witness(layer)
    with torch.compiler.set_stance("fail_on_recompile"):
        run(X)
    assert witness.inputs == {X.shape: 1}


def test_totals_go_on_after_a_resume():
    model = square()
    first, second = Meter(model), Meter(model)
    train(first, model, 6)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.metrics()["patchprof/total_macs"] == 6 * STEP
    train(second, model, 4)
    assert second.total_macs == 10 * STEP
    second.load_state_dict(first.state_dict())
    assert second.total_macs == 6 * STEP
    with pytest.raises(ValueError, match="not a meter's state"):
        second.load_state_dict(model.state_dict())


def test_totals_past_64_bits_stay_exact_and_are_logged_as_floats(monkeypatch):
    monkeypatch.setattr("patchprof.rules.custom._for_the_process", {})
    model, macs = square(), 10**19 + 1
    patchprof.rule(nn.Linear)(lambda out, *args: patchprof.Cost(macs=macs))
    meter = Meter(model)
    for _ in range(20):
        with meter.step(X):
            model(X)
    assert meter.total_macs == 20 * macs
    assert {type(value) for value in meter.metrics().values()} == {float}


@pytest.mark.filterwarnings("error:patchprof")
def test_a_count_leaves_out_a_step_that_was_already_inside_the_model_on_another_thread():
    meeting = threading.Barrier(2, timeout=60)

    class Waiting(nn.Linear):
        def forward(self, x):
            if len(x) > 1:
                meeting.wait()  # this call has begun
                meeting.wait()  # and now the other thread's count has
            return super().forward(x)

    def work(rows):
        with Step(meter, x := torch.ones(rows, 8), count=False):
            model(x)

    model = Waiting(8, 8)
    meter = Meter(model)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(work, 100)
        meeting.wait()
        with meter.step(x := torch.ones(1, 8)):
            meeting.wait()
            job.result()
            model(x)
    assert meter.profile.macs() == 64


def test_steps_may_overlap_on_threads_while_another_reads_the_metrics():
    models = [square() for _ in range(3)]
    meter, together = Meter(nn.ModuleList(models)), threading.Barrier(3, timeout=60)

    def work(model):
        for _ in range(30):
            with meter.step(X):
                together.wait()
                model(X).sum().backward()
                model.zero_grad()
                together.wait()

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(work, model) for model in models]
        while not all(job.done() for job in jobs):
            meter.metrics()
    assert [job.exception() for job in jobs] == [None] * 3
    assert (meter.total_macs, meter.metrics()["patchprof/predicted_share"]) == (90 * STEP, 0)


def test_memory_stays_bounded_over_endless_shapes(monkeypatch):
    for name in ("ledger._MOST_GROUPS", "outlines._MOST_FORMS"):
        monkeypatch.setattr(f"patchprof.metering.{name}", 64)
    layer, rows = nn.Linear(1, 1), random.Random(0).sample(range(1, 3000), 1000)
    meter = Meter(layer)
    for n in rows:
        with meter.step(x := torch.ones(n, 1)):
            layer(x)
    assert meter.total_macs == sum(rows)
    assert max(len(meter._ledger._groups), len(meter._outlines._known)) <= 64
