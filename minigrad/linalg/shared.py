"""What the factorisations share."""

from __future__ import annotations

import math
from typing import Any

from minigrad.core import Array, Primitive, Tensor, define, each
from minigrad.core.errors import ShapeError, TapeError
from minigrad.ops import families
from minigrad.ops.checks import check_range
from minigrad.ops.creation import eye
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, promote


def factorisation(name: str, forward: Any, *rule: Any) -> Primitive:
    return define(name, families.MATRIX, forward, vjp=each(*rule) if rule else None)


def matrices(name: str, a: TensorLike) -> Tensor:
    (a,) = promote(a, floating=True)
    if a.ndim < 2:
        raise ShapeError(f"{name} needs a matrix, or a stack of them, but got shape {a.shape}.")
    return a


def square(name: str, a: TensorLike) -> Tensor:
    (a,) = promote(a, floating=True)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} needs square matrices, but got shape {a.shape}.")
    return a


def identity(like: Tensor) -> Tensor:
    return eye(like.shape[-1], dtype=like.dtype, device=like.device)


def finite_ones(xp: Any, a: Array) -> tuple[Array, Array]:
    """`a` with zeros for each matrix that is not finite, which NumPy refuses; and NaN for those, 1 for the rest."""
    is_finite = xp.isfinite(a).all((-2, -1))[..., None, None]
    return xp.where(is_finite, a, 0), xp.where(is_finite, 1, xp.nan).astype(a.dtype)


def thin_svd(xp: Any, a: Array) -> tuple[Array, Array, Array]:
    a, spoilt = finite_ones(xp, a)
    u, s, vt = xp.linalg.svd(a, full_matrices=False)
    return u * spoilt, s * spoilt[..., 0], vt * spoilt


def refuse_gradient(is_lost: Tensor, problem: str, cure: str) -> None:
    """Raise if any is true. It is an op, so a compiled step raises too."""
    check_range(is_lost.sum(), 0, 0, lambda count: TapeError(problem, cure))


def no_slope(x: Tensor, is_lost: Tensor) -> Tensor | float:
    """Zeros, whose derivative by `x` is NaN in some places.

    A rule that looks at the values of its gradient is not linear there, so `jvp` must not take it to be.
    """
    return chain(x - x.detach(), where(is_lost, math.nan, 0).astype(x.dtype)) if x.requires_grad else 0
