"""The rank of a matrix, its pseudo-inverse, and least squares.

All three take the singular value decomposition `A = U diag(s) V'`, where `'` is the transpose, and count the singular
values below some cutoff as zero. The rank is the number of the others, which are **kept**. The pseudo-inverse is
`V diag(1 / s) U'` over the kept values, and the least-squares solution is the pseudo-inverse times the right-hand side.

The ops `PINV` and `RANK` take a matrix with at least as many rows as columns, and a row of three **limits**. A singular
value is kept if it is above all three:

1. a fraction of the largest singular value;
2. a fixed number;
3. what relative errors of this size in the matrix's elements could make of a zero (see `_default_limits`).

Their C kernels need no SVD. They show from a QR factorisation that all the values are kept, or else leave it to NumPy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad.core import Array, ArrayModule, Tensor, apply, float64, int64, no_grad
from minigrad.core.errors import ShapeError
from minigrad.linalg.eigh_and_svd import svd, svdvals_without_vectors
from minigrad.linalg.lapack import singular_values, thin_svd
from minigrad.linalg.shared import as_matrices, define_matrix_op
from minigrad.ops.checks import check_range
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, as_tensor, promote

_ELEMENT_ERROR = 2  # how many units in the last place each element of a matrix is assumed to be off by
_RELATIVE, _ABSOLUTE, _IN_ELEMENTS = range(3)  # the position of each limit in their row


def _is_kept(xp: ArrayModule, a: Array, s: Array, vt: Array | None, limits: Array) -> Array:
    """Return which singular values are kept. NaN counts as kept.

    Without the vectors `vt`, the third limit is replaced by a bound that is at least as high.
    """
    spread = (a * a).sum(axis=(-2, -1))[..., None] if vt is None else _spreads(xp, a, vt)
    # The spread may overflow, so it is used only where it counts.
    noise = xp.where(limits[..., _IN_ELEMENTS] > 0, limits[..., _IN_ELEMENTS] * xp.sqrt(spread), 0)
    return ~((s <= limits[..., _RELATIVE] * s[..., :1]) | (s <= limits[..., _ABSOLUTE]) | (s <= noise))


def _spreads(xp: ArrayModule, a: Array, vt: Array) -> Array:
    """Return the squared length of `abs(a) @ abs(v)` for each singular vector `v`."""
    products = xp.abs(a) @ xp.abs(vt).swapaxes(-1, -2)
    return (products * products).sum(axis=-2)


def _rank(xp: ArrayModule, a: Array, limits: Array) -> Array:
    """Count the kept values, and return the count as a float. The vectors are computed only if they may matter."""
    precise = a.astype(float64)
    is_kept = _is_kept(xp, precise, singular_values(xp, precise), None, limits)
    if (limits[..., _IN_ELEMENTS] > 0).sum() and not is_kept.all():
        _, s, vt = thin_svd(xp, precise)
        is_kept = _is_kept(xp, precise, s, vt, limits)
    return is_kept.sum(axis=-1).astype(a.dtype)


def _pinv(xp: ArrayModule, a: Array, limits: Array) -> Array:
    """Compute the pseudo-inverse, in float64."""
    precise = a.astype(float64)
    u, s, vt = thin_svd(xp, precise)
    reciprocals = xp.where(_is_kept(xp, precise, s, vt, limits), 1 / s, 0)[..., None, :]
    return (vt.swapaxes(-1, -2) * reciprocals @ u.swapaxes(-1, -2)).astype(a.dtype)


def _pinv_vjp(needs: Sequence[bool], g: Tensor, x: Tensor, a: Tensor, limits: Tensor) -> list[Tensor | None]:
    """Return the gradient of `A`, given the gradient `g` of its pseudo-inverse `X` (a vector-Jacobian product).

    For a small change `dA` that keeps the rank, Golub and Pereyra (1973) give `dX`, and the gradient follows:

        dX  = X X' dA' (I - A X) + (I - X A) dA' X' X - X dA X
        g_A = (I - A X) g' X X' + X' X g' (I - X A) - X' g X'

    No singular vectors appear in it, so repeated singular values need no special care.
    """
    # `A` is tall, and the brackets make each square product the size of its shorter side.
    first = g.mT @ (x @ x.mT)
    second = x.mT @ (x @ g.mT)
    return [first - a @ (x @ first) + second - second @ (x @ a) - x.mT @ (g @ x.mT), None]


PINV = define_matrix_op("pinv", _pinv, _pinv_vjp)
RANK = define_matrix_op("rank", _rank, vjp=None)


def _as_tall(a: Tensor) -> Tensor:
    """Return `a` or its transpose, whichever has at least as many rows as columns. Their singular values are equal."""
    return a if a.shape[-2] >= a.shape[-1] else a.mT


def _only_limit(position: int, limit: Tensor) -> Tensor:
    """Return a row of limits for each element of `limit`, with that element at one position and zeros elsewhere."""
    is_position = as_tensor(np.arange(3) == position, device=limit.device)
    return where(is_position, cast(limit.detach(), float64)[..., None, None], 0)


def _given_limits(name: str, a: Tensor, tolerance: TensorLike, position: int = _RELATIVE) -> Tensor:
    """Return the limits for a tolerance that the user has given. `name` is the caller's, for errors."""
    with no_grad():
        limit = as_tensor(tolerance, a.dtype, a.device)
        broadcast_shapes(f"{name} of {a.shape} with a tolerance of {limit.shape}", a.shape[:-2], limit.shape)
        check_range(limit, 0, np.inf, lambda bad: ValueError(f"{name}'s tolerance cannot be {bad}."))
        return _only_limit(position, limit)


def _default_limits(a: Tensor) -> Tensor:
    """Return the limits that drop the singular values which rounding could make.

    In float32, a cutoff in proportion to the largest value would drop genuine small values as soon as the columns
    differ in scale. But rounding moves each element only in proportion to itself. So a singular value that is due only
    to rounding is at most about epsilon times the length of `abs(a) @ abs(v)`, where `v` is its singular vector. That
    bound is the cutoff.
    """
    relative = max(a.shape[-2:]) * float(np.finfo(float64).eps)
    in_elements = 0.0 if a.dtype == float64 else _ELEMENT_ERROR * float(np.finfo(a.dtype).eps)
    return as_tensor(np.array([[relative, 0, in_elements]]), float64, a.device)


def _count_kept(a: Tensor, limits: Tensor) -> Tensor:
    return apply(RANK, _as_tall(a.detach()), limits).astype(int64)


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
    a = a.reshape(1, a.size) if a.ndim < 2 else a
    check_range(
        isfinite(a).all().astype(int64), 1, 1, lambda bad: ValueError("A matrix that is not finite has no rank.")
    )
    if tol is not None:
        return _count_kept(a, _given_limits("matrix_rank", a, tol, _ABSOLUTE))
    default = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)
    return _count_kept(a, _given_limits("matrix_rank", a, default if rtol is None else rtol))


def _pseudo_inverse(a: Tensor, limits: Tensor, has_cutoff: bool) -> Tensor:
    """Invert the kept singular values. With `has_cutoff`, the user chose which, so the others may be far from zero."""
    if a.shape[-2] < a.shape[-1]:
        return _pseudo_inverse(a.mT, limits, has_cutoff).mT.copy()
    if has_cutoff and a.requires_grad and a.size:
        # The derivative rule holds only if the dropped values are zero, so their part is subtracted from `a` first.
        _, s, vt = svd(a, full_matrices=False)
        is_dropped = s <= limits[..., _RELATIVE] * s[..., :1]
        dropped = where(is_dropped[..., None, :], vt.mT, 0)
        a = a - a @ dropped @ dropped.mT
        # Rounding leaves a little of the dropped values, so the cutoff moves as far from them as it safely can.
        limits = _only_limit(_ABSOLUTE, where(is_dropped, np.inf, s).min(-1) / 2)
    return apply(PINV, a, limits)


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
    limits = _default_limits(a) if rtol is None else _given_limits("pinv", a, rtol)
    return _pseudo_inverse(a, limits, has_cutoff=rtol is not None)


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
    s = svdvals_without_vectors(a)  # these are seldom differentiated
    columns = b[:, None] if b.ndim == 1 else b
    limits = _default_limits(a) if rcond is None else _given_limits("lstsq", a, rcond)

    # A product with the inverse of an ill-conditioned matrix loses many digits. So, as in NumPy, it is done in float64.
    dtype = a.dtype
    a, columns = cast(a, float64), cast(columns, float64)
    x = _pseudo_inverse(a, limits, has_cutoff=rcond is not None) @ columns
    residuals = (a @ x - columns).square().sum(-2)
    if a.shape[-2] <= a.shape[-1]:
        residuals = residuals[..., :0]
    solution = x[..., 0] if b.ndim == 1 else x
    return LstsqResult(cast(solution, dtype), cast(residuals, dtype), _count_kept(a, limits), s)
