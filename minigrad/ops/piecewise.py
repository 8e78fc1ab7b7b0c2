"""Element-wise functions with kinks or jumps: `abs`, `relu`, `maximum`, `minimum`, `clip` and rounding.

Such a function has no derivative at a kink or a jump, so minigrad has to choose a gradient there:

    abs, relu                   0 at x = 0
    maximum, minimum            half for each operand, where the two are equal
    clip                        the whole gradient for a value that is exactly at a limit, and none for the limit
    sign, floor, ceil, round    0 everywhere, at the jumps too

In the derivative rules, `g` is the gradient of the result `out`, and `chain(g, slope)` is their product. `unary` and
`elementwise` are explained in `elementwise.py`.
"""

from __future__ import annotations

import builtins
import math

import numpy as np

from minigrad.core import Array, ArrayModule, Tensor
from minigrad.ops.elementwise import Unary, chain, elementwise, run, unary
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.porting.hooks import advised

__all__ = ["abs", "ceil", "clip", "floor", "maximum", "minimum", "relu", "round", "sign"]

# Above this many elements, `relu` uses NumPy's `clip`, which is three times as fast as `maximum` against a number.
_RELU_BY_CLIP_SIZE = 8192


def _chain_unless_flat(g: Tensor, slope: Tensor) -> Tensor:
    """Return `g * slope`, but exactly 0 where the slope is 0, even if `g` is infinite there."""
    return where(slope == 0, 0, chain(g, slope))


def _winners_gradient(g: Tensor, lost: Tensor, tied: Tensor, tie: float) -> Tensor:
    """Return the gradient of one operand of `maximum` or `minimum`.

    It is 0 where the operand `lost`, the fraction `tie` of `g` where it `tied`, and all of `g` elsewhere.
    """
    if tie == 1:
        return where(lost, 0, g)
    if tie == 0:
        return where(lost | tied, 0, g)
    return where(lost, 0, where(tied, chain(tie, g), g))


def _zero_slope(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return chain(0, g)


def _relu(xp: ArrayModule, x: Array) -> Array:
    zero = x.dtype.type(0)
    if x.size > _RELU_BY_CLIP_SIZE and xp is np and x.dtype.kind == "f":
        return x.clip(zero, x.dtype.type(math.inf))
    return xp.maximum(x, zero)


# With these options, integers stay integers, and the derivative rule is declared not to need the input's values.
_SHARED_OPTIONS = {"floating": False, "reads_inputs": False}
sign: Unary = unary(
    "sign",
    "Return -1 where `x` is negative, 1 where it is positive, and 0 at 0. NaN stays NaN. The gradient is always 0.",
    "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    _zero_slope,
    bools=False,
    **_SHARED_OPTIONS,
)
floor: Unary = unary(
    "floor",
    "Return `x` rounded down to a whole number. The gradient is 0, even at the jumps.",
    "floor({0})",
    _zero_slope,
    integer_kernel="{0}",
    **_SHARED_OPTIONS,
)
ceil: Unary = unary(
    "ceil",
    "Return `x` rounded up to a whole number. The gradient is 0, even at the jumps.",
    "ceil({0})",
    _zero_slope,
    integer_kernel="{0}",
    **_SHARED_OPTIONS,
)
RINT = elementwise("rint", "rint({0})", _zero_slope, reads_inputs=False)
relu: Unary = unary(
    "relu",
    """Return `x` where it is positive, and 0 elsewhere: the rectified linear unit. NaN stays NaN.

    The slope is 1 for positive `x` and 0 for negative `x`. At the kink, where `x` is 0, it is taken to be 0.
    """,
    "{0} < 0 ? 0 : {0}",
    lambda g, out, x: _chain_unless_flat(g, sign(out)),
    forward=_relu,
    **_SHARED_OPTIONS,
)
relu = advised(relu)  # so that PyTorch's `inplace=` gets a porting hint in its error
abs: Unary = unary(
    "abs",
    "Return the absolute value. The slope is the sign of `x`, so at the kink, where `x` is 0, it is 0.",
    "fabs({0})",
    lambda g, out, x: _chain_unless_flat(g, sign(x)),
    floating=False,
    integer_kernel="{0} < 0 ? -{0} : {0}",
)
# The attribute `tie` is the first input's share of the gradient where the two inputs are equal. The C expressions
# avoid fmax and fmin, which would drop a NaN; `{0} != {0}` tests for one.
MAXIMUM = elementwise(
    "maximum",
    "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
    lambda g, out, a, b, tie: _winners_gradient(g, a < b, a == b, tie),
    lambda g, out, a, b, tie: _winners_gradient(g, b < a, a == b, 1 - tie),
)
MINIMUM = elementwise(
    "minimum",
    "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
    lambda g, out, a, b, tie: _winners_gradient(g, a > b, a == b, tie),
    lambda g, out, a, b, tie: _winners_gradient(g, b > a, a == b, 1 - tie),
)


def maximum(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return the larger of `x1` and `x2`, element by element, or NaN where either is NaN. The shapes broadcast.

    The gradient goes to the larger operand. Where the two are equal, each gets half.

    Examples:
        >>> mg.grad(lambda x: mg.maximum(x, 1).sum())(mg.tensor([0.0, 1.0, 2.0]))
        tensor([0. , 0.5, 1. ])
    """
    return run(MAXIMUM, x1, x2, tie=0.5)


def minimum(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return the smaller of `x1` and `x2`, element by element, or NaN where either is NaN. The shapes broadcast.

    The gradient goes to the smaller operand. Where the two are equal, each gets half.
    """
    return run(MINIMUM, x1, x2, tie=0.5)


def clip(
    a: TensorLike,
    a_min: TensorLike | None = None,
    a_max: TensorLike | None = None,
    *,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
) -> Tensor:
    """Return `a` with its values limited to a range: those outside it are replaced by the nearer limit.

    As in NumPy, the limits may be given as `a_min` and `a_max`, or as `min` and `max`. Either limit may be left out.
    The slope for `a` is 1 inside the range, and also exactly at a limit. Outside the range the gradient goes to the
    limit.

    Examples:
        >>> x = mg.tensor([-1.0, 0.0, 0.5, 2.0], requires_grad=True)
        >>> mg.clip(x, 0, 1).sum().backward()[x]
        tensor([0., 1., 1., 0.])
    """
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise TypeError("clip got a limit twice. Use either a_min and a_max, or min and max.")
    if a_min is not None:
        min = a_min
    if a_max is not None:
        max = a_max
    if min is None and max is None:
        return as_tensor(a).copy()
    if min is not None:
        a = run(MAXIMUM, a, min, tie=1.0)
    return as_tensor(a) if max is None else run(MINIMUM, a, max, tie=1.0)


def round(a: TensorLike, decimals: int = 0) -> Tensor:
    """Return `a` rounded to `decimals` decimal places. Halves go to the even neighbour, and the gradient is 0.

    A negative `decimals` rounds to tens, hundreds and so on.

    Examples:
        >>> mg.round([0.5, 1.5, 2.5])
        tensor([0., 2., 2.])
    """
    a = as_tensor(a)
    scale = 10.0 ** builtins.abs(decimals)
    if a.dtype.kind != "f":
        return a.copy() if decimals >= 0 else round(a.astype("float64"), decimals).astype(a.dtype)
    if decimals == 0:
        return run(RINT, a)
    return run(RINT, a * scale) / scale if decimals > 0 else run(RINT, a / scale) * scale
