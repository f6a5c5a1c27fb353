"""DeepSpeed's ``get_model_profile``: one call that runs a model and reports it."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

import torch
from torch.nn import Module

from .flops_profiler import FlopsProfiler
from .results import names


def get_model_profile(
    model: Module,
    input_shape: Sequence[int] | None = None,
    args: Sequence[Any] = [],
    kwargs: Mapping[str, Any] = {},
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: str | PathLike[str] | None = None,
    ignore_modules: Iterable[type] | None = None,
    mode: str = "forward",
    *,
    convention: str = "all",
) -> tuple[Any, Any, Any]:
    """Run `model` in evaluation mode, and return its FLOPs, MACs and parameters.

    Give the shape of its one input, or its `args` and `kwargs`. With ``mode="generate"`` it is
    ``model.generate`` that runs. Training flags and random state are left as they were.
    """
    profiler = FlopsProfiler(model, convention=convention)
    generates = names.check("mode", mode, ("forward", "generate")) == "generate"
    run: Any = getattr(model, "generate", None) if generates else model
    if not callable(run):
        raise TypeError(
            f'mode="generate" needs a generate method, and {type(model).__name__} has none'
        )
    if not isinstance(warm_up, int) or warm_up < 0:
        raise ValueError(f"warm_up is a number of runs, not {warm_up!r}")
    if isinstance(args, torch.Tensor):
        raise TypeError("args is a list of the model's arguments: write args=[x]")
    args, kwargs = args or [], kwargs or {}
    if input_shape is not None:
        args = [_zeros_for(model, input_shape)]
    if not args and not kwargs:
        raise ValueError("the model needs inputs: give input_shape, args or kwargs")
    with _evaluating(model):
        for _ in range(warm_up):
            run(*args, **kwargs)
        try:
            profiler.start_profile(ignore_modules)
            with profiler._timing_root(generates):
                run(*args, **kwargs)
            profiler.stop_profile()
            if print_profile:
                profiler.print_model_profile(
                    warm_up, module_depth, top_modules, detailed, output_file
                )
            getters = profiler.get_total_flops, profiler.get_total_macs, profiler.get_total_params
            flops, macs, params = (get(as_string) for get in getters)
            return flops, macs, params
        finally:
            profiler.end_profile()


def _zeros_for(model: Module, input_shape: Any) -> torch.Tensor:
    try:
        sizes = [operator.index(size) for size in input_shape]
    except TypeError:
        sizes = []
    if not sizes or min(sizes) < 0:
        raise ValueError(
            f"input_shape is a tuple of sizes such as (1, 3, 224, 224), not {input_shape!r}"
        )
    like = next((weight for weight in model.parameters() if weight.is_floating_point()), None)
    return (
        torch.zeros(sizes)
        if like is None
        else torch.zeros(sizes, dtype=like.dtype, device=like.device)
    )


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    flags = [(module, module.training) for module in model.modules()]
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(devices=gpus):  # sampling in `generate` draws numbers
            model.eval()
            yield
    finally:
        if flags[0][1]:
            model.train()  # which may do more than set flags, such as unmerge an adapter
        for module, was_training in flags:
            module.training = was_training
