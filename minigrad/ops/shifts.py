"""The bit shifts `<<` and `>>`. As in NumPy, a shift by all of a number's bits or more leaves only its sign."""

from __future__ import annotations

import numpy as np

from minigrad.core import Tensor, apply
from minigrad.core.errors import DTypeError
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import broadcast_shapes, elementwise
from minigrad.ops.operands import TensorLike, promote

__all__ = ["bitwise_left_shift", "bitwise_right_shift"]


# C leaves a shift by too many places undefined. The integers are shifted in 64 bits, and converted back when stored.
LEFT_SHIFT = elementwise("left_shift", "(uint64_t){1} < 64 ? (uint64_t){0} << ({1} & 63) : 0")
RIGHT_SHIFT = elementwise("right_shift", "(uint64_t){1} < 64 ? ({0} + (int64_t)0) >> ({1} & 63) : -({0} < 0)")


def _operands(name: str, x1: TensorLike, x2: TensorLike) -> tuple[Tensor, Tensor]:
    """Return the integers to shift and the numbers of places, in one dtype, after checking both."""
    x, places = promote(x1, x2)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"<< and >> need integers, not {x.dtype}.", "Convert with .astype('int64').")
    broadcast_shapes(name, x.shape, places.shape)
    if x.dtype.kind == "i":
        places = check_range(places, 0, np.iinfo(x.dtype).max, _negative_shift_error)
    return x, places


def _negative_shift_error(places: int) -> Exception:
    return ValueError(f"Cannot shift by {places} places. Shift the other way.")


def bitwise_left_shift(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 << x2`, element by element, for integers. Bits that are shifted past the top are lost."""
    x, places = _operands("bitwise_left_shift", x1, x2)
    return apply(LEFT_SHIFT, x, places)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 >> x2`, element by element, for integers. A negative number stays negative."""
    x, places = _operands("bitwise_right_shift", x1, x2)
    return apply(RIGHT_SHIFT, x, places)
