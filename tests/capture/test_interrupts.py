"""Ctrl-C, raised at each call in turn, and as a real signal."""

import gc
import inspect
import itertools
import signal
import sys

import pytest
import torch
from helpers import SQUARE, Custom, batch, leftovers, square
from torch import nn

import patchprof

EXTRAS = {"memory": True, "calls": True, "trace": True}


@pytest.fixture(autouse=True)
def _no_collections():
    """Python drops an interrupt that comes in a collector's callback, and Hypothesis adds one."""
    gc.disable()
    yield
    gc.enable()


def interrupt(function, moment):
    """Raise as a function begins or a builtin returns, as signals do. False if it ended first."""
    events = itertools.count()

    def watch(frame, event, argument):
        # A generator is also "called" when it is dropped, and no signal is handled then.
        begins = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (begins or event == "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        function()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    assert next(events) <= moment, "the interrupt was swallowed"
    return False


def thread_state():
    return torch._C._dispatch_tls_local_exclude_set(), torch._C._is_torch_function_enabled()


def forward(model, x):
    model(x)


def training(model, x):
    model(x).sum().backward()


def inference(model, x):
    with torch._C._InferenceMode(True):  # torch's Python wrapper can itself be cut in two
        model(x)


def plain(module, x):
    return module.inner(x)[:] @ module.w


def sensitive(module, x):
    torch.linalg.svdvals(torch.Tensor(x))
    return plain(module, x).prod(0)


def scoped(module, x):
    with patchprof.scope("part"):
        return plain(module, x)


@pytest.mark.parametrize(
    ("step", "body", "options", "products", "stride"),
    [
        (forward, plain, {}, 2, 1),
        (forward, plain, EXTRAS, 2, 1),
        (forward, scoped, {}, 2, 1),
        (inference, plain, {}, 2, 1),
        (training, sensitive, {}, 5, 1),
        (training, plain, EXTRAS, 5, 11),  # it has thousands of moments
    ],
)
def test_what_follows_is_exact_and_torch_is_as_it_was(step, body, options, products, stride):
    cut, whole, x = Custom(body, inner=square()), Custom(plain, inner=square()), batch()
    before = thread_state()
    for moment in itertools.count(0, stride):
        with patchprof.profile({"cut": cut, "whole": whole}, **options) as p:
            was_cut = interrupt(lambda: step(cut, x), moment)
            step(whole, x)
            x @ x.T
        assert (p.macs("whole"), p.macs("(outside)")) == (products * SQUARE, 3 * 3 * 8), moment
        assert (thread_state(), leftovers()) == (before, []), moment
        if not was_cut:
            break
    assert moment > 100


@pytest.mark.parametrize("moment", [10, 100, 500])
def test_the_originals_all_go_back_though_that_is_interrupted(moment):
    patchprof.enable_functional_hooks()
    assert interrupt(patchprof.disable_functional_hooks, moment)
    assert not leftovers()


def run_until_a_signal(model, x, seconds):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            for _ in range(1000):
                model(x)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_model_that_a_real_signal_cut_short_is_exact_when_it_runs_again():
    model, x = nn.Sequential(*(square() for _ in range(20))), batch()
    for attempt in range(300):
        profiler = patchprof.FlopsProfiler(model)
        profiler.start_profile()
        try:
            run_until_a_signal(model, x, 1e-4 + attempt * 1e-6)
            before = profiler.get_total_macs()
            model(x)
            x @ x.T
            assert profiler.get_total_macs() - before == 20 * SQUARE
        finally:
            profiler.end_profile()


@pytest.mark.parametrize("options", [{}, EXTRAS])
def test_a_real_signal_leaves_the_profile_exact(options):
    model, x = nn.Sequential(*(square() for _ in range(20))), batch()
    whole = square()
    for attempt in range(300):
        with patchprof.profile({"cut": model, "whole": whole}, **options) as p:
            run_until_a_signal(model, x, 1e-4 + attempt * 3e-6)
            whole(x)
            x @ x.T
        assert (p.macs("whole"), p.macs("(outside)")) == (SQUARE, 3 * 3 * 8)
