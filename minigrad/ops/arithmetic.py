"""Arithmetic. A rule takes `g`, the gradient of the output, then the output and the inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.core.arrays import has_nan
from minigrad.core.device import Array
from minigrad.core.dtypes import bool_
from minigrad.core.errors import DTypeError
from minigrad.ops.elementwise import elementwise, run
from minigrad.ops.operands import TensorLike, common_dtype

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor

ADD = elementwise("add", "{0} + {1}", lambda g, out, a, b: g, lambda g, out, a, b: g, reads_inputs=False)
SUBTRACT = elementwise("subtract", "{0} - {1}", lambda g, out, a, b: g, lambda g, out, a, b: -g, reads_inputs=False)
NEGATIVE = elementwise("negative", "-{0}", lambda g, out, x: -g, reads_inputs=False)
MULTIPLY = elementwise("multiply", "{0} * {1}", lambda g, out, a, b: chain(g, b), lambda g, out, a, b: chain(g, a))
DIVIDE = elementwise(
    "divide", "{0} / {1}", lambda g, out, a, b: chain(g, 1 / b), lambda g, out, a, b: chain(g, -out / b)
)
FLOOR_DIVIDE = elementwise(
    "floor_divide",
    "mg_floor_divide({0}, {1})",
    lambda g, out, a, b: chain(0, g),
    lambda g, out, a, b: chain(0, g),
    reads_inputs=False,
)
REMAINDER = elementwise(
    "remainder", "mg_remainder({0}, {1})", lambda g, out, a, b: g, lambda g, out, a, b: chain(g, -(a // b))
)


def _chain(xp: Any, g: Array, slope: Array) -> Array:
    product = xp.multiply(g, slope)
    if xp is np and (
        product.dtype.kind != "f" or not has_nan(product)
    ):  # on a GPU, looking would cost more than it saves
        return product
    return xp.where(g == 0, product.dtype.type(0), product)


CHAIN = elementwise(
    "chain",
    "{0} == 0 ? 0 : {0} * {1}",
    lambda g, out, a, b: chain(g, b),
    lambda g, out, a, b: chain(a, g),
    forward=_chain,
)


def chain(g: TensorLike, slope: TensorLike) -> Tensor:
    """The chain rule's `g * slope`, except that a zero `g` gives zero even if the slope is infinite or NaN.

    So the branch that `where(x > 0, log(x), 0)` did not take cannot spoil the gradient.
    """
    return run(CHAIN, g, slope)


def refuse_bools(name: str, *operands: TensorLike) -> None:
    if getattr(operands[0], "dtype", bool_) == bool_ and common_dtype(operands) == bool_:
        raise DTypeError(f"{name} is not defined for bools.", "Use ~, & and ^, or convert with .astype('int64').")


def add(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 + x2`."""
    return run(ADD, x1, x2)


def subtract(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 - x2`."""
    refuse_bools("subtract", x1, x2)
    return run(SUBTRACT, x1, x2)


def negative(x: TensorLike) -> Tensor:
    """`-x`."""
    refuse_bools("negative", x)
    return run(NEGATIVE, x)


def multiply(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 * x2`."""
    return run(MULTIPLY, x1, x2)


def square(x: TensorLike) -> Tensor:
    """`x * x`."""
    return run(MULTIPLY, x, x)


def divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 / x2`. Integers give float32."""
    return run(DIVIDE, x1, x2, floating=True)


def reciprocal(x: TensorLike) -> Tensor:
    """`1 / x`."""
    return divide(1, x)


def floor_divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 // x2`, rounded towards minus infinity."""
    refuse_bools("floor_divide", x1, x2)
    return run(FLOOR_DIVIDE, x1, x2)


def remainder(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 % x2`, with the sign of `x2`."""
    refuse_bools("remainder", x1, x2)
    return run(REMAINDER, x1, x2)
