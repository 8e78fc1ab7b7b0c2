"""What is particular to floating point: the sign of zero, neighbouring numbers, NaN and closeness."""

from __future__ import annotations

import math

import numpy as np

from minigrad.core import Tensor
from minigrad.ops.elementwise import broadcast_shapes, elementwise, run
from minigrad.ops.logic import isfinite, isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote

__all__ = ["allclose", "copysign", "nan_to_num", "nextafter", "signbit", "trunc"]

SIGNBIT = elementwise(
    "signbit", "copysign(1.0, (double)({0})) < 0", forward=lambda xp, x: xp.copysign(x.dtype.type(1), x) < 0
)


def trunc(x: TensorLike) -> Tensor:
    """Round towards zero."""
    x = as_tensor(x)
    return where(x < 0, x.ceil(), x.floor()) if x.dtype.kind == "f" else x.copy()


def signbit(x: TensorLike) -> Tensor:
    """Where the sign of `x` is negative: also at -0.0, and at a NaN that has that sign."""
    return run(SIGNBIT, x, floating=True)


def copysign(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The size of `x1` with the sign of `x2`, as `signbit` reads it."""
    size, sign = promote(x1, x2, floating=True)
    broadcast_shapes("copysign", size.shape, sign.shape)
    return where(signbit(size) == signbit(sign), size, -size)


def nextafter(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The float next to `x1` on the way to `x2`. The gradient is that of `x1`."""
    x, goal = promote(x1, x2, floating=True)
    broadcast_shapes("nextafter", x.shape, goal.shape)
    info, size, goal = np.finfo(x.dtype), x.detach().abs(), goal.detach()
    unit, least_normal = float(info.eps) / 2, float(info.smallest_normal)
    # A step of just over half the gap rounds to the neighbour. Where that step would underflow, scale up first;
    # and among the smallest numbers, all gaps are equal.
    scale = where(size < least_normal / unit, 1 / unit, as_tensor(1, x.dtype, x.device))
    step = where(size < 2 * least_normal, float(info.smallest_subnormal) / unit, size * scale * (unit + 2 * unit**2))
    moved = (x * scale + where(goal > x, step, -step)) / scale
    moved = where(isfinite(x), copysign(moved, where(x == 0, goal, x)), x.sign() * float(info.max))
    return where(x == goal, copysign(x, goal), where(isnan(goal), math.nan, moved))


def nan_to_num(
    x: TensorLike, copy: bool = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """NaN replaced by `nan`, and the infinities by default by the largest floats. What is replaced gets no gradient."""
    if copy is not True:
        raise ValueError("nan_to_num always returns a copy. Write x = mg.nan_to_num(x, nan=value).")
    x = as_tensor(x)
    if x.dtype.kind != "f":
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    out = where(x == math.inf, largest if posinf is None else posinf, where(isnan(x), nan, x))
    return where(x == -math.inf, -largest if neginf is None else neginf, out)


def allclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` everywhere. The answer is a 0-d tensor, so that it compiles."""
    x, y = (z if z.dtype.kind == "f" else z.astype("float64") for z in promote(a, b))
    broadcast_shapes("allclose", x.shape, y.shape)
    close = (x == y) | (((x - y).abs() <= atol + rtol * y.abs()) & isfinite(y))
    return (close | (isnan(x) & isnan(y)) if equal_nan else close).all()
