"""What `np.linalg` does with a tensor, where that is not what the function of the same name here does.

NumPy reads one triangle of a matrix that is said to be symmetric. minigrad's own functions take the mean of both.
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
    return eigh_and_svd.svd(_as_read("svd", a, hermitian), full_matrices, compute_uv)


def pinv(a: TensorLike, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    return least_squares.pinv(_as_read("pinv", a, hermitian), rcond, rtol=rtol)


def matrix_rank(A: TensorLike, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    return least_squares.matrix_rank(_as_read("matrix_rank", A, hermitian), tol, rtol=rtol)


def _as_read(name: str, a: TensorLike, hermitian: bool) -> TensorLike:
    return from_triangle(name, a, "L") if hermitian else a


FUNCTIONS = {function.__name__: function for function in (cholesky, eigh, eigvalsh, svd, pinv, matrix_rank)}
