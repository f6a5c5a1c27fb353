import copy
import operator
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import NAMESPACES, SQUARE, Custom, batch, leftovers, run, square
from torch.overrides import TorchFunctionMode

import patchprof
from patchprof import compat


def members():
    return [dict(vars(space)) for space in NAMESPACES]


def test_importing_patches_nothing():
    code = "import torch; before = torch.mm; from patchprof import *; assert torch.mm is before"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("enable", "disable", "read"),
    [
        (patchprof.enable_functional_hooks, patchprof.disable_functional_hooks, lambda: F.linear),
        (patchprof.enable_tensor_hooks, patchprof.disable_tensor_hooks, lambda: torch.Tensor.mm),
    ],
)
def test_hooks_nest_and_the_last_disable_restores_the_same_objects(enable, disable, read):
    before, original = members(), read()
    enable()
    enable()
    disable()
    assert read() is not original
    disable()
    disable()  # one too many does nothing
    for old, new in zip(before, members(), strict=True):
        assert old.keys() == new.keys()
        assert all(new[name] is value for name, value in old.items())


def test_a_wrapper_passes_for_its_original_and_is_inert_afterwards():
    original = torch.matmul
    with patchprof.profile():
        wrapper = torch.matmul
    assert wrapper is not original
    assert {original: 1}[wrapper] == 1
    assert pickle.loads(pickle.dumps(wrapper)) is copy.deepcopy(wrapper) is original
    assert (wrapper.__name__, wrapper.__doc__) == (original.__name__, original.__doc__)
    assert torch.equal(wrapper(batch(), torch.eye(8)), batch())


def test_a_tensor_does_not_become_a_sequence():
    run(square(), batch())
    assert torch.tensor([torch.tensor([1.0]), torch.tensor([2.0])]).shape == (2,)


def test_a_function_imported_by_name_is_counted():
    from torch.nn.functional import linear

    assert run(Custom(lambda m, x: linear(x, m.w)), batch()).macs() == SQUARE


@pytest.mark.parametrize("when", ["before", "during"])
def test_another_librarys_patch_survives_and_counts_once(when, monkeypatch):
    model, calls = square(), []

    def patch():
        previous = F.linear
        F.linear = lambda *args: (calls.append(1), previous(*args))[1]

    monkeypatch.setattr(F, "linear", F.linear)
    if when == "before":
        patch()
    with patchprof.profile(model) as p:
        if when == "during":
            patch()
        model(batch())
    model(batch())
    monkeypatch.undo()
    assert (p.macs(), len(calls), leftovers()) == (SQUARE, 2, [])


def test_a_subclass_sees_the_functions_that_the_program_names():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    x, w = batch().as_subclass(Watching), torch.eye(8)
    with patchprof.profile() as p:
        F.linear(torch.cat([torch.matmul(x, w)]).mm(w), w)
        named = [torch.matmul, torch.cat, torch.Tensor.mm, F.linear]
    assert all(got is func for got, func in zip(seen, named, strict=True))
    assert p.macs() == 3 * SQUARE


def test_a_function_mode_sees_the_same_calls():
    class Log(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, types))
            return func(*args, **(kwargs or {}))

    model, x, seen = Custom(lambda m, x: torch.relu(m.inner(x) @ m.w)[0]), batch(), []
    model.inner = square()
    with Log():
        model(x)
        expected, seen = seen, []
        p = run(model, x)
    assert (seen, p.macs()) == (expected, 2 * SQUARE)


def test_an_operator_that_declines_lets_the_other_side_answer():
    class Other:
        def __radd__(self, tensor):
            return "mine"

    with patchprof.profile() as p:
        assert torch.ones(2) + Other() == "mine"
    assert p.flops() == 0


def test_errors_and_warnings_are_torchs_own():
    def complaints():
        with warnings.catch_warnings(record=True) as caught, pytest.raises(RuntimeError) as error:
            warnings.simplefilter("always")
            torch.ones(1).std()
            torch.mm(batch(), batch())
        return [(w.category, str(w.message)) for w in caught], str(error.value)

    expected = complaints()
    with patchprof.profile() as p:
        assert complaints() == expected
    assert expected[0] and p.macs() == 0


def test_a_missing_private_name_is_reported_with_the_torch_release():
    with pytest.raises(
        ImportError, match=r"torch 2\..* lacks torch\._C\._gone.* supports torch 2\.6"
    ):
        compat.require("torch:_C._gone")


def test_a_builtin_that_was_fetched_earlier_can_be_pickled():
    held = [len, F.linear, F.gelu, F.avg_pool2d, torch.relu, torch.linalg.det, torch.Tensor.add]
    with patchprof.profile():
        data = pickle.dumps(held)
    assert all(map(operator.is_, pickle.loads(data), held))


def test_a_layer_that_is_given_an_earlier_gelu_keeps_its_fast_path():
    gelu = F.gelu
    with patchprof.profile():
        assert torch.nn.TransformerEncoderLayer(8, 2, activation=gelu).activation_relu_or_gelu == 2


def test_a_subclass_can_be_constructed():
    class Plain(torch.Tensor):
        pass

    with patchprof.profile():
        made = [Plain([1.0, 2.0]), Plain(torch.ones(2)), Plain(2)]
    assert {type(x) for x in (*made, Plain([3.0]))} == {Plain}
