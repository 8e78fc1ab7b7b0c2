"""The rank of a matrix, its pseudo-inverse, and least squares.

All three take the singular value decomposition `A = U diag(s) V'`, where `'` is the transpose, and count the singular
values below some cutoff as zero. The rank is the number of the others, which are **kept**. The pseudo-inverse is
`V diag(1 / s) U'` over the kept values, and the least-squares solution is the pseudo-inverse times the right-hand side.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad.core import Array, ArrayModule, Tensor, apply, define, float64, no_grad
from minigrad.core.errors import ShapeError
from minigrad.linalg.eigh_and_svd import svd, svdvals
from minigrad.linalg.shared import as_matrices, thin_svd
from minigrad.ops import families
from minigrad.ops.checks import check_range
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote

_ELEMENT_ERROR = 2  # how many units in the last place each element of a matrix is assumed to be off by


def _pinv(xp: ArrayModule, a: Array, kept: Array) -> Array:
    """Compute the pseudo-inverse in float64. `kept` is a row with 1 for each singular value to keep, else 0."""
    u, s, vt = thin_svd(xp, a.astype(float64))
    reciprocals = xp.where(kept == 0, 0, 1 / s[..., None, :])
    return (vt.swapaxes(-1, -2) * reciprocals @ u.swapaxes(-1, -2)).astype(a.dtype)


def _pinv_vjp(needs: Sequence[bool], g: Tensor, x: Tensor, a: Tensor, kept: Tensor) -> list[Tensor | None]:
    """Return the gradient of `A`, given the gradient `g` of its pseudo-inverse `X` (a vector-Jacobian product).

    For a small change `dA` that keeps the rank, Golub and Pereyra (1973) give `dX`, and the gradient follows:

        dX  = X X' dA' (I - A X) + (I - X A) dA' X' X - X dA X
        g_A = (I - A X) g' X X' + X' X g' (I - X A) - X' g X'

    No singular vectors appear in it, so repeated singular values need no special care.
    """
    is_wide = a.shape[-2] < a.shape[-1]
    if is_wide:  # work on the transpose, so that each square product below has the size of the shorter side
        g, x, a = g.mT, x.mT, a.mT
    first = g.mT @ (x @ x.mT)
    second = x.mT @ (x @ g.mT)
    grad = first - a @ (x @ first) + second - second @ (x @ a) - x.mT @ (g @ x.mT)
    return [grad.mT if is_wide else grad, None]


PINV = define("pinv", families.MATRIX, _pinv, vjp=_pinv_vjp)


def _above_tolerance(name: str, a: Tensor, s: Tensor, tolerance: TensorLike | None, is_relative: bool = True) -> Tensor:
    """Return which of `s`, the singular values of `a`, are above the tolerance. NaN counts as above.

    If `is_relative`, the tolerance is a fraction of the largest value. `name` is the caller's, for errors.
    """
    default = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)
    with no_grad():
        limit = as_tensor(default if tolerance is None else tolerance, a.dtype, a.device)
        broadcast_shapes(f"{name} of {a.shape} with a tolerance of {limit.shape}", a.shape[:-2], limit.shape)
        check_range(limit, 0, np.inf, lambda bad: ValueError(f"{name}'s tolerance cannot be {bad}."))
        return ~(s <= limit[..., None] * (s[..., :1] if is_relative else 1))


def _values_to_keep(name: str, a: Tensor, rtol: TensorLike | None) -> Tensor:
    """Return which singular values of `a` to invert: those above `rtol`, or by default, above what rounding could make.

    In float32, a cutoff in proportion to the largest value would drop genuine small values as soon as the columns
    differ in scale. But rounding moves each element only in proportion to itself. So a singular value that is due only
    to rounding is at most about epsilon times the length of `abs(a) @ abs(v)`, where `v` is its singular vector. That
    bound is the cutoff.
    """
    a = a.detach()
    if rtol is not None or a.dtype == float64:
        return _above_tolerance(name, a, svdvals(a), rtol)
    tall = (a if a.shape[-2] >= a.shape[-1] else a.mT).astype(float64)
    _, s, vt = svd(tall, full_matrices=False)
    noise = (abs(tall) @ abs(vt).mT).square().sum(-2).sqrt() * (_ELEMENT_ERROR * float(np.finfo(a.dtype).eps))
    return _above_tolerance(name, tall, s, None) & ~(s <= noise)


def matrix_rank(
    A: TensorLike, tol: TensorLike | None = None, hermitian: bool = False, *, rtol: TensorLike | None = None
) -> Tensor:
    """Return the rank of a matrix, which is the number of its singular values that are above a cutoff.

    Args:
        A: A matrix, or a batch of them. A vector counts as one row. A NaN or an infinity raises `ValueError`.
        tol: The cutoff itself. Give at most one of `tol` and `rtol`.
        hermitian: NumPy's hint that `A` is symmetric. It has no effect.
        rtol: The cutoff as a fraction of the largest singular value. As in NumPy, the default is the dtype's epsilon
            times `max(m, n)`.

    Shapes:
        - `A`: `(..., m, n)`.
        - `tol` and `rtol`: one number, or `(...)` for a cutoff for each matrix.
        - Output: `(...)`, of integers.

    Examples:
        >>> mg.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]])
        tensor(1)
    """
    (a,) = promote(A, floating=True)
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, not both.")
    with no_grad():
        a = a.reshape(1, a.size) if a.ndim < 2 else a
        s = check_range(svdvals(a), 0, np.inf, lambda bad: ValueError("A matrix that is not finite has no rank."))
        is_relative = tol is None
        return _above_tolerance("matrix_rank", a, s, rtol if is_relative else tol, is_relative).sum(-1)


def _pseudo_inverse(a: Tensor, is_kept: Tensor, has_cutoff: bool) -> Tensor:
    """Invert the kept singular values. With `has_cutoff`, the user chose which, so the others may be far from zero."""
    kept = is_kept.astype(a.dtype)[..., None, :]
    if has_cutoff and a.requires_grad:
        # The derivative rule holds only if the dropped values are zero, so their part is subtracted from `a` first.
        u, _, vt = svd(a, full_matrices=False)
        if a.shape[-2] >= a.shape[-1]:
            dropped = where(kept, 0, vt.mT)
            a = a - a @ dropped @ dropped.mT
        else:
            dropped = where(kept, 0, u)
            a = a - dropped @ (dropped.mT @ a)
    return apply(PINV, a, kept)


def pinv(
    a: TensorLike, rcond: TensorLike | None = None, hermitian: bool = False, *, rtol: TensorLike | None = None
) -> Tensor:
    """Return the Moore-Penrose pseudo-inverse, which extends the inverse to matrices that are singular or not square.

    `pinv(a) @ b` is the solution of `linalg.lstsq`. If `a` does not have full rank, the gradient holds for those
    changes of `a` that keep its rank.

    Args:
        a: A matrix, or a batch of them.
        rcond: NumPy's other name for `rtol`. Give at most one of the two.
        hermitian: NumPy's hint that `a` is symmetric. It has no effect.
        rtol: Singular values up to `rtol` times the largest count as zero. By default, a value counts as zero if
            rounding the elements of `a` could have produced it.

    Shapes:
        - `a`: `(..., m, n)`.
        - `rtol`: one number, or `(...)` for a cutoff for each matrix.
        - Output: `(..., n, m)`.

    Examples:
        >>> mg.linalg.pinv([[1.0], [1.0]]).tolist()
        [[0.5, 0.5]]
    """
    a = as_matrices("pinv", a)
    if rcond is not None and rtol is not None:
        raise ValueError("pinv takes rcond or rtol, not both.")
    rtol = rcond if rtol is None else rtol
    return _pseudo_inverse(a, _values_to_keep("pinv", a, rtol), has_cutoff=rtol is not None)


class LstsqResult(NamedTuple):
    """The result of `lstsq`, which describes the fields."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def lstsq(a: TensorLike, b: TensorLike, rcond: TensorLike | None = None) -> LstsqResult:
    r"""Return the least-squares solution of `a @ x == b`. If several are equally good, it is the shortest.

    $$
    \min_x \| A x - b \|^2
    $$

    Args:
        a: A matrix, or a batch of them.
        b: The right-hand side: one vector, or matrices with a right-hand side in each column.
        rcond: The cutoff for small singular values, as in `linalg.pinv`.

    Returns:
        The named tuple `(solution, residuals, rank, singular_values)`, whose last two are those of `a`. `residuals` has
        the sum of squared errors for each right-hand side. As in NumPy it is empty unless `m > n`, but unlike NumPy's
        it is given whatever the rank is.

    Shapes:
        - `a`: `(..., m, n)`.
        - `b`: `(m,)` or `(..., m, k)`. The batch axes of `a` and `b` broadcast.
        - `solution`: `(..., n)` or `(..., n, k)`.
        - `residuals`: `(..., 1)` or `(..., k)`, or if it is empty, `(..., 0)`.
        - `rank`: `(...)`.
        - `singular_values`: `(..., min(m, n))`.

    Examples:
        The constant that best fits the numbers 1 and 3:

        >>> mg.linalg.lstsq([[1.0], [1.0]], [1.0, 3.0]).solution
        tensor([2.])
    """
    a, b = promote(a, b, floating=True)
    row_axis = -1 if b.ndim == 1 else -2
    if not b.ndim or as_matrices("lstsq", a).shape[-2] != b.shape[row_axis]:
        raise ShapeError(f"lstsq got shapes {a.shape} and {b.shape}: b needs as many rows as a.")
    broadcast_shapes(f"lstsq of {a.shape} and {b.shape}", a.shape[:-2], b.shape[:-2])
    if isinstance(rcond, (int, float)) and rcond < 0:  # this is NumPy's old way to ask for the dtype's epsilon
        rcond = float(np.finfo(float64).eps) if a.dtype == float64 else None
    s = svdvals(a)
    columns = b[:, None] if b.ndim == 1 else b
    is_kept = _above_tolerance("lstsq", a, s, rcond) if a.dtype == float64 else _values_to_keep("lstsq", a, rcond)

    # A product with the inverse of an ill-conditioned matrix loses many digits. So, as in NumPy, it is done in float64.
    dtype = a.dtype
    a, columns = cast(a, float64), cast(columns, float64)
    x = _pseudo_inverse(a, is_kept, has_cutoff=rcond is not None) @ columns
    residuals = (a @ x - columns).square().sum(-2)
    if a.shape[-2] <= a.shape[-1]:
        residuals = residuals[..., :0]
    return LstsqResult(cast(x[..., 0] if b.ndim == 1 else x, dtype), cast(residuals, dtype), is_kept.sum(-1), s)
