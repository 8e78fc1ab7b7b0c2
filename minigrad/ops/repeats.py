"""Making a tensor larger by repeating it, its elements or a border: `tile`, `repeat` and `pad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Tensor, apply
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import ShapeLike, along, as_shape, one_axis, takes_axis
from minigrad.ops.data_movement import JOIN
from minigrad.ops.joining import concatenate
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import broadcast_to, expand_dims, ravel

__all__ = ["pad", "repeat", "tile"]

_THIN_BORDER = 8  # lines. So few are quicker to slice one by one than the whole is to gather.


def tile(A: TensorLike, reps: ShapeLike) -> Tensor:
    """The whole tensor, repeated `reps` times along each axis."""
    x, counts = as_tensor(A), as_shape(reps)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape))
    spread = broadcast_to(x.reshape([n for _, size in pairs for n in (1, size)]), [n for pair in pairs for n in pair])
    return spread.copy().reshape([count * size for count, size in pairs])


@takes_axis
def repeat(a: TensorLike, repeats: ShapeLike, axis: int | None = None) -> Tensor:
    """Each element along `axis`, `repeats` times in a row. This is PyTorch's `repeat_interleave`."""
    x, counts = as_tensor(a), as_shape(repeats)
    x = ravel(x) if axis is None or not x.ndim else x
    axis = one_axis("repeat", axis or 0, x.shape)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) == 1:
        spread = broadcast_to(expand_dims(x, axis + 1), (*before, size, *counts, *after))
        return spread.copy().reshape(*before, size * counts[0], *after)
    if len(counts) != size:
        raise ShapeError(f"repeat got {len(counts)} counts for axis {axis} of shape {x.shape}.")
    return x[along(axis, np.arange(size).repeat(np.array(counts, int)))]


def _pairs(name: str, values: Any, x: Tensor) -> list[list[Any]]:
    try:
        return np.broadcast_to(values, (x.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"pad needs {name} as one number, one (before, after) pair, or a pair for each axis of {x.shape}, "
            f"but got {values}."
        ) from None


def pad(
    array: TensorLike,
    pad_width: int | Sequence[Any],
    mode: str = "constant",
    *,
    constant_values: float | Sequence[Any] = 0,
) -> Tensor:
    """Add `(before, after)` elements to each axis. `mode` is constant, edge, reflect, symmetric or wrap."""
    x = as_tensor(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"pad's mode is 'constant', 'edge', 'reflect', 'symmetric' or 'wrap', not {mode!r}.")
    widths = [as_shape(pair) for pair in _pairs("pad_width", pad_width, x)]
    fills = _pairs("constant_values", constant_values, x)
    if not np.any(widths) or (mode == "constant" and not np.any(fills)):
        key = (*(slice(before, before + size) for (before, _), size in zip(widths, x.shape)), ...)
        return apply(JOIN, x, keys=[key], shape=tuple(sum(w, size) for w, size in zip(widths, x.shape)), add=True)
    for axis, (width, fill) in enumerate(zip(widths, fills)):
        if not any(width):
            continue
        if mode == "constant":
            before, after = (
                broadcast_to(as_tensor(value, x.dtype, x.device), (*x.shape[:axis], size, *x.shape[axis + 1 :]))
                for size, value in zip(width, fill)
            )
            x = concatenate([before, x, after], axis)
        elif x.shape[axis]:
            places = np.pad(np.arange(x.shape[axis]), width, mode)  # type: ignore[call-overload]
            if sum(width) > _THIN_BORDER:
                x = x[along(axis, places)]
            else:
                border = np.delete(places, slice(width[0], -width[1] or None)).tolist()
                lines = [x[along(axis, slice(i, i + 1))] for i in border]
                x = concatenate([*lines[: width[0]], x, *lines[width[0] :]], axis)
        else:
            raise ShapeError(f"pad cannot extend the empty axis {axis} of shape {x.shape} in mode {mode!r}.")
    return x
