import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    SQUARE,
    Custom,
    apply_in_parallel,
    batch,
    leftovers,
    needs_torchscript,
    replicas,
    run,
    square,
)
from torch import nn

import patchprof
from patchprof import FlopsProfiler


def on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(30)


def macs_by_module(p):
    return {
        (row.name, phase): p.macs(row.name, phase=phase)
        for row in p.walk("")
        for phase in ("forward", "backward")
    }


def test_parallel_apply_counts_as_the_whole_batch_on_one_thread():
    model = nn.Sequential(
        nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8), Custom(lambda m, x: x @ m.w)
    )
    x = torch.randn(12, 8)
    with patchprof.profile(model) as whole:
        model(x).sum().backward()
    with patchprof.profile(model) as split:
        torch.cat(apply_in_parallel(list(replicas(model, 4)), x.chunk(4))).sum().backward()
    assert macs_by_module(split) == macs_by_module(whole)
    assert split.macs("0") == 2 * 12 * 8 * 16


def test_two_profilers_on_two_threads_see_only_their_own():
    both = threading.Barrier(2, timeout=30)

    def work(calls):
        model = square()
        with patchprof.profile(model) as p:
            both.wait()
            for _ in range(calls):
                model(batch() @ torch.eye(8))
            both.wait()
        return p.macs()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (20, 50))) == [40 * SQUARE, 100 * SQUARE]


def test_another_threads_unrelated_work_is_left_out():
    with patchprof.profile(square()) as p:
        on_another_thread(lambda: square()(batch()).sum().backward())
    assert p.macs() == 0


def test_a_whole_step_on_another_thread_is_counted():
    model = square()

    def step():
        model(batch()).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        return torch._C._len_torch_dispatch_stack()

    with patchprof.profile(model) as p:
        assert on_another_thread(step) == 0
    assert (p.macs("", phase="backward"), p.flops(phase="optimizer")) == (SQUARE, 72)


def test_forward_called_directly_on_another_thread():
    model = Custom(lambda m, x: m.inner(x @ m.w), inner=square())
    with patchprof.profile(model) as p:
        on_another_thread(model.forward, batch())
    assert p.macs("") == 2 * SQUARE


def test_after_a_stop_from_another_thread_the_next_operator_clears_the_mode():
    model, x = square(), batch()
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    model(x)
    on_another_thread(profiler.end_profile)
    model(x)
    assert (profiler.get_total_macs(), leftovers()) == (SQUARE, [])


@needs_torchscript
def test_threads_that_torch_runs_itself_count_for_their_caller():
    @torch.jit.script
    def forked(x, w):
        return torch.jit.wait(torch.jit.fork(torch.mm, x, w))

    assert run(Custom(lambda m, x: forked(x, m.w)), batch()).macs("") == SQUARE


class Branch(nn.Module):
    """Does some products, calls its children in turn or at once, and may then fail."""

    def __init__(self, rng, depth):
        super().__init__()
        self.w = nn.Parameter(torch.eye(8))
        self.products, self.splits = rng.randrange(3), rng.random() < 0.5
        self.error = rng.choice([None, None, ValueError, KeyboardInterrupt])
        self.branches = nn.ModuleList(
            Branch(rng, depth - 1) for _ in range(rng.randrange(4) if depth else 0)
        )

    def forward(self, x, use_threads):
        def call(branch):
            with contextlib.suppress(ValueError, KeyboardInterrupt):
                branch(x, use_threads)

        with ThreadPoolExecutor(3) as pool:
            list((pool.map if use_threads and self.splits else map)(call, self.branches))
        for _ in range(self.products):
            x = x @ self.w
        if self.error:
            raise self.error()


@pytest.mark.parametrize("seed", range(25))
def test_random_trees_with_threads_and_errors(seed):
    model = Branch(random.Random(seed), depth=3)
    model.error, profiles = None, []
    for use_threads in (False, True):
        profiles.append(p := run(model, batch(), use_threads))
        for name, module in model.named_modules():
            children = [row.name for row in p.walk(name, depth=1)][1:]
            own = getattr(module, "products", 0) * SQUARE
            assert p.macs(name) == own + sum(map(p.macs, children))
            assert all(0 <= p.seconds(child) <= p.seconds(name) for child in children)
        assert not leftovers()
    assert macs_by_module(profiles[0]) == macs_by_module(profiles[1])


def test_a_backward_pass_that_is_handed_to_another_thread():
    model = nn.Sequential(square(), square())
    with patchprof.profile(model) as p:
        on_another_thread(model(batch()).sum().backward)
    assert [p.macs(name, phase="backward") for name in "01"] == [SQUARE, 2 * SQUARE]
