"""Finding attention's scores and a loss's logits, by how data flows and not by any name.

Both are a matmul's result that passes through small operators, a softmax among them. Scores then go
into a second batched matmul, and logits into a loss. Their gradients join them in backward.
"""

from collections import Counter
from collections.abc import Iterator

from ...results.peak import LOSS, SCORES
from ..accumulators import OperatorTotals
from .allocations import Storage
from .contents import Chain

_BATCHED = frozenset({"bmm", "baddbmm", "matmul", "einsum"})
_SOFTMAX = frozenset({"softmax", "_softmax", "_safe_softmax", "_masked_softmax"})
_LOG_SOFTMAX = frozenset({"log_softmax", "_log_softmax", "cross_entropy_loss"})
_OF_LOGITS = frozenset({"logsumexp", "binary_cross_entropy_with_logits"})  # which they reduce
_ALIKE = 0.8  # the least ratio of two sizes in a chain, since shifted logits lose a position


class Chains:
    def __init__(self) -> None:
        self.score_bytes: Counter[OperatorTotals] = Counter()  # moved to and from scores
        self._touched: list[tuple[Chain, int]] = []  # by the running call, with the bytes

    def kernel_ran(self, name: str, kind: str, read: list[Storage], made: list[Storage]) -> None:
        if kind in ("matmul", "einsum"):
            self._follow_matmul(name in _BATCHED, read, made)
        elif name in _OF_LOGITS:
            for _, logits in _chains(read):
                logits.use = logits.use or LOSS * (not logits.is_of_pairs)
        elif name in _LOG_SOFTMAX or kind == "loss":
            self._follow_loss(name, read, made)
        elif name == "new_zeros":  # a gather's gradient starts so, and joins its chain later
            for storage in made:
                storage.contents.chain = Chain()
        elif kind not in ("attention", "convolution"):
            for storage in made:
                if chain := _link(storage, read):
                    chain.has_softmax |= name in _SOFTMAX or (name == "div" and chain.has_exp)
                    chain.has_exp |= name == "exp"
        self._touched += ((c, s.size) for s, c in _chains(read + made) if c.is_of_pairs)

    def _follow_matmul(self, is_batched: bool, read: list[Storage], made: list[Storage]) -> None:
        for _, chain in _chains(read if is_batched else []):
            if chain.is_of_pairs and chain.has_softmax and not chain.use:
                chain.use = SCORES
        for storage in made:
            storage.contents.chain = Chain(is_of_pairs=is_batched)

    def _follow_loss(self, name: str, read: list[Storage], made: list[Storage]) -> None:
        for storage in made:
            # A regression's prediction may share a chain with a whole residual stream.
            is_of_classes = name in _LOG_SOFTMAX or name.startswith("nll_loss")
            chain = (_link(storage, read) if is_of_classes else None) or Chain()
            storage.contents.chain, chain.use = chain, LOSS

    def call_priced(self, totals: OperatorTotals) -> None:
        while self._touched:
            chain, size = self._touched.pop()
            (chain := chain.root()).traffic[totals] += size
            if chain.use == SCORES:
                self.score_bytes.update(chain.traffic)
                chain.traffic.clear()


def _chains(storages: list[Storage]) -> Iterator[tuple[Storage, Chain]]:
    return ((one, chain.root()) for one in storages if (chain := one.contents.chain))


def _elements(storage: Storage) -> int:
    return storage.size // storage.contents.dtype.itemsize


def _link(made: Storage, read: list[Storage]) -> Chain | None:
    """Put a result in one chain with the inputs of about its size."""
    found, elements = None, _elements(made)
    for storage, chain in _chains(read):
        if _ALIKE * elements <= _elements(storage) <= elements / _ALIKE:
            found = chain if found is None else _join(found, chain)
    if found:
        made.contents.chain = found
    return found


def _join(one: Chain, other: Chain) -> Chain:
    if one is not other:
        if other.members > one.members:  # the larger stays the root, so that paths are short
            one, other = other, one
        other.joined, one.members = one, one.members + other.members
        one.is_of_pairs |= other.is_of_pairs
        one.has_softmax |= other.has_softmax
        one.has_exp |= other.has_exp
        one.use = one.use or other.use
        one.traffic.update(other.traffic)
        other.traffic.clear()
    return one
