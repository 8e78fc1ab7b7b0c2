"""Ops that deal with the details of floating point: the sign of zero, neighbouring floats, NaN and closeness."""

from __future__ import annotations

import math

import numpy as np

from minigrad.core import Tensor, apply, per_input
from minigrad.ops.composites import composite
from minigrad.ops.elementwise import broadcast_shapes, elementwise, run
from minigrad.ops.logic import isfinite, isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote

__all__ = ["allclose", "copysign", "nan_to_num", "nextafter", "signbit", "trunc"]

# `x < 0` would miss the sign of -0.0 and of NaN, so the sign is first copied onto a 1.
SIGNBIT = elementwise(
    "signbit", "copysign(1.0, (double)({0})) < 0", forward=lambda xp, x: xp.copysign(x.dtype.type(1), x) < 0
)


def trunc(x: TensorLike) -> Tensor:
    """Return `x` rounded towards zero. The gradient is 0."""
    x = as_tensor(x)
    return where(x < 0, x.ceil(), x.floor()) if x.dtype.kind == "f" else x.copy()


def signbit(x: TensorLike) -> Tensor:
    """Return bools that say where `x` has a minus sign. Unlike `x < 0`, this includes -0.0 and a NaN with that sign."""
    return run(SIGNBIT, x, floating=True)


def copysign(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return the magnitude of `x1` with the sign of `x2`, where -0.0 counts as negative. Only `x1` gets a gradient."""
    size, sign = promote(x1, x2, floating=True)
    broadcast_shapes("copysign", size.shape, sign.shape)  # raises if the shapes do not broadcast
    return where(signbit(size) == signbit(sign), size, -size)


def nextafter(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return the float that comes next after `x1` in the direction of `x2`. The gradient goes to `x1` alone."""
    x, goal = promote(x1, x2, floating=True)
    broadcast_shapes("nextafter", x.shape, goal.shape)  # raises if the shapes do not broadcast
    return apply(NEXT_AFTER, x, goal.detach())


def _next_after(x: Tensor, goal: Tensor) -> Tensor:
    """Define `nextafter` in arithmetic, which every target of the compiler has."""
    info = np.finfo(x.dtype)
    size = x.abs()
    unit = float(info.eps) / 2  # the largest relative error of one rounding
    least_normal = float(info.smallest_normal)

    # Adding just over half the gap between two floats rounds to the neighbour. For tiny numbers such a step would
    # underflow, so they are scaled up first. Among the very smallest numbers all gaps are equal, and so is the step.
    scale = where(size < least_normal / unit, 1 / unit, as_tensor(1, x.dtype, x.device))
    step = where(size < 2 * least_normal, float(info.smallest_subnormal) / unit, size * scale * (unit + 2 * unit**2))
    moved = (x * scale + where(goal > x, step, -step)) / scale
    # A result of zero keeps the sign of `x`, and the neighbour of an infinity is the largest float.
    moved = where(isfinite(x), copysign(moved, where(x == 0, goal, x)), x.sign() * float(info.max))
    return where(x == goal, copysign(x, goal), where(isnan(goal), math.nan, moved))


NEXT_AFTER = composite("nextafter", _next_after, per_input(lambda g, out, x, goal: g, lambda g, out, x, goal: None))


def nan_to_num(
    x: TensorLike, copy: bool = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Return a copy of `x` with NaN and the infinities replaced by numbers. Replaced elements get a gradient of 0.

    Args:
        x: The tensor.
        copy: Must be True. It is accepted for compatibility with NumPy.
        nan: The replacement for NaN.
        posinf: The replacement for +inf. By default it is the largest float of the dtype.
        neginf: The replacement for -inf. By default it is the most negative float of the dtype.
    """
    if copy is not True:
        raise ValueError("nan_to_num always returns a copy. Write x = mg.nan_to_num(x, nan=value).")
    x = as_tensor(x)
    if x.dtype.kind != "f":
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    out = where(x == math.inf, largest if posinf is None else posinf, where(isnan(x), nan, x))
    return where(x == -math.inf, -largest if neginf is None else neginf, out)


def allclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Return whether `abs(a - b) <= atol + rtol * abs(b)` holds for every element.

    An infinity is close only to the same infinity, and NaN is close to NaN only with `equal_nan`. The answer is a 0-d
    tensor rather than a Python bool, so that `mg.jit` can compile the call.
    """
    x, y = (z if z.dtype.kind == "f" else z.astype("float64") for z in promote(a, b))
    broadcast_shapes("allclose", x.shape, y.shape)  # raises if the shapes do not broadcast
    close = (x == y) | (((x - y).abs() <= atol + rtol * y.abs()) & isfinite(y))
    if equal_nan:
        close = close | (isnan(x) & isnan(y))
    return close.all()
