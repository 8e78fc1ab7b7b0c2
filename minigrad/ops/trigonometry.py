"""The trigonometric and hyperbolic functions, and their inverses. Angles are in radians."""

from __future__ import annotations

from minigrad.core import Tensor
from minigrad.ops.elementwise import Binary, Unary, binary, chain, on_a_kernel_if_large, unary
from minigrad.ops.logic import where

__all__ = ["arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh"]
__all__ += ["cos", "cosh", "hypot", "sin", "sinh", "tan", "tanh"]


def _over_length(part: Tensor, length: Tensor) -> Tensor:
    """`part / length`, and 0 at the origin."""
    return where(length == 0, 0, part / length)


sin: Unary = unary(
    "sin", "The sine of `x` radians.", "sin({0})", lambda g, out, x: chain(g, cos(x)), run=on_a_kernel_if_large
)
cos: Unary = unary(
    "cos", "The cosine of `x` radians.", "cos({0})", lambda g, out, x: chain(g, -sin(x)), run=on_a_kernel_if_large
)
tan: Unary = unary(
    "tan", "The tangent of `x` radians.", "tan({0})", lambda g, out, x: chain(g, 1 + out * out), reads_inputs=False
)
sinh: Unary = unary("sinh", "The hyperbolic sine.", "sinh({0})", lambda g, out, x: chain(g, cosh(x)))
cosh: Unary = unary("cosh", "The hyperbolic cosine.", "cosh({0})", lambda g, out, x: chain(g, sinh(x)))
tanh: Unary = unary(
    "tanh",
    "The hyperbolic tangent.",
    "tanh({0})",
    lambda g, out, x: chain(g, 1 - out * out),
    reads_inputs=False,
    run=on_a_kernel_if_large,
)
hypot: Binary = binary(
    "hypot",
    "The length of the vector `(x1, x2)`, with no overflow. At the origin, the gradient is 0.",
    "hypot({0}, {1})",
    lambda g, out, a, b: chain(g, _over_length(a, out)),
    lambda g, out, a, b: chain(g, _over_length(b, out)),
)
arcsin: Unary = unary(
    "arcsin", "The inverse sine, in radians.", "asin({0})", lambda g, out, x: chain(g, 1 / ((1 - x) * (1 + x)).sqrt())
)
arccos: Unary = unary(
    "arccos",
    "The inverse cosine, in radians.",
    "acos({0})",
    lambda g, out, x: chain(g, -1 / ((1 - x) * (1 + x)).sqrt()),
)
arctan: Unary = unary(
    "arctan", "The inverse tangent, in radians.", "atan({0})", lambda g, out, x: chain(g, 1 / (1 + x * x))
)
arcsinh: Unary = unary(
    "arcsinh", "The inverse hyperbolic sine.", "asinh({0})", lambda g, out, x: chain(g, 1 / hypot(x, 1))
)
arccosh: Unary = unary(
    "arccosh",
    "The inverse hyperbolic cosine.",
    "acosh({0})",
    lambda g, out, x: chain(g, 1 / ((x - 1).sqrt() * (x + 1).sqrt())),
)
arctanh: Unary = unary(
    "arctanh", "The inverse hyperbolic tangent.", "atanh({0})", lambda g, out, x: chain(g, 1 / ((1 - x) * (1 + x)))
)
arctan2: Binary = binary(
    "arctan2",
    "The angle of the point at height `x1` and abscissa `x2`. At the origin, the gradient is 0.",
    "atan2({0}, {1})",
    lambda g, out, y, x: chain(g, _over_length(_over_length(x, r := hypot(y, x)), r)),
    lambda g, out, y, x: chain(g, _over_length(_over_length(-y, r := hypot(y, x)), r)),
)
