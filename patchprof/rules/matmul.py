"""Matrix products: output elements times the contracted length."""

import math
from typing import Any

import torch
from torch import Tensor, strided

from .registry import Counts, prices
from .tensors import SPARSE, first, samples, stored

KIND = "matmul"


def contraction(macs: Any, extra_flops: int = 0) -> Counts:
    return 2 * macs + extra_flops, macs


def product_macs(out: Tensor, left: Tensor, right: Tensor) -> int:
    if out.is_nested:
        return _nested_macs(out, left, right)
    macs = out.numel() * left.shape[-1]
    if left.layout in SPARSE or right.layout in SPARSE:
        return _sparse_macs(macs, left, right)
    return macs


def _nested_macs(out: Tensor, left: Tensor, right: Tensor) -> int:
    if not left.is_nested:
        return out.numel() * left.shape[-1]
    return sum(o.numel() * x.shape[-1] for o, x in zip(samples(out), samples(left), strict=True))


def _sparse_macs(dense_macs: int, left: Tensor, right: Tensor) -> int:
    if left.layout in SPARSE and right.layout in SPARSE:
        # An entry in column k of the left meets each entry in row k of the right.
        columns, rows = (
            torch.bincount(x.detach().to_sparse().coalesce().indices()[d], minlength=x.shape[d])
            for x, d in ((left, -1), (right, -2))
        )
        return int((columns * rows).sum())
    sparse = left if left.layout in SPARSE else right
    return dense_macs * stored(sparse) // max(sparse.numel(), 1)


@prices("linear mkldnn_linear", KIND, deepspeed=True)
def linear(out: Tensor, input: Tensor, weight: Tensor) -> Counts:
    """2 x MACs; the bias is not charged"""
    macs = out.numel() * weight.shape[-1]
    if not weight.layout is input.layout is strided and {weight.layout, input.layout} & SPARSE:
        macs = _sparse_macs(macs, input, weight.t())
    return 2 * macs, macs


@prices("linear_backward", KIND, deepspeed=True)
def linear_backward(
    grads: Any, input: Tensor, grad_output: Tensor, weight: Tensor, output_mask: list[bool]
) -> Counts:
    """The forward's for each gradient computed"""
    return contraction(sum(output_mask[:2]) * grad_output.numel() * weight.shape[-1])


@prices("matmul_backward", KIND, deepspeed=True)
def matmul_backward(
    grads: Any, grad: Tensor, input: Tensor, other: Tensor, mask: list[bool]
) -> Counts:
    """The forward's for each gradient computed"""
    return contraction(sum(mask) * product_macs(grad, input, other))


@prices(
    "matmul linalg_matmul mm bmm mv dot vdot _int_mm _sparse_mm"
    " _sparse_sparse_matmul _sparse_mm_reduce_impl hspmm quantized::matmul",
    KIND,
    deepspeed=True,
)
def matmul(out: Any, *args: Any, **kwargs: Any) -> Counts:
    """2 x MACs; a sparse operand counts its stored entries"""
    if len(args) < 2:  # the second operand has another name in each of these
        names = ("input", "sparse", "mat1", "x1", "other", "x2", "mat2", "vec", "tensor", "dense")
        args += tuple(kwargs[name] for name in names if name in kwargs)
    macs = product_macs(first(out), args[0], args[1])
    return 2 * macs, macs


def _addend_and_factors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The three tensors of ``addmm`` and kin, whose old signatures put scalars among them."""
    names = ("input", "mat1", "batch1", "mat", "mat2", "batch2", "vec")
    given = [*args, *(kwargs[name] for name in names if name in kwargs)]
    tensors = [value for value in given if isinstance(value, Tensor)]
    return tensors if len(tensors) == 3 else [t for t in tensors if t.dim()]


@prices("addmm baddbmm addmv _sparse_addmm sspaddmm _addmm_activation", KIND, deepspeed=True)
def addmm(out: Tensor, *args: Any, **kwargs: Any) -> Counts:
    """2 x MACs, plus the elements of the added input"""
    addend, left, right = _addend_and_factors(args, kwargs)
    return contraction(product_macs(out, left, right), stored(addend))


@prices("addbmm", KIND, deepspeed=True)
def addbmm(out: Tensor, *args: Any, **kwargs: Any) -> Counts:
    """2 x MACs over every batch, plus the elements of the added input"""
    addend, left, right = _addend_and_factors(args, kwargs)
    return contraction(left.shape[0] * product_macs(out, left, right), stored(addend))


@prices("sparse_sampled_addmm", KIND, deepspeed=True)
def sampled_addmm(out: Tensor, input: Tensor, mat1: Tensor) -> Counts:
    """2 x MACs for the stored outputs only, plus one each"""
    return contraction(stored(out) * mat1.shape[-1], stored(out))


@prices("_sparse_mm_reduce_impl_backward", KIND, deepspeed=True)
def sparse_mm_backward(
    grads: Any, input: Tensor, grad_out: Tensor, weight: Tensor, *rest: Any
) -> Counts:
    """The forward's for each gradient computed"""
    return contraction(sum(rest[-1]) * product_macs(grad_out, input, weight))


@prices("linalg_vecdot", KIND, deepspeed=True)
def vecdot(out: Tensor, x: Tensor, y: Tensor) -> Counts:
    """2 x MACs"""
    return contraction(math.prod(torch.broadcast_shapes(x.shape, y.shape)))


@prices("tensordot", KIND, deepspeed=True)
def tensordot(
    out: Tensor, input: Tensor, other: Tensor, dims_self: list[int], dims_other: list[int]
) -> Counts:
    """2 x MACs"""
    pairs = zip(dims_self, dims_other, strict=True)
    return contraction(
        out.numel() * math.prod(min(input.shape[i], other.shape[j]) for i, j in pairs)
    )


@prices("_foreach_mm", KIND, deepspeed=True)
def listed_products(outs: list[Tensor], lefts: list[Tensor], rights: list[Tensor]) -> Counts:
    """2 x MACs"""
    return contraction(sum(map(product_macs, outs, lefts, rights)))


@prices("symm_mem::fused_all_gather_matmul symm_mem::fused_all_gather_scaled_matmul", KIND)
def gathered_products(out: tuple[Any, list[Tensor]], A: Tensor, Bs: list[Tensor]) -> Counts:
    """2 x MACs, for the rows of every rank"""
    return contraction(sum(o.numel() * B.shape[0] for o, B in zip(out[1], Bs, strict=True)))


@prices(
    "symm_mem::fused_matmul_reduce_scatter symm_mem::fused_scaled_matmul_reduce_scatter"
    " symm_mem::_async_input_mm",
    KIND,
)
def scattered_product(out: Tensor, A: Tensor, B: Tensor) -> Counts:
    """2 x MACs of the whole local matmul"""
    return contraction(A.numel() * B.shape[-1])


def _bilinear(outputs: int, first_width: int, second_width: int) -> Counts:
    return contraction(outputs * (first_width * second_width + min(first_width, second_width)))


@prices("bilinear", KIND)
def bilinear(out: Tensor, input1: Tensor, input2: Tensor) -> Counts:
    """2 x MACs of two contractions, the wider input first"""
    return _bilinear(out.numel(), input1.shape[-1], input2.shape[-1])


@prices("_trilinear", KIND)
def trilinear(out: Tensor, *args: Any) -> Counts:
    """As ``bilinear``, which uses it for its result and for each gradient"""
    shapes = [list(tensor.shape) for tensor in args[:3]]
    for shape, inserted in zip(shapes, args[3:6], strict=True):
        for dim in sorted(inserted):
            shape.insert(dim, 1)
    rows, outputs, first_width, second_width = torch.broadcast_shapes(*shapes)
    return _bilinear(rows * outputs, first_width, second_width)
