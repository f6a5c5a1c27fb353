"""Losses that never hold all of a language model's logits.

The head itself works out the loss, and returns it in place of the logits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.distributed import ProcessGroup

from ..capture import Site, Swap
from ..compat import distributed
from .parallel.exchanges import SEQUENCE, gather

CHUNKS = 8
STATISTICS = 3  # of each token's logits: the largest, the sum of exponentials, and the target's
Loss = Callable[[Tensor], Tensor]


def move_into(head: nn.Module, is_chunked: bool, vocabulary: ProcessGroup | None) -> None:
    """`vocabulary` has the ranks that the head's outputs are split over."""
    loss: Loss = partial(_cross_entropy, head.forward, vocabulary)

    def forward(hidden: Tensor) -> Tensor:
        if vocabulary:  # the same ranks split the sequence
            hidden = gather(hidden, vocabulary, SEQUENCE)
        tokens = hidden.flatten(0, -2)
        weights = [weight for weight in head.parameters() if weight.requires_grad]
        total = _InChunks.apply(loss, tokens, *weights) if is_chunked else loss(tokens)
        return total.view([1] * hidden.dim())

    head.forward = forward


@contextmanager
def passing_through() -> Iterator[None]:
    """A model that works out its own cross-entropy has the loss already, in place of logits."""
    usual = nn.functional.cross_entropy

    def cross_entropy(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return (
            input.sum() if input.is_meta and input.numel() <= 1 else usual(input, *args, **kwargs)
        )

    with Swap(lambda: [Site.over(nn.functional, "cross_entropy", cross_entropy)], needs=None):
        yield


def _cross_entropy(head: Loss, vocabulary: ProcessGroup | None, tokens: Tensor) -> Tensor:
    logits = head(tokens).float()
    if vocabulary:
        for _ in range(STATISTICS):
            distributed.all_reduce(logits.new_empty(len(tokens)), vocabulary)
    return nn.functional.cross_entropy(logits, tokens.new_zeros(len(tokens), dtype=torch.int64))


class _Gradients(FunctionCtx):
    found: list[Tensor]


class _InChunks(torch.autograd.Function):
    """Each chunk's gradients are worked out at once, so its logits are never kept or redone."""

    @staticmethod
    def forward(ctx: _Gradients, loss: Loss, tokens: Tensor, *weights: Tensor) -> Tensor:
        total = tokens.new_zeros((), dtype=torch.float32)
        of_tokens, *of_weights = ctx.found = list(map(torch.zeros_like, (tokens, *weights)))
        for chunk, of_chunk in zip(tokens.chunk(CHUNKS), of_tokens.chunk(CHUNKS), strict=True):
            total += _add_gradients(loss, [chunk, *weights], [of_chunk, *of_weights])
        return total

    @staticmethod
    def backward(ctx: _Gradients, _: Tensor) -> tuple[Tensor | None, ...]:
        found, ctx.found = ctx.found, []
        return None, *found


def _add_gradients(loss: Loss, inputs: list[Tensor], sums: list[Tensor]) -> Tensor:
    """The first input is the chunk, and the others are weights."""
    chunk = inputs[0].detach().requires_grad_()
    with torch.enable_grad():
        value = loss(chunk)
    for total, gradient in zip(sums, torch.autograd.grad(value, [chunk, *inputs[1:]]), strict=True):
        total.add_(gradient)
    return value.detach()
