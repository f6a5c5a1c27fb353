"""Running a model once without leaving a mark on it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch.nn import Module


@contextmanager
def evaluating(model: Module, *, training: bool = False) -> Iterator[None]:
    """In evaluation or training mode. Its flags and the random state are put back afterwards."""
    # Frozen TorchScript has no flags.
    flags = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    was_training = getattr(model, "training", False)
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(devices=gpus):  # dropout and sampling draw numbers
            _set_mode(model, training)
            yield
    finally:
        if was_training != training:
            _set_mode(model, was_training)  # which may do more than set flags: unmerge an adapter
        for module, flag in flags:
            module.training = flag


def _set_mode(model: Module, training: bool) -> None:
    if hasattr(model, "training"):
        with suppress(NotImplementedError):  # an exported module keeps the mode that it was made in
            model.train() if training else model.eval()
