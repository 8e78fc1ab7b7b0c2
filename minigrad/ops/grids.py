"""Giving tensors more axes (`atleast_2d`), or one common shape (`broadcast_arrays`, `meshgrid`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.core import Tensor
from minigrad.ops import elementwise
from minigrad.ops.axes import ShapeLike, as_shape
from minigrad.ops.operands import TensorLike, as_tensor, device_of
from minigrad.ops.views import broadcast_to, expand_dims, reshape

__all__ = ["atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes", "meshgrid"]


def on_one_device(*values: TensorLike) -> list[Tensor]:
    """Return each value as a tensor of its own dtype. Numbers and arrays go to the device of the tensors."""
    device = device_of(values)
    return [as_tensor(value, device=device) for value in values]


def _with_axes(values: Sequence[TensorLike], *new_axes: ShapeLike) -> Any:
    """Insert axes of size 1 into each value. `new_axes[n]` says where they go in a value that has `n` axes.

    A value with too many axes to have an entry keeps its shape. The result is a tensor if there is one value, and
    otherwise a tuple of tensors.
    """
    tensors = [expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in on_one_device(*values)]
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def atleast_1d(*arys: TensorLike) -> Any:
    """Return the argument with at least one axis: a number becomes a vector. Several arguments give a tuple."""
    return _with_axes(arys, 0)


def atleast_2d(*arys: TensorLike) -> Any:
    """Return the argument with at least two axes: a number or vector becomes a row. Several arguments give a tuple."""
    return _with_axes(arys, (0, 1), 0)


def atleast_3d(*arys: TensorLike) -> Any:
    """Return the argument with at least three axes. Several arguments give a tuple.

    As in NumPy, the shape `(n,)` becomes `(1, n, 1)`, and `(m, n)` becomes `(m, n, 1)`.
    """
    return _with_axes(arys, (0, 1, 2), (0, 2), 2)


def broadcast_shapes(*shapes: ShapeLike) -> tuple[int, ...]:
    """Return the shape that tensors of these shapes broadcast to.

    Examples:
        >>> mg.broadcast_shapes((2, 1), (3,))
        (2, 3)
    """
    return elementwise.broadcast_shapes("broadcast_shapes", *map(as_shape, shapes))


def broadcast_arrays(*args: TensorLike) -> tuple[Tensor, ...]:
    """Return read-only views of the tensors, all in the shape that they broadcast to."""
    tensors = on_one_device(*args)
    shape = elementwise.broadcast_shapes("broadcast_arrays", *(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def meshgrid(*xi: TensorLike, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Return the coordinates of every point of a grid, as one tensor for each coordinate.

    Args:
        xi: One vector for each coordinate, with the values that the coordinate takes.
        sparse: Whether each result keeps size 1 along the axes on which it is constant, and relies on broadcasting.
        indexing: With "ij", as in PyTorch, vector `n` runs along axis `n`. NumPy's default, "xy", exchanges the first
            two axes, so that x runs across a picture and y runs down it.

    Examples:
        >>> x, y = mg.meshgrid([1, 2, 3], [10, 20])
        >>> x + y
        tensor([[11, 12, 13],
                [21, 22, 23]])
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid's indexing is 'xy' or 'ij', not {indexing!r}.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = []  # each vector, reshaped to run along its own axis
    for x, axis in zip(on_one_device(*xi), axes):
        lines.append(reshape(x, [x.size if i == axis else 1 for i in range(len(xi))]))
    return tuple(x.copy() for x in (lines if sparse else broadcast_arrays(*lines)))
