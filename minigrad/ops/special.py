"""The special functions of statistics, which NumPy lacks."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minigrad.core import Array
from minigrad.ops.elementwise import Unary, chain, unary
from minigrad.ops.exponentials import exp

__all__ = ["erf"]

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


erf: Unary = unary(
    "erf",
    "The error function.",
    "erf({0})",
    lambda g, out, x: chain(g, 2 / math.sqrt(math.pi) * exp(-x * x)),
    forward=_erf,
)
