"""Questions that a reader asks of the page, in a real Chromium, checked against the profile."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import samples
import torch
from helpers import run
from synthetic import attending, benchmarked, linear, profile_of, row, scoped, summarized
from torch import nn

import patchprof
from patchprof.cli.main import main
from patchprof.results import units

TITLES = "cells => cells.map(cell => cell.title)"


def lines(page, table="modules"):
    """What can be seen of each line: its name, and its exact figures."""
    found = page.locator(f"#{table} tbody tr").evaluate_all(
        """lines => lines.map(line => [line.cells[0].title, Object.fromEntries(
            [...line.querySelectorAll("[data-key]")].filter(cell => cell.offsetWidth)
                .map(cell => [cell.dataset.key, cell.title && Number(cell.title)]))])"""
    )
    return dict(found)


def box(page, name):
    return page.locator(f'#icicle button[title^="{name} ("]')


def share(page, name):
    return box(page, name).bounding_box()["width"] / page.locator("#icicle").bounding_box()["width"]


def dots(page):
    return page.locator("#roofline circle title").all_text_contents()


def test_the_chart_follows_the_measure_and_the_phase(visit):
    p = samples.saved()
    page = visit(p.html())
    assert share(page, "head") == pytest.approx(p.flops("head") / p.flops(), abs=0.005)
    box(page, "head").hover()
    page.select_option("#phase", "backward")
    assert f": {units.count(p.flops('head', phase='backward'))}," in page.inner_text("#readout")
    page.select_option("#metric", "seconds")
    expected = p.seconds("blocks", phase="backward") / p.seconds(phase="backward")
    assert share(page, "blocks") == pytest.approx(expected, abs=0.005)
    assert units.duration(p.seconds("head", phase="backward")) in page.inner_text("#readout")


def test_the_phase_applies_to_the_whole_page(visit):
    p = samples.saved()
    page = visit(p.html())
    page.select_option("#phase", "backward")
    assert page.inner_text(".totals:visible dd") == units.count(p.flops(phase="backward"))
    assert lines(page)["Transformer"]["flops"] == p.flops("", phase="backward")
    operators = lines(page, "operators")
    assert "linear" not in operators and operators["mm"]["flops"] == p.flops(op="mm")
    headings = page.locator("h2").all_inner_texts()
    assert sum("backward" in heading for heading in headings) == 4


def test_after_back_the_controls_agree_with_the_figures(visit):
    p = samples.saved()
    page = visit(p.html())
    page.select_option("#phase", "backward")
    page.fill("#search", "head")
    visit("<!doctype html><title>Elsewhere</title>").go_back()
    phase = {"all": None}.get(page.input_value("#phase"), "backward")
    assert lines(page)["head"]["flops"] == p.flops("head", phase=phase)
    assert (len(lines(page)) == 1) == bool(page.input_value("#search"))


def test_zooming_has_ways_out(visit):
    page = visit(samples.saved().html())
    assert page.is_disabled("#zoom-out")
    box(page, "blocks.2").click()
    assert share(page, "blocks.2") > 0.99 and not box(page, "head").count()
    page.click("h1")  # the chart no longer has the focus
    page.keyboard.press("Escape")
    assert share(page, "blocks") > 0.99
    page.click("#zoom-out")
    assert share(page, "Transformer") > 0.99
    page.click("#trail button")
    assert page.is_disabled("#zoom-out")


def test_it_works_by_keyboard(visit):
    page = visit(samples.saved().html())
    page.focus("#facts summary")
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    name = page.inner_text("#readout").partition(" (")[0]
    assert name in ("embed", "head")
    page.keyboard.press("Enter")
    assert share(page, name) > 0.99
    before = lines(page)
    page.locator("#modules button[aria-expanded=false]").first.focus()
    page.keyboard.press("Enter")
    assert len(lines(page)) == len(before) + 3


def test_repeated_blocks_fold_everywhere(visit):
    p = samples.saved()
    page = visit(p.html())
    name, flops = "blocks.0-1,3 ×3", sum(p.flops(f"blocks.{n}") for n in (0, 1, 3))
    assert lines(page)[name]["flops"] == flops
    assert share(page, name) == pytest.approx(flops / p.flops(), abs=0.005)
    assert any("blocks.0-1,3.qkv ×3" in dot for dot in dots(page))
    page.uncheck("#fold")
    assert lines(page)["blocks.1"]["flops"] == p.flops("blocks.1") and box(page, "blocks.1").count()


def test_totals_by_type_and_the_legend(visit):
    p = samples.saved()
    page = visit(p.html())
    linear = sum(p.flops(row.name) for row in p if row.type == "Linear")
    assert f"Linear {100 * linear / p.flops():.1f}%" in page.inner_text("#legend")
    page.click("#views [value=types]")
    found = lines(page)
    assert found["Linear"]["flops"] == linear and next(iter(found)) == "Linear"
    assert sum(line["flops"] for line in found.values()) == p.flops()
    assert found["(optimizer)"]["flops"] == p.flops(phase="optimizer")
    assert "(outside) is what ran in no module" in page.inner_text("main")


def test_the_leaves_rank_single_layers_though_blocks_are_folded(visit):
    p = samples.saved()
    page = visit(p.html())
    assert page.is_checked("#fold")
    page.select_option("#metric", "seconds")
    page.click("#views [value=leaves]")
    found = lines(page)
    leaves = [row.name for row in p if row.type and len(list(p.walk(row.name))) == 1]
    assert [name for name in found if name in leaves] == sorted(leaves, key=p.seconds)[::-1]
    assert sum(line["seconds"] for line in found.values()) == pytest.approx(p.seconds(), rel=1e-4)
    assert "blocks.0 (self)" in found


def test_memory_agrees_with_the_header_by_use_and_by_module(visit):
    p = samples.saved()
    page, memory = visit(p.html()), p.memory()
    uses = {"weights": memory.trainable, "gradients": memory.gradients, "saved": memory.saved}
    for use, size in uses.items():
        assert units.size(size) in page.inner_text(f"#memory tr:has([value={use}])")
    page.click("#memory [value=gradients]")
    assert lines(page)["blocks"]["gradients"] == p.memory("blocks").gradients
    page.select_option("#metric", "memory")
    held = lines(page)
    roots = [name for name in held if name in ("Transformer", "(outside)", "(optimizer)")]
    assert sum(held[name]["memory"] for name in roots) == sum(uses.values())
    assert units.size(p.peak_bytes) in page.inner_text("#memory-note")


def test_search_tells_names_from_types_and_takes_globs(visit):
    stages = ({f"conv{n}": nn.Conv2d(1, 1, 1) for n in (1, 2, 3)} for _ in range(4))
    model = nn.ModuleList(map(nn.ModuleDict, stages))
    with patchprof.profile(model) as p:
        [layer(torch.ones(1, 4, 4)) for stage in model for layer in stage.values()]
    page = visit(p.html())
    page.fill("#search", "conv2")
    assert list(lines(page)) == [f"{n}.conv2" for n in range(4)]
    assert "33.3% of FLOPs" in page.inner_text("#found")
    page.click("#other-matches")
    assert len(lines(page)) == 12
    page.fill("#search", "[01].conv*")
    assert len(lines(page)) == 6
    for nothing in ("+(", "[9-0]", "\\"):
        page.fill("#search", nothing)
        assert not lines(page)


def test_a_long_table_is_paged_and_sorting_or_searching_returns_to_its_top(visit):
    model = nn.Sequential(*(nn.Linear(n, n + 1, device="meta") for n in range(1, 700)))
    page = visit(run(model, torch.ones(1, device="meta")).html(device="H100"))
    assert len(lines(page)) == 100
    page.click("#more")
    assert len(lines(page)) == 200
    scroller = page.locator(".scroll").first
    for act in (lambda: page.click("#modules th [value=flops]"), lambda: page.fill("#search", "9")):
        scroller.evaluate("box => box.scrollTop = 2000")
        act()
        assert scroller.evaluate("box => box.scrollTop") == 0
    assert next(iter(lines(page))) == "698"
    assert sum(int(dot.split()[0]) for dot in dots(page)) == 699
    assert page.locator('#icicle [title*="small parts"]').count() == 1


def test_every_module_is_on_the_roofline_or_said_not_to_be(visit):
    p = samples.saved()
    page = visit(p.html(device="H100"))
    drawn = sum(int(dot.split()[0]) for dot in dots(page))
    left_out = sum(map(int, re.findall(r"(\d+) modules? with", page.inner_text("#plotted"))))
    working = sum(any(work.flops or work.bytes for work in row.work) for row in p)
    assert drawn + left_out == working + 1  # the optimizer has a row apart
    assert any("(self)" in dot for dot in dots(page))


def test_a_dot_is_reached_by_pointer_and_keyboard(visit):
    page = visit(samples.saved().html(device="H100"))
    last, is_phone = page.locator("#roofline circle").last, page.viewport_size["width"] == 400
    (last.tap if is_phone else last.click)(force=True)
    assert page.inner_text("#dot") == dots(page)[-1]
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#dot") == dots(page)[-2]


def test_times_are_drawn_only_under_the_roof_of_their_own_device(visit):
    on_cpu = samples.saved()
    on_gpu = replace(on_cpu, device="NVIDIA H100 80GB HBM3")
    for p, device, roofs, axis in (
        (on_cpu, None, 0, "measured on cpu"),
        (on_cpu, "H100", 1, "attainable"),
        (on_gpu, "A100", 1, "attainable"),
        (on_gpu, "H100", 1, "measured on NVIDIA H100"),
    ):
        page = visit(p.html(device=device))
        assert page.locator("#roofline polyline").count() == roofs
        assert axis in page.text_content("#roofline")
        assert ("so they are not drawn" in page.inner_text("main")) == (axis == "attainable")


def test_a_benchmark_shows_time_by_operator_and_where_it_is_lost(visit):
    p, peaks = benchmarked()
    page = visit(p.html(device=peaks))
    page.select_option("#metric", "seconds")
    operators = lines(page, "operators")
    assert list(operators) == ["relu", "linear"]
    assert operators["relu"]["seconds"] == p.seconds(op="relu")
    assert page.inner_text(".losses:visible tbody td") == "act"
    compiled = replace(p, modules=(p[""], *(child._replace(seconds={}) for child in p.modules[1:])))
    page = visit(compiled.html(device=peaks))
    page.select_option("#metric", "seconds")
    assert lines(page)["layer"]["seconds"] == ""
    assert "2 modules with no time of their own" in page.inner_text("#plotted")


def test_shapes_and_scopes(visit):
    assert "3x8" in visit(summarized().html()).inner_text("#modules")
    p = scoped()
    assert lines(visit(p.html()))["prefill"]["flops"] == p.flops(within="prefill") > 0


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_text_stands_out_from_its_background(visit, scheme):
    page = visit(samples.saved().html())
    page.emulate_media(color_scheme=scheme)

    def luminances(selector, part):
        colors = page.locator(selector).evaluate_all(f"l => l.map(e => getComputedStyle(e).{part})")
        for color in set(colors):
            channels = (float(c) / 255 for c in re.findall(r"[\d.]+", color)[:3])
            yield 0.05 + sum(w * c**2.2 for w, c in zip((0.21, 0.72, 0.07), channels, strict=True))

    assert (next(luminances("body", "backgroundColor")) > 0.5) == (scheme == "light")
    for text, ground in (("h1, .quiet", "body"), ("#icicle button",) * 2):
        for ink in list(luminances(text, "color")):
            for paper in luminances(ground, "backgroundColor"):
                assert max(ink, paper) / min(ink, paper) > 4.5


def test_names_stay_text(visit):
    p = samples.hostile()
    pages = p, patchprof.compare(samples.saved(), p), patchprof.table({samples.HOSTILE[0]: p})
    for html in (page.html() for page in pages):
        page = visit(html)
        assert page.evaluate("typeof hacked") == "undefined" and not page.locator("img").count()
        assert samples.HOSTILE[0] in page.locator("body").inner_text()


def test_a_profile_of_nothing_opens(visit):
    with patchprof.profile() as p:
        pass
    assert "nothing to plot" in visit(p.html()).text_content("#roofline")


def test_a_notebook_gets_the_page_in_a_frame(visit):
    frame = visit(samples.saved()._repr_html_()).frame_locator("iframe")
    assert frame.locator("#modules tbody td").first.inner_text().startswith("Transformer")


def test_a_notebooks_frame_takes_the_height_that_its_page_needs(visit):
    heights = []
    for result in (patchprof.table([samples.saved()]), samples.saved()):
        page = visit(result._repr_html_())
        needed = page.frame_locator("iframe").locator("body").evaluate("body => body.offsetHeight")
        fits = "needed => Math.abs(document.querySelector('iframe').offsetHeight - needed) < 40"
        page.wait_for_function(fits, arg=needed)
        heights.append(needed)
    assert heights[0] < 700 < 1000 < heights[1]


def stages(*depths):
    layers = (nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(n))) for n in depths)
    return run(nn.Sequential(*layers), torch.ones(8))


def test_the_comparison_names_its_sides_and_rolls_changes_up(visit, tmp_path):
    (tmp_path := tmp_path / "saved").mkdir()
    stages(1, 1, 3).save(old := tmp_path / "shallow.json")
    stages(2, 5, 1).save(new := tmp_path / "deep.json")
    page = visit(patchprof.compare(old, new).html())
    assert page.inner_text("h1") == "shallow → deep"
    changes = page.locator("#modules tbody tr:visible").evaluate_all(
        """lines => lines.map(line => [line.cells[0].title, +line.querySelector(".change").title,
            line.querySelector(".bar span").getBoundingClientRect().width])"""
    )
    expected = [("(model)", 3), ("1", 4), ("2", -2), ("0", 1)]
    assert [(name, flops / 128) for name, flops, _ in changes] == expected
    assert changes[1][2] == pytest.approx(2 * changes[2][2], rel=0.05)
    page.click("#modules [title='1'] button")
    assert page.locator("#modules tbody tr:visible").count() == 4 + 1
    assert page.get_attribute("#modules tr:has([title='1.1-4 x4']) .change", "title") == str(
        4 * 128
    )
    assert not page.locator(".warning").count()


def test_a_change_of_dtype_is_drawn_as_a_change_of_memory(visit):
    def profile_in(dtype):
        layers = (nn.Linear(8, 8, bias=False, dtype=dtype) for _ in range(32))
        return run(nn.Sequential(*layers), torch.ones(8, dtype=dtype))

    page = visit(patchprof.compare(profile_in(torch.float32), profile_in(torch.bfloat16)).html())
    changed = page.locator("#totals tr.chosen td:first-child").all_inner_texts()
    assert changed == ["weights", "memory traffic (est.)"]
    assert page.inner_text("h2") == "Change in memory by module"
    assert page.locator("#modules .name").evaluate_all(TITLES) == ["(model)", "0-31 x32"]
    assert page.locator("#modules .change").evaluate_all(TITLES) == [str(-2 * 64 * 32)] * 2
    assert page.locator("#modules .bar span.less").first.bounding_box()["width"] > 10


def column(page, title):
    return page.locator(f'#listing td[data-title="{title}"]').all_text_contents()


def test_the_table_of_models_has_one_unit_a_column_and_sorts(visit):
    macs = {"middle": 9 * 10**8, "small": 5 * 10**7, "large": 12 * 10**9}
    models = {name: profile_of(row("", 1.0, linear(count))) for name, count in macs.items()}
    page = visit(patchprof.table(models, extra={"score": [None, -2, -10]}).html())
    assert column(page, "MACs (G)") == ["0.900", "0.050", "12.000"]
    for title, order in (
        ("MACs (G)", "large middle small"),
        ("MACs (G)", "small middle large"),
        ("model", "large middle small"),
        ("score", "small large middle"),
        ("score", "large small middle"),
    ):
        page.click(f"#listing th :text-is('{title}')")
        assert column(page, "model") == order.split()


def test_a_sweep_is_drawn_and_its_chart_can_be_saved(visit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "net.py").write_text("import torch\ndef net(): return torch.nn.Linear(50, 10, False)")
    outputs = ["-o", str(html := folder / "sweep.html"), "-o", str(svg := folder / "sweep.svg")]
    assert main(["model", f"{folder}/net.py:net", "--input=1x50", "--batch=1,2,4", *outputs]) == 0
    page = visit(html.read_text())
    flops = page.locator("#sweep .panel").first
    assert flops.locator("title").all_text_contents() == [
        f"batch size {batch}: {batch} K" for batch in (1, 2, 4)
    ]
    heights = "(marks, name) => marks.map(mark => mark.getAttribute(name))"
    ticks = flops.locator("text.y")
    height_of = dict(zip(ticks.all_text_contents(), ticks.evaluate_all(heights, "y"), strict=True))
    assert flops.locator("circle").evaluate_all(heights, "cy") == [
        height_of[f"{batch} K"] for batch in (1, 2, 4)
    ]
    with page.expect_download() as download:
        page.click("text=Save as SVG")
    assert Path(download.value.path()).read_text() == svg.read_text()


def answer(page, key):
    return " ".join(page.inner_text(f"[data-answer={key}]:visible strong").split())


@pytest.mark.parametrize("room, verdict", [(2, "Fits"), (1.05, "Tight"), (0.9, "Does not fit")])
def test_the_header_says_first_whether_it_fits(visit, room, verdict):
    p = samples.saved()
    page = visit(p.html(device=patchprof.Peaks(1e9, 1e9, int(room * p.peak_bytes))))
    assert answer(page, "fits") == verdict
    assert page.locator("main dl:visible > div").first.get_attribute("data-answer") == "fits"


def test_the_likely_time_and_the_first_advice_are_on_the_first_screen(visit):
    model = nn.Linear(4096, 4096, device="meta")
    with patchprof.profile(model, memory=True) as p:
        model(torch.ones(4096, 4096, device="meta"))
    page = visit(p.html(device="H100"))
    assert answer(page, "time") == units.rough_duration(p.estimated_seconds("H100"))
    assert p.advice("H100")[0].text in page.inner_text("[data-answer=advice]")
    cards = page.locator(".answers").bounding_box()
    assert cards["y"] + cards["height"] < page.viewport_size["height"]
    assert "Estimate for H100" not in page.inner_text("main")
    page.click("#facts summary")
    assert "Estimate for H100" in page.inner_text("main")


@pytest.mark.parametrize("masked, bound", [(0, "compute"), (500, "memory")])
def test_the_header_the_dot_and_the_table_give_one_verdict(visit, masked, bound):
    page = visit(attending(masked).html(device=patchprof.Peaks(1, 1)))
    assert f"{bound}-bound" in page.inner_text("[data-answer=time]")
    assert page.get_attribute("#roofline circle", "class") == bound
    assert bound in page.inner_text("#modules tr:has([title=attention])")


@cache
def deep():
    """80 blocks. Of each one's 5,128 FLOPs, attention has 1,024, and the norm 8."""
    rows = [row("", 0.0), row("layers", 0.0, type="ModuleList")]
    parts = ("attn", "SelfAttention", 512), ("post_attention", "Norm", 4), ("mlp", "Linear", 2048)
    for n in range(80):
        rows.append(row(f"layers.{n}", 0.0, type="Block")._replace(depth=2))
        for name, type, macs in parts:
            part = row(f"layers.{n}.{name}", 0.0, linear(macs, 8), type=type)
            rows.append(part._replace(depth=3))
    return profile_of(*rows, timed=False).html(device="H100")


def test_the_unfolded_chart_keeps_parts_that_are_narrow_but_many(visit):
    page = visit(deep())
    page.uncheck("#fold")
    widths = page.locator('#icicle [title*="(SelfAttention)"]').evaluate_all(
        "boxes => boxes.map(box => box.getBoundingClientRect().width / box.parentNode.clientWidth)"
    )
    assert len(widths) == 80 and sum(widths) == pytest.approx(1024 / 5128, abs=0.005)


def test_folding_keeps_the_zoom_and_the_legend_follows_it(visit):
    p = samples.saved()
    page = visit(p.html())
    page.uncheck("#fold")
    box(page, "blocks.3.mlp").click()
    linears = (p.flops("blocks.3.mlp.0") + p.flops("blocks.3.mlp.2")) / p.flops("blocks.3.mlp")
    for name in ("blocks.0-1,3.mlp ×3", "blocks.3.mlp"):
        page.click("#fold")
        assert share(page, name) > 0.99
        assert page.locator("#legend li").all_inner_texts()[:2] == [
            f"Within {name}:",
            f"Linear {linears:.1%}",
        ]


def test_search_finds_folded_names_and_words_of_types(visit):
    page = visit(deep())
    for query in ("layers.0-79.mlp", "*0-79.mlp", "layers.0-79.mlp x80"):
        page.fill("#search", query)
        assert {name: line["flops"] for name, line in lines(page).items()} == {
            "layers.0-79.mlp ×80": 80 * 4096
        }
    page.fill("#search", "attention")
    assert list(lines(page))[:2] == ["layers.0.attn", "layers.0.post_attention"]
    assert page.inner_text("#found").startswith("160 modules by name or type: 82.56 K")
    page.click("#other-matches")
    assert list(lines(page)) == [f"layers.{n}.attn" for n in range(80)]


def test_every_module_behind_a_dot_can_be_listed(visit):
    page = visit(deep())
    page.uncheck("#fold")
    page.locator("#roofline circle").last.focus()
    page.click("#behind summary")
    assert page.locator("#behind li").all_inner_texts() == [f"layers.{n}.mlp" for n in range(80)]


def test_the_chosen_measure_is_on_the_screen(visit):
    p = replace(samples.saved(), timing=benchmarked()[0].timing)
    page = visit(p.html(device="H100"))
    for measure in ("seconds", "params", "memory"):
        page.select_option("#metric", measure)
        frame = page.locator(".scroll").first.bounding_box()
        for cell in (f"#modules td[data-key={measure}]", "#modules td.share"):
            place = page.locator(cell).first.bounding_box()
            assert place["x"] + place["width"] <= frame["x"] + frame["width"] + 1
