"""Exponentials and logarithms, and the S-shaped `sigmoid`.

`unary` and `binary` (see `elementwise.py`) make a function from its name, its docstring, its C expression and one
derivative rule for each input. A derivative rule gets `g`, the gradient of the result `out`, and multiplies it by the
slope with `chain`. `reads_inputs=False` says that the rule does not need the values of `x`.
"""

from __future__ import annotations

import math

from minigrad.core import Tensor
from minigrad.ops.elementwise import Binary, Unary, binary, chain, unary
from minigrad.ops.logic import isfinite, where

__all__ = ["exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "sigmoid"]


def _logaddexp_slope(a: Tensor, b: Tensor) -> Tensor:
    """Return the slope of `logaddexp(a, b)` for `a`, which is exp(a) / (exp(a) + exp(b)) = sigmoid(a - b).

    For two equal infinities `a - b` would be NaN, so 0 is used, and each of them gets half the gradient.
    """
    return where((a == b) & ~isfinite(a), 0, a - b).sigmoid()


exp: Unary = unary(
    "exp",
    "Return e to the power `x`, element by element. It is its own derivative.",
    "exp({0})",
    lambda g, out, x: chain(g, out),
    reads_inputs=False,
)
exp2: Unary = unary(
    "exp2",
    "Return 2 to the power `x`, element by element.",
    "exp2({0})",
    lambda g, out, x: chain(g, out * math.log(2)),
    reads_inputs=False,
)
expm1: Unary = unary(
    "expm1",
    "Return `exp(x) - 1`, without the loss of digits that the subtraction would cause for `x` near 0.",
    "expm1({0})",
    lambda g, out, x: chain(g, exp(x)),
)
log: Unary = unary(
    "log",
    "Return the natural logarithm, which is -inf at 0 and NaN below 0. The slope is `1 / x`.",
    "log({0})",
    lambda g, out, x: chain(g, 1 / x),
)
log1p: Unary = unary(
    "log1p",
    "Return `log(1 + x)`, without the loss of digits that the addition would cause for `x` near 0.",
    "log1p({0})",
    lambda g, out, x: chain(g, 1 / (1 + x)),
)
log2: Unary = unary(
    "log2",
    "Return the logarithm to base 2 of each element.",
    "log2({0})",
    lambda g, out, x: chain(g, math.log2(math.e) / x),
)
log10: Unary = unary(
    "log10",
    "Return the logarithm to base 10 of each element.",
    "log10({0})",
    lambda g, out, x: chain(g, math.log10(math.e) / x),
)
logaddexp: Binary = binary(
    "logaddexp",
    """Return `log(exp(x1) + exp(x2))`, computed so that large values do not overflow.

    The slope for `x1` is `sigmoid(x1 - x2)`. Equal operands, even infinite ones, each get half of the gradient.
    """,
    "({0} > {1} ? {0} : {1}) + log1p(exp({0} == {1} ? 0 : -fabs({0} - {1})))",
    lambda g, out, a, b: chain(g, _logaddexp_slope(a, b)),
    lambda g, out, a, b: chain(g, _logaddexp_slope(b, a)),
)
sigmoid: Unary = unary(
    "sigmoid",
    """Return the logistic function `1 / (1 + exp(-x))`, which rises from 0 to 1.

    The slope is `sigmoid(x) * (1 - sigmoid(x))`.
    """,
    "1 / (1 + exp(-{0}))",
    lambda g, out, x: chain(g, out * (1 - out)),
    forward=lambda xp, x: 1 / (1 + xp.exp(xp.negative(x))),
    reads_inputs=False,
)
