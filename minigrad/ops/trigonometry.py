"""The trigonometric and hyperbolic functions, and their inverses. Angles are in radians.

`unary` and `binary` (see `elementwise.py`) make a function from its name, its docstring, its C expression and one
derivative rule for each input. A derivative rule gets `g`, the gradient of the result `out`, and multiplies it by the
slope with `chain`. Some slopes have `(1 - x) * (1 + x)` for `1 - x**2`, which would lose digits near 1 and -1.

`reads_inputs=False` says that the derivative rule does not need the values of `x`.
"""

from __future__ import annotations

from minigrad.core import Tensor
from minigrad.ops.elementwise import Binary, Unary, binary, chain, unary
from minigrad.ops.logic import where

__all__ = ["arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh"]
__all__ += ["cos", "cosh", "hypot", "sin", "sinh", "tan", "tanh"]


def _over_length(part: Tensor, length: Tensor) -> Tensor:
    """Return `part / length`, but 0 where the length is 0."""
    return where(length == 0, 0, part / length)


def _over_squared_length(part: Tensor, length: Tensor) -> Tensor:
    """Return `part / length**2`, but 0 where the length is 0. Dividing twice avoids a square that could overflow."""
    once = where(length == 0, 0, part / length)
    return where(length == 0, 0, once / length)


sin: Unary = unary(
    "sin",
    "Return the sine of each element, for angles in radians.",
    "sin({0})",
    lambda g, out, x: chain(g, cos(x)),
)
cos: Unary = unary(
    "cos",
    "Return the cosine of each element, for angles in radians.",
    "cos({0})",
    lambda g, out, x: chain(g, -sin(x)),
)
tan: Unary = unary(
    "tan",
    "Return the tangent of each element, for angles in radians. The slope is `1 + tan(x) ** 2`.",
    "tan({0})",
    lambda g, out, x: chain(g, 1 + out * out),
    reads_inputs=False,
)
sinh: Unary = unary("sinh", "Return the hyperbolic sine.", "sinh({0})", lambda g, out, x: chain(g, cosh(x)))
cosh: Unary = unary("cosh", "Return the hyperbolic cosine.", "cosh({0})", lambda g, out, x: chain(g, sinh(x)))
tanh: Unary = unary(
    "tanh",
    "Return the hyperbolic tangent, which rises from -1 to 1. The slope is `1 - tanh(x) ** 2`.",
    "tanh({0})",
    lambda g, out, x: chain(g, 1 - out * out),
    reads_inputs=False,
)
hypot: Binary = binary(
    "hypot",
    """Return `sqrt(x1 ** 2 + x2 ** 2)`, computed so that the squares do not overflow.

    The slope for each operand is that operand divided by the result. At the origin it is taken to be 0.
    """,
    "hypot({0}, {1})",
    lambda g, out, a, b: chain(g, _over_length(a, out)),
    lambda g, out, a, b: chain(g, _over_length(b, out)),
)
arcsin: Unary = unary(
    "arcsin",
    "Return the inverse sine, in radians. The slope is `1 / sqrt(1 - x ** 2)`, which is infinite at -1 and 1.",
    "asin({0})",
    lambda g, out, x: chain(g, 1 / ((1 - x) * (1 + x)).sqrt()),
)
arccos: Unary = unary(
    "arccos",
    "Return the inverse cosine, in radians. The slope is `-1 / sqrt(1 - x ** 2)`, which is infinite at -1 and 1.",
    "acos({0})",
    lambda g, out, x: chain(g, -1 / ((1 - x) * (1 + x)).sqrt()),
)
arctan: Unary = unary(
    "arctan",
    "Return the inverse tangent, in radians. The slope is `1 / (1 + x ** 2)`.",
    "atan({0})",
    lambda g, out, x: chain(g, 1 / (1 + x * x)),
)
arcsinh: Unary = unary(
    "arcsinh",
    "Return the inverse hyperbolic sine. The slope is `1 / sqrt(x ** 2 + 1)`.",
    "asinh({0})",
    lambda g, out, x: chain(g, 1 / hypot(x, 1)),
)
arccosh: Unary = unary(
    "arccosh",
    "Return the inverse hyperbolic cosine, for `x` of 1 or more. The slope is `1 / sqrt(x ** 2 - 1)`.",
    "acosh({0})",
    lambda g, out, x: chain(g, 1 / ((x - 1).sqrt() * (x + 1).sqrt())),
)
arctanh: Unary = unary(
    "arctanh",
    "Return the inverse hyperbolic tangent, for `x` from -1 to 1. The slope is `1 / (1 - x ** 2)`.",
    "atanh({0})",
    lambda g, out, x: chain(g, 1 / ((1 - x) * (1 + x))),
)
arctan2: Binary = binary(
    "arctan2",
    """Return the angle of the point `(x2, x1)` from the x axis, in radians from -pi to pi. Note that y comes first.

    At the origin there is no derivative, and the gradient is taken to be 0.
    """,
    "atan2({0}, {1})",
    # The slopes are x / r**2 for y, and -y / r**2 for x, where r = hypot(y, x).
    lambda g, out, y, x: chain(g, _over_squared_length(x, hypot(y, x))),
    lambda g, out, y, x: chain(g, _over_squared_length(-y, hypot(y, x))),
)
