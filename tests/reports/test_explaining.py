"""The peak and the advice in reports and budgets."""

import re
from dataclasses import replace
from functools import cache

import mistakes
import pytest
import samples
import torch
from torch import nn

import patchprof
from patchprof.cli.main import main
from patchprof.cli.status import BAD_INPUT, OVER_BUDGET
from patchprof.reports.text import HEIGHT
from patchprof.results import units


@cache
def faulty():
    options = dict(by_hand=True, vocabulary=50257, chunks=1, reads=torch.Tensor.item)
    return mistakes.sized(optimizer="adamw", batch=24, **options)


def flowing(report):
    return " ".join(report.split())


def test_the_text_splits_the_peak_by_what_is_alive_then():
    p = patchprof.size(nn.Linear(512, 512, bias=False), inputs="512x512", train=True)
    assert (
        "Memory: the peak is 7 MiB, in the optimizer's step, at _foreach_sqrt. Live at the peak:"
        " optimizer state 2 MiB, weights 1 MiB, inputs 1 MiB, gradients 1 MiB, optimizer"
        " temporaries 1 MiB, temporaries and outputs 1 MiB. Peak by phase: forward 5 MiB, backward"
        " 6 MiB, optimizer 7 MiB. Largest live tensor: 512x512 float32, 1 MiB, of (model)."
    ) in flowing(p.report())


def test_the_text_gives_the_first_three_changes_on_one_screen():
    report, advice = faulty().report(device="H100"), faulty().advice("H100")
    assert re.findall(r"^\d\. (\w+) \(saves about", report, re.M) == [a.code for a in advice[:3]]
    assert f"(then {', '.join(one.code for one in advice[3:])})" in report
    assert len(report.splitlines()) <= HEIGHT
    assert "What to change" not in faulty().report()


def test_a_peak_that_was_replaced_is_not_explained_by_the_old_one():
    other = replace(faulty(), peak_bytes=2**30)
    assert "Live at the peak" not in other.report(device="H100")
    assert 'id="timeline"' not in other.html(device="H100")


def test_what_the_allocator_held_beside_the_block_is_said():
    at_peak = faulty().at_peak._replace(untouched_bytes=3 * 2**30)
    report = replace(faulty(), at_peak=at_peak, allocator_peak_bytes=2**40).report()
    assert "is 1 TiB, and it held 3 GiB that the block never touched" in flowing(report)


def test_the_page_has_the_advice_the_split_and_a_chart_that_reaches_the_peak(visit):
    p = faulty()
    page = visit(p.html(device="H100"))
    assert page.locator("#advice b").all_inner_texts() == [one.code for one in p.advice("H100")]
    sizes = page.locator("#memory tbody td[title]").evaluate_all("all => all.map(td => +td.title)")
    assert sum(sizes) == p.peak_bytes
    assert units.size(p.at_peak.by_phase["optimizer"]) in page.inner_text("#phases")
    chart, top, weights = (
        page.locator(f"#timeline {part}").bounding_box()
        for part in ("svg", "polygon >> nth=-1", "polygon >> nth=0")
    )
    assert top["y"] == pytest.approx(chart["y"], abs=1)
    share = p.memory().trainable / p.peak_bytes
    assert weights["height"] == pytest.approx(share * chart["height"], abs=0.5)
    page.click("#memory [value=optimizer]")
    assert page.input_value("#metric") == "optimizer"


def test_names_stay_text_in_the_peak_and_the_advice(visit):
    name = samples.HOSTILE[0]
    model = nn.ModuleDict({name: nn.Linear(256, 256)})
    with patchprof.profile(model, memory=True) as p:
        model[name](torch.ones(512, 256))
    page = visit(p.html(device=patchprof.Peaks(1e6, 1e9, rates={"fp32": 1e6, "tf32": 1e7})))
    assert name in page.inner_text("#advice") and name in page.inner_text("#tensors")
    assert page.evaluate("window.hacked") is None


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--hardware H100 --fail-on host_sync,padding", OVER_BUDGET, "over budget: host_sync"),
        ("--hardware H100 --fail-on any", OVER_BUDGET, "over budget: unfused_attention"),
        ("--hardware H100 --fail-on padding", 0, ""),
        ("--fail-on padding", BAD_INPUT, "needs --hardware"),
    ],
)
def test_a_budget_fails_on_a_code(flags, status, said, tmp_path, capsys):
    faulty().save(path := tmp_path / "p.json")
    assert main(["show", str(path), *flags.split()]) == status
    assert said in capsys.readouterr().err


def test_a_code_that_needs_memory_does_not_pass_unchecked(tmp_path, capsys):
    mistakes.run(memory=False).save(path := tmp_path / "p.json")
    assert main(["show", str(path), "--hardware", "H100", "--fail-on", "padding"]) == OVER_BUDGET
    assert "padding cannot be checked" in capsys.readouterr().err
