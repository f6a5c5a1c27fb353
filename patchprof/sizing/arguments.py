"""From described inputs to the arguments of a call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..results import units
from . import huggingface
from .meta_kernels import map_tensors
from .request import parse_dtype
from .shapes import Input


def with_batch(inputs: list[Input], batch: int) -> list[Input]:
    """A tensor that has several rows for each sample, such as an image's patches, keeps them."""
    samples = next((one.shape[0] for one in inputs if one.shape), 1)

    def repeated(tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) % samples:
            return tensor
        return tensor[torch.arange(len(tensor) // samples * batch) % len(tensor)]

    return [
        one._replace(shape=(batch, *one.shape[1:]))
        if one.value is ...
        else Input.of(map_tensors(repeated, one.value), one.name)
        for one in inputs
    ]


def describe(inputs: list[Input]) -> str:
    shown = (f"{one.name or ''} {units.shape(one.shape)}".strip() for one in inputs if one.shape)
    return ", ".join(shown)


def make(
    inputs: list[Input], model: Module, device: torch.device
) -> tuple[list[Any], dict[str, Any]]:
    floating = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    usual = next(floating, torch.float32)

    def moved(tensor: Tensor) -> Tensor:
        dtype = usual if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=True)

    made = [
        (
            one.name,
            _made_up(one, model, device, usual)
            if one.value is ...
            else map_tensors(moved, one.value),
        )
        for one in inputs
    ]
    return [value for name, value in made if name is None], {k: v for k, v in made if k}


def _made_up(described: Input, model: Module, device: torch.device, usual: torch.dtype) -> Tensor:
    is_ids = (described.name or "").endswith(("_ids", "_mask"))
    dtype = parse_dtype(described.dtype or (torch.int64 if is_ids else usual))
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(described.shape, device=device).to(dtype)
    value = huggingface.ordinary_token(model) if "input_ids" in (described.name or "") else 1
    return torch.full(described.shape, value, dtype=dtype, device=device)
