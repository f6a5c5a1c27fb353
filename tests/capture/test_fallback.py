import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import SQUARE, Custom, batch, needs_torchscript, run, square
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import patchprof


def net():
    return nn.Sequential(square(), nn.ReLU(), square())


def same_with_and_without(model, step):
    """The profile of `step`, whose tensors must be those of an unprofiled run."""
    expected = step()
    with patchprof.profile(model, strict=True) as p:
        actual = step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return p


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
    ],
)
def test_execution_modes(context):
    model, x = net(), batch()

    def step():
        with context():
            y = model(x)
            return torch.linalg.multi_dot([y, torch.eye(8).to(y)]), F.cosine_similarity(x, x)

    assert same_with_and_without(model, step).macs() == 3 * SQUARE


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode])
def test_tensors_without_values_are_counted_and_have_no_time(context):
    with context():
        model = net()
        with patchprof.profile(model, strict=True) as p:
            model(torch.ones(3, 8)).sum().backward()
    assert (p.macs(phase="forward"), p.macs(phase="backward")) == (2 * SQUARE, 3 * SQUARE)
    assert p.seconds() is None
    assert "time" not in str(p)


def test_another_dispatch_mode_inside_or_outside():
    model = net()
    with FlopCounterMode(display=False) as outer, patchprof.profile(model) as p:
        model(batch())
        with FlopCounterMode(display=False) as inner:
            model(batch())
    assert (outer.get_total_flops(), inner.get_total_flops()) == (8 * SQUARE, 4 * SQUARE)
    assert p.macs("") == 4 * SQUARE


def test_a_wrapper_subclass_costs_what_runs_inside_it():
    assert run(square(), TwoTensor(batch(), batch())).macs() == 2 * SQUARE


def test_function_transforms():
    model, xs = square(), torch.randn(5, 3, 8)
    weights = dict(model.named_parameters())
    loss = lambda weights, x: torch.func.functional_call(model, weights, x).sum()  # noqa: E731
    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))
    p = same_with_and_without(model, lambda: per_sample(weights, xs))
    assert (p.macs("", phase="forward"), p.macs("", phase="backward")) == (5 * SQUARE, 5 * SQUARE)


def test_a_forward_mode_derivative_is_work_too():
    w, x = torch.eye(8), batch()

    def step():
        with torch.autograd.forward_ad.dual_level():
            left, right = (torch.autograd.forward_ad.make_dual(t, t) for t in (x, w))
            return torch.autograd.forward_ad.unpack_dual(left @ right).tangent

    assert same_with_and_without(None, step).macs() == 3 * SQUARE


@pytest.mark.parametrize("values", [torch.linalg.svdvals, torch.linalg.eigvalsh, torch.linalg.cond])
def test_operators_that_would_notice_a_mode(values):
    x = torch.randn(9, 9)
    assert same_with_and_without(None, lambda: values(x)).flops() >= 4 * 9**3 // 3
    pair = TwoTensor(x, x.clone())
    assert same_with_and_without(None, lambda: values(pair).a).flops() >= 2 * 4 * 9**3 // 3


@torch.no_grad()
def test_the_transformer_fast_path_stays_on():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    p = same_with_and_without(model, lambda: model(x))
    assert p.macs(op="_transformer_encoder_layer_fwd") == 10 * (
        4 * 16 * 16 + 2 * 16 * 32 + 2 * 5 * 16
    )


def test_a_compiled_model_runs_eagerly_without_a_warning_and_is_compiled_again():
    graphs = []

    def backend(graph, inputs):
        return lambda *args: (graphs.append(1), graph(*args))[1]

    compiled = torch.compile(net(), backend=backend, fullgraph=True)
    compiled(batch())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(compiled, batch()).macs("2") == SQUARE
    compiled(batch())
    assert len(graphs) == 2


def test_the_backward_of_an_earlier_compiled_forward_is_flagged():
    y = torch.compile(net(), backend="aot_eager")(batch())
    assert "compiled before the profile" in run(y.sum().backward).notes[0]


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda m: torch.jit.script(m), marks=needs_torchscript),
        pytest.param(lambda m: torch.jit.trace(m, batch()), marks=needs_torchscript),
        torch.fx.symbolic_trace,
    ],
)
def test_converted_before_or_during(convert):
    model = net()
    before = convert(model)
    with patchprof.profile(model):
        during = convert(model)
    assert before.code == during.code
    assert run(before, batch()).macs("") == run(during, batch()).macs("") == 2 * SQUARE


def test_a_graph_traced_meanwhile_holds_the_original_functions():
    with patchprof.profile():
        graph = torch.fx.symbolic_trace(lambda x: F.gelu(torch.mm(x, x))).graph
    assert [node.target for node in graph.nodes][1:3] == [torch.mm, F.gelu]
    assert all(type(node.target).__name__ != "Wrapper" for node in graph.nodes)


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_its_usual_graph_and_is_no_work(strict):
    model = net()
    with patchprof.profile(model) as p:
        during = torch.export.export(model, (batch(),), strict=strict)
        model(batch())
    assert str(during.graph) == str(torch.export.export(model, (batch(),), strict=strict).graph)
    assert p.macs("") == p.macs() == run(during.module(), batch()).macs() == 2 * SQUARE


def test_cond_counts_the_branch_taken_and_keeps_the_gradients_of_its_closures():
    def body(m, x):
        return torch.cond(x.abs().sum() > 0, lambda x: m.a(x), lambda x: m.a(m.a(x)), (x,))

    model = Custom(body, a=square())
    p = same_with_and_without(
        model, lambda: torch.autograd.grad(model(batch()).sum(), model.a.weight)
    )
    assert p.macs("", phase="forward") == SQUARE


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_code_scripted_meanwhile_calls_torchs_operators_and_can_be_saved():
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.LayerNorm(8), nn.Dropout(), nn.Softmax(1))
    with patchprof.profile():
        scripted = torch.jit.script(model.eval())
    assert "PythonOp" not in str(scripted.inlined_graph)
    torch.jit.save(scripted, io.BytesIO())
    assert torch.equal(scripted(batch()), model(batch()))


@pytest.mark.filterwarnings("ignore")
def test_a_module_that_kept_a_wrapper_can_be_converted_afterwards():
    with patchprof.profile():
        model = nn.TransformerEncoderLayer(8, 2, 16, 0.0, activation="gelu")
    for converted in (
        torch.compile(model, backend="eager", fullgraph=True),
        torch.export.export(model, (batch(),), strict=True).module(),
        getattr(torch.jit, "script", copy.copy)(model),
    ):
        assert torch.equal(converted(batch()), model(batch()))


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_kernels_that_optimised_torchscript_hides_are_flagged():
    model = torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(3, 4, 3).eval()))
    assert "may be short" in str(run(model, torch.ones(1, 3, 8, 8)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_operator_made_of_parts_with_no_macs_stays_whole(device):
    with torch.device(device):
        x = torch.ones(3, 4, requires_grad=True)
        assert run(torch.linalg.vecdot, x, x).macs() == run(torch.tensordot, x, x).macs() == 12
