"""Ops that read the same memory in another shape or order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minigrad.core import Primitive, Tensor, apply, define, each, host_only
from minigrad.core.arrays import address
from minigrad.core.errors import ShapeError, warn
from minigrad.core.slots import array_of, unmapped
from minigrad.ops import families
from minigrad.ops.axes import Axes, ShapeLike, as_shape, integers, one_axis, some_axes, takes_axis
from minigrad.ops.families import reduced_shape
from minigrad.ops.operands import TensorLike, as_tensor

__all__ = ["broadcast_to", "expand_dims", "matrix_transpose", "moveaxis", "ravel", "reshape", "squeeze"]
__all__ += ["swapaxes", "transpose"]


RESHAPE: Primitive = define(
    "reshape",
    families.VIEW,
    forward=lambda xp, x, shape: x.reshape(shape),
    vjp=each(lambda g, out, x, shape: apply(RESHAPE, g, shape=x.shape)),
    reads_inputs=False,
    batch=lambda batch, op, x, shape: apply(op, batch.stacked(x), shape=(batch.size, *shape)),
)
TRANSPOSE: Primitive = define(
    "transpose",
    families.VIEW,
    forward=lambda xp, x, axes: x.transpose(axes),
    vjp=each(lambda g, out, x, axes: apply(TRANSPOSE, g, axes=inverse_order(axes))),
    reads_inputs=False,
    batch=lambda batch, op, x, axes: apply(op, batch.stacked(x), axes=(0, *(axis + 1 for axis in axes))),
)
BROADCAST = define(
    "broadcast_to",
    families.VIEW,
    forward=lambda xp, x, shape: xp.broadcast_to(x, shape),
    vjp=each(lambda g, out, x, shape: g),  # the sweep sums it down to the shape of x
    reads_inputs=False,
    batch=lambda batch, op, x, shape: apply(op, batch.aligned(x, len(shape)), shape=(batch.size, *shape)),
)


def inverse_order(axes: tuple[int, ...]) -> tuple[int, ...]:
    """The transpose that undoes the one by `axes`."""
    return tuple(map(axes.index, range(len(axes))))


def with_axes_kept(reduced: Tensor, x: Tensor, axis: tuple[int, ...]) -> Tensor:
    return apply(RESHAPE, reduced, shape=reduced_shape(x.shape, axis, keepdims=True))


def alias(x: Tensor) -> Tensor:
    """Another tensor on the same memory. It is a result, so `+=` on it only rebinds."""
    return apply(RESHAPE, x, shape=x.shape)


def reshape(a: TensorLike, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape. One size may be -1, for whatever is left.

    It shares the memory of `a` where it can. With `copy=True` it never does, and `copy=False` raises if it cannot.
    """
    a, asked = as_tensor(a), integers(shape, "A shape")
    sizes, count = asked, a.size
    if -1 in asked and (known := -math.prod(asked)) > 0 and asked.count(-1) == 1:
        sizes = (*asked[: (place := asked.index(-1))], count // known, *asked[place + 1 :])
    if math.prod(sizes) != count or (sizes and min(sizes) < 0):
        raise ShapeError(f"Cannot reshape {a.shape}, which has {count} elements, to {asked}.")
    out = apply(RESHAPE, a.copy() if copy else a, shape=sizes)
    if copy is False and a.size:
        host_only("reshape with copy=False, since the compiler lays memory out as it likes", "Leave out copy=False.")
        if address(array_of(unmapped(out))) != address(array_of(unmapped(a))):
            raise ShapeError(f"This view of shape {a.shape} takes a copy to become {sizes}.", "Leave out copy=False.")
    return out


def reshape_method(a: Tensor, *sizes: ShapeLike, shape: ShapeLike | None = None) -> Tensor:
    """`x.reshape(2, 3)` or `x.reshape((2, 3))`."""
    return reshape(a, _one_or_many(sizes) if shape is None else shape)


def _one_or_many(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments


def ravel(a: TensorLike) -> Tensor:
    """All elements in one axis."""
    a = as_tensor(a)
    return reshape(a, a.size)


def flatten(a: Tensor, *args: object, **kwargs: object) -> Tensor:
    """A copy of all elements in one axis."""
    if args or kwargs:
        raise TypeError(
            "flatten() takes no axes, as in NumPy. To keep the batch, use x.reshape(len(x), -1); "
            "to keep n axes, x.reshape(*x.shape[:n], -1)."
        )
    return ravel(a).copy()


@takes_axis
def transpose(a: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in the order given, or reversed."""
    a = as_tensor(a)
    order = some_axes("transpose", axes, a.shape)
    if len(order) != a.ndim:
        raise ShapeError(
            f"transpose needs an order for all {a.ndim} axes of {a.shape}, but got {axes}.",
            "To exchange two axes, use swapaxes.",
        )
    return apply(TRANSPOSE, a, axes=order[::-1] if axes is None else order)


def transpose_method(a: Tensor, *axes: Axes) -> Tensor:
    """`x.transpose(2, 0, 1)`, `x.transpose((2, 0, 1))` or `x.transpose()`."""
    if len(axes) == 2 == a.ndim and axes in ((0, 1), (-2, -1), (0, -1), (-2, 1)):
        warn(f"x.transpose{axes} keeps the axes as they are, as in NumPy. To exchange them, use x.swapaxes{axes}.")
    return transpose(a, _one_or_many(axes) if axes else None)


def swapaxes(a: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Two axes exchanged."""
    a = as_tensor(a)
    order = list(range(len(shape := a.shape)))
    i, j = one_axis("swapaxes", axis1, shape), one_axis("swapaxes", axis2, shape)
    order[i], order[j] = j, i
    return apply(TRANSPOSE, a, axes=tuple(order))


def matrix_transpose(x: TensorLike) -> Tensor:
    """The last two axes exchanged, as by `x.mT`."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"matrix_transpose needs at least two axes, but got shape {x.shape}.")
    return swapaxes(x, -1, -2)


def moveaxis(a: TensorLike, source: ShapeLike, destination: ShapeLike) -> Tensor:
    """The axes in `source` moved to `destination`, with the others in their old order."""
    a = as_tensor(a)
    old, new = some_axes("moveaxis", source, a.shape), some_axes("moveaxis", destination, a.shape)
    if len(old) != len(new):
        raise ShapeError(f"moveaxis needs one destination for each source, but got {source} and {destination}.")
    order = [axis for axis in range(a.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old)):
        order.insert(place, axis)
    return apply(TRANSPOSE, a, axes=tuple(order))


@takes_axis
def squeeze(a: TensorLike, axis: Axes = None) -> Tensor:
    """Without the given axes of size 1, or without all such axes."""
    a = as_tensor(a)
    axes = some_axes("squeeze", axis, a.shape)
    if axis is not None and any(a.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze drops only axes of size 1, but got axis {axis} of shape {a.shape}.")
    return apply(RESHAPE, a, shape=tuple(size for i, size in enumerate(a.shape) if size != 1 or i not in axes))


@takes_axis
def expand_dims(a: TensorLike, axis: ShapeLike = 0) -> Tensor:
    """With new axes of size 1, at the places that `axis` has in the result."""
    a = as_tensor(a)
    ndim = a.ndim + len(integers(axis, "An axis"))
    axes, sizes = some_axes("expand_dims", axis, a.shape, ndim - a.ndim), iter(a.shape)
    return apply(RESHAPE, a, shape=tuple(1 if i in axes else next(sizes) for i in range(ndim)))


def broadcasts_to(small: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(small) <= len(shape) and all(a in (1, b) for a, b in zip(small[::-1], shape[::-1]))


def broadcast_to(array: TensorLike, shape: ShapeLike) -> Tensor:
    """A read-only view that repeats `array` to fill `shape`."""
    array, shape = as_tensor(array), as_shape(shape)
    if not broadcasts_to(array.shape, shape):
        raise ShapeError(f"Cannot broadcast shape {array.shape} to {shape}.")
    return apply(BROADCAST, array, shape=shape)
