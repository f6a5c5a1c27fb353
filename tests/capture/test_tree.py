import pytest
import torch
from helpers import SQUARE, Custom, batch, needs_torchscript, run, square
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import patchprof


def test_a_shared_module_is_shown_under_the_parent_that_called_it():
    layer = nn.Linear(10, 10)
    model = nn.Sequential(nn.Sequential(layer), nn.Sequential(layer))
    with patchprof.profile(model) as p:
        model(torch.randn(10, 100, 10)).sum().backward()
    assert p.params() == p.params("0") == 110
    assert [p.macs(name, phase="forward") for name in ("0.0", "1.0")] == [100_000, 100_000]
    assert [p.macs(name, phase="backward") for name in ("0.0", "1.0")] == [100_000, 200_000]


def test_tied_weights_count_once_in_every_total():
    model = nn.Sequential(nn.Sequential(square(), square()), square())
    model[1].weight = model[0][1].weight = model[0][0].weight
    params = {row["module"]: row["params"] for row in run(model, batch()).rows()}
    assert [params[name] for name in ("", "0", "0.1", "1")] == [64 + 24, 64 + 16, 72, 72]


def test_recursion_and_a_child_that_holds_its_parent():
    model = Custom(lambda m, x, n: m(m.inner(x), n - 1) if n else x, inner=square())
    model.inner.parent = model
    p = run(model, batch(), 3)
    assert (p.macs("inner"), p[""].calls, len(p.modules)) == (3 * SQUARE, 4, 3)


def test_a_module_outside_the_tree_counts_for_its_caller():
    p = run(Custom(lambda m, x: m.hidden[0](square()(x)), hidden=[square()]), batch())
    assert ([row.name for row in p], p.macs("")) == (["", "(outside)"], 2 * SQUARE)


def test_modules_added_or_swapped_during_a_forward():
    def body(module, x):
        module.old = nn.Linear(8, 2)
        module.new = nn.Sequential(nn.Linear(2, 5))
        return module.new(module.old(x))

    p = run(Custom(body, old=square()), batch())
    assert (p.macs("old"), p.macs("new.0"), p.params("old")) == (3 * 8 * 2, 3 * 2 * 5, 18)


def test_a_lazy_module():
    p = run(nn.Sequential(nn.LazyLinear(4)), batch())
    assert (p.macs("0"), p.params()) == (3 * 8 * 4, 36)


def test_methods_that_fire_no_hook():
    class Generator(Custom):
        @torch.no_grad()
        def generate(self, x):
            return self(x) @ self.w

    model = Generator(lambda m, x: m.inner(x @ m.w), inner=square())
    for named in (model, None):
        with patchprof.profile(named) as p:
            model.generate(batch())
            model.forward(batch()).sum().backward()
            model.inner.forward(batch())
        assert p.macs("", phase="forward") == p.macs(phase="forward") == 6 * SQUARE
        assert (p.macs("", phase="backward"), p.macs("inner")) == (3 * SQUARE, 5 * SQUARE)


def test_torchs_wrappers_leave_the_models_own_names():
    model = nn.DataParallel(nn.Sequential(checkpoint_wrapper(square())))
    model.device_ids = []  # on the CPU, even where there is a GPU
    model.cpu()
    for named in (model, None):
        with patchprof.profile(named) as p:
            model(batch())
        assert [(row.name, row.calls) for row in p.walk("")] == [("", 1), ("0", 1)]
        assert p.macs("0") == p.macs("module.0._checkpoint_wrapped_module") == SQUARE


@pytest.mark.parametrize("hold", [lambda layers: layers, nn.Sequential])
def test_the_models_layers_count_for_it_whatever_holds_them(hold):
    model = nn.Sequential(square(), square(), square())
    with patchprof.profile(model) as p:
        hold(model[:2])(batch())
        nn.Sequential(model[2], square())(batch())
    assert [p.macs(name) for name in ("0", "1", "2", "", "Sequential")] == [
        n * SQUARE for n in (1, 1, 1, 3, 1)
    ]
    assert len(list(p.walk(depth=0))) == 3


def test_a_wrapper_gets_no_row_though_the_model_has_ignored_parts():
    model = nn.Sequential(square(), nn.ReLU())
    profiler = patchprof.FlopsProfiler(model)
    profiler.start_profile(ignore_list=[nn.ReLU])
    nn.Sequential(model)(batch())
    profiler.end_profile()
    assert "Sequential" not in [row.name for row in profiler.profile.walk(depth=0)]
    assert profiler.get_total_macs() == SQUARE


def test_a_forward_hook_on_the_model_is_the_models_work():
    model = square()
    model.register_forward_hook(lambda module, args, y: y @ module.weight)
    assert run(model, batch()).macs("") == 2 * SQUARE


@pytest.mark.parametrize("memory", [False, True])
def test_lazy_modules_that_are_found_or_never_called(memory):
    with patchprof.profile(nn.LazyLinear(4), memory=memory) as p:
        nn.LazyLinear(2)(batch())
    assert (p.params(""), p.params(), p.macs(), p.notes) == (0, 18, 48, ())


def test_a_found_models_weights_can_still_be_swapped():
    model = square()
    with patchprof.profile(memory=True):
        model(batch())
        torch.utils.swap_tensors(model.bias, nn.Parameter(torch.ones(8)))
    assert model.bias.sum() == 8


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_a_model_that_is_first_seen_while_it_is_traced():
    with patchprof.profile() as p:
        torch.jit.trace(nn.Sequential(square(), nn.ReLU()), batch())
    assert p.macs() >= SQUARE
