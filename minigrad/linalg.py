"""Norms and matrix factorisations, as in `np.linalg`. Leading axes are batches."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from minigrad.core import Array, Primitive, Tensor, apply, define, each
from minigrad.core.errors import ShapeError
from minigrad.ops import families
from minigrad.ops.axes import Axes, some_axes, takes_axis
from minigrad.ops.creation import eye
from minigrad.ops.diagonals import tril
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import moveaxis, with_axes_kept

__all__ = ["cholesky", "det", "inv", "norm", "slogdet", "solve"]


def _identity(like: Tensor) -> Tensor:
    return eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _svd(xp: Any, a: Array) -> tuple[Array, Array, Array]:
    """NumPy raises on a matrix that is not finite; here that one's singular values are NaN."""
    finite = xp.isfinite(a).all((-2, -1))[..., None]
    u, s, vt = xp.linalg.svd(xp.where(finite[..., None], a, 0), full_matrices=False)
    return u, xp.where(finite, s, xp.nan), vt


def _cofactors(xp: Any, a: Array) -> Array:
    """det(a) times the transposed inverse, with no division, so it is right for a singular matrix too."""
    u, s, vt = _svd(xp, a)
    others = xp.where(xp.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return (u * others[..., None, :]) @ vt * xp.sign(xp.linalg.det(u @ vt))[..., None, None]


def _cofactors_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    return ((g * out).sum((-2, -1), keepdims=True) * out - out @ g.mT @ out) / det(a)[..., None, None]


def _solve_rule(needs: list[bool], g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
    for_b = apply(SOLVE, a.mT, g)
    return [-for_b @ out.mT if needs[0] else None, for_b]


def _cholesky_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """Murray (2016), for a symmetric matrix."""
    inner = tril(out.mT @ g) * (1 - _identity(out) / 2)
    whole = apply(SOLVE, out.mT, apply(SOLVE, out.mT, inner).mT)
    return (whole + whole.mT) / 2


def _bases(xp: Any, a: Array) -> Array:
    u, _, vt = _svd(xp, a)
    return xp.concatenate([u, vt.swapaxes(-1, -2)], axis=-2)


def _left_and_right(bases: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    return bases[..., : a.shape[-2], :], bases[..., a.shape[-2] :, :]


def _singular_values_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    u, v = _left_and_right(apply(SINGULAR_VECTORS, a), a)
    return (u * where(out == 0, 0, g)[..., None, :]) @ v.mT


def _singular_vectors_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """Townsend (2016). It needs singular values that differ and are not zero."""
    (u, v), (g_u, g_v), s = _left_and_right(out, a), _left_and_right(g, a), apply(SINGULAR_VALUES, a)[..., None, :]
    gaps = where(_identity(s), 0, 1 / (s * s - (s * s).mT))
    turn_u, turn_v = u.mT @ g_u, v.mT @ g_v
    inside = gaps * ((turn_u - turn_u.mT) * s + s.mT * (turn_v - turn_v.mT))
    return (u @ inside + (g_u - u @ turn_u) / s) @ v.mT + u @ ((g_v - v @ turn_v) / s).mT


def _define(name: str, forward: Any, *rule: Any) -> Primitive:
    return define(name, families.MATRIX, forward, vjp=each(*rule) if rule else None)


SOLVE: Primitive = define("solve", families.MATRIX, lambda xp, a, b: xp.linalg.solve(a, b), vjp=_solve_rule)
COFACTORS = _define("cofactors", _cofactors, _cofactors_rule)
DET = _define("det", lambda xp, a: xp.linalg.det(a), lambda g, out, a: chain(g[..., None, None], apply(COFACTORS, a)))
LOG_DET = _define("log_det", lambda xp, a: xp.linalg.slogdet(a)[1], lambda g, out, a: g[..., None, None] * inv(a).mT)
DET_SIGN = _define("det_sign", lambda xp, a: xp.linalg.slogdet(a)[0], lambda g, out, a: chain(0, a))
CHOLESKY = _define("cholesky", lambda xp, a: xp.linalg.cholesky(a), _cholesky_rule)
SINGULAR_VALUES = _define("singular_values", lambda xp, a: _svd(xp, a)[1], _singular_values_rule)
SINGULAR_VECTORS = _define("singular_vectors", _bases, _singular_vectors_rule)  # U on top of V


def _square(name: str, a: TensorLike) -> Tensor:
    (a,) = promote(a, floating=True)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} needs square matrices, but got shape {a.shape}.")
    return a


def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """The `x` for which `a @ x == b`. A singular `a` raises `np.linalg.LinAlgError`."""
    a, b = promote(a, b, floating=True)
    if not b.ndim or _square("solve", a).shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"solve got shapes {a.shape} and {b.shape}: b needs as many rows as a.")
    broadcast_shapes(f"solve of {a.shape} and {b.shape}", a.shape[:-2], b.shape[:-2])
    return apply(SOLVE, a, b[:, None]).squeeze(-1) if b.ndim == 1 else apply(SOLVE, a, b)


def inv(a: TensorLike) -> Tensor:
    """The inverse. A singular matrix raises `np.linalg.LinAlgError`."""
    a = _square("inv", a)
    return apply(SOLVE, a, _identity(a))


def det(a: TensorLike) -> Tensor:
    """The determinant. Its gradient is right for a singular matrix too; its second derivative there is NaN."""
    return apply(DET, _square("det", a))


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def slogdet(a: TensorLike) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size."""
    a = _square("slogdet", a)
    return SlogdetResult(apply(DET_SIGN, a), apply(LOG_DET, a))


def cholesky(a: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.mT == a`, for a positive definite `a`.

    As in JAX, `a` is averaged with its transpose first, so that the gradient is the true one.
    """
    a = _square("cholesky", a)
    lower = apply(CHOLESKY, a / 2 + a.mT / 2)
    return lower.mT if upper else lower


@takes_axis
def norm(x: TensorLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """A vector norm over one axis, or a matrix norm over two. At zero, the gradient is zero.

    >>> mg.linalg.norm(mg.tensor([3e20, 4e20])) / 1e20
    tensor(5.)
    """
    (x,) = promote(x, floating=True)
    axes = some_axes("norm", axis, x.shape)
    if ord is None or (ord == "fro" and len(axes) == 2):
        out = _vector_norm(x, 2, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        out = _vector_norm(x, ord, axes)
    elif len(axes) == 2 and ord in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        matrices = moveaxis(x, axes, (-2, -1))
        sizes = (
            apply(SINGULAR_VALUES, matrices)
            if ord in ("nuc", 2, -2)
            else abs(matrices).sum(-2 if ord in (1, -1) else -1)
        )
        out = sizes.sum(-1) if isinstance(ord, str) else _vector_norm(sizes, math.inf * ord, (sizes.ndim - 1,))
    else:
        raise ShapeError(f"norm has no ord={ord!r} over {len(axes)} axes of shape {x.shape}.", "Pass one axis, or two.")
    return with_axes_kept(out, x, axes) if keepdims else out


def _vector_norm(x: Tensor, p: float, axes: tuple[int, ...]) -> Tensor:
    if p == 0:
        return abs(x).sign().sum(axes)
    if p == 1 or not math.prod(x.shape[i] for i in axes):
        return abs(x).sum(axes)
    if math.isinf(p):
        return abs(x).max(axes) if p > 0 else abs(x).min(axes)
    peak = abs(x.detach()).max(axes)
    unit = where(isfinite(peak) & (peak > 0), peak, 1)  # in units of the largest element, no power overflows
    scaled = x / with_axes_kept(unit, x, axes)
    total = (scaled.square() if p == 2 else abs(scaled) ** p).sum(axes)
    return abs(total ** (1 / p) * unit)  # abs passes no gradient at 0
