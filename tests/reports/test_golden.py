"""How the reports look. After a deliberate change, run with UPDATE_GOLDEN=1 and read the diff."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import samples

import patchprof
from patchprof.reports import deepspeed_layout

GOLDEN = Path(__file__).parent / "golden"


def smaller(p):
    """Without its last block, and with no work in its head."""
    kept = (row for row in p if not row.name.startswith("blocks.3"))
    return replace(p, modules=tuple(r._replace(work=()) if r.name == "head" else r for r in kept))


REPORTS = {
    "report.txt": lambda p: p.report() + "\n",
    "roofline.txt": lambda p: p.report(device="A100", depth=1, phase="forward") + "\n",
    "types.txt": lambda p: p.report(by="type", convention="matmul") + "\n",
    "modules.md": lambda p: p.table(depth=2),
    "modules.csv": lambda p: p.table("csv", depth=1),
    "operators.rst": lambda p: p.table("rst", by="operator", phase="forward"),
    "parameters.tex": lambda p: p.table("latex", by="parameter", match="blocks.0"),
    "comparison.txt": lambda p: patchprof.compare(p, smaller(p)).report() + "\n",
    "comparison.md": lambda p: patchprof.compare(smaller(p), p).markdown(),
    "deepspeed.txt": lambda p: deepspeed_layout.report(
        smaller(p), "all", step=1, module_depth=2, top_modules=1, details={}, engine=None
    ),
}


@pytest.mark.parametrize("name", REPORTS)
def test_report(name):
    text = REPORTS[name](samples.saved())
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / name).write_text(text)
    assert text == (GOLDEN / name).read_text()
