"""The share of query-key pairs that a weightless attention mask keeps."""

from collections.abc import Callable, Hashable
from fractions import Fraction
from functools import cache, partial
from itertools import pairwise
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from ... import compat
from ...compat.meta import Call, Operator
from ...rules.masks import EVERYTHING, KEPT_SHARES, hidden_pairs
from ...rules.tensors import tensors_in
from .meta_kernels import map_tensors

# From a range of a tensor's rows (its last dimension but one) to their values on the CPU
Rows = Callable[[int, int], Tensor]

_MOST_READ_WHOLE = 2**26  # elements
_STRIDE = 64  # rows
# These work row by row, though they lack the pointwise tag in some spelling or release.
_ELEMENTWISE = ("_to_copy", "where", "masked_fill", "tril", "triu", "bitwise_and", "bitwise_or")
_CONSTANTS = {"zeros": 0, "ones": 1, "full": None, "new_zeros": 0, "new_ones": 1, "new_full": None}


def note_nonzero_share(given: Tensor, weightless: Tensor) -> None:
    """A real matrix that is moved to the meta device may be a mask of padding."""
    is_small = given.dim() == 2 and 0 < given.numel() <= _MOST_READ_WHOLE
    if is_small and not given.is_floating_point():
        share = Fraction(int(given.count_nonzero()), given.numel())
        KEPT_SHARES[weightless.untyped_storage()] = share


class Masks:
    """Reads attention's masks, even those too large to hold.

    Masks are made element by element from positions, so any row follows from small tensors.
    """

    def __init__(self, value_of: Callable[[Tensor], Tensor | None]) -> None:
        self._value_of = value_of
        self._recipes: WeakKeyDictionary[UntypedStorage, tuple[Hashable, Rows]] = (
            WeakKeyDictionary()
        )
        self._views_read: WeakKeyDictionary[UntypedStorage, Hashable] = WeakKeyDictionary()

    def note_kept_share(self, mask: Tensor, bias: Tensor) -> None:
        """Tell the attention rules what `mask`, and the `bias` that is made from it, keep."""
        storage, view = mask.untyped_storage(), (mask.shape, _plane(mask))
        is_new = self._views_read.get(storage) != view  # every layer gets the same mask
        if is_new and mask.dim() > 1 and mask.numel() and (rows := self._rows_of(mask)):
            KEPT_SHARES[storage], self._views_read[storage] = kept_share(rows, mask.shape[-2]), view
        if storage in KEPT_SHARES:
            KEPT_SHARES[bias.untyped_storage()] = KEPT_SHARES[storage]

    def follow(self, name: str, operator: Operator, call: Call, outputs: list[Tensor]) -> None:
        result = outputs[0]
        rows = self._recipe(name, operator, call, result) if result.dim() > 1 else None
        for output in outputs:
            self._recipes.pop(output.untyped_storage(), None)
        if rows and all(output is result for output in outputs):
            self._recipes[result.untyped_storage()] = _plane(result), rows

    def _rows_of(self, tensor: Tensor) -> Rows | None:
        if (value := self._value_of(tensor)) is not None:
            is_broadcast = value.dim() < 2 or value.shape[-2] == 1
            return lambda start, stop: value if is_broadcast else value[..., start:stop, :]
        plane, rows = self._recipes.get(tensor.untyped_storage(), (None, None))
        return rows if plane == _plane(tensor) else None

    def _recipe(self, name: str, operator: Operator, call: Call, result: Tensor) -> Rows | None:
        shape, dtype = result.shape, result.dtype
        if name in _CONSTANTS:
            constant = call[0][-1] if _CONSTANTS[name] is None else _CONSTANTS[name]
            full = partial(torch.full, fill_value=constant, dtype=dtype, device="cpu")
            return lambda start, stop: full((*shape[:-2], stop - start, shape[-1]))
        if name not in _ELEMENTWISE and torch.Tag.pointwise not in operator.tags:
            return None
        sources = {id(tensor): self._rows_of(tensor) for tensor in tensors_in(call)}
        if None in sources.values():
            return None
        call = map_tensors(lambda tensor: sources[id(tensor)], call)  # so that no tensor is kept

        def rows(start: int, stop: int) -> Tensor:
            args, kwargs = compat.tree_map(
                lambda x: x(start, stop).clone() if callable(x) else x, call
            )
            if name in ("tril", "triu"):
                args = args[0], start + (args[1] if args[1:] else 0)
            return operator(*args, **{key: kwargs[key] for key in kwargs.keys() - {"device"}})

        return rows


def _plane(tensor: Tensor) -> Hashable:
    """What a view must share with its base for their rows to be the same."""
    return tensor.shape[-2:], tensor.stride()[-2:], tensor.storage_offset()


def kept_share(rows: Rows, queries: int) -> Fraction:
    """Exact for a small mask. In a large one, rows that lie on a straight line are not read.

    The keys that a query sees grow in straight pieces, for causal, sliding and chunked masks alike.
    """
    width = rows(0, 1).numel()

    @cache
    def kept(start: int, stop: int) -> int:
        part = rows(start, stop).flatten()
        return part.numel() - int(hidden_pairs(1, 1, part.numel(), EVERYTHING, part))

    def slope(start: int) -> int | None:
        is_inside = start >= 0 and start + _STRIDE < queries
        stop = start + _STRIDE
        return kept(stop, stop + 1) - kept(start, start + 1) if is_inside else None

    def block(start: int, stop: int) -> Fraction | int:
        if queries * width > _MOST_READ_WHOLE:
            rise = slope(start)
            if rise is not None and slope(start - _STRIDE) == rise == slope(stop):
                first = kept(start, start + 1)
                if 2 * (kept(start + _STRIDE // 2, start + _STRIDE // 2 + 1) - first) == rise:
                    return _STRIDE * first + Fraction(rise * (_STRIDE - 1), 2)
        return kept(start, stop)

    edges = pairwise([*range(0, queries, _STRIDE), queries])
    return Fraction(sum(block(start, stop) for start, stop in edges)) / (queries * width)
