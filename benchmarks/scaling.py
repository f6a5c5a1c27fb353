"""That long runs stay flat, and that large models, reports and jobs cost linear time.

python benchmarks/scaling.py [steps] [training] [modules] [reports] [ranks]
"""

import gc
import sys
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import torch
from targets import Targets, resident_mib, timed
from torch import nn

import patchprof

PARTS = 10


def flat(targets, name, model, step, steps):
    """Compares a run's end with its start. Times are the quickest, which no other load moves."""
    seconds, memory = [], []
    with patchprof.profile(model):
        for _ in range(PARTS):
            seconds.append(min(timed(step) for _ in range(steps // PARTS)))
            gc.collect()
            memory.append((resident_mib(), sys.getallocatedblocks()))
    (early_mib, early_blocks), (mib, blocks) = memory[1], memory[-1]
    targets.at_most(f"{name}: growth in MiB", mib - early_mib, 2)
    targets.at_most(f"{name}: growth in Python objects", blocks - early_blocks, 1000)
    targets.at_most(f"{name}: late step / early step", min(seconds[-3:]) / min(seconds[:3]), 1.25)


def small():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.ones(1, 8)


def steps(targets):
    model, x = small()
    flat(targets, "100,000 forward passes", model, lambda: model(x), 100_000)


def training(targets):
    model, x = small()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    flat(targets, "10,000 training steps", model, step, 10_000)


def model_of(modules):
    blocks = (nn.Sequential(*small()[0], nn.Tanh()) for _ in range(modules // 5))
    return nn.Sequential(*blocks)


@torch.no_grad()
def profile_of(model):
    with patchprof.profile(model) as p:
        model(torch.ones(1, 8))
    return p


def linear(targets, name, work, inputs):
    """The time for each item at the largest size, over that at the smallest."""
    least, most = min(inputs), max(inputs)
    seconds = {n: min(timed(lambda n=n: work(inputs[n])) for _ in range(3)) for n in inputs}
    spent = ", ".join(f"{seconds[n]:.2f} s at {n:,}" for n in inputs)
    targets.at_most(f"{name} ({spent})", seconds[most] / most / (seconds[least] / least), 2.5)


def modules(targets):
    linear(targets, "profiling modules", profile_of, {n: model_of(n) for n in (1000, 10_000)})


def reports(targets):
    profiles = {n: profile_of(model_of(n)) for n in (1000, 10_000, 100_000)}
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (".txt", ".csv", ".md", ".html", ".json"):
            path = Path(folder, "p" + suffix)
            linear(targets, f"saving {suffix}", lambda p, path=path: p.save(path), profiles)
        paths = {n: Path(folder, f"{n}.json") for n in profiles}
        for n, p in profiles.items():
            p.save(paths[n])
        linear(targets, "loading", patchprof.load, paths)


def ranks(targets):
    one = profile_of(model_of(100))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{rank}.json") for rank in range(1024)]
        for rank, path in enumerate(paths):
            replace(one, rank=rank).save(path)
        linear(targets, "merging ranks", patchprof.merge, {n: paths[:n] for n in (128, 1024)})
        tracemalloc.start()
        merged = patchprof.merge(paths)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    assert merged.macs() == 1024 * 20 * 2 * 64
    targets.at_most("MiB held while merging 1,024 files of 45 KiB", peak, 2)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(Targets().run([steps, training, modules, reports, ranks], __doc__))
