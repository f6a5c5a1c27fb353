"""The records of what steps cost, and of the evidence by which steps are taken to cost the same."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from .witness import Trace

Form = tuple[tuple[str, tuple[int, ...], object], ...]  # each array's name, shape and type
Mode = Hashable  # training or not, gradients on or off, the weights' shapes, and which are frozen
Inputs = tuple[tuple[tuple[int, ...], int], ...]  # the shapes that the first layer got, how often
Evidence = tuple[Form, Mode, Trace, Inputs]


class Cost(NamedTuple):
    flops: int
    macs: int
    recomputed_macs: int
    uncounted_calls: int


class Totals(NamedTuple):
    flops: int = 0
    macs: int = 0
    predicted_flops: int = 0
    error_flops: float = 0.0  # how far `flops` may be off

    def __str__(self) -> str:
        work = f"{self.flops:.4g} FLOPs, {self.macs:.4g} MACs"
        if not (self.flops and self.predicted_flops):
            return f"{work}, exact"
        share, error = self.predicted_flops / self.flops, self.error_flops / self.flops
        return f"{work}, {share:.1%} predicted, to within {error:.1%}"

    @classmethod
    def from_state(cls, state: Mapping[str, float]) -> "Totals":
        if not isinstance(state, Mapping):
            raise TypeError(f"a meter's state is a dictionary, not {type(state).__name__}")
        for key in cls._fields:
            if not (isinstance(state.get(key), int | float) and state[key] >= 0):
                raise ValueError(f"this is not a meter's state: its {key!r} is {state.get(key)!r}")
        flops, macs, predicted, error = (state[key] for key in cls._fields)
        return cls(int(flops), int(macs), int(predicted), error)

    @classmethod
    def sum(cls, parts: Iterable["Totals"]) -> "Totals":
        """The parts' errors are independent, so they add in quadrature."""
        flops, macs, predicted, errors = zip(cls(), *parts, strict=True)
        return cls(sum(flops), sum(macs), sum(predicted), sum(e * e for e in errors) ** 0.5)
