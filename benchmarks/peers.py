"""The MACs that four counters report, as a share of those that arithmetic gives.

python benchmarks/peers.py
"""

import contextlib
import io
import logging
import os
import sys
import warnings
from pathlib import Path

os.environ.setdefault("DS_ACCELERATOR", "cpu")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
import torchvision
import transformers
from architectures import config
from deepspeed.profiling import flops_profiler as deepspeed
from fvcore.nn import FlopCountAnalysis
from tabulate import tabulate
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import patchprof

TOKENS = 64


class Logits(nn.Module):
    """fvcore's tracer takes only tensors as results."""

    def __init__(self, model_type):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(config(model_type))

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def decoder(model_type, experts=0):
    layer = 32 * (32 + 16 + 16 + 32) + 2 * 32 * TOKENS + 3 * 32 * 48 * (2 if experts else 1)
    macs = TOKENS * (2 * (layer + 32 * experts) + 32 * 128)
    return Logits(model_type), torch.randint(128, (1, TOKENS)), macs


def image(name, macs):
    return torchvision.models.get_model(name), torch.randn(1, 3, 224, 224), macs


CASES = {
    "ResNet-50": lambda: image("resnet50", 4_089_184_256),
    "ViT-B/16": lambda: image("vit_b_16", 17_563_828_224),
    "Llama, 2 layers": lambda: decoder("llama"),
    "Mixtral, 2 layers": lambda: decoder("mixtral", experts=4),
    "LSTM, 2 layers": lambda: (nn.LSTM(32, 32, 2), torch.randn(20, 4, 32), 80 * 2 * 4 * 32 * 64),
}


def drop_in(tool):
    def macs(model, x):
        profiler = tool.FlopsProfiler(model)
        profiler.start_profile()
        try:
            model(x)
            return profiler.get_total_macs()
        finally:
            profiler.end_profile()

    return macs


def flop_counter(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() // 2


def fvcore(model, x):
    counts = FlopCountAnalysis(model, x).by_operator()
    return sum(n for name, n in counts.items() if "norm" not in name and "pool" not in name)


TOOLS = {
    "patchprof": drop_in(patchprof),
    "DeepSpeed": drop_in(deepspeed),
    "FlopCounterMode": flop_counter,
    "fvcore": fvcore,
}


def share(tool, model, x, macs):
    try:
        with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
            return f"{tool(model.eval(), x) / macs:.1%}"
    except Exception as error:
        return type(error).__name__


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows = [[name, *(share(t, *case()) for t in TOOLS.values())] for name, case in CASES.items()]
    print(tabulate(rows, ["Forward pass", *TOOLS], "rst", disable_numparse=True))
    return any(row[1] != "100.0%" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
