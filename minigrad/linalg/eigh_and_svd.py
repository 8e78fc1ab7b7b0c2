"""Eigenvalues of symmetric matrices, and singular values, with their vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.core import Array, Primitive, Tensor, apply, define, mode
from minigrad.core.arrays import compute
from minigrad.core.slots import array_of
from minigrad.linalg import repeated_eigenvalues
from minigrad.linalg.qr_factorisation import completed
from minigrad.linalg.shared import finite_ones, matrices, square, thin_svd
from minigrad.ops import families
from minigrad.ops.creation import zeros_like
from minigrad.ops.diagonals import tril
from minigrad.ops.operands import TensorLike


def _eigh(xp: Any, a: Array, mixes: bool, nudges: bool) -> tuple[Array, ...]:
    a, spoilt = finite_ones(xp, a)
    w, v = xp.linalg.eigh(a)
    nudged, v = repeated_eigenvalues.mixed(xp, w, v) if mixes else (w, v)
    return (nudged if nudges else w) * spoilt[..., 0], v * spoilt


def _eigh_rule(needs: Sequence[bool], g: Any, out: Any, a: Tensor, **attrs: bool) -> list[Tensor]:
    (w, v), (g_w, g_v) = out, g
    g_w = zeros_like(w) if g_w is None else g_w
    if g_v is None or not a.size:
        return [v * g_w[..., None, :] @ v.mT]
    return [
        v
        @ repeated_eigenvalues.symmetric_part(w, g_w, v.mT @ g_v, repeated_eigenvalues.Scales("eigh", w, g_w, g_v))
        @ v.mT
    ]


def _singular_triplets(xp: Any, a: Array, mixes: bool, nudges: bool) -> tuple[Array, ...]:
    u, s, vt = thin_svd(xp, a)
    v = vt.swapaxes(-1, -2)
    nudged, u, v = repeated_eigenvalues.mixed(xp, s, u, v, frees_zeros=True) if mixes else (s, u, v)
    return u, nudged if nudges else s, v


def _svd_rule(needs: Sequence[bool], g: Any, out: Any, a: Tensor, **attrs: bool) -> list[Tensor]:
    """Townsend (2016), with the part that divides by gaps set apart from those that divide by the values."""
    u, s, v = out
    if (g[0] is None and g[2] is None) or not a.size:
        return [u * (0 if g[1] is None else g[1][..., None, :]) @ v.mT]
    g_u, g_s, g_v = (zeros_like(x) if grad is None else grad for x, grad in zip(out, g))
    if is_wide := a.shape[-2] < a.shape[-1]:
        u, v, g_u, g_v = v, u, g_v, g_u
    turn_u, turn_v, scales = u.mT @ g_u, v.mT @ g_v, repeated_eigenvalues.Scales("svd", s, g_s, g_u, g_v)
    apart = turn_u - turn_v
    outside = None if u.shape == v.shape else g_u - u @ turn_u
    spin, outside = repeated_eigenvalues.over_singular_values(s, (apart - apart.mT) / 2, outside, scales)
    left = u @ (repeated_eigenvalues.symmetric_part(s, g_s, turn_u + turn_v, scales) + spin)
    grad = (left if outside is None else left + outside) @ v.mT
    return [grad.mT if is_wide else grad]


def _run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
    return put_all_on_tape(primitive, inputs, attrs, compute(primitive, inputs[0].device, [array_of(inputs[0])], attrs))


def _decomposition(name: str, forward: Any, rule: Any) -> Primitive:
    """An op with several results. By `spans_devices`, its rule gets `None` for one that the program did not use."""
    return define(
        name,
        families.OPAQUE,
        lambda xp, a, **attrs: tuple(xp.asarray(x, order="C") for x in forward(xp, a, **attrs)),
        vjp=rule,
        batch=families.broadcasting,
        run=_run,
        spans_devices=True,
    )


EIGH = _decomposition("eigh", _eigh, _eigh_rule)
SVD = _decomposition("svd", _singular_triplets, _svd_rule)


def _decompose(primitive: Primitive, a: Tensor, with_vectors: bool) -> Any:
    """Ties are prepared for the rule only on the tape, and their values stay exact if they are all that is wanted."""
    return apply(primitive, a, mixes=a.requires_grad and mode.grad, nudges=with_vectors)


def _symmetric(name: str, a: TensorLike, triangle: str | None) -> Tensor:
    if triangle is not None:
        return from_triangle(name, a, triangle)
    a = square(name, a)
    return a / 2 + a.mT / 2


def from_triangle(name: str, a: TensorLike, triangle: str) -> Tensor:
    """The symmetric matrix that has the lower ("L") or the upper ("U") triangle of `a`."""
    a = square(name, a)
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f"{name}'s UPLO is 'L' or 'U', not {triangle!r}.")
    a = a if triangle.upper() == "L" else a.mT
    return tril(a) + tril(a, -1).mT


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def eigh(a: TensorLike, UPLO: str | None = None) -> EighResult:
    """The eigenvalues of a symmetric matrix in rising order, and its eigenvectors as columns.

    As in `cholesky`, `a` is averaged with its transpose first, unless `UPLO` names the triangle to read: "L" or "U".
    Where eigenvalues repeat, the gradient is right or raises.
    """
    return EighResult(*_decompose(EIGH, _symmetric("eigh", a, UPLO), True))


def eigvalsh(a: TensorLike, UPLO: str | None = None) -> Tensor:
    """The eigenvalues of `eigh` alone."""
    return _decompose(EIGH, _symmetric("eigvalsh", a, UPLO), False)[0]


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@overload
def svd(
    a: TensorLike, full_matrices: bool = ..., compute_uv: Literal[True] = ..., hermitian: bool = ...
) -> SVDResult: ...
@overload
def svd(a: TensorLike, full_matrices: bool = ..., *, compute_uv: Literal[False], hermitian: bool = ...) -> Tensor: ...
def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """`(U, S, Vh)`, with `S` falling. Without `full_matrices`, `U * S[..., None, :] @ Vh == a`.

    Without `compute_uv` it is `svdvals`. `hermitian` is NumPy's hint, and changes nothing.
    Where singular values repeat or are zero, the gradient is right or raises.

    >>> [part.shape for part in mg.linalg.svd(mg.ones((5, 2)), full_matrices=False)]
    [(5, 2), (2,), (2, 2)]
    """
    u, s, v = _decompose(SVD, matrices("svd", a), bool(compute_uv))
    if not compute_uv:
        return s
    return SVDResult(completed(u), s, completed(v).mT) if full_matrices else SVDResult(u, s, v.mT)


def svdvals(x: TensorLike, /) -> Tensor:
    """The singular values, largest first."""
    return _decompose(SVD, matrices("svdvals", x), False)[1]
