"""The bit shifts `<<` and `>>`. They multiply or divide by a power of two, and so need no primitives of their own."""

from __future__ import annotations

import numpy as np

from minigrad.core import Tensor
from minigrad.core.errors import DTypeError
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, promote

__all__ = ["bitwise_left_shift", "bitwise_right_shift"]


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
    return x * 2**places  # integers wrap around, which drops the high bits


def bitwise_right_shift(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 >> x2`, element by element, for integers. A negative number stays negative."""
    x, places = _operands("bitwise_right_shift", x1, x2)
    # 2**most is the largest power of two that the dtype holds. For a longer shift, one more halving leaves only 0 or
    # -1.
    most = np.iinfo(x.dtype).max.bit_length() - 1
    shifted = x // 2 ** places.clip(max=most)
    return where(places > most, shifted // 2, shifted)
