"""FFTs, decompositions and solvers, at the leading terms of their textbook counts.

Iterative methods have no exact count, so theirs are the usual estimates. None has MACs.
"""

import math
from typing import Any

from torch import Tensor

from .registry import Counts, prices
from .tensors import first

KIND = "linalg"


def _fft(signal: Tensor, dims: list[int], per_point: float) -> Counts:
    length = math.prod(signal.shape[dim] for dim in dims)
    return round(per_point * signal.numel() * math.log2(max(length, 1))), 0


@prices("_fft_c2c", "fft")
def complex_fft(out: Tensor, input: Tensor, dim: list[int]) -> Counts:
    """5 N log2 N"""
    return _fft(input, dim, 5)


@prices("_fft_r2c", "fft")
def real_fft(out: Tensor, input: Tensor, dim: list[int]) -> Counts:
    """2.5 N log2 N"""
    return _fft(input, dim, 2.5)


@prices("_fft_c2r", "fft")
def inverse_real_fft(out: Tensor, input: Tensor, dim: list[int]) -> Counts:
    """2.5 N log2 N"""
    return _fft(out, dim, 2.5)


def _thirds(matrices: Tensor, thirds_each: int) -> Counts:
    """The FLOPs of a batch, from three times those of one matrix, so that they stay integers."""
    return math.prod(matrices.shape[:-2]) * thirds_each // 3, 0


def _cubic(matrices: Tensor, thirds: int) -> Counts:
    return _thirds(matrices, thirds * matrices.shape[-1] ** 3)


def _long_and_short(matrices: Tensor) -> tuple[int, int]:
    return max(matrices.shape[-2:]), min(matrices.shape[-2:])


@prices("linalg_cholesky_ex cholesky linalg_ldl_factor_ex", KIND)
def cholesky(out: Any, input: Tensor) -> Counts:
    """n^3 / 3"""
    return _cubic(input, 1)


@prices("cholesky_inverse", KIND)
def cholesky_inverse(out: Any, input: Tensor) -> Counts:
    """2 n^3 / 3"""
    return _cubic(input, 2)


@prices("linalg_lu_factor_ex linalg_lu _linalg_det _linalg_slogdet", KIND)
def lu(out: Any, A: Tensor) -> Counts:
    """m n^2 - n^3 / 3, for m >= n"""
    m, n = _long_and_short(A)
    return _thirds(A, 3 * m * n**2 - n**3)


@prices("linalg_inv_ex", KIND)
def inverse(out: Any, A: Tensor) -> Counts:
    """2 n^3"""
    return _cubic(A, 6)


def _substitutions(solution: Any, matrices: Tensor, passes: int) -> Counts:
    return passes * first(solution).numel() * matrices.shape[-1], 0


@prices("_linalg_solve_ex", KIND)
def solve(out: Any, A: Tensor) -> Counts:
    """2 n^3 / 3, plus 2 n^2 a right-hand side"""
    return lu(out, A)[0] + _substitutions(out, A, 2)[0], 0


@prices("linalg_lu_solve linalg_ldl_solve", KIND)
def factored_solve(out: Tensor, factors: Tensor) -> Counts:
    """2 n^2 a right-hand side"""
    return _substitutions(out, factors, 2)


@prices("cholesky_solve", KIND)
def cholesky_solve(out: Tensor, input: Tensor, input2: Tensor) -> Counts:
    """2 n^2 a right-hand side"""
    return _substitutions(out, input2, 2)


@prices("linalg_solve_triangular", KIND)
def solve_triangular(out: Tensor, input: Tensor) -> Counts:
    """n^2 a right-hand side"""
    return _substitutions(out, input, 1)


@prices("triangular_solve", KIND)
def triangular_solve(out: Any, input: Tensor, A: Tensor) -> Counts:
    """n^2 a right-hand side"""
    return _substitutions(out, A, 1)


@prices("geqrf linalg_householder_product", KIND)
def householder(out: Any, input: Tensor) -> Counts:
    """2 m n^2 - 2 n^3 / 3, for m >= n"""
    return 2 * lu(out, input)[0], 0


@prices("linalg_qr", KIND)
def qr(out: Any, A: Tensor, mode: str = "reduced") -> Counts:
    """2 m n^2 - 2 n^3 / 3 for R, and as much again for Q"""
    return householder(out, A)[0] * (1 if mode == "r" else 2), 0


@prices("ormqr", KIND)
def ormqr(out: Tensor, input: Tensor, input2: Tensor) -> Counts:
    """4 m n k - 2 n k^2 for k reflectors"""
    m, k = input.shape[-2], input2.shape[-1]
    return out.numel() // max(m, 1) * (4 * m * k - 2 * k**2), 0


@prices("linalg_lstsq", KIND)
def lstsq(out: Any, input: Tensor, b: Tensor) -> Counts:
    """A QR factorisation, plus 4 m n - n^2 a right-hand side"""
    m, n = _long_and_short(input)
    sides = b.numel() // max(input.shape[-2], 1)
    return householder(out, input)[0] + sides * (4 * m * n - n**2), 0


@prices("_linalg_svd", KIND)
def svd(out: Any, A: Tensor, full_matrices: bool = False, compute_uv: bool = True) -> Counts:
    """4 m n^2 - 4 n^3 / 3 for the values; 14 m n^2 + 8 n^3 with the vectors"""
    m, n = _long_and_short(A)
    return _thirds(A, 42 * m * n**2 + 24 * n**3 if compute_uv else 12 * m * n**2 - 4 * n**3)


@prices("linalg_pinv linalg_polar", KIND)
def through_svd(out: Any, A: Tensor) -> Counts:
    """An SVD with its vectors, plus 2 m n^2"""
    m, n = _long_and_short(A)
    return svd(out, A)[0] + _thirds(A, 6 * m * n**2)[0], 0


@prices("_linalg_eigh", KIND)
def eigh(out: Any, A: Tensor, UPLO: str = "L", compute_v: bool = True) -> Counts:
    """4 n^3 / 3 for the values; 9 n^3 with the vectors"""
    return _cubic(A, 27 if compute_v else 4)


@prices("linalg_eig", KIND)
def eig(out: Any, input: Tensor) -> Counts:
    """25 n^3"""
    return _cubic(input, 75)


@prices("_linalg_eigvals", KIND)
def eigvals(out: Any, input: Tensor) -> Counts:
    """10 n^3"""
    return _cubic(input, 30)


@prices("linalg_matrix_exp", KIND)
def matrix_exp(out: Any, input: Tensor) -> Counts:
    """10 n^3: the five matmuls of the longest series, without any squaring"""
    return _cubic(input, 30)


@prices("linalg_matrix_sqrth", KIND)
def matrix_sqrt(out: Any, input: Tensor) -> Counts:
    """11 n^3: an eigendecomposition and a matmul"""
    return _cubic(input, 33)


@prices("linalg_svdvals", KIND)
def singular_values(out: Tensor, A: Tensor) -> Counts:
    """An SVD, with its vectors only if a gradient needs them"""
    return svd(out, A, compute_uv=out.requires_grad)


@prices("linalg_eigvalsh", KIND)
def symmetric_eigenvalues(out: Tensor, input: Tensor) -> Counts:
    """As ``_linalg_eigh``, with the vectors only if a gradient needs them"""
    return eigh(out, input, compute_v=out.requires_grad)


@prices("linalg_eigvals", KIND)
def eigenvalues(out: Tensor, input: Tensor) -> Counts:
    """10 n^3, or 25 n^3 if a gradient needs the vectors"""
    return (eig if out.requires_grad else eigvals)(out, input)
