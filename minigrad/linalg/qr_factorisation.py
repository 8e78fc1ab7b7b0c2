"""The QR factorisation, and `complete_basis`, which extends orthonormal columns to a square matrix for `qr` and `svd`.

In the docstrings, `dX` is a small change in `X`, `X'` is its transpose, and `g_X` is its gradient. A vjp
(vector-Jacobian product) is a derivative rule, and `xp` is the array module, NumPy or CuPy.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, overload

import numpy as np

from minigrad.core import Array, ArrayModule, Tensor, apply, no_grad, per_input
from minigrad.linalg.products import diagonal
from minigrad.linalg.repeated_eigenvalues import relative_rounding
from minigrad.linalg.shared import (
    as_matrices,
    define_matrix_op,
    identity,
    known_values,
    refuse_gradient,
    zeros_with_nan_slope,
)
from minigrad.linalg.systems import solve, solve_triangular
from minigrad.linalg.tolerant import apply_matrix_op
from minigrad.ops.creation import eye
from minigrad.ops.diagonals import tril, triu
from minigrad.ops.elementwise import chain
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike
from minigrad.ops.repeats import pad


def _qr_vjp(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """Return the gradient of `a`. Both `out` and its gradient `g` have the part for Q on top of that for R.

    In `dA = dQ R + Q dR`, `Q' dQ` is antisymmetric and `dR` is upper triangular, which determines both. With
    `M = Q' g_Q + R g_R'`, the gradient is then (Walter and Lehmann, 2018):

        g_A = Q g_R + (Q tril(M - M', -1) + (I - Q Q') g_Q) inv(R)'

    If a column of `a` depends on earlier ones, R has a zero on its diagonal, and from that column on, Q is
    discontinuous: it jumps with a tiny change of `a`. Those columns are left out, and it is an error if the result has
    used them.
    """
    m, n = a.shape[-2:]
    if not n:
        return g[..., :m, :]
    q, r = out[..., :m, :], out[..., m:, :]
    g_q, g_r = g[..., :m, :], triu(g[..., m:, :])
    g_q_in_basis = q.mT @ g_q
    mixed = g_q_in_basis + r @ g_r.mT  # this is M
    rotation = tril(mixed - mixed.mT, -1)
    numerator = q @ rotation if m == n else q @ rotation + (g_q - q @ g_q_in_basis)
    with no_grad():
        is_dependent = abs(diagonal(r)) <= relative_rounding(a) * abs(r).sum(-2)
    known = known_values(is_dependent)
    if known is not None and not known.any():
        return q @ g_r + solve_triangular(r, numerator.mT).mT

    with no_grad():
        # The last column of a square Q is determined by the others, so it cannot jump.
        is_determined = np.arange(n) == m - 1
        may_jump = (is_dependent & ~is_determined).cumsum(-1) > 0
        usage = abs(g_q).sum(-2) + abs(g_r).sum(-1)  # for each column of Q together with its row of R
        is_undefined = may_jump & ~is_determined & (usage > relative_rounding(a) * usage.max(-1, keepdims=True))
        is_left_out = (may_jump | is_determined)[..., None, :]
    # The added zeros make `jvp` and second derivatives give NaN, and not a wrong number, for the columns that may jump.
    numerator = where(is_left_out, 0, numerator) + zeros_with_nan_slope(numerator, is_left_out & ~is_determined)
    # The columns that are left out are replaced by the identity's, so that R can be inverted.
    return refuse_gradient(
        q @ g_r + solve_triangular(where(is_left_out, identity(r), r), numerator.mT).mT,
        is_undefined[..., None, :],
        "qr has no gradient here: a column of the matrix depends on those before it, and the result uses that "
        "column of Q or row of R, or a later one.",
        "Leave such columns out, or use pinv or lstsq.",
    )


def _reflection_signs(xp: ArrayModule, q: Array) -> Array:
    """Return a row of signs for which `q * signs` is the first columns of a product of Householder reflections.

    That product has one reflection for each column. NumPy's QR skips the reflection for a column that is already zero
    below the diagonal, and reports a scale of 0 for it. Such a column gets the opposite sign, so that it does take a
    reflection.
    """
    packed, scales = xp.linalg.qr(q, mode="raw")
    signs = xp.sign((packed[..., : q.shape[-1]] * xp.eye(q.shape[-1], dtype=q.dtype)).sum(axis=-1))
    return xp.where(scales == 0, -signs, signs)[..., None, :]


# For a matrix with at least as many rows as columns, this gives one tensor that has Q on top of R.
QR = define_matrix_op("qr", lambda xp, a: xp.concatenate(tuple(xp.linalg.qr(a)), axis=-2), per_input(_qr_vjp))
# A sign is constant wherever it does not jump, so its gradient is zero.
REFLECTION_SIGNS = define_matrix_op("reflections", _reflection_signs, per_input(lambda g, out, q: chain(0, q)))


def complete_basis(q: Tensor) -> Tensor:
    """Return the `k` orthonormal columns of `q`, followed by enough more to make a square orthogonal matrix.

    The new columns are those that Householder's reflections give, written as a formula in `q` so that they have
    derivatives. Let `D` be `q * signs` minus the identity's first `k` columns, and `D1` its first `k` rows. The product
    of the reflections is then `I + D inv(D1)' D'`, and the new columns are the last ones of that.
    """
    m, k = q.shape[-2:]
    if m == k:
        return q
    signed = q * apply(REFLECTION_SIGNS, q) if k else q
    d = signed - eye(m, k, dtype=q.dtype, device=q.device)
    correction = d @ solve(d[..., :k, :].mT, d[..., k:, :].mT)
    return concatenate([q, correction + eye(m, m - k, -k, q.dtype, q.device)], -1)


class QRResult(NamedTuple):
    """The result of `qr`: `Q` has orthonormal columns, and `R` is upper triangular."""

    Q: Tensor
    R: Tensor


@overload
def qr(a: TensorLike, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
@overload
def qr(a: TensorLike, mode: Literal["r"]) -> Tensor: ...
def qr(a: TensorLike, mode: str = "reduced") -> QRResult | Tensor:
    """Factorise a matrix as `Q @ R`, where `Q` has orthonormal columns and `R` is upper triangular.

    If a column of `a` depends on those before it, then the columns of `Q` and the rows of `R` from there on have no
    derivative. The gradient of a result that uses them raises a `TapeError`.

    Args:
        a: A matrix, or a batch of them.
        mode: `"reduced"` for the smallest `Q` and `R`, `"complete"` for a square `Q`, or `"r"` for the reduced `R`
            alone.

    Returns:
        The named tuple `(Q, R)`, or just `R`.

    Shapes:
        - Input: `(..., m, n)`.
        - `Q`: `(..., m, k)`, where `k` is `min(m, n)`, or `m` in the mode `"complete"`.
        - `R`: `(..., k, n)`.

    Examples:
        >>> a = mg.tensor([[3.0, 1.0], [4.0, 2.0], [0.0, 2.0]])
        >>> q, r = mg.linalg.qr(a)
        >>> q.shape, r.shape, bool(mg.allclose(q @ r, a, atol=1e-5))
        ((3, 2), (2, 2), True)
    """
    a = as_matrices("qr", a)
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr's mode is 'reduced', 'complete' or 'r', not {mode!r}.")
    m, n = a.shape[-2:]
    # The first `m` columns of a wide matrix determine Q, and the rest of R follows from that.
    q_and_r = apply_matrix_op(QR, a[..., :m] if n > m else a)
    q = q_and_r[..., :m, :].copy()
    r = triu(q_and_r[..., m:, :])
    if n > m:
        r = concatenate([r, q.mT @ a[..., m:]], -1)
    elif mode == "complete":
        q = complete_basis(q)
        r = pad(r, [(0, 0)] * (a.ndim - 2) + [(0, m - n), (0, 0)])
    return r if mode == "r" else QRResult(q, r)
