import copy
import gc
import io
import os
import sys
import weakref

import pytest
import torch
from helpers import SQUARE, Custom, batch, leftovers, run, square
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import patchprof
from patchprof import FlopsProfiler


def raising(error):
    def body(module, x):
        raise error()

    return nn.Sequential(square(), nn.Sequential(Custom(body)))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_comes_through_and_the_profile_is_still_filled_in(error):
    model = raising(error)
    with pytest.raises(error), patchprof.profile(model) as p:
        model(batch())
    assert p.macs() == SQUARE


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_work_after_a_caught_error_goes_to_whoever_caught_it(error):
    def body(module, x):
        try:
            module.inner(x)
        except error:
            return x @ module.w

    model, failing = Custom(body, inner=raising(error)), raising(error)
    with patchprof.profile({"catches": model, "fails": failing}) as p:
        model(batch())
        with pytest.raises(error) as kept:  # its traceback keeps every frame alive
            failing(batch())
        batch() @ model.w
    assert kept.traceback
    names = "catches", "catches.inner", "fails", "(outside)"
    assert [p.macs(name) for name in names] == [2 * SQUARE, SQUARE, SQUARE, SQUARE]


def test_nested_and_overlapping_profiles_each_count_their_own_time():
    model, first = square(), FlopsProfiler(square())
    first.start_profile()
    with patchprof.profile(model) as outer:
        model(batch())
        first.end_profile()
        with patchprof.profile(model) as inner:
            model(batch())
        model(batch())
    assert (first.get_total_macs(), outer.macs(), inner.macs()) == (0, 3 * SQUARE, SQUARE)


def test_a_dropped_profiler_stops():
    profiler = FlopsProfiler(square())
    profiler.start_profile()
    assert leftovers()
    del profiler
    assert not leftovers()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_unprofiled():
    model = square()
    with patchprof.profile(model) as p:
        if (child := os.fork()) == 0:
            os._exit(len(leftovers()))
        model(batch())
    assert (os.waitpid(child, 0)[1], p.macs()) == (0, SQUARE)


def test_a_profile_can_start_and_stop_inside_the_roots_hooks():
    model = Custom(lambda m, x: m.inner(x @ m.w), inner=square())
    profiler = FlopsProfiler(model)
    model.register_forward_pre_hook(lambda *_: profiler.start_profile())
    model.register_forward_hook(lambda *_: profiler.stop_profile())
    model(batch())
    assert (profiler.get_total_macs(), profiler.profile[""].calls) == (2 * SQUARE, 1)
    profiler.end_profile()


def test_a_profile_can_start_and_stop_inside_backward():
    model = square()
    profiler = FlopsProfiler(model)
    for action in (profiler.start_profile, profiler.end_profile):
        y = model(batch())
        y.register_hook(lambda grad, action=action: action())
        y.sum().backward()
    assert profiler.get_total_macs() == SQUARE


def test_copies_made_meanwhile_are_clean_and_separate():
    model, file = square(), io.BytesIO()
    attributes = set(vars(model))
    with patchprof.profile(model) as p:
        twin = copy.deepcopy(model)
        torch.save(model, file)
        twin(batch())
    assert set(vars(twin)) == set(vars(model)) == attributes
    assert b"patchprof" not in file.getvalue()
    assert (p.macs(""), p.macs()) == (0, SQUARE)


def test_a_model_that_holds_its_profiler_can_be_copied():
    model = square()
    model.profiler = FlopsProfiler(model)
    model.profiler.start_profile()
    assert not copy.deepcopy(model).profiler.started
    model.profiler.end_profile()


@pytest.mark.parametrize("options", [{}, {"memory": True, "calls": True, "trace": True}])
def test_no_tensor_is_kept(options):
    model = nn.Sequential(square(), nn.ReLU(), square())
    with patchprof.profile(model, **options):
        x = batch()
        y = model(x)
        y.sum().backward()
        watched = [weakref.ref(x), weakref.ref(y)]
        del x, y
        assert [ref() for ref in watched] == [None, None]


@pytest.mark.parametrize("backward", [False, True])
def test_memory_does_not_grow_with_the_number_of_steps(backward):
    model, x = nn.Sequential(square(), nn.ReLU(), square()), batch()

    def blocks_after(steps):
        for _ in range(steps):
            loss = nn.MSELoss()(model(x), x)  # a new module each time
            if backward:
                loss.backward()
        gc.collect()
        return sys.getallocatedblocks()

    with patchprof.profile(model) as p:
        assert -blocks_after(1000) + blocks_after(2000) < 1000
    assert (p.macs(phase="forward"), p["MSELoss"].calls) == (3000 * 2 * SQUARE, 3000)


def test_training_is_bit_for_bit_the_same():
    def train(model):
        torch.manual_seed(3)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            y = model(torch.randn(4, 5, 8))
            (y.prod(-1).sum() + y.cumprod(1).mean()).backward()
            optimizer.step()
        grads = [weight.grad for weight in model.parameters()]
        return [*model.state_dict().values(), *grads, torch.get_rng_state()]

    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.BatchNorm1d(5))
    twin = copy.deepcopy(model)
    with patchprof.profile(model):
        profiled = train(model)
    assert all(map(torch.equal, profiled, train(twin)))


def test_a_deep_model_needs_no_recursion_of_ours():
    model = square()
    for _ in range(150):
        model = nn.Sequential(model)
    assert run(model, batch()).macs(".".join("0" * 150)) == SQUARE


def test_a_second_profile_can_start_and_stop_while_a_thread_is_in_the_optimizers_hooks():
    model, inner = square(), FlopsProfiler(square())
    optimizer, actions = (
        torch.optim.SGD(model.parameters()),
        [inner.end_profile, inner.start_profile],
    )
    with register_optimizer_step_post_hook(lambda *_: actions.pop()()), patchprof.profile(model):
        optimizer.step()
        optimizer.step()
    assert not actions
