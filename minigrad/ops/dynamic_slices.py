"""Slices of a fixed size, whose starts are tensors and so may change from turn to turn of a compiled loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Tensor, apply, int64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.ops.axes import ShapeLike, integers
from minigrad.ops.checks import check_range
from minigrad.ops.data_movement import GATHER, PUT
from minigrad.ops.logic import where
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, promote
from minigrad.ops.views import broadcast_to

__all__ = ["dynamic_slice", "dynamic_update_slice"]


def dynamic_slice(x: TensorLike, starts: Sequence[TensorLike] | TensorLike, sizes: ShapeLike) -> Tensor:
    """A copy of `x[start : start + size]`, with one of each for every axis.

    A negative start counts from the end. A slice that does not lie within `x` raises.

    >>> mg.dynamic_slice(mg.arange(6), [mg.tensor(2)], [3])
    tensor([2, 3, 4])
    """
    x = as_tensor(x)
    indices = _indices("dynamic_slice", x, starts, integers(sizes, "A size"))
    return apply(GATHER, x, *indices) if indices else x.copy()


def dynamic_update_slice(x: TensorLike, update: TensorLike, starts: Sequence[TensorLike] | TensorLike) -> Tensor:
    """A copy of `x` with `update` in the place that `dynamic_slice` would read.

    >>> mg.dynamic_update_slice(mg.zeros(4), [1.0, 2.0], [mg.tensor(1)])
    tensor([0., 1., 2., 0.])
    """
    x, update = promote(x, update)
    indices = _indices("dynamic_update_slice", x, starts, update.shape)
    return apply(PUT, x, update, *indices) if indices else update.copy()


def _indices(name: str, x: Tensor, starts: Any, sizes: tuple[int, ...]) -> list[Tensor]:
    """Checked indices for the leading axes, as far as the last that is not taken whole."""
    is_one = not isinstance(starts, (list, tuple)) and not as_tensor(starts).ndim
    starts = [starts] if is_one else list(starts)
    if not len(starts) == len(sizes) == x.ndim or not all(0 <= size <= n for size, n in zip(sizes, x.shape)):
        raise ShapeError(
            f"{name} got {len(starts)} starts and a slice of shape {sizes} for shape {x.shape}.",
            "Give one start for each axis, and a slice with as many axes that is no larger.",
        )
    firsts = [_checked(name, x, axis, start, size) for axis, (start, size) in enumerate(zip(starts, sizes))]
    shape = sizes[: max((axis + 1 for axis in range(x.ndim) if sizes[axis] != x.shape[axis]), default=0)]
    return [broadcast_to(first + steps, shape) for first, steps in zip(firsts, np.indices(shape, sparse=True))]


def _checked(name: str, x: Tensor, axis: int, start: Any, size: int) -> Tensor:
    first, length = as_tensor(start, device=x.device), x.shape[axis]
    if first.ndim or first.dtype.kind not in "iu":
        raise DTypeError(f"A start of {name} must be one integer, not {first.dtype} of shape {first.shape}.")
    if isinstance(start, (Tensor, Proxy)):
        first = first.astype(int64).to(x.device)
        first = where(first < 0, first + length, first)
    else:
        first = as_tensor(int(start) + length * (int(start) < 0), int64, x.device)

    def error(bad: int) -> Exception:
        return IndexError(f"{name} is out of range: {bad}:{bad + size} does not lie within axis {axis} of {x.shape}.")

    return check_range(first, 0, length - size, error)
