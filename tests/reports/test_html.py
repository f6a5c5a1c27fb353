"""The page, in a real Chromium."""

import shutil

import pytest
import samples
import torch
from helpers import run
from torch import nn

import patchprof

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and fails the test if the page logs an error or asks for anything."""
    problems, context = [], browser.new_context(offline=True)

    def open_page(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", problems.append)
        page.on("request", lambda r: r.url.endswith("page.html") or problems.append(r.url))
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []


def names(page):
    return page.locator("#modules tbody td:first-child").evaluate_all("r => r.map(c => c.title)")


def box(page, name):
    return page.locator(f'#icicle button[title^="{name} ("]')


def share(page, name):
    return box(page, name).bounding_box()["width"] / page.locator("#icicle").bounding_box()["width"]


def test_the_icicle_follows_the_metric_and_the_phase_and_zooms(visit):
    p = samples.saved()
    page = visit(p.html())
    assert share(page, "head") == pytest.approx(p.flops("head") / p.flops(), abs=0.005)
    page.select_option("#metric", "seconds")
    page.select_option("#phase", "backward")
    expected = p.seconds("blocks", phase="backward") / p.seconds(phase="backward")
    assert share(page, "blocks") == pytest.approx(expected, abs=0.005)
    box(page, "blocks.2").click()
    assert share(page, "blocks.2") > 0.99 and not box(page, "head").count()


def test_it_works_by_keyboard(visit):
    page = visit(samples.saved().html())
    page.focus("#phase")
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert share(page, "head") > 0.99
    page.keyboard.press("Escape")
    assert box(page, "blocks").count()
    before = names(page)
    page.locator("#modules button[aria-expanded=false]").first.focus()
    page.keyboard.press("Enter")
    assert len(names(page)) == len(before) + 3


def test_the_table_searches_and_sorts(visit):
    page = visit(samples.saved().html())
    page.fill("#search", "gelu")
    assert names(page) == [f"blocks.{n}.mlp.1" for n in range(4)]
    page.locator("#modules th button", has_text="FLOPs").first.click()
    assert names(page)[0] == "blocks.2.mlp.1"


def test_a_roof_is_drawn_only_for_a_known_device(visit):
    for device, roofs in ((None, 0), ("H100", 1)):
        page = visit(samples.saved().html(device=device))
        assert page.locator("#roofline polyline").count() == roofs
        assert page.locator("#roofline circle").count() > 20


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out_from_its_background(visit, scheme):
    page = visit(samples.saved().html())
    page.emulate_media(color_scheme=scheme)

    def luminance(selector, part):
        color = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{part}")
        channels = (float(c) / 255 for c in color.partition("(")[2].rstrip(")").split(",")[:3])
        return 0.05 + sum(w * c**2.2 for w, c in zip((0.21, 0.72, 0.07), channels, strict=True))

    assert (luminance("body", "backgroundColor") > 0.5) == (scheme == "light")
    for text, ground in (("h1", "body"), (".quiet", "body"), ("#icicle button",) * 2):
        dark, light = sorted([luminance(text, "color"), luminance(ground, "backgroundColor")])
        assert light / dark > 4.5


def test_names_stay_text(visit):
    p = samples.hostile()
    for html in (p.html(), patchprof.compare(samples.saved(), p).html()):
        page = visit(html)
        assert page.evaluate("typeof hacked") == "undefined" and not page.locator("img").count()
        assert samples.HOSTILE[0] in page.locator("body").inner_text()


def test_a_notebook_gets_the_page_in_a_frame(visit):
    page = visit(samples.saved()._repr_html_())
    assert page.frame_locator("iframe").locator("h1").inner_text() == "Transformer"


def test_a_long_table_is_drawn_a_page_at_a_time(visit):
    page = visit(run(nn.Sequential(*(nn.ReLU() for _ in range(1000))), torch.ones(2)).html())
    assert len(names(page)) == 300
    page.click("#more")
    assert len(names(page)) == 600
