"""Giving tensors more axes, or one common shape."""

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
    """Each as a tensor of its own dtype. Numbers and arrays go where the tensors are."""
    device = device_of(values)
    return [as_tensor(value, device=device) for value in values]


def _with_axes(values: Sequence[TensorLike], *new_axes: ShapeLike) -> Any:
    """A tensor that has `n` axes gains `new_axes[n]`."""
    found = [expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in on_one_device(*values)]
    return found[0] if len(found) == 1 else tuple(found)


def atleast_1d(*arys: TensorLike) -> Any:
    """The tensor, or a tuple of them, with a number made a vector."""
    return _with_axes(arys, 0)


def atleast_2d(*arys: TensorLike) -> Any:
    """The tensor, or a tuple of them, with a number or a vector made a row."""
    return _with_axes(arys, (0, 1), 0)


def atleast_3d(*arys: TensorLike) -> Any:
    """The tensor, or a tuple of them, with three axes: `(n,)` becomes `(1, n, 1)`, and `(m, n)` becomes `(m, n, 1)`."""
    return _with_axes(arys, (0, 1, 2), (0, 2), 2)


def broadcast_shapes(*shapes: ShapeLike) -> tuple[int, ...]:
    """The shape that these broadcast to."""
    return elementwise.broadcast_shapes("broadcast_shapes", *map(as_shape, shapes))


def broadcast_arrays(*args: TensorLike) -> tuple[Tensor, ...]:
    """Read-only views of the tensors, all in the shape that they broadcast to."""
    tensors = on_one_device(*args)
    shape = elementwise.broadcast_shapes("broadcast_arrays", *(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def meshgrid(*xi: TensorLike, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each coordinate at every point of a grid. With "ij", as in PyTorch, vector `n` runs along axis `n`.

    NumPy's default, "xy", exchanges the first two axes. With `sparse`, the other axes keep the size 1.
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid's indexing is 'xy' or 'ij', not {indexing!r}.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        reshape(x, [x.size if i == axis else 1 for i in range(len(xi))]) for x, axis in zip(on_one_device(*xi), axes)
    ]
    return tuple(x.copy() for x in (lines if sparse else broadcast_arrays(*lines)))
