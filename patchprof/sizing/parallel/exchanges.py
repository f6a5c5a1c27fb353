"""Collectives on activations, each with the one that undoes it as its gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.distributed import ProcessGroup

from ...compat import distributed

Move = Callable[[Tensor], Tensor]
SEQUENCE, WIDTH = 1, -1  # dimensions of the activations


class _Way(FunctionCtx):
    back: Move


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Way, tensor: Tensor, there: Move, back: Move, kept: Tensor | None) -> Tensor:
        ctx.back = back
        ctx.save_for_backward(*[kept] if kept is not None else [])
        return there(tensor)

    @staticmethod
    def backward(ctx: _Way, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(gradient), None, None, None


def exchange(tensor: Tensor, there: Move, back: Move, kept: Tensor | None = None) -> Tensor:
    """`there` gives the result, and `back` the gradient. A checkpoint redoes it to get `kept`."""
    return _Exchange.apply(tensor, there, back, kept)


def _along(
    collective: Callable[[Tensor, ProcessGroup], Tensor], group: ProcessGroup, dim: int
) -> Move:
    """Without weights only sizes matter, so nothing is transposed for the collective."""

    def move(tensor: Tensor) -> Tensor:
        shape = list(tensor.shape)
        shape[dim] = -1
        return collective(tensor.reshape(-1), group).view(shape)

    return move


_gathering, _scattering = (
    partial(_along, one) for one in (distributed.all_gather, distributed.reduce_scatter)
)


def gather(part: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    return exchange(part, _gathering(group, dim), _scattering(group, dim))


def sum_and_scatter(partial_sum: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    return exchange(partial_sum, _scattering(group, dim), _gathering(group, dim))


def first_share(tensor: Tensor, ranks: int, dim: int) -> Tensor:
    """The larger one, where the ranks do not divide it."""
    return tensor.narrow(dim, 0, -(-tensor.shape[dim] // ranks))


def keep_share(module: nn.Module, name: str, ranks: int, dim: int) -> None:
    weight = getattr(module, name)
    share = torch.empty_like(first_share(weight, ranks, dim), memory_format=torch.contiguous_format)
    setattr(module, name, nn.Parameter(share, weight.requires_grad))


def around(module: nn.Module, before: Move | None = None, after: Move | None = None) -> None:
    """Change the first tensor that a module takes, and the first that it gives."""
    own = vars(module).get("forward")

    def forward(*args: object, **kwargs: object) -> object:
        if before and args and isinstance(args[0], Tensor):
            args = before(args[0]), *args[1:]
        elif before:
            name, first = next((k, v) for k, v in kwargs.items() if isinstance(v, Tensor))
            kwargs[name] = before(first)
        # The class is read now, since FSDP replaces it, and transformers checkpoints by it.
        result = (own or partial(type(module).forward, module))(*args, **kwargs)
        if after is None:
            return result
        return (after(result[0]), *result[1:]) if isinstance(result, tuple) else after(result)

    module.forward = forward
