"""Putting elements in another order: flipped, rolled or sorted.

The only primitive here is ARGSORT, which finds indices and has no derivative. `sort` and `top_k` read the values at
those indices, so each gradient goes back to the element that its value came from.
"""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np

from minigrad.core import Array, ArrayModule, Tensor, apply, define
from minigrad.core.errors import ShapeError
from minigrad.ops import families
from minigrad.ops.axes import Axes, ShapeLike, advises_on_dim, along, integers, one_axis, some_axes
from minigrad.ops.joining import concatenate, split
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.taking import take_along_axis
from minigrad.ops.views import ravel

__all__ = ["argsort", "flip", "roll", "sort", "top_k"]


def _argsort(xp: ArrayModule, x: Array, axis: int) -> Array:
    return xp.argsort(x, axis=axis, kind="stable").astype("int64", copy=False)  # in a browser, NumPy gives int32


ARGSORT = define("argsort", families.SORT, _argsort, axes=("axis",))


@advises_on_dim
def flip(m: TensorLike, axis: Axes = None) -> Tensor:
    """Return a view of `m` with the elements in reverse order along `axis`. By default every axis is reversed."""
    x = as_tensor(m)
    axes = some_axes("flip", axis, x.shape)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


@advises_on_dim
def roll(a: TensorLike, shift: ShapeLike, axis: Axes = None) -> Tensor:
    """Return `a` with its elements moved `shift` places along `axis`. Those that fall off the end return at the start.

    `shift` and `axis` may be tuples, to roll several axes. With no axis, the elements move through the flattened
    tensor.

    Examples:
        >>> mg.roll([1, 2, 3, 4], 1)
        tensor([4, 1, 2, 3])
    """
    x = as_tensor(a)
    if axis is None:
        return roll(ravel(x), shift, 0).reshape(x.shape)
    shifts, axes = integers(shift, "A shift"), integers(axis, "An axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll needs one shift for each axis, but got {shift} and {axis}.")
    for places, each_axis in np.broadcast(shifts, [one_axis("roll", i, x.shape) for i in axes]):
        cut = -places % max(x.shape[each_axis], 1)
        x = concatenate(split(x, [cut], each_axis)[::-1], each_axis)
    return x


@advises_on_dim
def argsort(a: TensorLike, axis: int | None = -1, *, descending: bool = False, stable: bool | None = True) -> Tensor:
    """Return the indices that would sort `a` along `axis`. With `axis=None`, the tensor is flattened first.

    NaN counts as the largest value. The sort is always stable, whatever `stable` says: equal values keep their order.

    Examples:
        >>> mg.argsort([30, 10, 20])
        tensor([1, 2, 0])
    """
    a = ravel(a) if axis is None else as_tensor(a)
    axis = one_axis("argsort", axis or 0, a.shape)
    if descending:
        # Reversing the ascending order would also reverse equal values. Flipping the input first cancels that out.
        return a.shape[axis] - 1 - flip(apply(ARGSORT, flip(a, axis), axis=axis), axis)
    return apply(ARGSORT, a, axis=axis)


@advises_on_dim
def sort(a: TensorLike, axis: int | None = -1, *, descending: bool = False, stable: bool | None = True) -> Tensor:
    """Return the values of `a` sorted along `axis`, in ascending order unless `descending` is set.

    NaN counts as the largest value. Each value's gradient goes back to the element that the value came from, and equal
    values keep their order, whatever `stable` says. With `axis=None`, the tensor is flattened first.
    """
    return take_along_axis(a, argsort(a, axis, descending=descending), axis)


class TopK(NamedTuple):
    """The result of `mg.top_k`: the largest `values`, and their `indices` along the axis."""

    values: Tensor
    indices: Tensor


@advises_on_dim
def top_k(a: TensorLike, k: int, axis: int = -1) -> TopK:
    """Return the `k` largest values along `axis`, largest first, and their indices, as a pair `(values, indices)`.

    Among equal values the earliest is chosen first, and only the chosen elements get a gradient.

    Examples:
        >>> mg.top_k([1, 9, 5], 2)
        TopK(values=tensor([9, 5]), indices=tensor([1, 2]))
    """
    x = as_tensor(a)
    axis = one_axis("top_k", axis, x.shape)
    if not 0 <= operator.index(k) <= x.shape[axis]:
        raise ShapeError(f"top_k cannot take {k} values from axis {axis} of shape {x.shape}.")
    # These are the first `k` indices of a descending `argsort`: see there for why the input is flipped.
    order = x.shape[axis] - 1 - flip(argsort(flip(x, axis), axis), axis)[along(axis, slice(k))]
    return TopK(take_along_axis(x, order, axis), order)
