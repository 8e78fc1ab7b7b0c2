"""The element-wise functions of complex values, written in real ops on the parts of `z = a + bi` and `w = c + di`.

Their derivatives follow from those of the real ops. So where a formula chooses between two expressions, each of them
must be smooth wherever it is chosen. That is why `where(a < 0, -a, a)` takes the place of `abs(a)`, whose slope at 0 is
taken to be 0.

A real operand counts as having the imaginary part +0, as in NumPy. The sign of a zero matters, because it says on which
side of the negative real axis a number lies, and `angle`, `log` and `sqrt` jump there:

>>> mg.sqrt(complex(-4, 0.0)).item(), mg.sqrt(complex(-4, -0.0)).item()
(2j, -2j)
"""

from __future__ import annotations

import math

import numpy as np

from minigrad.complex_values.pairs import Complex, is_complex, promoted_parts
from minigrad.core import Tensor
from minigrad.ops import logic
from minigrad.ops.elementwise import chain
from minigrad.ops.floats import signbit
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike
from minigrad.ops.trigonometry import arctan2, hypot
from minigrad.ops.views import broadcast_to

__all__ = ["angle"]

# A power whose exponent is a whole number up to this size is computed by multiplying, as in NumPy.
_LARGEST_WHOLE_EXPONENT = 100


def _pair(real: Tensor, imag: Tensor) -> Complex:
    """Return the pair. A part that came from nothing but the zero of a real operand first gets the other's shape."""
    return Complex(real, imag if imag.shape == real.shape else broadcast_to(imag, real.shape).copy())


def add(x1: TensorLike, x2: TensorLike) -> Complex:
    a, b, c, d = promoted_parts(x1, x2)
    return _pair(a + c, b + d)


def subtract(x1: TensorLike, x2: TensorLike) -> Complex:
    a, b, c, d = promoted_parts(x1, x2)
    return _pair(a - c, b - d)


def negative(x: TensorLike) -> Complex:
    a, b = promoted_parts(x)
    return Complex(-a, -b)


def conj(x: TensorLike) -> Complex:
    a, b = promoted_parts(x)
    return Complex(1 * a, -b)  # the product is a copy, which unlike `a.copy()` stays a weak scalar if `a` is one


def multiply(x1: TensorLike, x2: TensorLike) -> Complex:
    a, b, c, d = promoted_parts(x1, x2)
    return Complex(a * c - b * d, a * d + b * c)


def square(x: TensorLike) -> Complex:
    return multiply(x, x)


def divide(x1: TensorLike, x2: TensorLike) -> Complex:
    """Divide by Smith's method.

    The textbook's formula is `z * conj(w) / (c * c + d * d)`, but those squares overflow long before the quotient does.
    So both `conj(w)` and the sum of squares are first divided by the larger of `c` and `d`.
    """
    a, b, c, d = promoted_parts(x1, x2)
    if not is_complex(x2):
        return Complex(a / c, b / c)
    c_is_larger = abs(c) >= abs(d)
    larger, smaller = where(c_is_larger, c, d), where(c_is_larger, d, c)
    ratio = smaller / where(larger == 0, 1, larger)
    c, d = where(c_is_larger, 1, ratio), where(c_is_larger, ratio, 1)
    divisor = larger + smaller * ratio
    return Complex((a * c + b * d) / divisor, (b * c - a * d) / divisor)


def reciprocal(x: TensorLike) -> Complex:
    return divide(1, x)


def absolute(x: TensorLike) -> Tensor:
    return hypot(*promoted_parts(x))  # its squares do not overflow, and its gradient at 0 is 0


def angle(z: TensorLike, deg: bool = False) -> Tensor:
    """Return the angle of each complex number from the positive real axis, from -pi to pi, or with `deg` in degrees.

    On the negative real axis, the sign of the imaginary zero chooses between pi and -pi. At 0 the gradient is 0.

    Examples:
        >>> mg.angle([1, 1j, -1], deg=True)
        tensor([  0.,  90., 180.])
    """
    a, b = promoted_parts(z)
    radians = arctan2(b, a)
    return radians * (180 / math.pi) if deg else radians


def exp(x: TensorLike) -> Complex:
    a, b = promoted_parts(x)
    length = a.exp()
    # `chain` is a product that is 0 wherever its first factor is. So a real number that overflows stays real.
    return Complex(length * b.cos(), chain(b.sin(), length))


def _is_huge(a: Tensor, b: Tensor) -> Tensor:
    """Return where a part is so near to the largest float that `hypot(a, b)`, or a sum with it, might overflow."""
    limit = float(np.finfo(a.dtype).max) / 8
    return (abs(a) > limit) | (abs(b) > limit)


def log(x: TensorLike) -> Complex:
    a, b = promoted_parts(x)
    is_huge = _is_huge(a, b)
    log_length = hypot(where(is_huge, a / 2, a), where(is_huge, b / 2, b)).log()
    return Complex(where(is_huge, log_length + math.log(2), log_length), arctan2(b, a))


def sqrt(x: TensorLike) -> Complex:
    """Return the root whose real part is not negative.

    The larger part of the root has the size `sqrt((abs(a) + abs(z)) / 2)`, a sum in which no digits cancel. The smaller
    part then follows from `2 * root.real * root.imag = b`.
    """
    a, b = promoted_parts(x)
    is_huge, is_left, is_below = _is_huge(a, b), a < 0, signbit(b)
    small_a, small_b = where(is_huge, a / 16, a), where(is_huge, b / 16, b)
    twice_larger = (2 * (where(is_left, -small_a, small_a) + hypot(small_a, small_b))).sqrt()
    twice_larger = where(is_huge, 4 * twice_larger, twice_larger)
    larger = twice_larger / 2
    # The quotient would be NaN for a `z` of 0, and for an infinite `b`. In both cases the answer is `b` itself.
    smaller = b / where((larger == 0) | logic.isinf(b), 1, twice_larger)
    real = where(is_left, where(is_below, -smaller, smaller), larger)
    imag = where(is_left, where(is_below, -larger, larger), smaller)
    return Complex(real, imag)


def power(x1: TensorLike, x2: TensorLike) -> Complex:
    if type(x2) in (int, float):
        exponent: float = x2  # type: ignore[assignment]
        if exponent == 0.5:
            return sqrt(x1)
        if abs(exponent) <= _LARGEST_WHOLE_EXPONENT and exponent == int(exponent):
            return _whole_power(Complex(*promoted_parts(x1)), int(exponent))
    a, b, c, d = promoted_parts(x1, x2)
    # The logarithm of 0 is infinite, so 1 takes the place of that base. Then 0 ** 0 comes out as 1, which is right.
    is_zero = (a == 0) & (b == 0)
    out = exp(multiply(_pair(c, d), log(_pair(where(is_zero, 1, a), b))))
    vanishes = is_zero & (c > 0)
    is_undefined = is_zero & ~vanishes & ((c != 0) | (d != 0))
    real, imag = (where(vanishes, 0, where(is_undefined, math.nan, part)) for part in (out.real, out.imag))
    return Complex(real, imag)


def _whole_power(z: Complex, exponent: int) -> Complex:
    """Return `z ** exponent` by repeated squaring."""
    if exponent < 0:
        return reciprocal(_whole_power(z, -exponent))
    if exponent == 0:
        return Complex(chain(0, z.real) + 1, chain(0, z.imag))
    if exponent == 1:
        return Complex(1 * z.real, 1 * z.imag)
    even_power = square(z if exponent < 4 else _whole_power(z, exponent // 2))
    return multiply(even_power, z) if exponent % 2 else even_power


def equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    a, b, c, d = promoted_parts(x1, x2)
    return (a == c) & (b == d)


def not_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return ~equal(x1, x2)


def isfinite(x: TensorLike) -> Tensor:
    a, b = promoted_parts(x)
    return logic.isfinite(a) & logic.isfinite(b)


def isinf(x: TensorLike) -> Tensor:
    a, b = promoted_parts(x)
    return logic.isinf(a) | logic.isinf(b)
