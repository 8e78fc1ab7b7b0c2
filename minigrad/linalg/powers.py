"""Whole powers of a matrix, and its exponential."""

from __future__ import annotations

import math
import operator
from typing import Any

from minigrad.core import Array, Primitive, Tensor, apply, float64
from minigrad.linalg.shared import factorisation, finite_ones, identity, square
from minigrad.linalg.systems import inv
from minigrad.ops.creation import zeros_like
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import broadcast_to


def matrix_power(a: TensorLike, n: int) -> Tensor:
    """`a @ a @ ...`, `n` times; for a negative `n`, of the inverse. Otherwise integers stay integers."""
    square("matrix_power", a := as_tensor(a))
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"matrix_power needs a whole number, not {n!r}. For a root, use eigh.") from None
    if n == 0:
        return where(False, a, broadcast_to(identity(a), a.shape))
    out = a = inv(a) if n < 0 else a.copy()
    for bit in f"{abs(n):b}"[1:]:
        out = out @ out @ a if bit == "1" else out @ out
    return out


def _exponential(xp: Any, a: Array) -> Array:
    """Halve until Taylor's series is exact, and then square as often.

    How far to halve is read from the 4th and 5th powers, which can be far smaller than the matrix's own size
    suggests (Al-Mohy and Higham, 2009). Each needless squaring would lose a bit.
    """
    if not a.size:
        return a.copy()

    def size(x: Array) -> Array:
        return xp.abs(x).sum(axis=-2, keepdims=True).max(axis=-1, keepdims=True)

    x, spoilt = finite_ones(xp, a.astype(float64))
    unit = xp.maximum(size(x), 1)
    second = (x / unit) @ (x / unit)
    fourth = second @ second
    reach = unit * xp.maximum(size(fourth) ** (1 / 4), size(fourth @ (x / unit)) ** (1 / 5))
    halvings = xp.ceil(xp.log2(xp.where(xp.isfinite(reach), xp.maximum(reach, 1), 1)))
    x, ones = x / xp.exp2(halvings), xp.eye(a.shape[-1])
    second = x @ x
    third, total = second @ x, ones / math.factorial(18)
    for k in range(15, -1, -3):  # three terms for each product
        total = total @ third + (ones + (x + second / (k + 2)) / (k + 1)) / math.factorial(k)
    for turn in range(int(halvings.max())):
        total = xp.where(halvings > turn, total @ total, total)
    return (total * spoilt).astype(a.dtype)


def _exponential_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """The exponential of [[a, g], [0, a]] has the derivative along g in its corner (Mathias, 1996)."""
    n = a.shape[-1]
    if not n:
        return g
    peak = abs(g.detach()).max((-2, -1), keepdims=True)
    unit = where(isfinite(peak) & (peak > 0), peak, 1)  # a large g must not cause more halvings
    blocks = concatenate([concatenate([a.mT, g / unit], -1), concatenate([zeros_like(a), a.mT], -1)], -2)
    return apply(MATRIX_EXP, blocks)[..., :n, n:] * unit


MATRIX_EXP: Primitive = factorisation("matrix_exp", _exponential, _exponential_rule)


def matrix_exp(a: TensorLike) -> Tensor:
    """`I + a + a @ a / 2 + ...`, which is SciPy's `expm`.

    >>> mg.linalg.matrix_exp(mg.tensor([[0.0, 3.0], [0.0, 0.0]])).tolist()
    [[1.0, 3.0], [0.0, 1.0]]
    """
    return apply(MATRIX_EXP, square("matrix_exp", a))
