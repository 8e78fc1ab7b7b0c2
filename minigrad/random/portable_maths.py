"""Functions that give the same bits in NumPy, C and CUDA, whose own logarithms, sines and exponentials differ."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from minigrad.core import Tensor
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.composites import composite
from minigrad.ops.exponentials import exp2
from minigrad.ops.piecewise import maximum


def series(x: Any, coefficients: list[float]) -> Any:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def exponential(u: Any, sqrt: Callable[[Any], Any], factor: float = 1) -> Any:
    """-factor log(1 - u) to 13 places, on arrays or tensors."""
    root = 1 - u
    for _ in range(7):
        root = sqrt(root)
    s = (1 - root) / (1 + root)  # -log(root) = 2 atanh(s)
    return s * series(s * s, [256 * factor / (2 * k + 1) for k in range(8)])


def box_muller(u: Any, v: Any, sqrt: Callable[[Any], Any]) -> Any:
    """sqrt(-2 log(1 - u)) sin(pi (v - 1/2)) to 13 digits, on arrays or tensors."""
    radius, angle = sqrt(exponential(u, sqrt, 2)), (v - 0.5) * math.pi
    return radius * angle * series(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)])


GAUSSIAN = composite("gaussian", lambda u, v: box_muller(u, v, sqrt))


def exp(x: Tensor) -> Tensor:
    """For doubles up to 0. A whole power of 2 is exact in every library."""
    x = maximum(x, -750)
    twos = (x / math.log(2)).round()
    return series(x - twos * math.log(2), [1 / math.factorial(k) for k in range(12)]) * exp2(twos)
