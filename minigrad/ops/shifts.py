"""`<<` and `>>`, as products and quotients with powers of two."""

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
    x, places = promote(x1, x2)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"<< and >> need integers, not {x.dtype}.", "Convert with .astype('int64').")
    broadcast_shapes(name, x.shape, places.shape)
    return x, check_range(places, 0, np.iinfo(x.dtype).max, _negative_shift) if x.dtype.kind == "i" else places


def _negative_shift(places: int) -> Exception:
    return ValueError(f"Cannot shift by {places} places. Shift the other way.")


def bitwise_left_shift(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 << x2`."""
    x, places = _operands("bitwise_left_shift", x1, x2)
    return x * 2**places  # integers wrap around, which drops the high bits


def bitwise_right_shift(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 >> x2`. A negative number stays negative."""
    x, places = _operands("bitwise_right_shift", x1, x2)
    most = np.iinfo(x.dtype).max.bit_length() - 1  # the highest power of two that fits
    shifted = x // 2 ** places.clip(max=most)
    return where(places > most, shifted // 2, shifted)
