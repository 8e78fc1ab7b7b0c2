"""Subtraction, division and powers. Addition and multiplication are in `basics.py`.

`unary` and `binary` (see `elementwise.py`) make a function from its name, its docstring, its C expression and one
derivative rule for each input. A derivative rule gets `g`, the gradient of the result `out`, and multiplies it by the
slope with `chain`. That is a product which is zero wherever its first factor is, even if the second is infinite or NaN.
So `chain(0, g)` gives zeros in the shape of `g`. `reads_inputs=False` says that the rules need no input's values.
"""

from __future__ import annotations

import numpy as np

from minigrad.core import Tensor
from minigrad.core.errors import ComplexOperandError
from minigrad.ops.basics import multiply
from minigrad.ops.checks import check_range
from minigrad.ops.complex_operands import on_complex
from minigrad.ops.elementwise import Binary, Unary, binary, chain, elementwise, refuse_bools, run, run_promoted, unary
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, common_dtype, promote
from minigrad.ops.squared_roots import is_scaled_root, may_hold_zero

__all__ = ["divide", "floor_divide", "negative", "power", "reciprocal", "remainder", "sqrt", "square", "subtract"]

# With these options, integer operands stay integers, and bools are refused.
_KEEPS_INTEGERS = {"floating": False, "bools": False}

negative: Unary = unary(
    "negative", "Return `-x`, element by element.", "-{0}", lambda g, out, x: -g, reads_inputs=False, **_KEEPS_INTEGERS
)
subtract: Binary = binary(
    "subtract",
    "Return `x1 - x2`, element by element. The shapes broadcast.",
    "{0} - {1}",
    lambda g, out, a, b: g,
    lambda g, out, a, b: -g,
    reads_inputs=False,
    **_KEEPS_INTEGERS,
)
divide: Binary = binary(
    "divide",
    "Return `x1 / x2`, element by element. The shapes broadcast, and integers give the default float dtype.",
    "{0} / {1}",
    lambda g, out, a, b: chain(g, 1 / b),
    lambda g, out, a, b: chain(g, -out / b),  # d(a / b)/db = -a / b**2 = -out / b
)
floor_divide: Binary = binary(
    "floor_divide",
    "Return `x1 // x2`: the quotient, rounded towards minus infinity. Its gradient is 0, even at the jumps.",
    "mg_floor_divide({0}, {1})",
    lambda g, out, a, b: chain(0, g),
    lambda g, out, a, b: chain(0, g),
    reads_inputs=False,
    **_KEEPS_INTEGERS,
)
remainder: Binary = binary(
    "remainder",
    "Return `x1 % x2`, which has the sign of `x2`. The slope is 1 for `x1`, and `-(x1 // x2)` for `x2`.",
    "mg_remainder({0}, {1})",
    lambda g, out, a, b: g,
    lambda g, out, a, b: chain(g, -(a // b)),  # a % b = a - b * (a // b), and a // b is flat
    **_KEEPS_INTEGERS,
)
sqrt: Unary = unary(
    "sqrt",
    "Return the square root of each element. The slope is `0.5 / sqrt(x)`, which is infinite at 0.",
    "sqrt({0})",
    lambda g, out, x: chain(g, 0.5 / out),
    reads_inputs=False,
)


def _base_rule(g: Tensor, out: Tensor, a: Tensor, b: Tensor, whole_exponent: int | None = None) -> Tensor:
    """Apply d(a**b)/da = b * a**(b - 1)."""
    if whole_exponent is not None:
        return chain(g, b * a ** (whole_exponent - 1))
    # At a = b = 0 the slope is 0, but the formula gives 0 * inf, so 0 * 0**1 is used.
    return chain(g, b * a ** where((a == 0) & (b == 0), 1, b - 1))


# If the exponent is a small whole Python number, the attribute `whole_exponent` repeats it. Compiled code can then
# multiply, which is several times faster than going through a logarithm.
POWER = elementwise(
    "power",
    "pow({0}, {1})",
    _base_rule,
    # d(a**b)/db = a**b * log(a). At a = 0 the slope is 0, but log(a) is infinite, so log(1) is used instead.
    lambda g, out, a, b, **attrs: chain(g, chain(where(a == 0, 1, a).log(), out)),
    integer_kernel="mg_integer_power({0}, {1})",
)


def square(x: TensorLike) -> Tensor:
    """Return `x * x`, element by element."""
    return multiply(x, x)


def reciprocal(x: TensorLike) -> Tensor:
    """Return `1 / x`, element by element. Integers give the default float dtype."""
    return divide(1, x)


# The commonest powers are computed by simpler ops. Each factor adds a rounding error, so higher powers are not.
_SIMPLE_POWERS: dict[object, Unary] = {
    -2: lambda x: square(reciprocal(x)),
    -1: reciprocal,
    0.5: sqrt,
    2: square,
    3: lambda x: multiply(square(x), x),
    4: lambda x: square(square(x)),
}
# The exponents that become the attribute `whole_exponent`. Looking up 6.0 gives the integer 6.
_WHOLE_EXPONENTS: dict[object, int] = {n: n for n in (*range(-32, -2), *range(5, 33))}


def power(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 ** x2`, element by element. The shapes broadcast.

    The slope is `x2 * x1 ** (x2 - 1)` for the base, and `x1 ** x2 * log(x1)` for the exponent. Where the base is 0, the
    exponent gets a gradient of 0, and so does the base if the exponent is 0 too. An integer cannot be raised to a
    negative integer power.
    """
    try:
        is_number_on_floats = type(x2) in (int, float) and common_dtype([x1]).kind == "f"
        if is_number_on_floats and x2 in _SIMPLE_POWERS:
            return _SIMPLE_POWERS[x2](x1)
        refuse_bools("power", x1, x2)
        base, exponent = promote(x1, x2)
    except ComplexOperandError:
        return on_complex("power", x1, x2)
    if exponent.dtype.kind == "i":
        exponent = check_range(exponent, 0, np.iinfo(exponent.dtype).max, _negative_power_error)
    if is_scaled_root(base) and may_hold_zero(base):  # the tape shows a base such as `sqrt(x)` or `2 * sqrt(x)`
        return _power_of_root(base, exponent)
    attrs = {"whole_exponent": _WHOLE_EXPONENTS[x2]} if is_number_on_floats and x2 in _WHOLE_EXPONENTS else {}
    return run_promoted(POWER, (x1, x2), (base, exponent), attrs)


def _power_of_root(base: Tensor, exponent: Tensor) -> Tensor:
    """Return `base ** exponent` for a base such as `sqrt(x)`, with exact derivatives where the base is zero.

    There the chain rule would give 0 times infinity. So for an exponent of 2 or more, those elements are computed as
    `square(base) ** (exponent / 2)`, since the square of a root has exact derivatives (see `squared_roots.py`).
    """
    is_squared = (base == 0) & (exponent >= 2)
    from_square = run(POWER, where(is_squared, square(base), 1), exponent / 2)
    return where(is_squared, from_square, run(POWER, where(is_squared, 1, base), exponent))


def _negative_power_error(exponent: int) -> Exception:
    return ValueError(f"An integer cannot be raised to the power {exponent}. Make the base a float.")
