"""That a large model's page opens and answers at once. Also draws the README's picture.

python benchmarks/page.py [picture]
"""

import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from targets import Targets, timed
from torch import nn

import patchprof


@contextmanager
def tab_for(profile, **options):
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        profile.save(path := Path(folder, "p.html"), **options)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 1100, "height": 1000}), path.as_uri()


def step_of(widths):
    blocks = (nn.Sequential(nn.Linear(8, n), nn.ReLU(), nn.Linear(n, 8), nn.Tanh()) for n in widths)
    model = nn.Sequential(*blocks)
    with patchprof.profile(model, memory=True) as p:
        sum(block(torch.ones(1, 8)) for block in model).sum().backward()
    return p


def answer_times(targets, name, tab, address):
    actions = {
        "open": lambda: tab.goto(address),
        "list the leaves": lambda: tab.click("[value=leaves]"),
        "change the phase": lambda: tab.select_option("#phase", "backward"),
        "search": lambda: tab.fill("#search", "*.2"),
    }
    for action, act in actions.items():
        seconds = timed(lambda act=act: (act(), tab.screenshot()))
        targets.at_most(f"10,000 modules, {name}: seconds to {action} and draw", seconds, 2)


def speed(targets):
    for name, widths in (("alike", [8] * 2000), ("unlike", range(1, 2001))):
        with tab_for(step_of(widths), device="H100") as (tab, address):
            answer_times(targets, name, tab, address)


def picture():
    """A training step of a model with the shape of Llama 3 8B."""
    from transformers import LlamaConfig

    sizes = dict(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)
        p = patchprof.size(f"hf:{folder}", seq=2048, train=True, dtype="bf16")
    with tab_for(p, device="H100") as (tab, address):
        tab.goto(address)
        tab.screenshot(path=Path(__file__).parents[1] / "docs" / "report.png")


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(picture() if sys.argv[1:] == ["picture"] else Targets().run([speed], __doc__))
