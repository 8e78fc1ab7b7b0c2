"""Slices that have a fixed size, but whose starts are tensors.

Compiled code needs to know every shape in advance, but not where a slice starts. So the start may differ from call to
call, or from one iteration of a compiled loop to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Tensor, apply, int64, mode
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.ops.axes import ShapeLike, integers
from minigrad.ops.checks import check_range
from minigrad.ops.data_movement import GATHER
from minigrad.ops.logic import where
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, promote
from minigrad.ops.putting import PUT, WHOLE, View
from minigrad.ops.views import broadcast_to

__all__ = ["dynamic_slice", "dynamic_update_slice"]


def dynamic_slice(x: TensorLike, starts: Sequence[TensorLike] | TensorLike, sizes: ShapeLike) -> Tensor:
    """Return a copy of `x[start : start + size]`, with a start and a size for every axis.

    Args:
        x: The tensor to read.
        starts: One integer or 0-d integer tensor for each axis. A negative start counts from the end.
        sizes: The shape of the result. It is an error if the slice does not lie wholly within `x`.

    Examples:
        >>> mg.dynamic_slice(mg.arange(6), [mg.tensor(2)], [3])
        tensor([2, 3, 4])
    """
    x = as_tensor(x)
    view, indices = _locate("dynamic_slice", x, starts, integers(sizes, "A size"))
    return apply(GATHER, x, *indices) if indices else view.of(x).copy()


def dynamic_update_slice(x: TensorLike, update: TensorLike, starts: Sequence[TensorLike] | TensorLike) -> Tensor:
    """Return a copy of `x` in which `update` replaces the slice that begins at `starts`.

    `starts` is as for `mg.dynamic_slice`, and the slice has the shape of `update`. Both `x` and `update` get gradients.

    Examples:
        >>> mg.dynamic_update_slice(mg.zeros(4), [1.0, 2.0], [mg.tensor(1)])
        tensor([0., 1., 2., 0.])
    """
    x, update = promote(x, update)
    view, indices = _locate("dynamic_update_slice", x, starts, update.shape)
    return update.copy() if update.shape == x.shape else apply(PUT, x, update, *indices, view=view)


def _locate(name: str, x: Tensor, starts: Any, sizes: tuple[int, ...]) -> tuple[View, list[Tensor]]:
    """Return a view of `x` and index tensors that together select the slice, after checking that it is in range.

    If the starts can be read, the view is the slice. If not, it is all of `x`, and the indices do the work. Trailing
    axes that the slice takes whole need no index.
    """
    is_single_start = not isinstance(starts, (list, tuple)) and not as_tensor(starts).ndim
    starts = [starts] if is_single_start else list(starts)
    if not len(starts) == len(sizes) == x.ndim or not all(0 <= size <= n for size, n in zip(sizes, x.shape)):
        raise ShapeError(
            f"{name} got {len(starts)} starts and a slice of shape {sizes} for shape {x.shape}.",
            "Give one start for each axis, and a slice with as many axes that is no larger.",
        )
    firsts = [_checked_start(name, x, axis, start, size) for axis, (start, size) in enumerate(zip(starts, sizes))]
    if all(type(first) is int for first in firsts):
        return View((*(slice(first, first + size) for first, size in zip(firsts, sizes)), ...)), []
    indexed_axes = max((axis + 1 for axis in range(x.ndim) if sizes[axis] != x.shape[axis]), default=0)
    shape = sizes[:indexed_axes]
    grids = (as_tensor(steps, int64, x.device) for steps in np.indices(shape, sparse=True))
    return WHOLE, [broadcast_to(first + steps, shape) for first, steps in zip(firsts, grids)]


def _checked_start(name: str, x: Tensor, axis: int, start: Any, size: int) -> Tensor | int:
    """Return one axis's `start`, counted from the front, after checking that the slice fits."""
    first = as_tensor(start, device=x.device)
    length = x.shape[axis]
    if first.ndim or first.dtype.kind not in "iu":
        raise DTypeError(f"A start of {name} must be one integer, not {first.dtype} of shape {first.shape}.")

    def error(bad: int) -> Exception:
        return IndexError(f"{name} is out of range: {bad}:{bad + size} does not lie within axis {axis} of {x.shape}.")

    # Under `mg.jit`, a proxy stands in for an int argument. And to read a GPU's value would mean waiting for the GPU.
    if not isinstance(start, (Tensor, Proxy)) or (mode.interpreter is None and first.device.kind == "cpu"):
        position = int(start) + length if int(start) < 0 else int(start)
        if not 0 <= position <= length - size:
            raise error(position)
        return position
    first = first.astype(int64).to(x.device)
    return check_range(where(first < 0, first + length, first), 0, length - size, error)
