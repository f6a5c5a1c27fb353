import subprocess
import sys
from pathlib import Path

import pytest

import patchprof

ROW = 8 * 4 + 4 * 2
STEP = 3 * ROW - 8 * 4
SCRIPT = """
import os, sys, torch
from nets import narrow

if __name__ == "__main__":
    print(sys.argv[1:])
    model, loss = narrow(), torch.nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters()) if "train" in sys.argv else None
    for step in range(1, 5):  # each has as many rows as its number
        y = model(torch.ones(step * (1 + int(os.environ.get("RANK", 0))), 8))
        if optimizer:
            loss(y, y.detach()).backward()
            optimizer.step()
    if "fail" in sys.argv:
        raise KeyError("the script's own")
    sys.exit(7 if "exit" in sys.argv else None)
"""


@pytest.fixture(autouse=True)
def _script(cli):
    Path("script.py").write_text(SCRIPT)


@pytest.mark.parametrize(
    "arguments, macs",
    [
        ("script.py", 10 * ROW),
        ("-m script train", 10 * STEP),
        ("--steps 2 script.py", 2 * ROW),
        ("--steps 1 script.py train", STEP),
        ("--steps 2-3 --memory script.py train", 5 * STEP),
        ("--steps 4-9 script.py train", 4 * STEP),
    ],
)
def test_it_finds_the_model_and_the_chosen_steps(cli, arguments, macs):
    assert cli(f"run -o p.json {arguments}").status == 0
    p = patchprof.load("p.json")
    assert (p.macs(""), p.params()) == (macs, 46)


def test_arguments_and_exit_status_are_the_scripts(cli):
    status, out, _ = cli("run --max-flops 1 script.py exit -o --help")
    assert status == 7 and out.startswith("['exit', '-o', '--help']\n")
    assert "ended with status 7" in out


def test_a_crash_shows_the_scripts_traceback_and_what_was_counted(cli):
    status, out, err = cli("run script.py fail")
    assert status == 1 and "Sequential" in out
    assert err.endswith('KeyError: "the script\'s own"\n') and "cli" not in err


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("", "name the script"),
        ("missing.py", "no script missing.py"),
        ("-m missing", "no module"),
        ("--steps 9 script.py", "ran 4 steps"),
        ("--steps 0 script.py", "first step is 1"),
    ],
)
def test_bad_input(cli, arguments, cause):
    status, _, err = cli(f"run {arguments}")
    assert status == 2 and cause in err


def test_torchrun_writes_a_file_a_rank(cli):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "-m", "patchprof", "run", "script.py"], check=True, timeout=120)
    merged = patchprof.merge(["patchprof.rank1.json", "patchprof.rank0.json"])
    assert [rank.macs for rank in merged.ranks] == [10 * ROW, 20 * ROW]
