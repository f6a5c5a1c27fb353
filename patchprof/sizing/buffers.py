"""Gradients in buffers that last, as Megatron keeps them, and the optimizer that reads those."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from .. import compat
from ..compat import distributed
from .optimizers import make_optimizer


class _Buffer(NamedTuple):
    gradients: Tensor  # of several weights, end to end
    weight_dtype: torch.dtype
    copies: ProcessGroup | None  # the ranks that hold the same weights
    shards: int  # how many of those deal out the optimizer's work


class BufferedOptimizer(Optimizer):
    """Reduces the gradients once an update, steps this rank's share, and gathers the weights.

    With `has_master`, gradients are float32, and so is the copy of the weights that is stepped.
    """

    def __init__(
        self,
        name: str,
        copies: Mapping[Tensor, ProcessGroup | None],
        has_master: bool,
        is_sharded: bool,
    ) -> None:
        super().__init__(list(copies), {})
        self._has_master, self._stepped = has_master and name != "none", dict[Tensor, Tensor]()
        alike = defaultdict(list)
        for weight, group in copies.items():
            alike[group, weight.dtype].append(weight)
        self._buffers = []
        for (group, dtype), weights in alike.items():
            shards = group.size() if group and is_sharded else 1
            gradients = _flat(weights, torch.float32 if has_master else dtype, shards)
            self._buffers.append(_Buffer(gradients, dtype, group, shards))
            for weight in weights:
                self._adopt(weight, gradients, shards)
        self._inner = make_optimizer(name, list(self._stepped.values()))
        self.step()  # which makes the state

    def _adopt(self, weight: Tensor, gradients: Tensor, shards: int) -> None:
        local = compat.local_shard(weight).detach()
        vars(weight)["main_grad"] = gradients[: local.numel()].view(local.shape)
        weight.register_post_accumulate_grad_hook(_move_gradient)
        share = _share_of(local, shards)
        stepped = self._stepped[weight] = (
            share.to(torch.float32, copy=True) if self._has_master else share
        )
        if stepped.dtype == gradients.dtype:
            stepped.grad = gradients[: share.numel()].view(share.shape)

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for buffer in self._buffers:
            _reduce(buffer)
        if self._inner:
            self._inner.step()
            self._return_weights(self._inner)
        for buffer in self._buffers:
            buffer.gradients.zero_()

    def _return_weights(self, inner: Optimizer) -> None:
        for weight, stepped in self._stepped.items():
            self.state[weight] = inner.state[stepped] | (
                {"master": stepped} if self._has_master else {}
            )
        for buffer in self._buffers:
            # The gradients are spent, so their memory stands in for the weights that are gathered.
            whole = buffer.gradients.view(buffer.weight_dtype)[: len(buffer.gradients)]
            if self._has_master:
                _first_share(whole, buffer).copy_(_first_share(buffer.gradients, buffer))
            if buffer.shards > 1:
                distributed.all_gather_into(whole, _first_share(whole, buffer), group=buffer.copies)


def _flat(weights: Sequence[Tensor], dtype: torch.dtype, shards: int) -> Tensor:
    elements = sum(compat.local_shard(weight).numel() for weight in weights)
    return torch.zeros(math.ceil(elements / shards) * shards, dtype=dtype, device=weights[0].device)


def _share_of(weight: Tensor, shards: int) -> Tensor:
    """A matrix's share is a matrix too, for optimizers whose state follows its sides."""
    rows = weight.flatten(0, -2) if weight.dim() > 1 else weight.reshape(-1)
    return rows[: math.ceil(len(rows) / shards)] if shards > 1 else weight


def _first_share(whole: Tensor, buffer: _Buffer) -> Tensor:
    return whole[: len(whole) // buffer.shards]


def _reduce(buffer: _Buffer) -> None:
    if buffer.shards > 1:
        share = _first_share(buffer.gradients, buffer)
        distributed.reduce_scatter_into(share, buffer.gradients, group=buffer.copies)
    elif buffer.copies and buffer.copies.size() > 1:
        dist.all_reduce(buffer.gradients, group=buffer.copies)


def _move_gradient(weight: Tensor) -> None:
    gradient, weight.grad = weight.grad, None
    if placements := getattr(gradient, "placements", None) and getattr(weight, "placements", None):
        gradient = gradient.redistribute(placements=placements)  # type: ignore[union-attr]
    if gradient is not None:
        vars(weight)["main_grad"].add_(compat.local_shard(gradient))
