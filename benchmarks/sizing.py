"""Sizing very large models from their configs.

python benchmarks/sizing.py [experts] [peak]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from targets import Targets, timed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from architectures import PUBLISHED, tracked_peak

import patchprof

# The command line, and then the most memory that its own process held
COMMAND = """
from patchprof.cli.main import main
assert main() == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def experts(targets):
    with tempfile.TemporaryDirectory() as folder:
        PUBLISHED["mixtral-8x22b"].save_pretrained(folder)
        line = ["model", f"hf:{folder}", "--seq", "2048", "-o", f"{folder}/p.json"]
        out = []
        run = lambda: out.append(subprocess.check_output([sys.executable, "-c", COMMAND, *line]))  # noqa: E731
        targets.at_most("141B mixture of experts: seconds", timed(run), 60)
        targets.at_most("141B mixture of experts: GiB", int(out[0].split()[-1]) / 2**20, 2)
        assert round(patchprof.load(f"{folder}/p.json").params() / 1e9) == 141


def peak(targets):
    with tempfile.TemporaryDirectory() as folder:
        PUBLISHED["llama-3-8b"].save_pretrained(folder)
        ours = patchprof.size(f"hf:{folder}", seq=2048, train=True).peak_bytes
    theirs = tracked_peak(PUBLISHED["llama-3-8b"], 2048)
    name = f"8B step's peak, {ours / 2**30:.2f} GiB against MemTracker's {theirs / 2**30:.2f}"
    targets.at_most(f"{name}: difference", abs(ours / theirs - 1), 0.05)


if __name__ == "__main__":
    sys.exit(Targets().run([experts, peak], __doc__))
