"""Splitting each sequence over ranks. A rank's queries attend to every rank's keys and values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from ...capture import Site, Swap, unobserved
from ...compat import distributed
from ...rules.masks import KEPT_SHARES
from ..errors import ImpossibleError
from .exchanges import exchange

_ATTENTION, _TOKENS = "scaled_dot_product_attention", -2


@contextmanager
def attending_over(group: ProcessGroup) -> Iterator[None]:
    """Enter it inside a profile, which must see the longer keys."""
    calls: list[bool] = []
    attend = partial(_attend, getattr(functional, _ATTENTION), group, calls)
    with Swap(lambda: [Site.over(functional, _ATTENTION, attend)], needs=None):
        yield
    if not calls:
        raise ImpossibleError(f"the model does not call torch's {_ATTENTION}, so cp must be 1")


def _attend(
    attention: Callable[..., Tensor],
    group: ProcessGroup,
    calls: list[bool],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    if not query.is_meta:  # another thread's
        return attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    calls.append(True)
    keys, values = (_of_all_ranks(one, group) for one in (key, value))
    mask = None
    if is_causal or attn_mask is not None:
        mask = unobserved(query.new_empty, (1, 1, 1, 1))
        KEPT_SHARES[mask.untyped_storage()] = _kept_share(attn_mask, keys.shape[_TOKENS])
    return attention(query, keys, values, mask, dropout_p, False, **options)


def _kept_share(mask: Tensor | None, length: int) -> Fraction:
    """Ranks take tokens from both ends, so each has an equal share of a causal mask's pairs."""
    causal = Fraction(length + 1, 2 * length)
    return causal if mask is None else KEPT_SHARES.get(mask.untyped_storage(), causal)


def _of_all_ranks(own: Tensor, group: ProcessGroup) -> Tensor:
    """They pass through in turn, in both passes, so a rank keeps only the memory of its own."""
    shape, size = list(own.shape), own.numel()
    shape[_TOKENS] *= group.size()
    strides = [*own.stride()[:_TOKENS], 0, own.stride(-1)]
    own_shape = own.shape

    def there(part: Tensor) -> Tensor:
        distributed.all_gather(part.new_empty(size), group)
        return part.as_strided(shape, strides)

    def back(gradient: Tensor) -> Tensor:
        distributed.all_gather(gradient.new_empty(size), group)
        flat = torch.as_strided(gradient, (gradient.numel(),), (1,))
        return distributed.reduce_scatter(flat, group).view(own_shape)

    return exchange(own, there, back)
