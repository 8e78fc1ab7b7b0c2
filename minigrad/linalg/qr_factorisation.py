"""The QR factorisation, and the columns that complete an orthonormal set."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, overload

import numpy as np

from minigrad.core import Array, Tensor, apply, no_grad
from minigrad.linalg.products import diagonal
from minigrad.linalg.repeated_eigenvalues import rounding
from minigrad.linalg.shared import factorisation, identity, matrices, no_slope, refuse_gradient
from minigrad.linalg.systems import solve
from minigrad.ops.creation import eye
from minigrad.ops.diagonals import tril, triu
from minigrad.ops.elementwise import chain
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike
from minigrad.ops.repeats import pad


def _qr_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """Walter and Lehmann (2018). From the first column that depends on earlier ones, Q jumps with any change."""
    m, n = a.shape[-2:]
    if not n:
        return g[..., :m, :]
    q, r, g_q, g_r = out[..., :m, :], out[..., m:, :], g[..., :m, :], triu(g[..., m:, :])
    inner = q.mT @ g_q
    turn = inner + r @ g_r.mT
    pull = q @ tril(turn - turn.mT, -1) + (g_q - q @ inner if m > n else 0)
    with no_grad():
        is_fixed = np.arange(n) == m - 1  # the last column of a square Q has nowhere to turn
        is_lost = ((abs(diagonal(r)) <= rounding(a) * abs(r).sum(-2)) & ~is_fixed).cumsum(-1) > 0
        used = abs(g_q).sum(-2) + abs(g_r).sum(-1)
        refuse_gradient(
            is_lost & ~is_fixed & (used > rounding(a) * used.max(-1, keepdims=True)),
            "qr has no gradient here: a column of the matrix depends on those before it, and the result uses that "
            "column of Q or row of R, or a later one.",
            "Leave such columns out, or use pinv or lstsq.",
        )
        is_idle = (is_lost | is_fixed)[..., None, :]
    pull = where(is_idle, 0, pull) + no_slope(pull, is_idle & ~is_fixed)
    return q @ g_r + solve(where(is_idle, identity(r), r), pull.mT).mT


def _reflections(xp: Any, q: Array) -> Array:
    """The sign for each column that makes `q` a product of one reflection for each, as a row."""
    packed, scales = xp.linalg.qr(q, mode="raw")
    signs = xp.sign((packed[..., : q.shape[-1]] * xp.eye(q.shape[-1], dtype=q.dtype)).sum(axis=-1))
    return xp.where(scales == 0, -signs, signs)[..., None, :]


# Q on top of R, for a matrix that is not wide.
QR = factorisation("qr", lambda xp, a: xp.concatenate(tuple(xp.linalg.qr(a)), axis=-2), _qr_rule)
REFLECTIONS = factorisation("reflections", _reflections, lambda g, out, q: chain(0, q))


def completed(q: Tensor) -> Tensor:
    """Orthonormal columns, followed by enough more to make a square.

    They are the ones that Householder's reflections give. Written as a formula in `q`, they have derivatives.
    """
    m, k = q.shape[-2:]
    if m == k:
        return q
    moved = (q * apply(REFLECTIONS, q) if k else q) - eye(m, k, dtype=q.dtype, device=q.device)
    rest = moved @ solve(moved[..., :k, :].mT, moved[..., k:, :].mT)
    return concatenate([q, rest + eye(m, m - k, -k, q.dtype, q.device)], -1)


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


@overload
def qr(a: TensorLike, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
@overload
def qr(a: TensorLike, mode: Literal["r"]) -> Tensor: ...
def qr(a: TensorLike, mode: str = "reduced") -> QRResult | Tensor:
    """`Q` with orthonormal columns and an upper triangular `R`, with `Q @ R == a`.

    The mode "complete" makes `Q` square, and "r" returns `R` alone.
    """
    a = matrices("qr", a)
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr's mode is 'reduced', 'complete' or 'r', not {mode!r}.")
    m, n = a.shape[-2:]
    both = apply(QR, a[..., :m] if n > m else a)
    q, r = both[..., :m, :].copy(), triu(both[..., m:, :])
    if n > m:
        r = concatenate([r, q.mT @ a[..., m:]], -1)
    elif mode == "complete":
        q, r = completed(q), pad(r, [(0, 0)] * (a.ndim - 2) + [(0, m - n), (0, 0)])
    return r if mode == "r" else QRResult(q, r)
