import ast
import importlib
import inspect

import pytest
import torch
from helpers import SQUARE, Custom, batch, square
from torch import nn

import patchprof
from patchprof import FlopsProfiler, get_model_profile


def net():
    return Custom(lambda m, x: m.layers(x) @ m.w, layers=nn.Sequential(square(), nn.ReLU()))


def test_getters_report_the_models_forward_phase_alone():
    model = net()
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    (model(batch()) @ model.w).sum().backward()
    assert (profiler.get_total_macs(), profiler.get_total_flops()) == (2 * SQUARE, 4 * SQUARE + 24)
    assert (profiler.get_total_params(), profiler.get_total_macs(True)) == (136, "384 MACs")
    profiler.end_profile()
    assert profiler.profile.macs(phase="backward") == 5 * SQUARE
    assert profiler.get_total_duration() == profiler.profile.seconds("", phase="forward") > 0


def test_start_stop_reset_and_end_in_any_order():
    model, expected = square(), None
    profiler = FlopsProfiler(model)
    live = False
    for action in [
        "stop",
        "end",
        "start",
        "start",
        "reset",
        "stop",
        "stop",
        "reset",
        "start",
        "end",
        "end",
        "start",
        "stop",
        "end",
    ]:
        getattr(profiler, f"{action}_profile")()
        expected = 0 if action in ("start", "reset") else expected
        live = action == "start" or (live and action == "reset")
        model(batch())
        if expected is not None:
            expected += live * SQUARE
            assert profiler.get_total_macs() == expected


def test_module_attributes_last_until_the_end():
    model = net()
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    model(batch())
    profiler.stop_profile()
    assert (model.__macs__, model.layers.__macs__, model.layers[1].__flops__) == (SQUARE, 0, 24)
    assert (model.__params__, patchprof.get_module_macs(model.layers)) == (136, SQUARE)
    assert model.__duration__ >= patchprof.get_module_duration(model.layers) > 0
    assert not hasattr(square(), "__flops__")
    profiler.end_profile()
    with pytest.raises(AttributeError, match="between start_profile"):
        patchprof.get_module_flops(model)


def test_an_ignored_type_counts_for_its_caller():
    model = net()
    profiler = FlopsProfiler(model)
    profiler.start_profile(ignore_list=[nn.Linear])
    model(batch())
    assert (model.layers.__macs__, patchprof.get_module_macs(model.layers[0])) == (SQUARE, 0)
    assert profiler.get_total_macs() == 2 * SQUARE
    profiler.end_profile()


def test_the_report(capsys, tmp_path):
    model = net()
    profiler = FlopsProfiler(model)
    profiler.print_model_profile()  # not started, so nothing
    profiler.start_profile()
    model(batch())
    profiler.stop_profile()
    profiler.print_model_profile(profile_step=7)
    profiler.print_model_profile(profile_step=7, output_file=tmp_path / "new" / "report.txt")
    profiler.end_profile()
    text = capsys.readouterr().out
    assert text == (tmp_path / "new" / "report.txt").read_text()
    assert "(0): Linear(72 = 52.94% Params, 192 MACs = 50% MACs" in text
    assert "Uncounted: nothing." in text
    assert (profiler.flops, profiler.macs, profiler.params) == (4 * SQUARE + 24, 2 * SQUARE, 136)


def test_generate_mode_leaves_flags_and_random_state_alone():
    class Sampler(Custom):
        def generate(self, x, steps):
            for _ in range(steps):
                x = self(x) @ self.w + torch.randn(3, 8)

    model = Sampler(lambda m, x: m.inner(x), inner=square().eval())
    state = torch.get_rng_state()
    totals = get_model_profile(
        model,
        args=[batch()],
        kwargs={"steps": 4},
        mode="generate",
        as_string=False,
        convention="matmul",
    )
    assert totals == (16 * SQUARE, 8 * SQUARE, 136)
    assert (model.training, model.inner.training) == (True, False)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnet"}, "torch.nn.Module"),
        ({"input_shape": None}, "needs inputs"),
        ({"input_shape": "3x8"}, "tuple of sizes"),
        ({"input_shape": (3, -8)}, "tuple of sizes"),
        ({"input_shape": None, "args": batch()}, r"args=\[x\]"),
        ({"mode": "foward"}, "'forward'"),
        ({"mode": "generate"}, "has none"),
        ({"convention": "mac"}, "unknown convention"),
        ({"ignore_modules": [nn.ReLU()]}, "by type"),
        ({"output_file": "."}, "directory"),
        ({"input_shape": (3, 9), "warm_up": 0}, "shapes cannot be multiplied"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError, OSError, RuntimeError), match=message):
        get_model_profile(**{"model": square(), "input_shape": (3, 8), **options})


def test_a_getter_before_any_start():
    with pytest.raises(RuntimeError, match="start_profile"):
        FlopsProfiler(square()).get_total_flops()


def test_an_exported_module_refuses_eval_and_is_profiled_all_the_same():
    exported = torch.export.export(nn.Linear(8, 4).eval(), (torch.ones(3, 8),)).module()
    assert patchprof.get_model_profile(exported, (3, 8), print_profile=False, as_string=False)[
        1:
    ] == (96, 36)


def test_input_shape_makes_token_ids_only_for_a_model_that_starts_with_an_embedding():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions, self.head = nn.Embedding(7, 5), nn.Linear(8, 5)

        def forward(self, x):
            return self.positions(torch.arange(7)) + self.head(x)

    tokens = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 5))
    for model, shape in ((tokens, (1, 7)), (Positions(), (1, 7, 8))):
        assert (
            patchprof.get_model_profile(model, shape, print_profile=False, as_string=False)[1]
            == 280
        )


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("profiling.flops_profiler", "get_model_profile"),
        ("profiling.flops_profiler.profiler", "FlopsProfiler"),
        ("flops_profiler", "get_module_flops"),
        ("flops_profiler", "number_to_string"),
        ("model_profile", "get_model_profile"),
        ("reports.deepspeed_units", "macs_to_string"),
    ],
)
def test_import_paths(path, name):
    assert getattr(importlib.import_module(f"patchprof.{path}"), name) is getattr(patchprof, name)


def test_deepspeeds_ways_to_add_a_formula(monkeypatch):
    from patchprof.profiling.flops_profiler import MODULE_HOOK_MAPPING, wrapFunc

    def hook(module, inputs, output):
        module.__flops__ += module.in_features * output.numel()

    monkeypatch.setattr("patchprof.rules.custom._for_the_process", {})
    monkeypatch.setitem(MODULE_HOOK_MAPPING, nn.Linear, hook)
    model = nn.Sequential(nn.Linear(8, 4), nn.Identity())
    model[1].forward = wrapFunc(torch.tanh, lambda x: (10 * x.numel(), 5))
    found = patchprof.get_model_profile(model, (3, 8), print_profile=False, as_string=False)
    assert found[:2] == (96 + 120, 5)


def test_every_public_name_of_deepspeeds_module_is_there():
    theirs = pytest.importorskip("deepspeed.profiling.flops_profiler.profiler")
    tree = ast.parse(inspect.getsource(theirs)).body
    names = {node.name for node in tree if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.targets[0].id for node in tree if isinstance(node, ast.Assign)}
    for path in ("profiling.flops_profiler", "profiling.flops_profiler.profiler", "flops_profiler"):
        ours = vars(importlib.import_module(f"patchprof.{path}"))
        assert {name for name in names if name[0] != "_"} - ours.keys() == set()
