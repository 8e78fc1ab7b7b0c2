"""Exponentials and logarithms, and the S-shaped `sigmoid` and `erf`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minigrad.core import Array, Tensor
from minigrad.ops.elementwise import Binary, Unary, binary, chain, unary
from minigrad.ops.logic import isfinite, where

__all__ = ["erf", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "sigmoid"]

_ERF_STEPS = 128  # table entries per unit, up to 6, beyond which erf is 1


@functools.cache
def _erf_table() -> np.ndarray:
    """Taylor coefficients at each entry. The derivatives of erf are Hermite polynomials times a Gaussian."""
    x = np.arange(6 * _ERF_STEPS + 1) / _ERF_STEPS
    slopes = [
        (-1) ** n * np.polynomial.hermite.hermval(x, [0] * n + [1]) * np.exp(-x * x) / math.factorial(n + 1)
        for n in range(7)
    ]
    return np.array([list(map(math.erf, x)), *(2 / math.sqrt(math.pi) * np.array(slopes))])


def _erf(xp: Any, x: Array) -> Array:
    """NumPy has no erf, so step from the nearest entry of a table."""
    if xp is not np:
        return xp.erf(x)
    size = xp.minimum(xp.abs(x), 6)
    nearest = xp.rint(xp.fmax(size, 0) * _ERF_STEPS)
    offset, entry, total = size - nearest / _ERF_STEPS, nearest.astype("int64"), 0
    for row in _erf_table()[: 4 if x.dtype.itemsize == 4 else 8][::-1]:
        total = total * offset + xp.asarray(row, x.dtype).take(entry)
    return xp.copysign(total, x)


def _share(a: Tensor, b: Tensor) -> Tensor:
    return where((a == b) & ~isfinite(a), 0, a - b).sigmoid()


exp: Unary = unary("exp", "e to the power `x`.", "exp({0})", lambda g, out, x: chain(g, out), reads_inputs=False)
exp2: Unary = unary(
    "exp2", "2 to the power `x`.", "exp2({0})", lambda g, out, x: chain(g, out * math.log(2)), reads_inputs=False
)
expm1: Unary = unary("expm1", "`exp(x) - 1`, accurate near 0.", "expm1({0})", lambda g, out, x: chain(g, exp(x)))
log: Unary = unary("log", "The natural logarithm.", "log({0})", lambda g, out, x: chain(g, 1 / x))
log1p: Unary = unary("log1p", "`log(1 + x)`, accurate near 0.", "log1p({0})", lambda g, out, x: chain(g, 1 / (1 + x)))
log2: Unary = unary("log2", "The logarithm to base 2.", "log2({0})", lambda g, out, x: chain(g, math.log2(math.e) / x))
log10: Unary = unary(
    "log10", "The logarithm to base 10.", "log10({0})", lambda g, out, x: chain(g, math.log10(math.e) / x)
)
logaddexp: Binary = binary(
    "logaddexp",
    "`log(exp(x1) + exp(x2))`, with no overflow.",
    "({0} > {1} ? {0} : {1}) + log1p(exp({0} == {1} ? 0 : -fabs({0} - {1})))",
    lambda g, out, a, b: chain(g, _share(a, b)),
    lambda g, out, a, b: chain(g, _share(b, a)),
)
sigmoid: Unary = unary(
    "sigmoid",
    "`1 / (1 + exp(-x))`.",
    "1 / (1 + exp(-{0}))",
    lambda g, out, x: chain(g, out * (1 - out)),
    forward=lambda xp, x: 1 / (1 + xp.exp(xp.negative(x))),
    reads_inputs=False,
)
erf: Unary = unary(
    "erf",
    "The error function.",
    "erf({0})",
    lambda g, out, x: chain(g, 2 / math.sqrt(math.pi) * exp(-x * x)),
    forward=_erf,
)
