import sys
from typing import NamedTuple

import pytest

from patchprof.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder that holds ``nets.py``."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    (tmp_path / "nets.py").write_text(
        "from torch import nn\n"
        "def narrow(width=4):\n"
        "    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 2))\n"
        "def wide():\n"
        "    return narrow(6)\n"
        "def text():\n"
        "    return nn.Sequential(nn.Embedding(10, 8), narrow())\n"
    )

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return Result(status, *capsys.readouterr())

    return run
