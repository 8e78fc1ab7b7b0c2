"""The functions that `np.linalg` calls for a tensor, where they must differ from minigrad's of the same name.

Given a matrix that is supposed to be symmetric, NumPy reads only one of its triangles. minigrad's own functions average
the two triangles, or read the whole matrix. A call through `np.linalg` should give NumPy's answer, so each function
here uses only the triangle that NumPy would read. `eigh` and `eigvalsh` do so by giving `UPLO` NumPy's default, and the
others by mirroring that triangle into a symmetric matrix with `from_triangle`.
"""

from __future__ import annotations

from typing import Any

from minigrad.core import Tensor
from minigrad.linalg import eigh_and_svd, least_squares, systems
from minigrad.linalg.eigh_and_svd import from_triangle
from minigrad.ops.operands import TensorLike


def cholesky(a: TensorLike, /, *, upper: bool = False) -> Tensor:
    return systems.cholesky(from_triangle("cholesky", a, "U" if upper else "L"), upper=upper)


def eigh(a: TensorLike, UPLO: str = "L") -> eigh_and_svd.EighResult:
    return eigh_and_svd.eigh(a, UPLO)


def eigvalsh(a: TensorLike, UPLO: str = "L") -> Tensor:
    return eigh_and_svd.eigvalsh(a, UPLO)


def svd(a: TensorLike, full_matrices: bool = True, compute_uv: Any = True, hermitian: bool = False) -> Any:
    return eigh_and_svd.svd(_as_numpy_reads("svd", a, hermitian), full_matrices, compute_uv)


def pinv(
    a: TensorLike, rcond: TensorLike | None = None, hermitian: bool = False, *, rtol: TensorLike | None = None
) -> Tensor:
    return least_squares.pinv(_as_numpy_reads("pinv", a, hermitian), rcond, rtol=rtol)


def matrix_rank(
    A: TensorLike, tol: TensorLike | None = None, hermitian: bool = False, *, rtol: TensorLike | None = None
) -> Tensor:
    return least_squares.matrix_rank(_as_numpy_reads("matrix_rank", A, hermitian), tol, rtol=rtol)


def _as_numpy_reads(name: str, a: TensorLike, hermitian: bool) -> TensorLike:
    """Return `a`, or with `hermitian`, the symmetric matrix that has its lower triangle."""
    return from_triangle(name, a, "L") if hermitian else a


# By name. `minigrad/__init__.py` registers them for `np.linalg`.
FUNCTIONS = {function.__name__: function for function in (cholesky, eigh, eigvalsh, svd, pinv, matrix_rank)}
