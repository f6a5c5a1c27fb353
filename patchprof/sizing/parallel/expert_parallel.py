"""Dealing a mixture's experts out to ranks. The router is taken to load them all evenly."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...compat import distributed
from ..structure import Structure
from .exchanges import exchange, first_share, keep_share


def split(structure: Structure, group: ProcessGroup, same_tokens: ProcessGroup | None) -> None:
    """`same_tokens` has the tensor-parallel ranks, if they do not split the sequence."""
    structure.check_expert_parallel(group.size())
    for name, count in structure.experts.items():
        experts = structure.modules[name]
        for own_name, _ in list(experts.named_parameters(recurse=False)):
            keep_share(experts, own_name, group.size(), 0)
        vars(experts)["num_experts"] = count // group.size()
        sharers = math.gcd(group.size(), same_tokens.size()) if same_tokens else 1
        forward = experts.forward
        if group.size() > sharers:
            forward = partial(_on_other_ranks, forward, group)
        if same_tokens and sharers > 1:
            forward = partial(_on_a_share, forward, same_tokens, sharers)
        experts.forward = forward


def _on_other_ranks(
    forward: Callable[..., Tensor],
    group: ProcessGroup,
    tokens: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """A token goes to each of its experts, and comes back. A rank gets as many as it sends."""

    def send(rows: Tensor) -> Tensor:
        distributed.all_to_all(rows.new_empty(chosen.numel(), rows.shape[-1]), group)
        return rows.view_as(rows)

    results = forward(exchange(tokens, send, send), chosen, weights)
    return exchange(results, send, send, kept=weights)  # they are weighted once they are back


def _on_a_share(
    forward: Callable[..., Tensor],
    group: ProcessGroup,
    sharers: int,
    tokens: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """Ranks that hold the same tokens share out the pairs of a token and an expert."""
    by_choice = math.gcd(sharers, chosen.shape[-1])
    chosen, weights = (first_share(one, by_choice, -1) for one in (chosen, weights))
    add_up = partial(distributed.all_reduce, group=group)
    given = exchange(tokens, lambda rows: rows.view_as(rows), add_up), chosen, weights
    result = forward(*(first_share(one, sharers // by_choice, 0) for one in given))
    whole = nn.functional.pad(result, (0, 0, 0, len(tokens) - len(result)))
    return exchange(whole, add_up, lambda gradient: gradient)
