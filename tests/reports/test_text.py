import io
import re
import sys

import pytest
import samples
import torch
from helpers import run
from samples import Transformer, step
from torch import nn


def tree_of(report):
    lines = report.partition("\nmodule ")[2].partition("\n\n")[0].splitlines()[2:]
    return [re.split(r"(?<=\S)  ", line)[0].strip() for line in lines]


def assert_one_screen(report):
    assert len(report.splitlines()) <= 45
    assert max(map(len, report.splitlines())) <= 120


def test_48_blocks_fit_one_screen():
    report = str(step(Transformer(48), memory=True))
    assert_one_screen(report)
    assert "blocks.0-47 x48" in tree_of(report)
    for part in ("forward", "backward", "optimizer", 'convention: "all"', "Uncounted: nothing"):
        assert part in report


def test_a_block_that_differs_is_never_folded_away():
    report = str(step(Transformer(48, odd=23)))
    assert_one_screen(report)
    assert "blocks.23" in tree_of(report)
    assert "x47" in report


def test_a_block_of_the_same_shape_that_costs_more_is_shown():
    model = Transformer(48)
    model.blocks[23].mlp[1].register_forward_hook(lambda module, args, y: y * 2)
    assert "blocks.23" in tree_of(str(step(model)))


def test_a_model_with_nothing_to_fold_still_fits_and_says_what_is_hidden():
    model = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(1, 200)))
    report = str(run(model, torch.ones(1)))
    assert_one_screen(report)
    assert "198" in tree_of(report)
    assert re.search(r"\d+ more", report)


def test_options():
    p = samples.saved()
    assert tree_of(p.report(depth=1)) == ["(model)", "embed", "head", "blocks", "(outside)"]
    assert tree_of(p.report(depth=1, sort="flops"))[1:4] == ["blocks", "head", "embed"]
    assert {"blocks.0", "blocks.1"} <= set(tree_of(p.report(depth=2, fold=False)))
    assert "qkv" in p.report(match="*.qkv") and "mlp" not in p.report(match="*.qkv")
    assert re.search(r"\nmodule +own FLOPs\n", p.report(columns=["own_flops"]))
    assert "backward" not in p.report(phase="forward")


@pytest.mark.parametrize(
    "option, offered",
    [
        ({"sort": "flop"}, "'flops'"),
        ({"columns": ["parms"]}, "'params'"),
        ({"by": "operators"}, "'operator'"),
        ({"match": "blokcs"}, "'blocks'"),
        ({"depth": -1}, "from 0 up"),
    ],
)
def test_a_bad_option(option, offered):
    with pytest.raises(ValueError, match=offered):
        samples.saved().report(**option)


def test_colour_only_on_a_terminal(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (False, True):
        monkeypatch.setattr(sys, "stdout", stream := io.StringIO())
        stream.isatty = lambda answer=is_terminal: answer
        samples.saved().show()
        assert ("\x1b[" in stream.getvalue()) == is_terminal


def test_names_cannot_steer_a_terminal_or_break_an_ascii_one(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    print(samples.hostile(), flush=True)
    text = console.buffer.getvalue().decode()
    assert r"\x1b[2Jtwo\nlines" in text and r"\u6a21" in text
    assert text.replace("\n", "").isprintable()
