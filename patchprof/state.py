"""Running a model once without leaving a mark on it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from . import compat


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


@contextmanager
def keeping_buffers(model: Module) -> Iterator[None]:
    """A forward pass may update buffers in place, as running statistics, or replace them."""
    kept = [
        (held, name, buffer, buffer.detach().clone())
        for held in map(compat.buffers, model.modules())
        for name, buffer in held.items()
        if buffer is not None and not (is_lazy(buffer) or buffer.is_meta)
    ]
    try:
        yield
    finally:
        for held, name, buffer, values in kept:
            held[name] = buffer
            # An unchanged one keeps its version, which a graph that waits for backward checks.
            is_plain = type(buffer) is torch.Tensor and buffer.layout is torch.strided
            if is_plain and not torch.equal(buffer, values):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    is_resized = buffer.shape != values.shape  # as a quantiser's observers are
                    (buffer.resize_(values.shape) if is_resized else buffer).copy_(values)


@contextmanager
def keeping_gradients(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Inside, these tensors start with no gradient."""
    kept = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf and not is_lazy(tensor)]
    try:
        for tensor, _ in kept:
            tensor.grad = None
        yield
    finally:
        for tensor, gradient in reversed(kept):
            tensor.grad = gradient
