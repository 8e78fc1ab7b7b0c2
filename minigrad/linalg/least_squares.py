"""The rank, the pseudo-inverse and least squares. Each counts small singular values as zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Array, Tensor, apply, define, float64, no_grad
from minigrad.core.errors import ShapeError
from minigrad.linalg.eigh_and_svd import svd, svdvals
from minigrad.linalg.shared import matrices, thin_svd
from minigrad.ops import families
from minigrad.ops.checks import check_range
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote

_ROUNDINGS = 2  # how many units in the last place an element of a matrix is taken to be off by


def _pinv(xp: Any, a: Array, kept: Array) -> Array:
    u, s, vt = thin_svd(xp, a.astype(float64))
    return (vt.swapaxes(-1, -2) * xp.where(kept == 0, 0, 1 / s[..., None, :]) @ u.swapaxes(-1, -2)).astype(a.dtype)


def _pinv_rule(needs: Sequence[bool], g: Tensor, x: Tensor, a: Tensor, kept: Tensor) -> list[Tensor | None]:
    """Golub and Pereyra (1973), for a rank that stays the same. It has no vectors in it, so ties do not matter."""
    if is_wide := a.shape[-2] < a.shape[-1]:  # so that every square below is the small one
        g, x, a = g.mT, x.mT, a.mT
    left, right = g.mT @ (x @ x.mT), x.mT @ (x @ g.mT)
    grad = left - a @ (x @ left) + right - right @ (x @ a) - x.mT @ (g @ x.mT)
    return [grad.mT if is_wide else grad, None]


# Its second input is a row with 1 for each singular value that counts, and 0 for the rest.
PINV = define("pinv", families.MATRIX, _pinv, vjp=_pinv_rule)


def _counted(name: str, a: Tensor, s: Tensor, tolerance: TensorLike | None, is_relative: bool = True) -> Tensor:
    """Which of the singular values `s` are above the tolerance."""
    default = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)
    with no_grad():
        limit = as_tensor(default if tolerance is None else tolerance, a.dtype, a.device)
        broadcast_shapes(f"{name} of {a.shape} with a tolerance of {limit.shape}", a.shape[:-2], limit.shape)
        check_range(limit, 0, np.inf, lambda bad: ValueError(f"{name}'s tolerance cannot be {bad}."))
        return ~(s <= limit[..., None] * (s[..., :1] if is_relative else 1))


def _worth_inverting(name: str, a: Tensor, rtol: TensorLike | None) -> Tensor:
    """Which of the singular values of `a` are above `rtol`; or, with none, above what rounding alone could make.

    In float32, a cutoff in proportion to the largest value would drop real ones, as soon as the columns differ in
    scale. Rounding moves each element in proportion to itself, so it can make only `abs(a) @ abs(v)` times epsilon.
    """
    a = a.detach()
    if rtol is not None or a.dtype == float64:
        return _counted(name, a, svdvals(a), rtol)
    wide = (a if a.shape[-2] >= a.shape[-1] else a.mT).astype(float64)
    _, s, vt = svd(wide, full_matrices=False)
    noise = (abs(wide) @ abs(vt).mT).square().sum(-2).sqrt() * (_ROUNDINGS * float(np.finfo(a.dtype).eps))
    return _counted(name, wide, s, None) & ~(s <= noise)


def matrix_rank(
    A: TensorLike, tol: TensorLike | None = None, hermitian: bool = False, *, rtol: TensorLike | None = None
) -> Tensor:
    """How many singular values are above `tol`, or above `rtol` times the largest.

    The default is NumPy's: the dtype's epsilon times the longer side.
    """
    (a,) = promote(A, floating=True)
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, not both.")
    with no_grad():
        a = a.reshape(1, a.size) if a.ndim < 2 else a
        s = check_range(svdvals(a), 0, np.inf, lambda bad: ValueError("A matrix that is not finite has no rank."))
        return _counted("matrix_rank", a, s, rtol if tol is None else tol, tol is None).sum(-1)


def _inverse(a: Tensor, is_kept: Tensor, drops_much: bool) -> Tensor:
    kept = is_kept.astype(a.dtype)[..., None, :]
    if drops_much and a.requires_grad:  # the rule holds only if the dropped values are zero, so make them so
        u, _, vt = svd(a, full_matrices=False)
        is_tall = a.shape[-2] >= a.shape[-1]
        dropped = where(kept, 0, vt.mT if is_tall else u)
        a = a - (a @ dropped @ dropped.mT if is_tall else dropped @ (dropped.mT @ a))
    return apply(PINV, a, kept)


def pinv(
    a: TensorLike, rcond: TensorLike | None = None, hermitian: bool = False, *, rtol: TensorLike | None = None
) -> Tensor:
    """The pseudo-inverse. At a deficient rank, the gradient is for changes that keep the rank.

    Singular values up to `rtol` times the largest count as zero; NumPy also spells it `rcond`. By default, those
    do that rounding the elements could have made. `hermitian` is NumPy's hint, and changes nothing.
    """
    a = matrices("pinv", a)
    if rcond is not None and rtol is not None:
        raise ValueError("pinv takes rcond or rtol, not both.")
    rtol = rcond if rtol is None else rtol
    return _inverse(a, _worth_inverting("pinv", a, rtol), rtol is not None)


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def lstsq(a: TensorLike, b: TensorLike, rcond: TensorLike | None = None) -> LstsqResult:
    """The shortest `x` that brings `a @ x` nearest to `b`, with the squared errors, the rank and the singular values.

    `rcond` is as for `pinv`. As in NumPy the errors are empty unless `a` is tall, but here whatever its rank.

    >>> mg.linalg.lstsq([[1.0], [1.0]], [1.0, 3.0]).solution
    tensor([2.])
    """
    a, b = promote(a, b, floating=True)
    if not b.ndim or matrices("lstsq", a).shape[-2] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"lstsq got shapes {a.shape} and {b.shape}: b needs as many rows as a.")
    broadcast_shapes(f"lstsq of {a.shape} and {b.shape}", a.shape[:-2], b.shape[:-2])
    if isinstance(rcond, (int, float)) and rcond < 0:  # NumPy's old way to say "epsilon"
        rcond = float(np.finfo(float64).eps) if a.dtype == float64 else None
    s, columns = svdvals(a), b[:, None] if b.ndim == 1 else b
    is_kept = _counted("lstsq", a, s, rcond) if a.dtype == float64 else _worth_inverting("lstsq", a, rcond)
    # In doubles, as NumPy does, since a product with the inverse loses as many digits as the matrix is ill-conditioned.
    dtype, a, columns = a.dtype, cast(a, float64), cast(columns, float64)
    x = _inverse(a, is_kept, rcond is not None) @ columns
    errors = (a @ x - columns).square().sum(-2)
    errors = errors if a.shape[-2] > a.shape[-1] else errors[..., :0]
    return LstsqResult(cast(x[..., 0] if b.ndim == 1 else x, dtype), cast(errors, dtype), is_kept.sum(-1), s)
