"""The drop-in, side by side with DeepSpeed's own profiler."""

import inspect
import re

import pytest
import torch
from torch import nn

import patchprof

theirs = pytest.importorskip("deepspeed.profiling.flops_profiler.profiler")

HELPERS = [name for name in vars(theirs) if name.endswith("_to_string")]
METHODS = [f"FlopsProfiler.{n}" for n in vars(theirs.FlopsProfiler) if not n.startswith("_")]
GETTERS = ["get_module_flops", "get_module_macs", "get_module_duration"]


def lenet():
    return nn.Sequential(
        nn.Sequential(
            *(nn.Conv2d(1, 6, 5), nn.Tanh(), nn.AvgPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
            *(nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten()),
        ),
        nn.Sequential(nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10), nn.Softmax(1)),
    )


@pytest.fixture(autouse=True)
def _undo_what_deepspeed_leaves_on_tensor():
    own = dict(vars(torch.Tensor))
    yield
    for name in vars(torch.Tensor).keys() - own.keys():
        delattr(torch.Tensor, name)


@pytest.mark.parametrize(
    "name", ["FlopsProfiler", "get_model_profile", *GETTERS, *HELPERS, *METHODS]
)
def test_the_same_arguments_and_defaults(name):
    def arguments(library):
        owner, _, method = name.partition(".")
        found = getattr(getattr(library, owner), method) if method else getattr(library, owner)
        listed = inspect.signature(found).parameters.values()
        return [(p.name, p.default) for p in listed if p.kind is not p.KEYWORD_ONLY]

    assert arguments(patchprof) == arguments(theirs)


@pytest.mark.parametrize("name", HELPERS)
def test_the_same_strings(name):
    for number in (0, 2e-7, 0.0042, 1, 999, 1000, 61_706, 4_089_184_256, 3.2e15):
        for options in ({}, {"precision": 4}, {"units": "M"}):
            ours, expected = (
                getattr(tool, name)(number, **options) for tool in (patchprof, theirs)
            )
            assert ours == expected


def test_lenet():
    options = dict(input_shape=(1024, 1, 32, 32), print_profile=False, as_string=False)
    ours = patchprof.get_model_profile(lenet(), convention="deepspeed", **options)
    assert ours == theirs.get_model_profile(lenet(), **options) == (866076672, 426516480, 61706)


def test_module_attributes_and_the_report(tmp_path):
    def use(profiler):
        profiler.start_profile()
        profiler.model(torch.ones(2, 1, 32, 32))
        profiler.stop_profile()
        read = [(m.__flops__, m.__macs__, m.__params__) for m in profiler.model.modules()]
        profiler.print_model_profile(module_depth=2, output_file=str(tmp_path / "report.txt"))
        totals = profiler.flops, profiler.macs, profiler.params, profiler.get_total_macs(True)
        profiler.end_profile()
        lines = (tmp_path / "report.txt").read_text().splitlines()
        kept = (line for line in lines if re.match(r"---|depth| |[^:]+:  |\)|Sequential", line))
        kept = (line for line in kept if not line.startswith("params of model"))  # theirs is 0
        timeless = r"[\d.]+ [um]?s\b( = [\d.]+% latency)?|[\d.]+ \w?FLOPS *|latency - .*"
        return read, totals, [re.sub(timeless, "", line).rstrip() for line in kept]

    ours = use(patchprof.FlopsProfiler(lenet(), convention="deepspeed"))
    for mine, expected in zip(ours, use(theirs.FlopsProfiler(lenet())), strict=True):
        assert mine == expected
    assert len(ours[2]) > 30
