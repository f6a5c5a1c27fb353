import re
import runpy
import sys
from itertools import pairwise

import pytest
from ranks import on_ranks

from patchprof.results import peak, records
from patchprof.results.measurements import Measurements
from patchprof.rules import custom

pytest.importorskip("docutils")

from docutils.nodes import literal_block
from examples import ROOT, parse, run_examples, run_integrations

DOCS = ROOT / "docs"
README = ROOT / "README.rst"
PAGES = [README, *sorted(page for page in DOCS.glob("*.rst") if page.stem != "api")]
WITH_EXAMPLES = [
    p for p in PAGES if ".. code:: python" in p.read_text() and p.stem != "integrations"
]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(custom, "_for_the_process", {})
    for name in ("path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    assert run_examples(page) == len(re.findall(r"code:: (python|console)", page.read_text()))


def test_the_recipes_for_training_stacks_run(tmp_path):
    assert on_ranks(run_integrations, 1, tmp_path) == [5]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_parses_and_its_links_lead_somewhere(page):
    nodes = parse(page).findall(lambda node: node.tagname in ("reference", "image"))
    targets = [node.get("refuri") or node["uri"] for node in nodes]
    files = [target.partition("#")[0] for target in targets if "://" not in target]
    assert [file for file in files if not (page.parent / file).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"<docs/([\w-]+)\.rst>", README.read_text()))
    assert {page.stem for page in DOCS.glob("*.rst")} - listed == {"index"}


def test_the_readme_shows_what_its_python_prints(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names, shown = list(parse(README).findall(literal_block)), {}, []
    for block, following in pairwise(blocks):
        if "python" in block["classes"]:
            exec(block.astext(), names)
            shown += following.astext().split("\n...\n") * ("text" in following["classes"])
    printed = capsys.readouterr().out
    assert len(shown) == 3 and [part for part in shown if part not in printed] == []


def test_the_tutorial_shows_what_its_code_prints(capsys):
    code, shown = list(parse(DOCS / "tutorial.rst").findall(literal_block))[:2]
    exec(code.astext(), {})
    assert shown.astext() in capsys.readouterr().out


def test_the_tutorial_shows_the_advice_that_its_code_prints(capsys):
    blocks = [block.astext() for block in parse(DOCS / "tutorial.rst").findall(literal_block)]
    at = next(n for n, text in enumerate(blocks) if "def sized_step" in text)
    exec("import patchprof, torch\nfrom torch import nn\n" + blocks[at], {})
    texts = capsys.readouterr().out, blocks[at + 1]
    # The times follow the time model's curves, which are fitted again now and then.
    printed, shown = (re.sub(r"\d+ ms", "ms", " ".join(text.split())) for text in texts)
    assert [part for part in shown.split(" ... ") if part not in printed] == []


def test_generated_pages_are_current():
    generator = runpy.run_path(str(DOCS / "generate.py"))
    for name in generator["PAGES"]:
        assert (DOCS / name).read_text() == generator["text_of"](name), "run docs/generate.py"


def test_every_saved_field_is_described():
    kinds = records.Operator, records.Work, records.Weight, records.Row
    kinds += records.Call, records.Span, records.Rank, records.Padding, records.OptimizerUse
    kinds += peak.Peak, peak.LiveTensor, peak.Moment
    fields = {*Measurements.__dataclass_fields__, *(f for kind in kinds for f in kind._fields)}
    assert fields <= set(re.findall(r"``(\w+)``", (DOCS / "file-format.rst").read_text()))
