import shutil

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if CHROMIUM is None:
        pytest.skip("needs chromium on the PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module", params=[1280, 768, 400], ids=["desktop", "tablet", "phone"])
def tab(browser, request):
    screen = {"width": request.param, "height": 800}
    context = browser.new_context(offline=True, viewport=screen, has_touch=request.param == 400)
    context.set_default_timeout(20_000)
    yield context.new_page()
    context.close()


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a page, and fails the test if it logs an error, asks for anything or overflows."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: problems.append(message),
        "request": lambda r: r.url.endswith("page.html") or problems.append(r.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(html):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}-page.html"
        path.write_text(html, encoding="utf-8")
        tab.goto(path.as_uri())
        return tab

    yield open_page
    too_wide = tab.locator("html, section, .scroll").evaluate_all(
        "parts => parts.filter(p => p.scrollWidth > p.clientWidth).map(p => p.innerText)"
    )
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == [] and too_wide == []
