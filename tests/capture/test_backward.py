import subprocess
import sys

import pytest
import torch
from helpers import SQUARE, Custom, batch, square
from torch import nn
from torch.utils.checkpoint import checkpoint

import patchprof


def macs(p, phase, *names):
    return [p.macs(name, phase=phase) / SQUARE for name in names]


def step(model, times=1):
    with patchprof.profile(model, strict=True) as p:
        for _ in range(times):
            model(batch()).sum().backward()
    return p


def test_only_the_gradients_that_are_computed_cost_anything():
    model = nn.Sequential(
        square().requires_grad_(False),
        square(),
        square().requires_grad_(False),
        nn.ReLU(inplace=True),
        square(),
    )
    assert macs(step(model), "backward", *"0124") == [0, 1, 1, 2]


def test_gradient_accumulation_adds_in_the_module_that_holds_the_parameter():
    p = step(nn.Sequential(square()), times=3)
    assert macs(p, "backward", "0") == [3]
    assert p.flops("0", phase="backward", op="add") == 2 * (64 + 8)


def test_forwards_that_wait_for_their_backward_keep_their_owners():
    model = nn.Sequential(square(), square())
    with patchprof.profile(model) as p:
        losses = [model(batch()).sum() for _ in range(50)]
        for loss in losses:
            loss.backward(retain_graph=True)
        torch.autograd.grad(losses[0], model[1].weight)
    assert macs(p, "backward", "0", "1") == [50, 101]


def test_a_side_output_and_the_loss():
    def body(m, x):
        m.penalty = (x @ m.w).sum()
        return x

    model = nn.Sequential(Custom(body), square())
    with patchprof.profile(model) as p:
        ((model(batch()) @ torch.eye(8)).sum() + model[0].penalty).backward()
    assert macs(p, "backward", "0", "1", "(outside)") == [1, 1, 1]


def test_double_backward():
    model, x = nn.Sequential(square(), square()), batch(requires_grad=True)
    with patchprof.profile(model) as p:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    # One product each for the slope. Its own gradient needs both operands' in layer 0 only.
    assert macs(p, "backward", "0", "1") == [1 + 2, 1 + 1]
    assert macs(p, "recompute", None) == [0]


def test_a_gradient_taken_inside_forward_is_backward_work():
    model = Custom(lambda m, x: torch.autograd.grad(m.inner(x).sum(), x)[0] @ m.w, inner=square())
    with patchprof.profile(model) as p:
        model(batch(requires_grad=True))
    assert macs(p, "forward", "", "inner") + macs(p, "backward", "", "inner") == [2, 1, 1, 1]


def test_a_custom_function():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad @ w.T, x.T @ grad

    p = step(nn.Sequential(square(), Custom(lambda m, x: Product.apply(x, m.w))))
    assert macs(p, "forward", "1") + macs(p, "backward", "0", "1") == [1, 1, 2]


@pytest.mark.parametrize(("reentrant", "last_layer"), [(True, 1), (False, 0)])
def test_checkpointing(reentrant, last_layer):
    def body(self, x):
        return checkpoint(lambda x: self.b(self.a(x @ self.w)), x, use_reentrant=reentrant)

    p = step(nn.Sequential(square(), Custom(body, a=square(), b=square())))
    assert macs(p, "forward", "1") + macs(p, "backward", "1", "1.a") == [3, 6, 2]
    # The newer kind stops once it has all that was saved, which is before the last product.
    assert macs(p, "recompute", "1", "1.a", "1.b") == [2 + last_layer, 1, last_layer]
    assert p["1.a"].calls == 1


def test_a_recomputation_that_is_cut_short_counts_the_kernels_that_ran():
    q = torch.randn(1, 2, 5, 8, requires_grad=True)
    with patchprof.profile() as p:
        # This saves its output, so the cut comes just after its kernel.
        checkpoint(
            lambda q: nn.functional.scaled_dot_product_attention(q, q, q), q, use_reentrant=False
        ).sum().backward()
    assert p.macs(phase="recompute") == p.macs(phase="forward") == 2 * 2 * 5 * 5 * 8


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(
    ("optimizer", "options", "steps_a_parameter"),
    [
        (torch.optim.AdamW, {}, 8),
        (torch.optim.Adam, {}, 7),
        (torch.optim.SGD, {"momentum": 0.9}, 3),
        (torch.optim.Adagrad, {}, 4),
    ],
)
def test_optimizers(kind, optimizer, options, steps_a_parameter):
    model = square()
    update = optimizer(model.parameters(), **options, **kind).step
    model(batch()).sum().backward()
    update()
    with patchprof.profile(model, strict=True) as p:
        update()
    counters = 0 if optimizer is torch.optim.SGD else 2
    # This one scales the gradient in a pass of its own.
    steps_a_parameter += optimizer is torch.optim.Adagrad and kind == {"foreach": True}
    assert p.flops(phase="optimizer") == p.flops() == 72 * steps_a_parameter + counters


def test_an_optimizer_gets_any_other_callable_as_it_is():
    class Peeking(torch.optim.SGD):
        def step(self, model):
            return model

    model = square()
    with patchprof.profile(model):
        assert Peeking(model.parameters()).step(model) is model


def test_a_closure_is_not_the_optimizers_work():
    model = square()

    def closure():
        (model(batch()) @ torch.eye(8)).sum().backward()

    with patchprof.profile(model) as p:
        torch.optim.SGD(model.parameters()).step(closure=closure)
    assert macs(p, "forward", None) + macs(p, "backward", None) == [2, 2]
    assert p.flops(phase="optimizer") == 72


def test_many_forwards_whose_results_hide_their_tensors_keep_their_owners():
    def body(self, x):
        self.kept = self.side(x)
        return torch.distributions.Categorical(logits=x @ self.w)

    model = Custom(body, side=square())
    with patchprof.profile(model) as p:
        entropies = [model(batch()).entropy().sum() for _ in range(20)]
        sides = [(model(batch()), model.kept.sum())[1] for _ in range(20)]
        sum(entropies + sides).backward()
    assert macs(p, "backward", "", "side") == [40, 20]


@pytest.mark.parametrize("memory", [False, True])
def test_autograd_still_notices_weights_that_a_foreach_optimizer_changed(memory):
    model = square()
    with patchprof.profile(model, memory=memory):
        loss = model(batch(requires_grad=True)).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD(model.parameters(), foreach=True).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_double_backward_through_accumulated_gradients():
    model, x = nn.Sequential(square(), square()), batch(requires_grad=True)
    with patchprof.profile(model) as p:
        model(x).sum().backward(create_graph=True, inputs=[x])
        slope, x.grad = x.grad, None
        slope.square().sum().backward()
    assert macs(p, "backward", "0", "1", "(outside)") == [1 + 2, 1 + 1, 0]


def test_an_optimizer_that_runs_from_backward_hooks():
    model = nn.Sequential(square(), square())
    for weight in model.parameters():
        update = torch.optim.SGD([weight]).step
        weight.register_post_accumulate_grad_hook(lambda weight, update=update: update())
    p = step(model)
    assert (p.flops(phase="optimizer"), macs(p, "backward", None)) == (2 * 72, [3])


@pytest.mark.parametrize("reentrant", [False, True])
def test_scopes_in_a_checkpoint(reentrant):
    def body(self, x):
        def part(x):
            with patchprof.scope("mix"):
                return (x @ self.w).tanh()

        return checkpoint(part, x, use_reentrant=reentrant)

    model = nn.Sequential(square(), Custom(body))
    with patchprof.profile(model) as p, patchprof.scope("step"):
        model(batch()).sum().backward()
    assert [macs(p, phase, "1.mix") for phase in ("forward", "recompute", "backward")] == [
        [1],
        [1],
        [2],
    ]
    assert (p["1.mix"].calls, p.macs(within="step")) == (1, p.macs())


def test_backward_work_that_outlives_the_notes_is_still_counted_and_flagged(monkeypatch):
    monkeypatch.setattr("patchprof.capture.graph_owners.MOST_NOTES", 8)
    model = nn.Sequential(square(), square())
    with patchprof.profile(model) as p:
        sum(model(batch()).sum() for _ in range(10)).backward()
    assert macs(p, "backward", None) == [30] > macs(p, "backward", "")
    assert "in no module's row" in p.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("work", ["state[0].sum().backward()", "pass"])
def test_a_long_recurrence_is_freed(work):
    """On a small stack, 3,000 steps overflow as surely as 30,000 do on the usual one."""
    code = f"""if True:
        import threading, torch, patchprof
        def run():
            cell, x, state = torch.nn.LSTMCell(2, 2), torch.randn(1, 2), None
            with patchprof.profile(cell, memory={work == "pass"}):
                for _ in range(3000):
                    state = cell(x, state)
                {work}
            del state
            print("freed")
        threading.stack_size(2**19)
        threading.Thread(target=run).start()"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr
