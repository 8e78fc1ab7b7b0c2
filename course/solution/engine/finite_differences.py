"""Lab 1: derivatives from a function's values alone, and a check of a derivative rule."""

from collections.abc import Callable

import numpy as np


def derivative(f: Callable[[float], float], x: float, h: float = 1e-5) -> float:
    """Return the slope of `f` at `x`, by the central difference with the step `h`."""
    # BEGIN TASK 1.1
    return (f(x + h) - f(x - h)) / (2 * h)
    # END TASK


def numerical_gradient(f: Callable[[np.ndarray], float], x: np.ndarray, h: float = 1e-5) -> np.ndarray:
    """Return the slope of `f` with respect to each element of `x`, as an array of floats. Do not change `x`."""
    # BEGIN TASK 1.2
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = h
        gradient[index] = (f(x + nudge) - f(x - nudge)) / (2 * h)
    return gradient
    # END TASK


def relative_error(a: np.ndarray, b: np.ndarray) -> float:
    """Return the largest gap between `a` and `b`, divided by their largest magnitude. Two arrays of zeros give 0."""
    # BEGIN TASK 1.3
    gap = np.abs(a - b).max()
    size = max(np.abs(a).max(), np.abs(b).max())
    return float(gap / size) if size else 0.0
    # END TASK


def gradcheck(
    f: Callable[..., np.ndarray], vjp: Callable[..., np.ndarray], x: np.ndarray, rng: np.random.Generator
) -> bool:
    """Return whether `vjp(g, x)` is the gradient of `(g * f(x)).sum()` for a random `g`, to six digits."""
    # BEGIN TASK 1.4
    g = rng.normal(size=np.shape(f(x)))
    measured = numerical_gradient(lambda point: (g * f(point)).sum(), x)
    return relative_error(vjp(g, x), measured) < 1e-6
    # END TASK
