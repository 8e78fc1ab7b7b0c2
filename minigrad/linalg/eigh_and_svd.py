"""The eigendecomposition of a symmetric matrix, and the singular value decomposition (SVD) of any matrix.

The forwards call NumPy or CuPy, as `xp`. The derivative rules, or vjps (vector-Jacobian products), divide by the gaps
between the values. A **tie** is a group of equal values, whose gaps are zero, and `repeated_eigenvalues.py` deals with
those.

In the docstrings, `dX` is a small change in `X`, `X'` is its transpose, `g_X` is its gradient, and `skew(X)` is
`(X - X') / 2`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.core import Array, ArrayModule, Attrs, Primitive, Tensor, define, mode
from minigrad.core.arrays import compute
from minigrad.core.slots import array_of
from minigrad.linalg.lapack import decompose, singular_values, thin_svd
from minigrad.linalg.qr_factorisation import complete_basis
from minigrad.linalg.repeated_eigenvalues import (
    Tolerances,
    are_known_to_differ,
    divide_by_singular_values,
    rotate_ties,
    symmetric_gradient,
)
from minigrad.linalg.shared import as_matrices, as_square_matrices, symmetric_part
from minigrad.linalg.tolerant import apply_matrix_op
from minigrad.ops import families
from minigrad.ops.creation import zeros_like
from minigrad.ops.diagonals import tril
from minigrad.ops.operands import TensorLike


def _eigh(xp: ArrayModule, a: Array, has_vectors: bool, rotates_ties: bool, nudges_values: bool) -> Sequence[Array]:
    """Return the eigenvalues and eigenvectors. `_decompose` explains the options."""
    if not has_vectors:
        return decompose(xp, lambda x: [np.linalg.eigvalsh(x) if xp is np else xp.linalg.eigh(x)[0]], a)
    w, v = decompose(xp, xp.linalg.eigh, a)
    if rotates_ties:
        nudged, v = rotate_ties(xp, w, v)
        if nudges_values:
            w = nudged
    return w, v


def _eigh_vjp(
    needs: Sequence[bool], g: Sequence[Tensor | None], out: Sequence[Tensor], a: Tensor, **attrs: bool
) -> list[Tensor]:
    """Return the gradient of `A = V diag(w) V'`.

    With `P = V' dA V`, the values change by `dw[i] = P[i, i]`, and vector `j` gains `P[i, j] / (w[j] - w[i])` times
    vector `i`. So, dividing element by element and only off the diagonal:

        g_A = V (diag(g_w) + skew(V' g_V) / (w[j] - w[i])) V'
    """
    if not attrs["has_vectors"]:
        out, g = _decompose(EIGH, a, has_vectors=True), (g[0], None)
    w, v = out
    g_w, g_v = g
    if g_w is None:
        g_w = zeros_like(w)
    if g_v is None or not a.size:
        return [v * g_w[..., None, :] @ v.mT]
    g_v_in_basis = v.mT @ g_v
    tolerances = None if are_known_to_differ(w) else Tolerances("eigh", w, g_w, g_v)
    return [v @ symmetric_gradient(w, g_w, g_v_in_basis, tolerances) @ v.mT]


def _svd(xp: ArrayModule, a: Array, has_vectors: bool, rotates_ties: bool, nudges_values: bool) -> Sequence[Array]:
    """Return `U`, `s` and `V`, which is not transposed, of the thin SVD. `_decompose` explains the options."""
    if not has_vectors:
        return [singular_values(xp, a)]
    u, s, vt = thin_svd(xp, a)
    v = vt.swapaxes(-1, -2)
    if rotates_ties:
        # The vectors of a singular value of zero are arbitrary, so those may be replaced as well.
        nudged, u, v = rotate_ties(xp, s, u, v, replaces_null_vectors=True)
        if nudges_values:
            s = nudged
    return u, s, v


def _svd_vjp(
    needs: Sequence[bool], g: Sequence[Tensor | None], out: Sequence[Tensor], a: Tensor, **attrs: bool
) -> list[Tensor]:
    """Return the gradient of `A = U diag(s) V'`, after Townsend (2016).

    With `P = U' dA V`, the values change by `ds[i] = P[i, i]`. The symmetric part of `P` rotates `U` and `V` together,
    as in `eigh`, and its antisymmetric part rotates them against each other. If `A` is tall, `U` can also leave the
    space that its columns span. Each of these gives one term, with the divisions element by element:

        together = diag(g_s) + skew(U' g_U + V' g_V) / (s[j] - s[i])
        against  = skew(U' g_U - V' g_V) / (s[j] + s[i])
        outside  = (I - U U') g_U / s[j]
        g_A      = (U (together + against) + outside) V'

    The first is 0 / 0 at a tie, and the other two where singular values are zero.
    """
    if not attrs["has_vectors"]:
        out, g = _decompose(SVD, a, has_vectors=True), (None, g[0], None)
    u, s, v = out
    if (g[0] is None and g[2] is None) or not a.size:  # only the values have a gradient
        return [u * (0 if g[1] is None else g[1][..., None, :]) @ v.mT]
    g_u, g_s, g_v = (zeros_like(x) if grad is None else grad for x, grad in zip(out, g))
    is_wide = a.shape[-2] < a.shape[-1]
    if is_wide:  # work on the transpose, which is tall
        u, v = v, u
        g_u, g_v = g_v, g_u
    g_u_in_basis = u.mT @ g_u
    g_v_in_basis = v.mT @ g_v
    tolerances = None if are_known_to_differ(s, from_zero=True) else Tolerances("svd", s, g_s, g_u, g_v)
    difference = g_u_in_basis - g_v_in_basis
    outside = None if u.shape == v.shape else g_u - u @ g_u_in_basis
    against, outside = divide_by_singular_values(s, (difference - difference.mT) / 2, outside, tolerances)
    together = symmetric_gradient(s, g_s, g_u_in_basis + g_v_in_basis, tolerances)
    left = u @ (together + against)
    if outside is not None:
        left = left + outside
    grad = left @ v.mT
    return [grad.mT if is_wide else grad]


def _run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> tuple[Tensor, ...]:
    """Run a decomposition in eager mode. `apply` cannot do so by itself, since there are several results."""
    arrays = compute(primitive, inputs[0].device, [array_of(inputs[0])], attrs)
    return put_all_on_tape(primitive, inputs, attrs, arrays)


def _define_decomposition(
    name: str, forward: Callable[..., Sequence[Array]], vjp: Callable[..., list[Tensor]]
) -> Primitive:
    """Define an op with several results.

    `spans_devices` lets an op's inputs be on different devices. It is set here only for its second effect: for a result
    that the program did not use, `vjp` gets `None` and not zeros.
    """
    return define(
        name,
        families.OPAQUE,  # the compiler cannot look inside such an op
        lambda xp, a, **attrs: tuple(xp.asarray(x, order="C") for x in forward(xp, a, **attrs)),
        vjp=vjp,
        batch=families.broadcasting,
        run=_run,
        spans_devices=True,
    )


EIGH: Primitive = _define_decomposition("eigh", _eigh, _eigh_vjp)
SVD: Primitive = _define_decomposition("svd", _svd, _svd_vjp)


def _may_get_gradient(a: Tensor) -> bool:
    return a.requires_grad and mode.grad


def _decompose(primitive: Primitive, a: Tensor, has_vectors: bool, nudges_values: bool = False) -> Any:
    """Apply `EIGH` or `SVD`, and return its tuple of results.

    Without `has_vectors`, the only result is the values, and the derivative rule has to find the vectors itself.

    If a gradient may follow, the vectors of each tie are rotated by an arbitrary angle (`rotates_ties`). If the user
    gets the vectors, the tied values are then also moved off any round number, by about a rounding error
    (`nudges_values`). `repeated_eigenvalues.py` explains why the derivative rule needs both.
    """
    return apply_matrix_op(
        primitive, a, has_vectors=has_vectors, rotates_ties=_may_get_gradient(a), nudges_values=nudges_values
    )


def _as_symmetric(name: str, a: TensorLike, triangle: str | None) -> Tensor:
    """Return `a` made symmetric: from the given triangle, or if there is none, by averaging it with its transpose."""
    if triangle is not None:
        return from_triangle(name, a, triangle)
    a = as_square_matrices(name, a)
    return symmetric_part(a)


def from_triangle(name: str, a: TensorLike, triangle: str) -> Tensor:
    """Return the symmetric matrix that has the lower ("L") or the upper ("U") triangle of `a`."""
    a = as_square_matrices(name, a)
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f"{name}'s UPLO is 'L' or 'U', not {triangle!r}.")
    a = a if triangle.upper() == "L" else a.mT
    return tril(a) + tril(a, -1).mT


class EighResult(NamedTuple):
    """The result of `eigh`. Column `i` of `eigenvectors` belongs to element `i` of `eigenvalues`."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def eigh(a: TensorLike, UPLO: str | None = None) -> EighResult:
    r"""Return the eigenvalues $w$ of a symmetric matrix in rising order, and its eigenvectors as the columns of $V$.

    $$
    A = V \mathrm{diag}(w) V^T
    $$

    Where eigenvalues repeat, the gradient is either right or raises a `TapeError`. It raises, for example, if the
    result uses one of their vectors on its own, since there is then no derivative.

    Args:
        a: A symmetric matrix, or a batch of them.
        UPLO: `"L"` to read only the lower triangle of `a`, or `"U"` for the upper one. By default `a` is averaged with
            its transpose, as in `linalg.cholesky`.

    Returns:
        The named tuple `(eigenvalues, eigenvectors)`. Each vector has length 1, and its sign is arbitrary.

    Shapes:
        - Input: `(..., n, n)`.
        - `eigenvalues`: `(..., n)`.
        - `eigenvectors`: `(..., n, n)`.

    Examples:
        >>> w, v = mg.linalg.eigh([[3.0, 0.0], [0.0, 1.0]])
        >>> w.tolist(), abs(v).tolist()
        ([1.0, 3.0], [[0.0, 1.0], [1.0, 0.0]])
    """
    return EighResult(*_decompose(EIGH, _as_symmetric("eigh", a, UPLO), has_vectors=True, nudges_values=True))


def eigvalsh(a: TensorLike, UPLO: str | None = None) -> Tensor:
    """Return the eigenvalues of a symmetric matrix, in rising order.

    Args:
        a: A symmetric matrix, or a batch of them.
        UPLO: `"L"` to read only the lower triangle of `a`, or `"U"` for the upper one. By default `a` is averaged with
            its transpose.

    Shapes:
        - Input: `(..., n, n)`.
        - Output: `(..., n)`.

    Examples:
        >>> mg.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]]).round(4)
        tensor([1., 3.])
    """
    a = _as_symmetric("eigvalsh", a, UPLO)
    return _decompose(EIGH, a, has_vectors=_may_get_gradient(a))[0]


class SVDResult(NamedTuple):
    """The result of `svd`: the left singular vectors as columns, the singular values, and the right vectors as rows."""

    U: Tensor
    S: Tensor
    Vh: Tensor


@overload
def svd(
    a: TensorLike, full_matrices: bool = ..., compute_uv: Literal[True] = ..., hermitian: bool = ...
) -> SVDResult: ...
@overload
def svd(a: TensorLike, full_matrices: bool = ..., *, compute_uv: Literal[False], hermitian: bool = ...) -> Tensor: ...
def svd(
    a: TensorLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Tensor:
    r"""Return the singular value decomposition of a matrix.

    $$
    A = U \mathrm{diag}(S) V^T
    $$

    $U$ and $V$ have orthonormal columns, and the singular values $S$ come largest first. Where singular values repeat
    or are zero, the gradient is either right or raises a `TapeError`.

    Args:
        a: A matrix, or a batch of them.
        full_matrices: Whether to extend $U$ and $V$ to square matrices. Without it, `U * S[..., None, :] @ Vh` is `a`.
        compute_uv: Whether to return the vectors too. Without it, this is `linalg.svdvals`.
        hermitian: NumPy's hint that `a` is symmetric. It has no effect.

    Returns:
        The named tuple `(U, S, Vh)`, in which `Vh` is $V^T$; or just `S`.

    Shapes:
        - Input: `(..., m, n)`.
        - `S`: `(..., k)`, where `k` is `min(m, n)`.
        - `U`: `(..., m, m)`, or without `full_matrices`, `(..., m, k)`.
        - `Vh`: `(..., n, n)`, or without `full_matrices`, `(..., k, n)`.

    Examples:
        >>> [part.shape for part in mg.linalg.svd(mg.ones((5, 2)), full_matrices=False)]
        [(5, 2), (2,), (2, 2)]
    """
    a = as_matrices("svd", a)
    if not compute_uv:
        return svdvals(a)
    u, s, v = _decompose(SVD, a, has_vectors=True, nudges_values=True)
    return SVDResult(complete_basis(u), s, complete_basis(v).mT) if full_matrices else SVDResult(u, s, v.mT)


def svdvals(x: TensorLike, /) -> Tensor:
    """Return the singular values of a matrix, largest first.

    Args:
        x: A matrix, or a batch of them.

    Shapes:
        - Input: `(..., m, n)`.
        - Output: `(..., min(m, n))`.

    Examples:
        >>> mg.linalg.svdvals([[2.0, 0.0], [0.0, -3.0]])
        tensor([3., 2.])
    """
    a = as_matrices("svdvals", x)
    return _decompose(SVD, a, has_vectors=True)[1] if _may_get_gradient(a) else svdvals_without_vectors(a)


def svdvals_without_vectors(a: Tensor) -> Tensor:
    """Return the singular values as quickly as possible. A gradient through them then needs a second SVD."""
    return _decompose(SVD, a, has_vectors=False)[0]
