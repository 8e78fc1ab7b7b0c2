"""Subtraction, division and powers. Addition and multiplication are in `basics.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.core import Tensor
from minigrad.ops.basics import multiply
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import Binary, Unary, binary, chain, elementwise, refuse_bools, run, run_promoted, unary
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, common_dtype, promote
from minigrad.ops.squared_roots import is_scaled_root, may_hold_zero

__all__ = ["divide", "floor_divide", "negative", "power", "reciprocal", "remainder", "sqrt", "square", "subtract"]

_WHOLE: Any = {"floating": False, "bools": False}  # integers stay integers, and bools are refused

negative: Unary = unary("negative", "`-x`.", "-{0}", lambda g, out, x: -g, reads_inputs=False, **_WHOLE)
subtract: Binary = binary(
    "subtract", "`x1 - x2`.", "{0} - {1}", lambda g, out, a, b: g, lambda g, out, a, b: -g, reads_inputs=False, **_WHOLE
)
divide: Binary = binary(
    "divide",
    "`x1 / x2`. Integers give float32.",
    "{0} / {1}",
    lambda g, out, a, b: chain(g, 1 / b),
    lambda g, out, a, b: chain(g, -out / b),
)
floor_divide: Binary = binary(
    "floor_divide",
    "`x1 // x2`, rounded towards minus infinity.",
    "mg_floor_divide({0}, {1})",
    lambda g, out, a, b: chain(0, g),
    lambda g, out, a, b: chain(0, g),
    reads_inputs=False,
    **_WHOLE,
)
remainder: Binary = binary(
    "remainder",
    "`x1 % x2`, with the sign of `x2`.",
    "mg_remainder({0}, {1})",
    lambda g, out, a, b: g,
    lambda g, out, a, b: chain(g, -(a // b)),
    **_WHOLE,
)
sqrt: Unary = unary("sqrt", "The square root.", "sqrt({0})", lambda g, out, x: chain(g, 0.5 / out), reads_inputs=False)
POWER = elementwise(
    "power",
    "pow({0}, {1})",
    # 0 ** 0 and 0 ** b are flat, though the general formulas give 0 * inf there.
    lambda g, out, a, b: chain(g, b * a ** where((a == 0) & (b == 0), 1, b - 1)),
    lambda g, out, a, b: chain(g, chain(where(a == 0, 1, a).log(), out)),
    integer_kernel="mg_integer_power({0}, {1})",
)


def square(x: TensorLike) -> Tensor:
    """`x * x`."""
    return multiply(x, x)


def reciprocal(x: TensorLike) -> Tensor:
    """`1 / x`."""
    return divide(1, x)


def power(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 ** x2`."""
    if type(x2) in (int, float) and x2 in (2, 3, 0.5) and common_dtype([x1]).kind == "f":
        return sqrt(x1) if x2 == 0.5 else square(x1) if x2 == 2 else multiply(square(x1), x1)
    refuse_bools("power", x1, x2)
    base, exponent = promote(x1, x2)
    if exponent.dtype.kind == "i":
        exponent = check_range(exponent, 0, np.iinfo(exponent.dtype).max, _negative_power)
    if is_scaled_root(base) and may_hold_zero(base):
        return _power_of_root(base, exponent)
    return run_promoted(POWER, (x1, x2), (base, exponent), {})


def _power_of_root(base: Tensor, exponent: Tensor) -> Tensor:
    """Where the root is zero, a power of 2 or more goes by way of its square, whose derivatives are exact."""
    is_squared = (base == 0) & (exponent >= 2)
    from_square = run(POWER, where(is_squared, square(base), 1), exponent / 2)
    return where(is_squared, from_square, run(POWER, where(is_squared, 1, base), exponent))


def _negative_power(exponent: int) -> Exception:
    return ValueError(f"An integer cannot be raised to the power {exponent}. Make the base a float.")
