"""How near ``patchprof.benchmark`` comes to bare runs, in all and for a module.

python benchmarks/timing.py [mlp] [llama] [mobilenet] [step]
"""

import statistics
import sys
from time import perf_counter

import torch
from overhead import WORKLOADS
from targets import Targets

import patchprof

TRIALS = 9


def seconds_inside(module, run):
    """The median time of one module's forward, with nothing else instrumented."""
    forward, spent = module.forward, []

    def timed(*args, **kwargs):
        started = perf_counter()
        result = forward(*args, **kwargs)
        spent.append(perf_counter() - started)
        return result

    module.forward = timed
    total = patchprof.measure_latency(run, runs=10).median
    del module.forward
    return statistics.median(spent), total


def check(targets, workload, model, run, name):
    """A machine's speed drifts, so each figure is the median of ratios from neighbouring runs."""
    totals, parts = [], []
    for _ in range(TRIALS):
        p = patchprof.benchmark(run, model, runs=10, warm_up=1)
        part, total = seconds_inside(model.get_submodule(name), run)
        totals.append(p.seconds() / total)
        parts.append(p.seconds(name, phase="forward") / p.seconds() / (part / total))
    targets.at_most(f"{workload}: error in the total", abs(statistics.median(totals) - 1), 0.05)
    targets.at_most(f"{workload}: error in {name}'s share", abs(statistics.median(parts) - 1), 0.1)


def mlp(targets):
    layers, x = WORKLOADS["mlp"][0]()[0], torch.randn(1, 8)
    model = torch.nn.Sequential(layers[:100], layers[100:])
    check(targets, "mlp", model, torch.no_grad()(lambda: model(x)), "0")


def llama(targets):
    check(targets, "llama", *WORKLOADS["llama"][0](), "model.layers.7.mlp")


def mobilenet(targets):
    check(targets, "mobilenet", *WORKLOADS["mobilenet"][0](), "features.4")


def step(targets):
    check(targets, "step", *WORKLOADS["llama-step"][0](), "model.layers.7")


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(Targets().run([mlp, llama, mobilenet, step], __doc__))
