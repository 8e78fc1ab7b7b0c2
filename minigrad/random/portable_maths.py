"""Versions of log, sin and exp for making random numbers, which give the same bits on every back end.

The maths libraries of NumPy, C and CUDA round these functions differently, so a seed would give slightly different
draws in each. But all three round addition, multiplication, division and the square root in the same way. The functions
here are therefore Taylor series that use only those operations.

`exponential` and `box_muller` work on tensors and on arrays, so the caller passes in the matching `sqrt`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from minigrad.core import Array, Tensor
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.composites import composite
from minigrad.ops.exponentials import exp2
from minigrad.ops.piecewise import maximum

Numbers: TypeAlias = Tensor | Array


def polynomial(x: Numbers, coefficients: list[float]) -> Numbers:
    """Return the sum of `coefficients[k] * x**k`, by Horner's method."""
    total: Numbers = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def exponential(u: Numbers, sqrt: Callable[[Numbers], Numbers], factor: float = 1) -> Numbers:
    """Return `-factor * log(1 - u)` to 13 decimal places. A uniform `u` gives the exponential distribution.

    Seven square roots give `root = (1 - u) ** (1 / 128)`, which is close to 1. With `s = (1 - root) / (1 + root)`,

        -log(1 - u) = -128 log(root) = 256 atanh(s) = 256 (s + s**3 / 3 + s**5 / 5 + ...)

    and the series converges quickly, because `s` is small.
    """
    root = 1 - u
    for _ in range(7):
        root = sqrt(root)
    s = (1 - root) / (1 + root)
    return s * polynomial(s * s, [256 * factor / (2 * k + 1) for k in range(8)])


def box_muller(u: Numbers, v: Numbers, sqrt: Callable[[Numbers], Numbers]) -> Numbers:
    """Turn two uniform numbers into a standard normal draw: `sqrt(-2 log(1 - u)) * sin(pi (v - 1/2))`, to 13 digits.

    This is the Box-Muller transform. Its usual angle covers a full circle, but the sine has the same distribution over
    the half circle from -pi/2 to pi/2, where its Taylor series needs fewer terms.
    """
    radius = sqrt(exponential(u, sqrt, 2))
    angle = (v - 0.5) * math.pi
    return radius * angle * polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)])


# `box_muller` as a single op, so that eager mode can run it directly on arrays.
GAUSSIAN = composite("gaussian", lambda u, v: box_muller(u, v, sqrt))


def exp(x: Tensor) -> Tensor:
    """Return `exp(x)` for doubles that are at most 0.

    It splits `x` into `n log(2) + r`, with an integer `n` and a small `r`, so that `exp(x) = 2**n * exp(r)`. A whole
    power of 2 is exact in every library, and `exp(r)` comes from its Taylor series.
    """
    x = maximum(x, -750)  # exp(-750) already underflows to 0
    exponent = (x / math.log(2)).round()
    return polynomial(x - exponent * math.log(2), [1 / math.factorial(k) for k in range(12)]) * exp2(exponent)
