"""Making a tensor larger by repeating it (`tile`), repeating its elements (`repeat`) or adding a border (`pad`).

The gradient of an element that was repeated is the sum of the gradients of its copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Tensor, apply
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import ShapeLike, advises_on_dim, along, as_shape, one_axis
from minigrad.ops.data_movement import JOIN
from minigrad.ops.joining import concatenate
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import broadcast_to, expand_dims, ravel

__all__ = ["pad", "repeat", "tile"]

# `pad` slices out a border of up to this many rows or columns one by one, which is quicker than gathering the whole
# result.
_THIN_BORDER = 8


def tile(A: TensorLike, reps: ShapeLike) -> Tensor:
    """Return the whole of `A` repeated along each axis, as many times as `reps` says for that axis.

    If `reps` has fewer entries than `A` has axes, it applies to the last axes. If it has more, `A` gains leading axes.

    Examples:
        >>> mg.tile([1, 2], 2)
        tensor([1, 2, 1, 2])
    """
    x, counts = as_tensor(A), as_shape(reps)
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    counts = (1,) * (x.ndim - len(counts)) + counts
    # Put a new axis before each axis, broadcast it to that axis's count, and then merge each pair of axes.
    with_new_axes = x.reshape([n for size in sizes for n in (1, size)])
    spread = broadcast_to(with_new_axes, [n for pair in zip(counts, sizes) for n in pair])
    return spread.copy().reshape([count * size for count, size in zip(counts, sizes)])


@advises_on_dim
def repeat(a: TensorLike, repeats: ShapeLike, axis: int | None = None) -> Tensor:
    """Return `a` with each element along `axis` repeated in place. This is PyTorch's `repeat_interleave`.

    `repeats` is one count for all the elements, or a count for each. With no axis, the tensor is flattened first.

    Examples:
        >>> mg.repeat([1, 2], 2)
        tensor([1, 1, 2, 2])
    """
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
    """Return the `values` of the argument called `name` as one `[before, after]` pair for each axis of `x`."""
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
    """Return `array` with a border added before and after each axis.

    Args:
        array: The tensor to pad.
        pad_width: How many elements to add: one number for every side, one `(before, after)` pair for every axis, or a
            pair for each axis.
        mode: What the border holds. "constant" fills it with `constant_values`, "edge" repeats the outermost element,
            and "wrap" continues from the other end. "symmetric" mirrors the tensor, and "reflect" mirrors it without
            repeating the outermost element.
        constant_values: The border's value in mode "constant", given in any of the ways that `pad_width` can be.

    Examples:
        >>> mg.pad([1, 2, 3], (1, 2))
        tensor([0, 1, 2, 3, 0, 0])
        >>> mg.pad([1, 2, 3], (1, 2), "reflect")
        tensor([2, 1, 2, 3, 2, 1])
    """
    x = as_tensor(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"pad's mode is 'constant', 'edge', 'reflect', 'symmetric' or 'wrap', not {mode!r}.")
    widths = [as_shape(pair) for pair in _pairs("pad_width", pad_width, x)]
    fills = _pairs("constant_values", constant_values, x)
    if not np.any(widths) or (mode == "constant" and not np.any(fills)):
        # A border of zeros takes a single op, since JOIN leaves zeros wherever no part goes.
        key = (*(slice(before, before + size) for (before, _), size in zip(widths, x.shape)), ...)
        shape = tuple(before + size + after for (before, after), size in zip(widths, x.shape))
        return apply(JOIN, x, keys=[key], shape=shape, add=True)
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
            # Padding the indices with NumPy tells which element of `x` belongs at each place.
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
