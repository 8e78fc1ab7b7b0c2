"""Functions with kinks or steps: `abs`, `relu`, extremes, clipping and rounding."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np

from minigrad.core import Array, Tensor
from minigrad.ops.elementwise import Unary, chain, elementwise, on_a_kernel_if_large, run, unary
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.porting.hooks import advised

__all__ = ["abs", "ceil", "clip", "floor", "maximum", "minimum", "relu", "round", "sign"]


def _stepwise(g: Tensor, slope: Tensor) -> Tensor:
    """`g * slope` for a slope that is truly zero in places: nothing passes there, not even an infinity."""
    return where(slope == 0, 0, chain(g, slope))


def _share(g: Tensor, lost: Tensor, tied: Tensor, tie: float) -> Tensor:
    if tie in (0, 1):
        return where(lost if tie else lost | tied, 0, g)
    return where(lost, 0, where(tied, chain(tie, g), g))


def _flat(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return chain(0, g)


def _relu(xp: Any, x: Array) -> Array:
    zero = x.dtype.type(0)
    if x.size > 8192 and xp is np and x.dtype.kind == "f":  # against a number, `clip` is three times as fast
        return x.clip(zero, x.dtype.type(math.inf))
    return xp.maximum(x, zero)


_STEP: Any = {"floating": False, "reads_inputs": False}
sign: Unary = unary(
    "sign", "-1, 0 or 1.", "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", _flat, bools=False, **_STEP
)
floor: Unary = unary("floor", "Round down.", "floor({0})", _flat, integer_kernel="{0}", **_STEP)
ceil: Unary = unary("ceil", "Round up.", "ceil({0})", _flat, integer_kernel="{0}", **_STEP)
RINT = elementwise("rint", "rint({0})", _flat, reads_inputs=False)
relu: Unary = unary(
    "relu",
    "`x` where it is positive, else 0. The gradient at 0 is 0, and NaN stays NaN.",
    "{0} < 0 ? 0 : {0}",
    lambda g, out, x: _stepwise(g, sign(out)),
    forward=_relu,
    # NumPy is quick at this too. But a kernel's threads find their rows in their own caches, where a layer left them.
    run=on_a_kernel_if_large,
    **_STEP,
)
relu = advised(relu)  # for PyTorch's inplace=
abs: Unary = unary(
    "abs",
    "The absolute value. The gradient at 0 is 0.",
    "fabs({0})",
    lambda g, out, x: _stepwise(g, sign(x)),
    floating=False,
    integer_kernel="{0} < 0 ? -{0} : {0}",
)
# `tie` is the first input's share of the gradient where the two are equal. C's fmax would drop a NaN.
MAXIMUM = elementwise(
    "maximum",
    "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
    lambda g, out, a, b, tie: _share(g, a < b, a == b, tie),
    lambda g, out, a, b, tie: _share(g, b < a, a == b, 1 - tie),
)
MINIMUM = elementwise(
    "minimum",
    "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
    lambda g, out, a, b, tie: _share(g, a > b, a == b, tie),
    lambda g, out, a, b, tie: _share(g, b > a, a == b, 1 - tie),
)


def maximum(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The larger of each pair, or NaN if either is. Equal values share the gradient."""
    return run(MAXIMUM, x1, x2, tie=0.5)


def minimum(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The smaller of each pair, or NaN if either is. Equal values share the gradient."""
    return run(MINIMUM, x1, x2, tie=0.5)


def clip(
    a: TensorLike,
    a_min: TensorLike | None = None,
    a_max: TensorLike | None = None,
    *,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
) -> Tensor:
    """`a` kept between two limits, which NumPy spells both ways. A value right at one keeps its whole gradient."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise TypeError("clip got a limit twice. Use either a_min and a_max, or min and max.")
    min, max = min if a_min is None else a_min, max if a_max is None else a_max
    if min is None and max is None:
        return as_tensor(a).copy()
    if min is not None:
        a = run(MAXIMUM, a, min, tie=1.0)
    return as_tensor(a) if max is None else run(MINIMUM, a, max, tie=1.0)


def round(a: TensorLike, decimals: int = 0) -> Tensor:
    """Round to `decimals` places; halves go to the even neighbour."""
    a, scale = as_tensor(a), 10.0 ** builtins.abs(decimals)
    if a.dtype.kind != "f":
        return a.copy() if decimals >= 0 else round(a.astype("float64"), decimals).astype(a.dtype)
    if decimals == 0:
        return run(RINT, a)
    return run(RINT, a * scale) / scale if decimals > 0 else run(RINT, a / scale) * scale
