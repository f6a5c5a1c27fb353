"""From described inputs to the arguments of a call."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..results import units
from ..results.spelling import spelled
from .errors import ImpossibleError, NeedsValuesError, is_our_fault
from .families.family import Arguments, Family
from .inputs import Guess, Input, token_ids
from .limits import MOST_TOKENS
from .meta.meta_kernels import map_tensors
from .meta.values import LARGEST_KNOWN, KnownValues
from .request import parse_dtype


def with_batch(inputs: list[Input], batch: int, device: torch.device) -> list[Input]:
    """A tensor that has several rows for each sample, such as an image's patches, keeps them."""
    samples = next((one.shape[0] for one in inputs if one.shape), 1)

    def repeated(tensor: Tensor) -> Tensor:
        if batch == samples or not tensor.dim() or len(tensor) % samples:
            return tensor
        shape = (len(tensor) // samples * batch, *tensor.shape[1:])
        if not tensor.is_floating_point():
            _check_integers(shape)
        elif device.type == "meta" and math.prod(shape) * tensor.itemsize > LARGEST_KNOWN:
            return torch.empty(shape, dtype=tensor.dtype, device=device)
        return tensor[torch.arange(shape[0]) % len(tensor)]

    return [
        one._replace(shape=(batch, *one.shape[1:]))
        if one.value is ...
        else Input.of(map_tensors(repeated, one.value), one.name)
        for one in inputs
    ]


def _check_integers(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_TOKENS:
        raise ImpossibleError(
            f"an input of {units.shape(shape)} is over the limit of {MOST_TOKENS:,} tokens, or"
            f" other integers, in a batch; lower {spelled('batch')} or {spelled('seq')}"
        )


def first_that_runs(guesses: Iterable[Guess], family: Family, device: torch.device) -> Guess:
    """If none does, the likeliest, so that its error is the one that the user sees."""
    failed: list[Guess] = []
    for guess in guesses:
        try:
            if not guess.is_sure:
                args, kwargs = make(guess.inputs, family, device)
                with torch.no_grad():
                    family.model(*args, **family.call_options(kwargs, train=False) | kwargs)
            return guess
        except NeedsValuesError:  # the inputs are right, and a small model can still run for real
            failed.insert(0, guess)
        except Exception as error:  # a model rejects an input in whatever way it likes
            if is_our_fault(error):
                raise
            failed.append(guess)
    if not failed:
        raise ValueError(
            f"the inputs of {type(family.model).__name__} are not known; give their shapes, as in"
            f" {spelled('inputs', '1x3x224x224')}"
        )
    return failed[0]


def call_with(
    family: Family, device: torch.device, method: Callable[..., object], given: Arguments
) -> object:
    _, kwargs = make([Input.of(value, name) for name, value in given.items()], family, device)
    with torch.no_grad():
        return method(**kwargs)


def make(
    inputs: list[Input],
    family: Family,
    device: torch.device,
    values: KnownValues | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[list[object], Arguments]:
    """Floating tensors take the weights' type, or without any `dtype`, or else keep their own.

    `values` is told which integers are made up.
    """
    floating = (weight.dtype for weight in family.model.parameters() if weight.is_floating_point())
    usual = next(floating, dtype)

    def moved(tensor: Tensor) -> Tensor:
        dtype = usual if usual and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=True)

    def argument(one: Input) -> object:
        if one.value is not ...:
            return map_tensors(moved, one.value)
        dtype = _dtype_of(one) or usual or torch.float32
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(one.shape, device=device).to(dtype)
        if dtype == torch.bool and device.type == "meta" and math.prod(one.shape) > MOST_TOKENS:
            return torch.ones(one.shape, dtype=dtype, device=device)  # a mask of every pair
        _check_integers(one.shape)
        made = _integers(one, inputs, family).to(device, dtype)
        if values and is_made_up_index(one):
            values.assume(made, "reads the integers in the input, which are made up")
        return made

    args = [argument(one) for one in inputs if one.name is None]
    return args, {one.name: argument(one) for one in inputs if one.name}


def is_made_up_index(one: Input) -> bool:
    """Token ids and masks are made up too, but any ordinary ones cost the same."""
    dtype, name = _dtype_of(one), one.name or ""
    is_integer = dtype and not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    return bool(one.value is ... and is_integer and not name.endswith(("input_ids", "mask")))


def are_token_ids(one: Input) -> bool:
    """A batch of sequences of whole numbers, as the first argument of a user's own model."""
    dtype = one.value.dtype if isinstance(one.value, Tensor) else _dtype_of(one)
    return len(one.shape) == 2 and dtype in (torch.int64, torch.int32)


def _dtype_of(one: Input) -> torch.dtype | None:
    is_ids = (one.name or "").endswith(("_ids", "_mask", "_index"))
    return parse_dtype(one.dtype) if one.dtype else torch.int64 if is_ids else None


def _integers(one: Input, inputs: list[Input], family: Family) -> Tensor:
    """Values that real data might have, and that are in range for whatever they index."""
    name, shape = one.name or "", one.shape
    features = next((x.shape for x in inputs if len(x.shape) > 1 and not _is_whole(x)), None)
    tables = [m.num_embeddings for m in family.model.modules() if isinstance(m, torch.nn.Embedding)]
    if name.endswith("input_ids"):
        ids = token_ids(family.ordinary_ids(), shape)
        if name == "input_ids" and (end := family.closing_id()) is not None:
            ids[..., -1] = end
        return ids
    if "len" in name and len(shape) == 1 and len(inputs[0].shape) > 1:
        return torch.full(shape, inputs[0].shape[1])
    if is_made_up_index(one) and len(shape) > 1:
        if features and len(features) == 2 and len(shape) == 2 and shape[0] == 2 < features[0]:
            return _edges(features[0], shape[1])
        if min(tables, default=0) > 1:
            return torch.randint(1, min(tables), shape)  # 0 is often padding
    return torch.ones(shape, dtype=torch.int64)


def _is_whole(one: Input) -> bool:
    dtype = _dtype_of(one)
    return dtype is not None and not dtype.is_floating_point


def _edges(nodes: int, count: int) -> Tensor:
    """A graph in which every node has about as many edges, and none leads back to its start."""
    starts = torch.arange(count) % nodes
    return torch.stack([starts, (starts + torch.randint(1, nodes, (count,))) % nodes])
