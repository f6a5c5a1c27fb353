"""What profiling adds to a run, beside DeepSpeed's profiler and torch's FlopCounterMode.

All are interleaved in one process on one thread. Each figure is the median over the rounds of a
ratio taken within one round, with its quartiles. Exits 1 if a figure has grown past its guard.

    python benchmarks/overhead.py [--rounds 60] [WORKLOAD ...]
"""

import argparse
import gc
import logging
import os
import statistics
import subprocess
import sys
from time import perf_counter

os.environ.setdefault("DS_ACCELERATOR", "cpu")

import torch
import torchvision
import transformers
from deepspeed.profiling import flops_profiler as deepspeed
from tabulate import tabulate
from targets import timed
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import patchprof


def llama():
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=16,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config), torch.randint(128, (1, 16))


def mlp():
    layers = [layer for _ in range(200) for layer in (nn.Linear(8, 8), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(1, 8)


def inference(model, x):
    model.eval()
    return model, torch.no_grad()(lambda: model(x))


def training(model, x):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x, labels=x).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


WORKLOADS = {
    "llama": lambda: inference(*llama()),
    "mlp": lambda: inference(*mlp()),
    "mobilenet": lambda: inference(
        torchvision.models.mobilenet_v3_small(), torch.randn(1, 3, 32, 32)
    ),
    "llama-step": lambda: training(*llama()),
    "resnet50": lambda: inference(torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)),
}
# The figures in docs/performance.rst. A run may be above them by its noise, and no more.
GUARDS = {
    "patchprof / bare": {
        "llama": 2.2,
        "mlp": 3.2,
        "mobilenet": 1.7,
        "llama-step": 2.7,
        "resnet50": 1.06,
    },
    "added / DeepSpeed's": {"llama": 1.9, "mlp": 0.65, "mobilenet": 0.72},
    "cycle / DeepSpeed's": {"llama": 0.98, "mlp": 0.59, "mobilenet": 0.72},
    "reported / bare": {
        "llama": 1.3,
        "mlp": 1.4,
        "mobilenet": 1.5,
        "llama-step": 1.07,
        "resnet50": 0.98,
    },
}
NOISE = 1.2
MOST_IMPORT_MS = 150


def warm_time(run):
    run()
    return timed(run)


def profiled_time(tool, model, run):
    profiler = tool.FlopsProfiler(model)
    profiler.start_profile()
    try:
        return warm_time(run)
    finally:
        profiler.end_profile()


def cycle(tool, model, run):
    """Returns the latency that the tool reports. For a training step, ours has every phase."""
    profiler = tool.FlopsProfiler(model)
    profiler.start_profile()
    run()
    profiler.stop_profile()
    profiler.get_total_flops(), profiler.get_total_macs(), profiler.get_total_params()
    seconds = profiler.get_total_duration()
    if tool is patchprof and model.training:
        seconds = profiler.profile.seconds()
    profiler.end_profile()
    return seconds


def timed_cycle(tool, model, run):
    """The seconds that a cycle takes, and those that it reports."""
    cycle(tool, model, run)
    started = perf_counter()
    reported = cycle(tool, model, run)
    return perf_counter() - started, reported


def one_round(model, run):
    gc.collect(1)
    bare = warm_time(run)
    ours = profiled_time(patchprof, model, run)
    bare = (bare + warm_time(run)) / 2
    theirs = profiled_time(deepspeed, model, run)
    with FlopCounterMode(display=False):
        counter = warm_time(run)
    our_cycle, our_report = timed_cycle(patchprof, model, run)
    their_cycle, their_report = timed_cycle(deepspeed, model, run)
    return {
        "bare, ms": bare * 1000,
        "patchprof / bare": ours / bare,
        "DeepSpeed / bare": theirs / bare,
        "FlopCounterMode / bare": counter / bare,
        "added / DeepSpeed's": (ours - bare) / (theirs - bare),
        "added / FlopCounterMode's": (ours - bare) / (counter - bare),
        "cycle / DeepSpeed's": our_cycle / their_cycle,
        "reported / bare": our_report / bare,
        "DeepSpeed's reported / bare": their_report / bare,
    }


def misses(name, medians):
    return [
        f"{name}: {figure} is {medians[figure]:.2f}, and was {guards[name]}"
        for figure, guards in GUARDS.items()
        if name in guards and medians[figure] > NOISE * guards[name]
    ]


def import_milliseconds(statement):
    """With its bytecode cached, as it is in an installed package."""
    code = f"import torch, time; t = time.time(); {statement}; print(time.time() - t)"
    settings = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    runs = (subprocess.check_output([sys.executable, "-c", code], env=settings) for _ in range(4))
    return 1000 * min(map(float, runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "import"])
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    columns, missed = {}, []
    for name in (name for name in options.workloads if name != "import"):
        model, run = WORKLOADS[name]()
        one_round(model, run)
        rounds = [one_round(model, run) for _ in range(options.rounds)]
        spread = {key: statistics.quantiles([r[key] for r in rounds]) for key in rounds[0]}
        columns[""] = list(spread)
        columns[name] = [f"{mid:.2f} ({low:.2f}-{high:.2f})" for low, mid, high in spread.values()]
        missed += misses(name, {key: quartiles[1] for key, quartiles in spread.items()})
    print(tabulate(columns, headers="keys"))
    if "import" in options.workloads:
        for statement in ("import patchprof", "from patchprof import FlopsProfiler"):
            print(f"{statement}: {(spent := import_milliseconds(statement)):.1f} ms after torch")
            missed += [f"{statement} takes over {MOST_IMPORT_MS} ms"] * (spent > MOST_IMPORT_MS)
    print("\n".join(f"MISSED {line}" for line in missed) or "Every figure is within its guard.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
