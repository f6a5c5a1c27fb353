import pytest
import torch
from helpers import SQUARE, Custom, batch, square
from torch import nn

import patchprof
from patchprof import Cost, UncountedError
from patchprof.rules import custom

NAME = "patchprof_tests::fused"


@torch.library.custom_op(NAME, mutates_args=())
def fused(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


class Hidden(torch.autograd.Function):
    """Its products are numpy's, which torch's dispatcher cannot see."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(ctx.x @ w.detach().numpy())

    @staticmethod
    def backward(ctx, grad):
        return None, torch.from_numpy(ctx.x.T @ grad.numpy())


@pytest.fixture(autouse=True)
def _no_rule_outlives_its_test(monkeypatch):
    monkeypatch.setattr(custom, "_for_the_process", {})


def profile_of(body, **options):
    model = Custom(body)
    with patchprof.profile(model, **options) as p:
        model(batch())
    return p


def twice_fused(module, x):
    return fused(fused(x, module.w), module.w)


def test_an_unknown_operator_is_listed_with_its_calls_and_the_way_to_price_it():
    p = profile_of(twice_fused)
    assert (p.uncounted, p.macs()) == ({NAME: 2}, 0)
    assert f"{NAME} x2: it has no rule" in str(p)
    assert "@patchprof.rule" in str(p)


def test_a_strict_profile_raises_at_the_end_and_keeps_its_result():
    with pytest.raises(UncountedError, match=f"{NAME} x2") as caught:
        profile_of(twice_fused, strict=True)
    assert caught.value.profile[""].calls == 1


@pytest.mark.parametrize("target", [NAME, torch.ops.patchprof_tests.fused])
def test_a_rule_for_the_process(target):
    @patchprof.rule(target)
    def price(out, x):
        return Cost(macs=out.numel() * x.shape[-1])

    p = profile_of(twice_fused, strict=True)
    assert (p.macs(""), p.flops("")) == (2 * SQUARE, 4 * SQUARE)


def test_a_rule_for_one_profile_replaces_a_built_in_one():
    def body(module, x):
        return x.tanh(), torch.ops.aten.tanh(x), x.erfinv()

    rules = dict.fromkeys(["tanh", "aten::erfinv"], lambda out: 7 * out.numel())
    assert profile_of(body, rules=rules).flops() == 3 * 7 * 24
    assert profile_of(body).flops() == 3 * 24


def test_a_formula_for_a_function_whose_kernels_are_hidden():
    rules = {
        Hidden: lambda out, ctx, x: Cost(macs=out.numel() * x.shape[-1]),
        (Hidden, "backward"): lambda grads, ctx, grad: Cost(macs=grad.numel() * 8),
    }
    model = Custom(lambda m, x: Hidden.apply(x, m.w))
    before = dict(vars(Hidden))
    with patchprof.profile(model, rules=rules) as p:
        model(batch()).sum().backward()
    assert (p.macs("", phase="forward"), p.macs("", phase="backward")) == (SQUARE, SQUARE)
    assert dict(vars(Hidden)) == before


def test_a_formula_for_a_module_replaces_all_that_it_runs():
    model = nn.Sequential(square(), nn.ReLU())
    with patchprof.profile(model, rules={nn.Linear: lambda out, layer: layer.in_features}) as p:
        model(batch())
    assert (p.flops("0"), p.macs("0"), p.flops("1")) == (8, 0, 24)


@pytest.mark.parametrize(
    "formula, reason",
    [
        (lambda out: 1 / 0, "ZeroDivisionError"),
        (lambda out: "many", "returned 'many'"),
        (lambda out: None, "returned None"),
        (lambda out: -1, "returned -1"),
        (lambda out: 0.5, "returned 0.5"),
        (lambda out, a, b, c: 1, "TypeError"),
    ],
)
@pytest.mark.parametrize("name", [NAME, "matmul"])
def test_a_faulty_rule_leaves_the_run_intact_and_is_reported(name, formula, reason):
    x, w = batch(), torch.eye(8)
    with patchprof.profile(rules={name: formula}) as p:
        y = fused(x, w) if name == NAME else x @ w
    assert torch.equal(y, x)
    assert p.uncounted == {name: 1}
    assert reason in p.operators[name].reason


def test_what_a_rule_computes_is_not_counted():
    p = profile_of(lambda m, x: x.tanh(), rules={"tanh": lambda out: (out @ out.T).numel()})
    assert (p.flops(), p.macs()) == (9, 0)


@pytest.mark.parametrize(
    "target, error, message",
    [
        ("matmull", ValueError, "'matmul'"),
        (42, TypeError, "got 42"),
        (dict, TypeError, "neither a Module"),
        ((Hidden, "backwards"), ValueError, "'backward'"),
    ],
)
def test_a_bad_target(target, error, message):
    with pytest.raises(error, match=message):
        patchprof.rule(target)


def test_an_operator_that_touches_no_tensor_is_free():
    library = torch.library.Library("patchprof_queries", "DEF")
    library.define("version() -> int")
    library.impl("version", lambda: 3, "CompositeExplicitAutograd")
    p = profile_of(lambda m, x: torch.ops.patchprof_queries.version(), strict=True)
    assert p.flops(op="patchprof_queries::version") == 0
