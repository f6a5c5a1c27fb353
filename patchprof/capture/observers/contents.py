"""What is known of the data in a storage. It outlives the storage, and refers to no tensor."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch

from ...results.peak import (
    BUFFERS,
    GRADIENTS,
    INPUTS,
    KV_CACHE,
    LOSS,
    OTHER,
    SAVED,
    SCORES,
    STATE,
    TEMPORARY,
    UPDATE,
    WEIGHTS,
)
from ...results.records import OPTIMIZER, Shape
from ..accumulators import OperatorTotals
from ..tree import Node, PhaseTotals

# Of two roles that a storage is given, it keeps the one that comes later here.
_ROLES = ("", INPUTS, STATE, GRADIENTS, BUFFERS, KV_CACHE, WEIGHTS)


@dataclass(eq=False, slots=True)
class Occasion:
    """An operator call. Its kernels run first, so it is filled in afterwards."""

    place: PhaseTotals | None = None
    op: str = ""

    @property
    def node(self) -> Node | None:
        return self.place.node if self.place else None


@dataclass(eq=False, slots=True)
class Chain:
    """A matmul's result, and the tensors of its size that small operators make from it."""

    is_of_pairs: bool = False  # it began in a batched matmul, as attention's scores do
    has_softmax: bool = False
    has_exp: bool = False  # so that a division would complete a softmax
    use: str = ""
    traffic: Counter[OperatorTotals] = field(default_factory=Counter)  # until its use is known
    joined: "Chain | None" = None  # the chain that it has become a part of
    members: int = 1  # the chains that it is made of

    def root(self) -> "Chain":
        chain = self
        while chain.joined:
            chain = chain.joined
        return chain


@dataclass(eq=False, slots=True)
class Contents:
    shape: Shape = ()  # of the first tensor that was seen in it
    dtype: torch.dtype = torch.uint8
    maker: Occasion | None = None  # None if no operator was seen to make it
    role: str = ""  # a use that it was found to have
    holder: Node | None = None  # the module of the weight that it is, or belongs to
    chain: Chain | None = None
    sources: int = 0  # a bit for each module whose forward work went into it

    def give(self, role: str, holder: Node | None = None) -> None:
        if _ROLES.index(role) > _ROLES.index(self.role):
            self.role, self.holder = role, holder

    def use(self, is_saved: bool) -> str:
        chained = self.chain.root().use if self.chain else ""
        if chained in (SCORES, LOSS) and self.role in ("", INPUTS):
            return chained
        if self.role or is_saved:
            return self.role or SAVED
        if self.maker is None:
            return OTHER
        return UPDATE if self.maker.place and self.maker.place.phase == OPTIMIZER else TEMPORARY

    def shape_at(self, size: int) -> Shape:
        """Flat, if the tensor that was seen is only a part of the storage."""
        elements = size // self.dtype.itemsize
        return self.shape if math.prod(self.shape) == elements else (elements,)
