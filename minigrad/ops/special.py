"""The special functions of statistics, which NumPy lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core import Array, Primitive, Tensor, float64
from minigrad.ops import piecewise
from minigrad.ops.elementwise import Unary, chain, elementwise, on_a_kernel_if_large, run, unary
from minigrad.ops.exponentials import exp
from minigrad.ops.floats import signbit
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, promote

__all__ = ["digamma", "erf", "erfc", "erfinv", "lgamma"]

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
    offset, entry, total = size - nearest / _ERF_STEPS, nearest.astype(np.intp), 0
    for row in _erf_table()[: 4 if x.dtype.itemsize == 4 else 8][::-1]:
        total = total * offset + xp.asarray(row, x.dtype).take(entry)
    return xp.copysign(total, x)


def _from_math(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), float64, x.size).reshape(x.shape)


def _erfc(xp: Any, x: Array) -> Array:
    return _from_math(math.erfc, x).astype(x.dtype) if xp is np else xp.erfc(x)


def _erfinv(xp: Any, y: Array) -> Array:
    """Winitzki's estimate, then three of Halley's steps. `mg_erfinv` in special.h does the same."""
    if xp is not np:
        return xp.erfinv(y)
    size = np.abs(y).astype(float64)
    log = np.log1p(-size * size)
    middle = 4.33 + log / 2
    x = np.sqrt(np.sqrt(middle * middle - log / 0.147) - middle)
    for _ in range(3):
        excess = np.where(size < 0.5, _erf(np, x) - size, 1 - size - _erfc(np, x))  # whichever does not cancel
        step = excess * math.sqrt(math.pi) / 2 * np.exp(x * x)
        x = x - step / (1 + x * step)
    return np.copysign(np.where(size == 1, np.inf, x), y).astype(y.dtype)


_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...


def _polygamma(xp: Any, x: Array, order: int) -> Array:
    """A derivative of digamma, for x >= 0, as `mg_polygamma` in special.h has it.

    It is a sum of (x + k) ** -(order + 1) over all k: ten terms, and Euler and Maclaurin's series for the rest.
    """
    wide = x.astype(float64)
    total = sum((1 / (wide + k)) ** (order + 1) for k in range(10))
    inverse = 1 / (wide + 10)
    power = inverse**order
    total = total + power * inverse / 2 + (power / order if order else -xp.log(wide + 10))
    square, factor = inverse * inverse, (order + 1) / 2
    for j, number in enumerate(_BERNOULLI, 1):
        power = power * square
        total = total + number * factor * power
        factor *= (order + 2 * j) * (order + 2 * j + 1) / ((2 * j + 1) * (2 * j + 2))
    return (total * float((-1) ** (order + 1) * math.factorial(order))).astype(x.dtype)


@functools.cache
def _lgamma_series() -> list[float]:
    """Taylor's coefficients around 2, the highest first."""
    return [float(_polygamma(np, np.array(2.0), n)) / math.factorial(n + 1) for n in range(18)][::-1] + [0]


def _lgamma(xp: Any, x: Array) -> Array:
    """Python's, which raises where the result is infinite, and has few digits near the zeros at 1 and 2."""
    if xp is not np:
        return xp.gammaln(x)
    wide = x.astype(float64)
    whole = np.rint(wide)
    is_infinite = ((wide == whole) & (wide <= 0)) | (wide > 2.5e305)
    out = np.where(is_infinite, np.inf, _from_math(math.lgamma, np.where(is_infinite, 1, wide)))
    if (is_near := (np.abs(wide - whole) < 0.25) & (np.abs(whole - 1.5) < 1)).any():
        offset = (wide - whole)[is_near]
        out[is_near] = np.polyval(_lgamma_series(), offset) - np.where(whole[is_near] == 1, np.log1p(offset), 0)
    return out.astype(x.dtype)


_ERF_SLOPE = 2 / math.sqrt(math.pi)
erf: Unary = unary(
    "erf",
    "The error function.",
    "erf({0})",
    lambda g, out, x: chain(g, _ERF_SLOPE * exp(-x * x)),
    forward=_erf,
    run=on_a_kernel_if_large,
)
erfc: Unary = unary(
    "erfc",
    "`1 - erf(x)`, accurate for large `x`.",
    "erfc({0})",
    lambda g, out, x: chain(g, -_ERF_SLOPE * exp(-x * x)),
    forward=_erfc,
)
erfinv: Unary = unary(
    "erfinv",
    "The inverse of `erf`: infinite at -1 and 1, and NaN beyond.",
    "mg_erfinv({0})",
    lambda g, out, x: chain(g, exp(out * out) / _ERF_SLOPE),
    forward=_erfinv,
    reads_inputs=False,
)
lgamma: Unary = unary(
    "lgamma",
    "`log(abs(gamma(x)))`, so `lgamma(n + 1)` is the logarithm of `n` factorial.",
    "lgamma({0})",
    lambda g, out, x: chain(g, digamma(x)),
    forward=_lgamma,
)
POLYGAMMA: Primitive = elementwise(
    "polygamma",
    "mg_polygamma({0}, {order})",
    lambda g, out, x, order: chain(g, run(POLYGAMMA, x, order=order + 1)),
    forward=_polygamma,
)


def digamma(x: TensorLike) -> Tensor:
    """The derivative of `lgamma`. It is NaN at the negative integers."""
    (x,) = promote(x, floating=True)
    is_negative = x < 0
    angle = where(is_negative, math.pi * (x - piecewise.round(x)), 1)
    reflection = where(angle == 0, math.nan, math.pi * angle.cos() / angle.sin())
    out = run(POLYGAMMA, where(is_negative, 1 - x, x), order=0) - where(is_negative, reflection, 0)
    return where((x == 0) & signbit(x), -out, out)  # the pole at 0, from the left
