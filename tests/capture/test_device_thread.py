import os
import subprocess
import sys
from pathlib import Path

import device_thread
import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(not device_thread.IS_POSSIBLE, reason="this torch has no backends in Python")
def test_a_profile_is_the_same_when_backward_runs_on_a_device_thread():
    files = [HERE / f"test_{name}.py" for name in ("backward", "memory", "hidden_work")]
    files.append(HERE.parent / "rules" / "test_custom.py")
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "device_thread",
        "-m",
        "not slow",
        *files,
    ]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-1000:]
