"""Einsum, priced by the pairwise steps of its contraction path."""

import math
import string
from collections.abc import Sequence
from functools import lru_cache

import numpy
import opt_einsum
import torch
from torch import Tensor

from .matmul import contraction
from .registry import Counts, prices

Shapes = tuple[tuple[int, ...], ...]
Index = str | int  # a letter, or a place in the ellipsis counted from its right end


@prices("einsum", "einsum", deepspeed=True)
def einsum(out: Tensor, equation: str, tensors: Sequence[Tensor]) -> Counts:
    """2 x MACs, plus the sums and multiplications that contract nothing"""
    backend = torch.backends.opt_einsum
    strategy = backend.strategy if backend.enabled else None
    return _price(equation, tuple(tuple(map(int, t.shape)) for t in tensors), strategy)


@lru_cache(maxsize=1024)
def _price(equation: str, shapes: Shapes, strategy: str | None) -> Counts:
    terms, output, sizes = _parse(equation, shapes)

    def elements(indices: frozenset[Index]) -> int:
        return math.prod(sizes[index] for index in indices)

    macs = flops = 0
    for step in _path(terms, output, sizes, strategy):
        taken = [terms.pop(position) for position in sorted(step, reverse=True)]
        needed = output.union(*terms)
        for position, term in enumerate(taken):  # an index in one operand only is summed first
            kept = term & needed.union(*taken[:position], *taken[position + 1 :])
            flops += elements(term) if kept != term else 0
            taken[position] = kept
        joined = frozenset[Index]().union(*taken)
        if joined - needed:
            macs += elements(joined)
        elif len(taken) > 1:
            flops += elements(joined)
        terms.append(joined & needed)
    return contraction(macs, flops)


def _parse(
    equation: str, shapes: Shapes
) -> tuple[list[frozenset[Index]], frozenset[Index], dict[Index, int]]:
    """Each operand's indices, the output's, and their sizes. As in torch, size 1 is dropped."""
    inputs, arrow, written_output = equation.replace(" ", "").partition("->")
    terms, sizes = [], {}
    for written, shape in zip(inputs.split(","), shapes, strict=True):
        before, _, after = written.partition("...")
        ellipsis = range(len(before) + len(after) - len(shape), 0)
        indices: list[Index] = [*before, *ellipsis, *after]
        term = {index: size for index, size in zip(indices, shape, strict=True) if size != 1}
        terms.append(frozenset(term))
        sizes.update(term)
    if not arrow:
        written_output = "..." + "".join(letter for letter in inputs if inputs.count(letter) == 1)
    output = frozenset(i for i in sizes if (i if isinstance(i, str) else "...") in written_output)
    return terms, output, sizes


def _path(
    terms: list[frozenset[Index]],
    output: frozenset[Index],
    sizes: dict[Index, int],
    strategy: str | None,
) -> list[tuple[int, ...]]:
    """Which operands meet at each step. Each step's result goes to the end of the list."""
    if len(terms) > 2 and strategy is not None:
        path = _search(terms, output, sizes, strategy)
        if all(len(step) == 2 for step in path):
            return path
    if len(terms) == 1:
        return [(0,)]
    return [(0, 1), *((0, last) for last in range(len(terms) - 2, 0, -1))]


def _search(
    terms: list[frozenset[Index]], output: frozenset[Index], sizes: dict[Index, int], strategy: str
) -> list[tuple[int, ...]]:
    # Only the order comes from opt_einsum or numpy, whose costs are rounded and are not MACs.
    letters = dict(zip(sizes, string.ascii_letters, strict=False))
    ordered = [[index for index in sizes if index in term] for term in (*terms, output)]
    *inputs, result = ("".join(letters[index] for index in term) for term in ordered)
    equation = f"{','.join(inputs)}->{result}"
    shapes = [tuple(sizes[index] for index in term) for term in ordered[:-1]]
    if len(terms) > 3:
        found = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=strategy)
        return list(found[0])
    stand_ins = [numpy.broadcast_to(0.0, shape) for shape in shapes]
    path = numpy.einsum_path(equation, *stand_ins, optimize=("optimal", 2**62))[0][1:]
    if len(path) == 1:  # numpy gives one step if nothing is contracted, but torch goes by pairs
        return list(opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="optimal")[0])
    return path
