"""Scripts are run by ``python`` and by ``patchprof run``, and must notice no difference."""

import os
import py_compile
import signal
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest

import patchprof

# With --steps, a script that never imports torch does not wait for it, which keeps these quick.
RUN = ["-m", "patchprof", "run"]
WITHOUT_TORCH = [*RUN, "--steps", "1"]
LOOKS_AROUND = """
import atexit, os, pickle, sys, threading
import random, token  # these two are files beside the script
class Own: pass
def later():
    threading.main_thread().join()
    print("thread", pickle.loads(pickle.dumps(Own)))
threading.Thread(target=later).start()
atexit.register(lambda: print("atexit", pickle.loads(pickle.dumps(Own))))
print(sorted(name for name in globals() if name.startswith("__")), __name__, __package__, __file__)
print(__cached__, type(__loader__), type(__builtins__), __spec__ and __spec__.name)
print(sys.argv, sys.orig_argv, sys.path, sorted(os.environ), sorted(os.listdir(".")))
print(getattr(random, "own", 0), getattr(token, "own", 0), {"torch", "numpy"} & set(sys.modules))
"""
TRAINS = """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
for step in range(4):
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(patchprof.__file__).parents[1]))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("patchprof: ")]
    return done.returncode, done.stdout, complaints


@pytest.mark.parametrize(
    "command", ["app/job.py", "./link.py", "app/job.pyc", "app", "app.pyz", "-m app.job", "-m app"]
)
def test_a_script_sees_the_same_process(command):
    Path("app").mkdir()
    for name in ("job", "__main__"):
        Path(f"app/{name}.py").write_text(LOOKS_AROUND)
    for name in ("random", "token"):
        Path(f"app/{name}.py").write_text("own = 1")
    Path("link.py").symlink_to("app/job.py")
    py_compile.compile("app/job.py", "app/job.pyc")
    zipapp.create_archive("app")
    arguments = [*command.split(), "--flag", "1"]
    status, seen, complaints = python(*arguments)
    assert status == 0 and "atexit <class '__main__.Own'>" in seen
    assert python(*WITHOUT_TORCH, *arguments)[1:] == (seen, complaints)


@pytest.mark.parametrize(
    "ending",
    [
        "raise KeyError('its own')",
        "def broken(:",
        "sys.exit('in words')",
        "sys.stderr.close(); sys.exit(259)",
        "raise KeyboardInterrupt",
        "sys.excepthook = lambda *error: print(error[1], sys.exc_info(), sys.last_value); 1 / 0",
        "sys.excepthook = lambda *error: sys.exit(9); 1 / 0",
        "sys.excepthook = lambda *error: [][0]; 1 / 0",
    ],
)
def test_a_script_ends_the_same_way(ending):
    Path("job.py").write_text(f"import atexit, sys\natexit.register(print, 'last')\n{ending}\n")
    expected = python("job.py")
    assert expected[0] != 0 and python(*WITHOUT_TORCH, "job.py") == expected


def test_settings_reach_torch_and_a_closed_stdout_gets_the_report():
    """The script is named after a standard module that torch's compiler imports."""
    Path("profile.py").write_text(
        "import os, sys\n"
        "os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '2'\n"
        "from patchprof import scope\n"
        "import torch\n"
        "print('threads', torch.get_num_threads(), flush=True)\n"
        "with scope('product'):\n"
        "    torch.ones(3, 3) @ torch.ones(3, 3)\n"
        "sys.stdout.close()\n"
        "os.close(1)\n"
        "sys.exit(7)\n"
    )
    status, out, complaints = python(*RUN, "-o", "p.json", "profile.py")
    assert (status, complaints, patchprof.load("p.json").macs("product")) == (7, [], 27)
    assert out.count("threads") == 1 and "ended with status 7" in out
    assert out.startswith(f"threads {min(2, os.cpu_count())}\n")


def test_finished_steps_survive_a_kill():
    Path("job.py").write_text(f"{TRAINS}import os\nos.kill(os.getpid(), {signal.SIGTERM:d})")
    status, out, _ = python(*RUN, "--steps", "2-3", "-o", "p.json", "job.py")
    assert status == -signal.SIGTERM and "optimizer steps 2 to 3" in out
    assert patchprof.load("p.json").macs() == 2 * 2 * (2 * 8 * 8)
