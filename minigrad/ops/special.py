"""The special functions of statistics, which NumPy lacks: the error function, the gamma function and their relatives.

The first half of the file computes them on arrays, in the array module `xp`. If that is CuPy it mostly has them
already, and if it is NumPy they are approximated here. The second half defines the ops with `unary` (see
`elementwise.py`), from a name, a docstring, a C expression and a derivative rule. In those rules, `chain(g, slope)`
is the result's gradient `g` times the slope, but 0 wherever `g` is 0.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from minigrad.core import PRIMITIVES, Array, ArrayModule, Primitive, Tensor, float64
from minigrad.core.arrays import from_compiled_kernel
from minigrad.ops.elementwise import Unary, chain, elementwise, run, unary
from minigrad.ops.exponentials import exp
from minigrad.ops.operands import TensorLike

__all__ = ["digamma", "erf", "erfc", "erfinv", "lgamma"]

# The table for erf has _ERF_STEPS entries per unit of x, from 0 up to _ERF_LIMIT. Beyond that, erf rounds to 1.
_ERF_STEPS = 128
_ERF_LIMIT = 6
# Above about this argument, lgamma is too large for float64.
_LGAMMA_OVERFLOWS = 2.5e305
# These functions are slow on NumPy, so a compiled kernel pays from fewer elements than it does for other ops.
_ELEMENTS_WORTH_A_KERNEL = 4096


@functools.cache
def _erf_table() -> np.ndarray:
    """Return the Taylor coefficients of erf around each point of a grid, with one row for each order from 0 to 7.

    Derivative n + 1 of erf is (-1)**n * H_n(x) * exp(-x**2) * 2 / sqrt(pi), where H_n is a Hermite polynomial.
    """
    x = np.arange(_ERF_LIMIT * _ERF_STEPS + 1) / _ERF_STEPS
    slopes = [
        (-1) ** n * np.polynomial.hermite.hermval(x, [0] * n + [1]) * np.exp(-x * x) / math.factorial(n + 1)
        for n in range(7)
    ]
    return np.array([list(map(math.erf, x)), *(2 / math.sqrt(math.pi) * np.array(slopes))])


def _erf(xp: ArrayModule, x: Array) -> Array:
    """Compute erf from its Taylor series around the nearest point in the table."""
    if xp is not np:
        return xp.erf(x)
    size = xp.minimum(xp.abs(x), _ERF_LIMIT)
    nearest = xp.rint(xp.fmax(size, 0) * _ERF_STEPS)  # fmax turns NaN into 0, so that it is a valid index
    offset = size - nearest / _ERF_STEPS
    entry = nearest.astype(np.intp)
    terms = 4 if x.dtype.itemsize == 4 else 8  # float32 needs fewer terms than float64
    total = 0
    for row in _erf_table()[:terms][::-1]:  # Horner's method, from the highest order down
        total = total * offset + xp.asarray(row, x.dtype).take(entry)
    return xp.copysign(total, x)


def _from_math(function: Callable[[float], float], x: Array) -> Array:
    """Apply a function from Python's `math` module to each element of `x`, and return a float64 array."""
    return np.fromiter(map(function, x.ravel().tolist()), float64, x.size).reshape(x.shape)


def _erfc(xp: ArrayModule, x: Array) -> Array:
    return _from_math(math.erfc, x).astype(x.dtype) if xp is np else xp.erfc(x)


def _erfinv(xp: ArrayModule, y: Array) -> Array:
    """Solve erf(x) = y, by three steps of Halley's method from Winitzki's approximation.

    `mg_erfinv` in the compiler's special.h does the same in C.
    """
    if xp is not np:
        return xp.erfinv(y)
    size = np.abs(y).astype(float64)
    # Winitzki's formula has the constant a = 0.147, and 4.33 is 2 / (pi * a).
    log = np.log1p(-size * size)
    middle = 4.33 + log / 2
    x = np.sqrt(np.sqrt(middle * middle - log / 0.147) - middle)
    for _ in range(3):
        # This is erf(x) - |y|. Near 1 that difference would lose digits, so there it is computed from erfc.
        excess = np.where(size < 0.5, _erf(np, x) - size, 1 - size - _erfc(np, x))
        step = excess * math.sqrt(math.pi) / 2 * np.exp(x * x)  # Newton's step, which the next line corrects
        x = x - step / (1 + x * step)
    return np.copysign(np.where(size == 1, np.inf, x), y).astype(y.dtype)


# The Bernoulli numbers B2, B4, ..., B14.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# The number of terms that `_polygamma` adds up directly, before it estimates the rest.
_DIRECT_TERMS = 10


def _polygamma_series(xp: ArrayModule, x: Array, order: int) -> Array:
    """Compute derivative number `order` of digamma, for x >= 0 in float64. The compiler's special.h has the same in C.

    Up to a constant factor, it is the sum of (x + k) ** -(order + 1) over k = 0, 1, 2, ... The first terms are added
    directly, and the Euler-Maclaurin formula gives the rest. For order 0, digamma itself, that sum diverges, and a
    logarithm takes the place of the formula's integral.
    """
    # The first term is written apart, since adding 0 would lose the sign of -0.
    total = sum(((1 / (x + k)) ** (order + 1) for k in range(1, _DIRECT_TERMS)), start=(1 / x) ** (order + 1))
    inverse = 1 / (x + _DIRECT_TERMS)
    power = inverse**order
    total = total + power * inverse / 2 + (power / order if order else -xp.log(x + _DIRECT_TERMS))
    square = inverse * inverse
    factor = (order + 1) / 2
    for j, number in enumerate(_BERNOULLI, 1):
        power = power * square
        total = total + number * factor * power
        factor *= (order + 2 * j) * (order + 2 * j + 1) / ((2 * j + 1) * (2 * j + 2))
    return total * float((-1) ** (order + 1) * math.factorial(order))


def _polygamma(xp: ArrayModule, x: Array, order: int) -> Array:
    """Compute derivative number `order` of digamma, for any x.

    By the reflection formula, the values at x and at 1 - x differ by a derivative of `pi * cot(pi * x)`. That term
    repeats with a period of 1, so it can be found from the two values for the fractional part of x.
    """
    wide = x.astype(float64)
    is_negative = wide < 0
    # On a GPU, reading this answer would make the host wait.
    if xp is np and not is_negative.any():
        return _polygamma_series(xp, wide, order).astype(x.dtype)
    sign = (-1) ** order
    direct = _polygamma_series(xp, xp.where(is_negative, 1 - wide, wide), order)
    above, below = wide - xp.floor(wide), xp.ceil(wide) - wide
    periodic = _polygamma_series(xp, above, order) - sign * _polygamma_series(xp, below, order)
    return xp.where(is_negative, sign * direct + periodic, direct).astype(x.dtype)


@functools.cache
def _lgamma_series() -> list[float]:
    """Return the Taylor coefficients of lgamma around 2, from the highest order down to the constant, which is 0."""
    return [float(_polygamma(np, np.array(2.0), n)) / math.factorial(n + 1) for n in range(18)][::-1] + [0]


def _lgamma(xp: ArrayModule, x: Array) -> Array:
    """Compute lgamma with Python's `math.lgamma`, and make up for its two faults.

    It raises an error where the result is infinite, and it has few correct digits near its zeros at 1 and 2.
    """
    if xp is not np:
        return xp.gammaln(x)
    wide = x.astype(float64)
    whole = np.rint(wide)
    is_infinite = ((wide == whole) & (wide <= 0)) | (wide > _LGAMMA_OVERFLOWS)
    out = np.where(is_infinite, np.inf, _from_math(math.lgamma, np.where(is_infinite, 1, wide)))
    is_near_1_or_2 = (np.abs(wide - whole) < 0.25) & (np.abs(whole - 1.5) < 1)
    if is_near_1_or_2.any():
        # The series around 2 serves around 1 too, since lgamma(1 + d) = lgamma(2 + d) - log(1 + d).
        offset = (wide - whole)[is_near_1_or_2]
        series = np.polyval(_lgamma_series(), offset)
        out[is_near_1_or_2] = series - np.where(whole[is_near_1_or_2] == 1, np.log1p(offset), 0)
    return out.astype(x.dtype)


def _unless_compiled(name: str, forward: Callable[..., Array]) -> Callable[..., Array]:
    """Return a forward function for the op of this name, which calls `forward` only if no kernel takes the call."""

    def choose(xp: ArrayModule, x: Array, **attrs: int) -> Array:
        if xp is np and x.size >= _ELEMENTS_WORTH_A_KERNEL:
            out = from_compiled_kernel(PRIMITIVES[name], [x], attrs)
            if out is not None:
                return out
        return forward(xp, x, **attrs)

    return choose


_ERF_SLOPE = 2 / math.sqrt(math.pi)  # the slope of erf at 0
erf: Unary = unary(
    "erf",
    "Return the error function, which rises from -1 to 1. The slope is `2 / sqrt(pi) * exp(-x ** 2)`.",
    "erf({0})",
    lambda g, out, x: chain(g, _ERF_SLOPE * exp(-x * x)),
    forward=_unless_compiled("erf", _erf),
)
erfc: Unary = unary(
    "erfc",
    "Return `1 - erf(x)`, without the loss of digits that the subtraction would cause for large `x`.",
    "erfc({0})",
    lambda g, out, x: chain(g, -_ERF_SLOPE * exp(-x * x)),
    forward=_unless_compiled("erfc", _erfc),
)
erfinv: Unary = unary(
    "erfinv",
    "Return the inverse of `mg.erf`. It is infinite at -1 and 1, and NaN beyond them.",
    "mg_erfinv({0})",
    lambda g, out, x: chain(g, exp(out * out) / _ERF_SLOPE),  # 1 / (the slope of erf at `out`)
    forward=_unless_compiled("erfinv", _erfinv),
    reads_inputs=False,
)
lgamma: Unary = unary(
    "lgamma",
    "Return `log(abs(gamma(x)))`, so that `lgamma(n + 1)` is the logarithm of n factorial. The slope is `mg.digamma`.",
    "lgamma({0})",
    lambda g, out, x: chain(g, digamma(x)),
    forward=_unless_compiled("lgamma", _lgamma),
)
# Derivative number `order` of digamma. Its own derivative is the next order, so lgamma has derivatives of every order.
POLYGAMMA: Primitive = elementwise(
    "polygamma",
    "mg_polygamma({0}, {order})",
    lambda g, out, x, order: chain(g, run(POLYGAMMA, x, order=order + 1)),
    forward=_unless_compiled("polygamma", _polygamma),
)


def digamma(x: TensorLike) -> Tensor:
    """Return the derivative of `mg.lgamma`. It is NaN at the negative integers, and infinite at 0."""
    return run(POLYGAMMA, x, floating=True, order=0)
