import io
import re
import sys
from collections import OrderedDict
from dataclasses import replace

import pytest
import samples
import torch
from helpers import Custom, batch, run, square
from samples import Transformer, step
from synthetic import attending, benchmarked, linear, profile_of, row, scoped, summarized
from torch import nn

import patchprof
from patchprof.results.records import Operator, Work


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
    for part in (
        "forward",
        "backward",
        "optimizer",
        "FLOPs count all operators",
        "Uncounted: nothing",
    ):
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
    assert tree_of(p.report(depth=1)) == [
        "(model)",
        "embed",
        "head",
        "blocks",
        "(outside any module)",
    ]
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


def line_of(report, name):
    return next(line for line in report.splitlines() if line.split()[:1] == [name])


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def test_idle_layers_give_way_to_the_costliest_branch():
    def idle():
        return {f"idle_{letter}": nn.Identity() for letter in "abcdefghijklmnopqrstuvwxyz"}

    model = named(**idle(), cheap=nn.Linear(8, 8), branch=named(**idle(), deep=nn.Linear(8, 99)))
    report = str(run(model.to("meta"), torch.ones(8, device="meta")))
    assert tree_of(report) == ["(model)", "cheap", "branch", "deep", *["... 26 more"] * 2]


def test_a_costly_leaf_is_shown_before_a_cheap_branch_is_opened():
    cheap = named(**{f"part_{chr(97 + n)}": nn.Linear(8, 8) for n in range(26)})
    costly = named(head=named(**{key: nn.Linear(8, 8) for key in "abcde"}, last=nn.Linear(8, 900)))
    report = str(run(named(cheap=cheap, costly=costly).to("meta"), torch.ones(8, device="meta")))
    assert_one_screen(report)
    assert "last" in tree_of(report)


def test_a_long_type_keeps_its_start():
    model = type("ConditionalDetr" + "Very" * 20 + "ForObjectDetection", (nn.Linear,), {})(4, 4)
    assert "ConditionalDetr" in line_of(str(run(model, torch.ones(4))), "(model)")


def test_only_a_module_that_did_not_run_has_no_calls():
    model = Custom(lambda m, x: m.used[0](x), used=nn.ModuleList([square()]), unused=square())
    report = run(model, batch()).report(columns=["calls"])
    assert line_of(report, "used").split() == ["used"]
    assert line_of(report, "unused").split() == ["unused", "0"]


def test_time_outside_the_model_has_a_row():
    p = profile_of(row("", 3.0), row("(outside)", 1.0, type="", role="outside"))
    assert line_of(str(p), "(outside").endswith("25.0%")


def test_a_summary_shows_shapes():
    assert re.search(r"3x8 +3x4", line_of(str(summarized()), "layer"))


@pytest.mark.parametrize(
    "options, way",
    [
        ({"columns": ["saved_bytes"]}, "memory=True"),
        ({"sort": "saved_bytes"}, "memory=True"),
        ({"columns": ["output_shapes"]}, "summary"),
        ({"columns": ["seconds"], "by": "operator"}, "benchmark"),
        ({"columns": ["bound"]}, "device="),
    ],
)
def test_a_column_that_was_not_tracked_says_how_to_get_it(options, way):
    with pytest.raises(ValueError, match=way):
        run(square(), batch()).report(**options)


def test_a_scopes_line_is_all_that_ran_within_it():
    report = scoped().report(columns=["macs", "seconds"])
    assert line_of(report, "prefill").split() == ["prefill", "300", "3.5", "s"]
    assert "overlaps" in report
    assert "prefill,0\n" in scoped().table("csv", columns=["macs"])  # there the rows add up


def test_a_benchmark_says_where_time_is_lost():
    p, peaks = benchmarked()
    report = p.report(device=peaks)
    assert_one_screen(report)
    assert re.search(r"666.7 MFLOP/s +33.33 MB/s", line_of(report, "layer"))
    assert re.search(r"5 ms +52.6% +200 KFLOP/s +200 MB/s", line_of(report, "relu"))
    lost = report.partition("furthest from its roofline time")[2]
    assert re.search(r"act +6 ms +1 ms +5 ms +52.6%\nlayer +3 ms +2 ms +1 ms", lost)
    assert "roofline" not in p.report(device="H100")  # the times are a CPU's


def test_compiled_code_is_held_against_the_roofline_of_all_that_it_holds():
    p, peaks = benchmarked()
    p = replace(p, modules=(p[""], *(child._replace(seconds={}) for child in p.modules[1:])))
    assert re.search(r"\(model\) +9.5 ms +3 ms +6.5 ms", p.report(device=peaks))
    assert line_of(p.report(columns=["seconds"]), "layer").split() == ["layer"]
    assert line_of(p.report(by="type", columns=["seconds"]), "ReLU").split() == ["ReLU"]


def test_uncounted_work_shows_its_place_and_the_rule_to_paste_on_one_line():
    advice = "patchprof.rule('scan')(lambda out, " + "argument, " * 20 + ": 0)"
    scan = Work("forward", "scan", 2, 0, 0, 0, 2, "float32")
    operators = {"scan": Operator("unknown", False, "it has no rule", advice)}
    report = str(profile_of(row("", 1.0), row("mixer", 1.0, scan), operators=operators))
    assert "scan x2: it has no rule (in mixer)" in report and advice in report
    assert ".rst" not in report


def test_long_names_keep_their_indent():
    names = [f"a_module_with_a_name_that_is_far_too_long_for_its_column_{c}" for c in "abcdefgh"]
    rows = [row("", 1.0, linear(8))]
    for depth in range(1, 9):
        rows.append(row(".".join(names[:depth]), 1.0, linear(8))._replace(depth=depth))
    lines = profile_of(*rows).report(depth=9).partition("(model)")[2].splitlines()[1:9]
    assert [len(line) - len(line.lstrip()) for line in lines] == list(range(2, 18, 2))
    assert [line.split()[0][-1] for line in lines] == list("abcdefgh")


@pytest.mark.parametrize("masked, bound", [(0, "compute"), (500, "memory")])
def test_every_grouping_gives_the_estimates_verdict(masked, bound):
    p, peaks = attending(masked), patchprof.Peaks(1, 1)
    assert {line["bound"] for line in p.roofline(peaks)} == {bound}
    for by in ("module", "type", "operator"):
        assert p.table("csv", by=by, device=peaks, columns=["bound"]).endswith(f",{bound}\n")
    assert f"{bound}-bound" in p.report(device=peaks)
