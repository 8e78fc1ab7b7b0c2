"""Element-wise functions: powers, logarithms, trigonometry, activations and clipping."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from minigrad.core.arrays import has_nan, unless_nan
from minigrad.ops.arithmetic import chain, multiply, refuse_bools, square
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import elementwise, run, run_promoted
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype, promote

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor

EXP = elementwise("exp", "exp({0})", lambda g, out, x: chain(g, out), reads_inputs=False)
EXPM1 = elementwise("expm1", "expm1({0})", lambda g, out, x: chain(g, exp(x)))
LOG = elementwise("log", "log({0})", lambda g, out, x: chain(g, 1 / x))
LOG1P = elementwise("log1p", "log1p({0})", lambda g, out, x: chain(g, 1 / (1 + x)))
LOG2 = elementwise("log2", "log2({0})", lambda g, out, x: chain(g, math.log2(math.e) / x))
LOG10 = elementwise("log10", "log10({0})", lambda g, out, x: chain(g, math.log10(math.e) / x))
SQRT = elementwise("sqrt", "sqrt({0})", lambda g, out, x: chain(g, 0.5 / out), reads_inputs=False)
SIN = elementwise("sin", "sin({0})", lambda g, out, x: chain(g, cos(x)))
COS = elementwise("cos", "cos({0})", lambda g, out, x: chain(g, -sin(x)))
TAN = elementwise("tan", "tan({0})", lambda g, out, x: chain(g, 1 + out * out), reads_inputs=False)
TANH = elementwise(
    "tanh",
    "tanh({0})",
    lambda g, out, x: chain(g, 1 - out * out),
    reads_inputs=False,
    array_vjp=lambda needs, g, out, saved, x: unless_nan((1.0 - out * out) * g),
)
SIGMOID = elementwise(
    "sigmoid",
    "1 / (1 + exp(-{0}))",
    lambda g, out, x: chain(g, out * (1 - out)),
    forward=lambda xp, x: 1 / (1 + xp.exp(xp.negative(x))),
    reads_inputs=False,
)
RELU = elementwise(
    "relu",
    "{0} < 0 ? 0 : {0}",
    lambda g, out, x: _stepwise(g, sign(out)),
    forward=lambda xp, x: xp.maximum(x, x.dtype.type(0)),
    reads_inputs=False,
    array_vjp=lambda needs, g, out, saved, x: None if has_nan(out) else unless_nan(g * (out > 0)),
)
ABS = elementwise("abs", "fabs({0})", lambda g, out, x: _stepwise(g, sign(x)), integer_kernel="{0} < 0 ? -{0} : {0}")
SIGN = elementwise(
    "sign", "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", lambda g, out, x: chain(0, g), reads_inputs=False
)
FLOOR = elementwise("floor", "floor({0})", lambda g, out, x: chain(0, g), reads_inputs=False, integer_kernel="{0}")
CEIL = elementwise("ceil", "ceil({0})", lambda g, out, x: chain(0, g), reads_inputs=False, integer_kernel="{0}")
POWER = elementwise(
    "power",
    "pow({0}, {1})",
    # 0 ** 0 and 0 ** b are flat, though the general formulas give 0 * inf there.
    lambda g, out, a, b: chain(g, b * a ** where((a == 0) & (b == 0), 1, b - 1)),
    lambda g, out, a, b: chain(g, chain(log(where(a == 0, 1, a)), out)),
    integer_kernel="mg_integer_power({0}, {1})",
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


def _stepwise(g: Tensor, slope: Tensor) -> Tensor:
    """`g * slope` for a slope that is truly zero in places: nothing passes there, not even an infinity."""
    return where(slope == 0, 0, chain(g, slope))


def _share(g: Tensor, lost: Tensor, tied: Tensor, tie: float) -> Tensor:
    if tie in (0, 1):
        return where(lost if tie else lost | tied, 0, g)
    return where(lost, 0, where(tied, chain(tie, g), g))


def exp(x: TensorLike) -> Tensor:
    """e to the power `x`."""
    return run(EXP, x, floating=True)


def expm1(x: TensorLike) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return run(EXPM1, x, floating=True)


def log(x: TensorLike) -> Tensor:
    """The natural logarithm."""
    return run(LOG, x, floating=True)


def log1p(x: TensorLike) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return run(LOG1P, x, floating=True)


def log2(x: TensorLike) -> Tensor:
    """The logarithm to base 2."""
    return run(LOG2, x, floating=True)


def log10(x: TensorLike) -> Tensor:
    """The logarithm to base 10."""
    return run(LOG10, x, floating=True)


def sqrt(x: TensorLike) -> Tensor:
    """The square root."""
    return run(SQRT, x, floating=True)


def sin(x: TensorLike) -> Tensor:
    """The sine of `x` radians."""
    return run(SIN, x, floating=True)


def cos(x: TensorLike) -> Tensor:
    """The cosine of `x` radians."""
    return run(COS, x, floating=True)


def tan(x: TensorLike) -> Tensor:
    """The tangent of `x` radians."""
    return run(TAN, x, floating=True)


def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return run(TANH, x, floating=True)


def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return run(SIGMOID, x, floating=True)


def relu(x: TensorLike) -> Tensor:
    """`x` where it is positive, else 0. The gradient at 0 is 0, and NaN stays NaN."""
    return run(RELU, x)


def abs(x: TensorLike) -> Tensor:
    """The absolute value. The gradient at 0 is 0."""
    return run(ABS, x)


def sign(x: TensorLike) -> Tensor:
    """-1, 0 or 1."""
    refuse_bools("sign", x)
    return run(SIGN, x)


def floor(x: TensorLike) -> Tensor:
    """Round down."""
    return run(FLOOR, x)


def ceil(x: TensorLike) -> Tensor:
    """Round up."""
    return run(CEIL, x)


def power(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 ** x2`."""
    if type(x2) in (int, float) and x2 in (2, 3, 0.5) and common_dtype([x1]).kind == "f":
        return sqrt(x1) if x2 == 0.5 else square(x1) if x2 == 2 else multiply(square(x1), x1)
    refuse_bools("power", x1, x2)
    base, exponent = promote(x1, x2)
    if exponent.dtype.kind == "i":
        exponent = check_range(exponent, 0, np.iinfo(exponent.dtype).max, _negative_power)
    return run_promoted(POWER, (x1, x2), (base, exponent), {})


def _negative_power(exponent: int) -> Exception:
    return ValueError(f"An integer cannot be raised to the power {exponent}. Make the base a float.")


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
