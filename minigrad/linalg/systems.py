"""Square systems of equations, inverses, determinants and the Cholesky factorisation.

The forwards call NumPy or CuPy, as `xp`. Compiled code, and large calls in eager mode, use C kernels instead, in which
the ops on one matrix or its transpose share one factorisation (see `compiler/cpu/blocked_kernels.py`). Each derivative
rule, or vjp (vector-Jacobian product), gets `g`, the gradient of the result. In the docstrings of those, `dX` is a
small change in `X`, and `X'` is its transpose.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad.core import Array, ArrayModule, Primitive, Tensor, apply, float64, per_input
from minigrad.core.errors import ShapeError
from minigrad.linalg.lapack import thin_svd
from minigrad.linalg.shared import as_square_matrices, define_matrix_op, identity, symmetric_part
from minigrad.linalg.tolerant import apply_matrix_op
from minigrad.ops.diagonals import tril, triu
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.families import Batch
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import moveaxis
from minigrad.porting.hooks import advised


def _solve_vjp(needs: Sequence[bool], g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
    """From `A X = B` follows `dX = inv(A) (dB - dA X)`. So `g_B = inv(A') g`, and `g_A = -g_B X'`."""
    g_b = apply_matrix_op(SOLVE, a.mT, g)
    return [-g_b @ x.mT if needs[0] else None, g_b]


def _solve_upper(xp: ArrayModule, a: Array, b: Array) -> Array:
    """NumPy has no triangular solver. But for an upper triangle, elimination swaps no rows and changes nothing."""
    positions = xp.arange(a.shape[-1])
    return xp.linalg.solve(xp.where(positions[:, None] <= positions, a, 0), b)


def _solve_lower(xp: ArrayModule, a: Array, b: Array) -> Array:
    """With its rows and columns reversed, a lower triangle is an upper one."""
    return _solve_upper(xp, a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def _solve_lower_vjp(needs: Sequence[bool], g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
    """This is `_solve_vjp`, except that only the triangle that was read has a gradient."""
    g_b = apply_matrix_op(SOLVE_UPPER, a.mT, g)
    return [tril(-g_b @ x.mT) if needs[0] else None, g_b]


def _solve_upper_vjp(needs: Sequence[bool], g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
    g_b = apply_matrix_op(SOLVE_LOWER, a.mT, g)
    return [triu(-g_b @ x.mT) if needs[0] else None, g_b]


def _apply_solver(solver: Primitive, a: Tensor, b: Tensor) -> Tensor:
    """Apply a solver. The right-hand sides along any first axes that `a` lacks become the columns of one system.

    Each matrix is then factorised once, and its gradient is one product rather than a sum of many.
    """
    extra = b.ndim - a.ndim
    if extra <= 0 or not b.size:
        return apply_matrix_op(solver, a, b)
    first_axes, last_axes = tuple(range(extra)), tuple(range(-extra, 0))
    moved = moveaxis(b, first_axes, last_axes)
    x = apply_matrix_op(solver, a, moved.reshape(*b.shape[extra:-1], -1))
    return moveaxis(x.reshape(*x.shape[:-1], *moved.shape[-extra - 1 :]), last_axes, first_axes).copy()


def _batch_solver(batch: Batch, solver: Primitive, a: Tensor, b: Tensor) -> Tensor:
    """The batching rule for `mg.vmap`, under which the examples often share one matrix."""
    ndim = max(a.ndim, b.ndim)
    return _apply_solver(solver, batch.aligned(a, ndim), batch.aligned(b, ndim))


def _inv(xp: ArrayModule, a: Array) -> Array:
    return xp.linalg.solve(a, xp.eye(a.shape[-1], dtype=a.dtype))


def _inv_vjp(g: Tensor, x: Tensor, a: Tensor) -> Tensor:
    """From `A X = I` follows `dX = -X dA X`. So the gradient is `-X' g X'`."""
    return -(x.mT @ g @ x.mT)


def _cofactors(xp: ArrayModule, a: Array) -> Array:
    """Return the matrix of cofactors, which is `det(A) inv(A)'` if `A` has an inverse.

    That formula fails for a singular `A`, or if the determinant overflows or underflows. But if `A = U diag(s) V'`, the
    result is also `det(U V') U diag(p) V'`, where `p[i]` is the product of all the `s` except `s[i]`.
    """
    precise = a.astype(float64)
    determinants = xp.linalg.det(precise)[..., None, None]
    if (xp.abs(determinants) >= np.finfo(float64).tiny).all():
        with contextlib.suppress(np.linalg.LinAlgError):
            cofactors = determinants * _inv(xp, precise).swapaxes(-1, -2)
            if xp.isfinite(cofactors).all():
                return cofactors.astype(a.dtype)
    u, s, vt = thin_svd(xp, a)
    product_of_others = xp.where(xp.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return (u * product_of_others[..., None, :]) @ vt * xp.sign(xp.linalg.det(u @ vt))[..., None, None]


def _cofactors_vjp(g: Tensor, c: Tensor, a: Tensor) -> Tensor:
    """By the product rule on `C = det(A) inv(A)'`, `dC = (sum(C * dA) C - C dA' C) / det(A)`.

    The gradient has the same form, with `g` in the place of `dA`.
    """
    return ((g * c).sum((-2, -1), keepdims=True) * c - c @ g.mT @ c) / det(a)[..., None, None]


def _det_vjp(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """By Jacobi's formula, `d det(A) = sum(C * dA)`, where `C` is the matrix of cofactors."""
    return chain(g[..., None, None], apply(COFACTORS, a))


def _log_det_vjp(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """Dividing Jacobi's formula by the determinant gives `d log|det(A)| = sum(inv(A)' * dA)`."""
    return chain(g[..., None, None], inv(a).mT)


def _cholesky_vjp(g: Tensor, lower: Tensor, a: Tensor) -> Tensor:
    """From `A = L L'` follows `dL = L phi(inv(L) dA inv(L)')`, for the `phi` below.

    `phi` keeps the lower triangle of a matrix, and halves its diagonal. The gradient is `inv(L)' phi(L' g) inv(L)`.
    Only the symmetric part of that counts, and the derivative of `symmetric_part` in `cholesky` takes that part. This
    is from Murray (2016), "Differentiation of the Cholesky decomposition".
    """
    phi = tril(lower.mT @ g) * (1 - identity(lower) / 2)
    grad = apply_matrix_op(SOLVE_UPPER, lower.mT, apply_matrix_op(SOLVE_UPPER, lower.mT, phi).mT)
    return grad


SOLVE: Primitive = define_matrix_op("solve", lambda xp, a, b: xp.linalg.solve(a, b), _solve_vjp, batch=_batch_solver)
SOLVE_LOWER: Primitive = define_matrix_op("solve_lower", _solve_lower, _solve_lower_vjp, batch=_batch_solver)
SOLVE_UPPER: Primitive = define_matrix_op("solve_upper", _solve_upper, _solve_upper_vjp, batch=_batch_solver)
INV = define_matrix_op("inv", _inv, per_input(_inv_vjp))
COFACTORS = define_matrix_op("cofactors", _cofactors, per_input(_cofactors_vjp))
DET = define_matrix_op("det", lambda xp, a: xp.linalg.det(a), per_input(_det_vjp))
LOG_DET = define_matrix_op("log_det", lambda xp, a: xp.linalg.slogdet(a)[1], per_input(_log_det_vjp))
# A sign is constant wherever it does not jump, so its gradient is zero. `chain(g, slope)` is `g * slope`, except that
# a zero `g` gives zero whatever the slope. So `chain(0, a)` is zeros in the shape of `a`, even if `a` holds a NaN.
DET_SIGN = define_matrix_op("det_sign", lambda xp, a: xp.linalg.slogdet(a)[0], per_input(lambda g, out, a: chain(0, a)))
CHOLESKY = define_matrix_op("cholesky", lambda xp, a: xp.linalg.cholesky(a), per_input(_cholesky_vjp))


def _solve_with(solver: Primitive, a: Tensor, b: Tensor) -> Tensor:
    """Apply a solver to a right-hand side that may be a single vector."""
    return apply_matrix_op(solver, a, b[:, None]).squeeze(-1) if b.ndim == 1 else _apply_solver(solver, a, b)


def _as_system(name: str, a: TensorLike, b: TensorLike) -> tuple[Tensor, Tensor]:
    """Return `a` and `b` as tensors of one float dtype, after checking that their shapes fit `a @ x == b`."""
    a, b = promote(a, b, floating=True)
    row_axis = -1 if b.ndim == 1 else -2
    if not b.ndim or as_square_matrices(name, a).shape[-1] != b.shape[row_axis]:
        raise ShapeError(f"{name} got shapes {a.shape} and {b.shape}: b needs as many rows as a.")
    broadcast_shapes(f"{name} of {a.shape} and {b.shape}", a.shape[:-2], b.shape[:-2])
    return a, b


def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the `x` for which `a @ x == b`.

    Args:
        a: A square matrix, or a batch of them. A singular one raises `np.linalg.LinAlgError`.
        b: The right-hand side: one vector, or matrices with a right-hand side in each column.

    Shapes:
        - `a`: `(..., n, n)`.
        - `b`: `(n,)` or `(..., n, k)`. The batch axes of `a` and `b` broadcast.
        - Output: `(..., n)` or `(..., n, k)`.

    Examples:
        >>> mg.linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0])
        tensor([1., 2.])
    """
    return _solve_with(SOLVE, *_as_system("solve", a, b))


@advised
def solve_triangular(a: TensorLike, b: TensorLike, *, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """Return the `x` for which `a @ x == b`, reading only one triangle of `a`. The arguments are named as in SciPy.

    Args:
        a: A square matrix, or a batch of them. A zero on the diagonal raises `np.linalg.LinAlgError`.
        b: The right-hand side: one vector, or matrices with a right-hand side in each column.
        lower: Whether to read the lower triangle, rather than the upper one.
        unit_diagonal: Whether to take the diagonal of `a` to be all ones, whatever it holds.

    Shapes:
        - `a`: `(..., n, n)`.
        - `b`: `(n,)` or `(..., n, k)`. The batch axes of `a` and `b` broadcast.
        - Output: `(..., n)` or `(..., n, k)`.

    Examples:
        >>> mg.linalg.solve_triangular([[2.0, 99.0], [1.0, 1.0]], [2.0, 4.0], lower=True)  # the 99 is not read
        tensor([1., 3.])
    """
    a, b = _as_system("solve_triangular", a, b)
    if unit_diagonal:
        a = where(identity(a), 1, a)
    return _solve_with(SOLVE_LOWER if lower else SOLVE_UPPER, a, b)


def inv(a: TensorLike) -> Tensor:
    """Return the inverse of a matrix. To compute `inv(a) @ b`, prefer `linalg.solve`.

    Args:
        a: A square matrix, or a batch of them. A singular one raises `np.linalg.LinAlgError`.

    Shapes:
        - Input and output: `(..., n, n)`.

    Examples:
        >>> mg.linalg.inv([[1.0, 1.0], [1.0, 2.0]]).tolist()
        [[2.0, -1.0], [-1.0, 1.0]]
    """
    return apply_matrix_op(INV, as_square_matrices("inv", a))


def det(a: TensorLike) -> Tensor:
    """Return the determinant. Its gradient is right for a singular matrix too, but its second derivative there is NaN.

    Args:
        a: A square matrix, or a batch of them.

    Shapes:
        - Input: `(..., n, n)`.
        - Output: `(...)`.

    Examples:
        >>> round(mg.linalg.det([[1.0, 2.0], [3.0, 4.0]]).item(), 4)
        -2.0
    """
    return apply(DET, as_square_matrices("det", a))


class SlogdetResult(NamedTuple):
    """The result of `slogdet`. The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


def slogdet(a: TensorLike) -> SlogdetResult:
    """Return the sign of the determinant and the logarithm of its absolute value.

    These stay finite where the determinant itself would overflow or underflow.

    Args:
        a: A square matrix, or a batch of them.

    Returns:
        The named tuple `(sign, logabsdet)`. For a singular matrix, they are 0 and minus infinity.

    Shapes:
        - Input: `(..., n, n)`.
        - Each output: `(...)`.

    Examples:
        >>> mg.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])
        SlogdetResult(sign=tensor(-1.), logabsdet=tensor(0.))
    """
    a = as_square_matrices("slogdet", a)
    return SlogdetResult(apply(DET_SIGN, a), apply_matrix_op(LOG_DET, a))


def cholesky(a: TensorLike, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangular matrix `L` for which `L @ L.mT == a`.

    As in JAX, `a` is first averaged with its transpose. So the result depends on both triangles, just as its gradient
    says.

    Args:
        a: A symmetric, positive definite matrix, or a batch of them.
        upper: Whether to return the upper triangular `L.mT` instead.

    Shapes:
        - Input and output: `(..., n, n)`.

    Examples:
        >>> mg.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    a = as_square_matrices("cholesky", a)
    lower = apply_matrix_op(CHOLESKY, symmetric_part(a))
    return lower.mT if upper else lower
