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
    assert status == 1 and "Sequential" in out and "raised KeyError at script.py:" in out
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


def test_two_optimizers_share_a_step(cli):
    Path("two.py").write_text(
        "import torch, nets\n"
        "model = nets.narrow()\n"
        "optimizers = [torch.optim.SGD(model[n].parameters()) for n in (0, 2)]\n"
        "for rows in (1, 2, 3):\n"
        "    model(torch.ones(rows, 8)).sum().backward()\n"
        "    for optimizer in optimizers:\n"
        "        optimizer.step()\n"
    )
    cli("run --steps 2 -o p.json two.py")
    p = patchprof.load("p.json")
    assert (p.macs(), p.flops(phase="optimizer")) == (2 * STEP, 46)


def test_a_model_on_another_thread_is_found(cli):
    Path("threads.py").write_text(
        "import threading, torch, nets\n"
        "thread = threading.Thread(target=nets.narrow(), args=[torch.ones(3, 8)])\n"
        "thread.start()\n"
        "thread.join()\n"
    )
    assert "left out" not in cli("run -o p.json threads.py").out
    assert patchprof.load("p.json").macs("") == 3 * ROW


@pytest.mark.filterwarnings("ignore:.*fork")
def test_work_in_a_child_process_is_flagged_and_passes_no_budget(cli):
    Path("child.py").write_text(
        "import multiprocessing\n"
        "child = multiprocessing.get_context('fork').Process(target=print)\n"
        "child.start()\n"
        "child.join()\n"
    )
    status, out, err = cli("run --max-flops 1T child.py")
    assert status == 3 and "other processes" in out and "no work was seen" in err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("command", ["run {} script.py", "model nets.py:narrow --input 1x8 {}"])
def test_a_failed_output_spares_the_others(cli, command):
    Path("full.json").symlink_to("/dev/full")
    status, out, err = cli(command.format("-o full.json -o good.json -o good.md"))
    assert status == 2 and "Sequential: 46 parameters" in out
    assert err.endswith("full.json: cannot write: No space left on device\n")
    assert patchprof.load("good.json").params() == 46 and Path("good.md").exists()


def test_an_option_that_fails_late_loses_nothing(cli):
    status, out, err = cli("run --match absent -o p.json script.py")
    assert status == 2 and "nothing matches" in err and "Sequential: 46 parameters" in out
    assert patchprof.load("p.json").macs() == 10 * ROW


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("-o script.py/p.json", "Not a directory"),
        ("-o folder.json", "Is a directory"),
        ("--sort flpos", "'flops'"),
        ("--columns macs,nonsense", "unknown column"),
    ],
)
def test_what_would_fail_at_the_end_is_refused_at_the_start(cli, flags, cause):
    Path("folder.json").mkdir()
    status, out, err = cli(f"run {flags} script.py")
    assert (status, out) == (2, "") and cause in err


def test_a_script_may_replace_its_stdout_and_change_its_folder(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    Path("moves.py").write_text(
        "import io, os, sys\nsys.stdout = io.StringIO()\nos.mkdir('new')\nos.chdir('new')\n"
    )
    assert "No model" in cli("run -o new/p.json moves.py").out
    assert Path("p.json").exists()
