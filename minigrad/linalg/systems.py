"""Square systems of equations, determinants and Cholesky's factor. Small ones have C kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from minigrad.core import Array, Primitive, Tensor, apply, define
from minigrad.core.errors import ShapeError
from minigrad.linalg.shared import factorisation, identity, square, thin_svd
from minigrad.ops import families
from minigrad.ops.diagonals import tril, triu
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.ordering import flip
from minigrad.porting.hooks import advised


def _cofactors(xp: Any, a: Array) -> Array:
    """det(a) times the transposed inverse, with no division, so it is right for a singular matrix too."""
    u, s, vt = thin_svd(xp, a)
    others = xp.where(xp.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return (u * others[..., None, :]) @ vt * xp.sign(xp.linalg.det(u @ vt))[..., None, None]


def _cofactors_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    return ((g * out).sum((-2, -1), keepdims=True) * out - out @ g.mT @ out) / det(a)[..., None, None]


def _solve_rule(needs: list[bool], g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
    for_b = apply(SOLVE, a.mT, g)
    return [-for_b @ out.mT if needs[0] else None, for_b]


def _cholesky_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """Murray (2016), for a symmetric matrix."""
    inner = tril(out.mT @ g) * (1 - identity(out) / 2)
    whole = apply(SOLVE, out.mT, apply(SOLVE, out.mT, inner).mT)
    return (whole + whole.mT) / 2


SOLVE: Primitive = define("solve", families.MATRIX, lambda xp, a, b: xp.linalg.solve(a, b), vjp=_solve_rule)
COFACTORS = factorisation("cofactors", _cofactors, _cofactors_rule)
DET = factorisation(
    "det", lambda xp, a: xp.linalg.det(a), lambda g, out, a: chain(g[..., None, None], apply(COFACTORS, a))
)
LOG_DET = factorisation(
    "log_det", lambda xp, a: xp.linalg.slogdet(a)[1], lambda g, out, a: g[..., None, None] * inv(a).mT
)
DET_SIGN = factorisation("det_sign", lambda xp, a: xp.linalg.slogdet(a)[0], lambda g, out, a: chain(0, a))
CHOLESKY = factorisation("cholesky", lambda xp, a: xp.linalg.cholesky(a), _cholesky_rule)


def _system(name: str, a: TensorLike, b: TensorLike) -> tuple[Tensor, Tensor]:
    a, b = promote(a, b, floating=True)
    if not b.ndim or square(name, a).shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"{name} got shapes {a.shape} and {b.shape}: b needs as many rows as a.")
    broadcast_shapes(f"{name} of {a.shape} and {b.shape}", a.shape[:-2], b.shape[:-2])
    return a, b


def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """The `x` for which `a @ x == b`. A singular `a` raises `np.linalg.LinAlgError`."""
    a, b = _system("solve", a, b)
    return apply(SOLVE, a, b[:, None]).squeeze(-1) if b.ndim == 1 else apply(SOLVE, a, b)


@advised
def solve_triangular(a: TensorLike, b: TensorLike, *, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """As `solve`, but it reads only the upper triangle of `a`, or the lower. The arguments are SciPy's."""
    a, b = _system("solve_triangular", a, b)
    a = where(identity(a), 1, a) if unit_diagonal else a
    if not lower:
        return solve(triu(a), b)
    # Upside down it is upper triangular, so that elimination swaps no rows and only substitutes.
    rows = -min(b.ndim, 2)
    return flip(solve(triu(flip(a, (-2, -1))), flip(b, rows)), rows).copy()


def inv(a: TensorLike) -> Tensor:
    """The inverse. A singular matrix raises `np.linalg.LinAlgError`."""
    a = square("inv", a)
    return apply(SOLVE, a, identity(a))


def det(a: TensorLike) -> Tensor:
    """The determinant. Its gradient is right for a singular matrix too; its second derivative there is NaN."""
    return apply(DET, square("det", a))


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def slogdet(a: TensorLike) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size."""
    a = square("slogdet", a)
    return SlogdetResult(apply(DET_SIGN, a), apply(LOG_DET, a))


def cholesky(a: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.mT == a`, for a positive definite `a`.

    As in JAX, `a` is averaged with its transpose first, so that the gradient is the true one.
    """
    a = square("cholesky", a)
    lower = apply(CHOLESKY, a / 2 + a.mT / 2)
    return lower.mT if upper else lower
