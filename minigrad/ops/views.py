"""Views: ops whose result shares its input's memory, and only reads it in another shape or order.

Every function here comes down to one of three primitives: RESHAPE, TRANSPOSE and BROADCAST. The derivative rule of each
(`vjp`, for vector-Jacobian product) puts `g`, the gradient of the result, back into the layout of the input. The
batching rule (`batch`) does the same op for `mg.vmap`, on a stack that has the examples along an extra first axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array, ArrayModule, Primitive, Tensor, apply, define, per_input, refuse_while_tracing
from minigrad.core.arrays import MANY_ELEMENTS, address, clone
from minigrad.core.errors import ComplexOperandError, ShapeError, warn
from minigrad.core.recipes import set_recipe
from minigrad.core.slots import array_of, is_weak_scalar, set_weak_scalar, unmapped
from minigrad.ops import families
from minigrad.ops.axes import Axes, ShapeLike, advises_on_dim, as_shape, integers, one_axis, some_axes
from minigrad.ops.complex_operands import on_complex
from minigrad.ops.families import reduced_shape
from minigrad.ops.operands import TensorLike, as_tensor

__all__ = ["broadcast_to", "expand_dims", "matrix_transpose", "moveaxis", "ravel", "reshape", "squeeze"]
__all__ += ["swapaxes", "transpose"]


def _reshape(xp: ArrayModule, x: Array, shape: tuple[int, ...]) -> Array:
    if x.size < MANY_ELEMENTS or xp is not np:
        return x.reshape(shape)
    try:
        return x.reshape(shape, copy=False)
    except ValueError:  # no strides can express the new shape, and `clone` copies a large array on several threads
        return clone(xp, x).reshape(shape)


def _broadcast(xp: ArrayModule, x: Array, shape: tuple[int, ...]) -> Array:
    if xp is not np or x.size != 1 or not x.flags.c_contiguous:
        return xp.broadcast_to(x, shape)
    # The gradient of every sum or mean of a whole tensor comes here, and this takes a fifth of NumPy's time.
    view = np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
    view.flags.writeable = False
    return view


RESHAPE: Primitive = define(
    "reshape",
    families.VIEW,
    forward=_reshape,
    vjp=per_input(lambda g, out, x, shape: apply(RESHAPE, g, shape=x.shape)),
    reads_inputs=False,
    batch=lambda batch, op, x, shape: apply(op, batch.stacked(x), shape=(batch.size, *shape)),
)
TRANSPOSE: Primitive = define(
    "transpose",
    families.VIEW,
    forward=lambda xp, x, axes: x.transpose(axes),
    vjp=per_input(lambda g, out, x, axes: apply(TRANSPOSE, g, axes=inverse_order(axes))),
    reads_inputs=False,
    batch=lambda batch, op, x, axes: apply(op, batch.stacked(x), axes=(0, *(axis + 1 for axis in axes))),
)
BROADCAST = define(
    "broadcast_to",
    families.VIEW,
    forward=_broadcast,
    # The backward sweep sums any gradient down to the shape of its input, so there is nothing to do here.
    vjp=per_input(lambda g, out, x, shape: g),
    reads_inputs=False,
    batch=lambda batch, op, x, shape: apply(op, batch.aligned(x, len(shape)), shape=(batch.size, *shape)),
)


def inverse_order(axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the order of axes that undoes a transpose by `axes`."""
    return tuple(map(axes.index, range(len(axes))))


def with_axes_kept(reduced: Tensor, x: Tensor, axis: tuple[int, ...]) -> Tensor:
    """Reshape `reduced`, a reduction of `x` over `axis`, as `keepdims=True` would, so that it broadcasts with `x`."""
    return apply(RESHAPE, reduced, shape=reduced_shape(x.shape, axis, keepdims=True))


def alias(x: Tensor) -> Tensor:
    """Return a new tensor that shares the memory of `x`, but has its own id and its own node on the tape.

    The alias is the result of an op, so `+=` on it makes a new tensor rather than writing to `x` (see `writes.py`).
    It has no recipe, since that would lead around its node (see `core/recipes.py`).
    """
    return set_recipe(apply(RESHAPE, x, shape=x.shape), None)


def alias_keeping_weak_scalar(x: Tensor) -> Tensor:
    """Return an alias of `x` that, if `x` takes on the other operand's dtype as a Python number does, does so too."""
    return set_weak_scalar(alias(x), is_weak_scalar(x))


def reshape(a: TensorLike, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """Return the elements of `a`, in the same order, in a new shape.

    Args:
        a: The tensor to reshape.
        shape: The new shape. One size may be -1, and is then worked out from the number of elements.
        copy: By default the result shares the memory of `a` if it can. With True it never does, and with False it is an
            error if it cannot.

    Examples:
        >>> mg.reshape(mg.arange(6), (2, -1))
        tensor([[0, 1, 2],
                [3, 4, 5]])
    """
    try:
        a = as_tensor(a)
    except ComplexOperandError:
        return on_complex("reshape", a, shape, copy=copy)
    sizes = asked = integers(shape, "A shape")
    count = a.size
    if -1 in asked:
        known = -math.prod(asked)  # the product of the other sizes
        if known > 0 and asked.count(-1) == 1:
            place = asked.index(-1)
            sizes = (*asked[:place], count // known, *asked[place + 1 :])
    if math.prod(sizes) != count or (sizes and min(sizes) < 0):
        raise ShapeError(f"Cannot reshape {a.shape}, which has {count} elements, to {asked}.")
    out = apply(RESHAPE, a.copy() if copy else a, shape=sizes)
    if copy is False and a.size:
        refuse_while_tracing(
            "reshape with copy=False, since the compiler lays memory out as it likes", "Leave out copy=False."
        )
        if address(array_of(unmapped(out))) != address(array_of(unmapped(a))):
            raise ShapeError(f"This view of shape {a.shape} takes a copy to become {sizes}.", "Leave out copy=False.")
    return out


def reshape_method(a: Tensor, *sizes: ShapeLike, shape: ShapeLike | None = None) -> Tensor:
    """Return the tensor in a new shape, as `mg.reshape` does. Write `x.reshape(2, 3)` or `x.reshape((2, 3))`."""
    return reshape(a, _one_or_many(sizes) if shape is None else shape)


def _one_or_many(arguments: tuple[Any, ...]) -> Any:
    """Return the only argument if there is one, and otherwise the tuple, so that `f(2, 3)` means `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


def ravel(a: TensorLike) -> Tensor:
    """Return all the elements of `a` as one vector, which shares the memory of `a` if it can."""
    try:
        a = as_tensor(a)
    except ComplexOperandError:
        return on_complex("ravel", a)
    return reshape(a, a.size)


def flatten(a: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Return a copy of all the elements as one vector. As in NumPy, and unlike in PyTorch, it takes no axes."""
    if args or kwargs:
        raise TypeError(
            "flatten() takes no axes, as in NumPy. To keep the batch, use x.reshape(len(x), -1); "
            "to keep n axes, x.reshape(*x.shape[:n], -1)."
        )
    return ravel(a).copy()


@advises_on_dim
def transpose(a: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """Return a view of `a` whose axis `i` is axis `axes[i]` of `a`. By default, the order of the axes is reversed.

    This is PyTorch's `permute`. To exchange two axes, use `mg.swapaxes`.

    Examples:
        >>> mg.transpose(mg.zeros((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
    """
    a = as_tensor(a)
    order = some_axes("transpose", axes, a.shape)
    if len(order) != a.ndim:
        raise ShapeError(
            f"transpose needs an order for all {a.ndim} axes of {a.shape}, but got {axes}.",
            "To exchange two axes, use swapaxes.",
        )
    return apply(TRANSPOSE, a, axes=order[::-1] if axes is None else order)


def transpose_method(a: Tensor, *axes: Axes) -> Tensor:
    """Reorder the axes, as `mg.transpose` does. Write `x.transpose(2, 0, 1)`, or give a tuple, or give no axes."""
    # In PyTorch these calls would exchange the two axes, which is probably what the user meant.
    if len(axes) == 2 == a.ndim and axes in ((0, 1), (-2, -1), (0, -1), (-2, 1)):
        warn(f"x.transpose{axes} keeps the axes as they are, as in NumPy. To exchange them, use x.swapaxes{axes}.")
    return transpose(a, _one_or_many(axes) if axes else None)


def swapaxes(a: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Return a view of `a` with the two axes exchanged."""
    try:
        a = as_tensor(a)
    except ComplexOperandError:
        return on_complex("swapaxes", a, axis1, axis2)
    shape = a.shape
    order = list(range(len(shape)))
    i, j = one_axis("swapaxes", axis1, shape), one_axis("swapaxes", axis2, shape)
    order[i], order[j] = j, i
    return apply(TRANSPOSE, a, axes=tuple(order))


def matrix_transpose(x: TensorLike) -> Tensor:
    """Return a view of `x` with the last two axes exchanged, which transposes each matrix of a batch. It is `x.mT`."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"matrix_transpose needs at least two axes, but got shape {x.shape}.")
    return swapaxes(x, -1, -2)


def moveaxis(a: TensorLike, source: ShapeLike, destination: ShapeLike) -> Tensor:
    """Return a view of `a` with the axes in `source` moved to the positions in `destination`.

    The other axes keep their order.

    Examples:
        >>> mg.moveaxis(mg.zeros((2, 3, 4)), 0, -1).shape
        (3, 4, 2)
    """
    a = as_tensor(a)
    old, new = some_axes("moveaxis", source, a.shape), some_axes("moveaxis", destination, a.shape)
    if len(old) != len(new):
        raise ShapeError(f"moveaxis needs one destination for each source, but got {source} and {destination}.")
    order = [axis for axis in range(a.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old)):
        order.insert(place, axis)
    return apply(TRANSPOSE, a, axes=tuple(order))


@advises_on_dim
def squeeze(a: TensorLike, axis: Axes = None) -> Tensor:
    """Return a view of `a` without the axes in `axis`, which must have size 1. By default, all axes of size 1 go."""
    a = as_tensor(a)
    axes = some_axes("squeeze", axis, a.shape)
    if axis is not None and any(a.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze drops only axes of size 1, but got axis {axis} of shape {a.shape}.")
    return apply(RESHAPE, a, shape=tuple(size for i, size in enumerate(a.shape) if size != 1 or i not in axes))


@advises_on_dim
def expand_dims(a: TensorLike, axis: ShapeLike = 0) -> Tensor:
    """Return a view of `a` with new axes of size 1. `axis` gives their positions in the result.

    Examples:
        >>> mg.expand_dims(mg.zeros((2, 3)), 1).shape
        (2, 1, 3)
    """
    a = as_tensor(a)
    ndim = a.ndim + len(integers(axis, "An axis"))
    axes = some_axes("expand_dims", axis, a.shape, ndim - a.ndim)
    sizes = iter(a.shape)
    return apply(RESHAPE, a, shape=tuple(1 if i in axes else next(sizes) for i in range(ndim)))


def broadcasts_to(small: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Return whether a tensor of the shape `small` can be broadcast to `shape`."""
    return len(small) <= len(shape) and all(a in (1, b) for a, b in zip(small[::-1], shape[::-1]))


def broadcast_to(array: TensorLike, shape: ShapeLike) -> Tensor:
    """Return a read-only view that repeats `array` to fill `shape`, without copying it.

    The gradient of each element of `array` is the sum of the gradients of its repeats.
    """
    array, shape = as_tensor(array), as_shape(shape)
    if not broadcasts_to(array.shape, shape):
        raise ShapeError(f"Cannot broadcast shape {array.shape} to {shape}.")
    return apply(BROADCAST, array, shape=shape)
