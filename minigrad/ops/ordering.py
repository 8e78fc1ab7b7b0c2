"""Putting elements in another order: flipped, rolled or sorted.

The only primitive here is ARGSORT, which finds indices and has no derivative. `sort` and `top_k` read the values at
those indices, so each gradient goes back to the element that its value came from.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor, apply, current, define, int64
from minigrad.core.errors import ShapeError
from minigrad.core.slots import is_mapped
from minigrad.ops import families
from minigrad.ops.axes import Axes, ShapeLike, advises_on_dim, along, integers, one_axis, some_axes
from minigrad.ops.joining import concatenate, split
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.sorted_order import sorted_order
from minigrad.ops.taking import take_along_axis
from minigrad.ops.views import ravel

__all__ = ["argsort", "flip", "roll", "sort", "top_k"]


# The indices of the elements that a stable sort puts at the positions `range(*ranks)`. If only a few ranks are wanted,
# as by `top_k` or `median`, the op need not sort the rest.
ARGSORT = define("argsort", families.SORT, sorted_order, axes=("axis",))


@advises_on_dim
def flip(m: TensorLike, axis: Axes = None) -> Tensor:
    """Return a view of `m` with the elements in reverse order along `axis`. By default every axis is reversed."""
    x = as_tensor(m)
    axes = some_axes("flip", axis, x.shape)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


@advises_on_dim
def roll(a: TensorLike, shift: ShapeLike | Tensor | Sequence[int | Tensor], axis: Axes = None) -> Tensor:
    """Return `a` with its elements moved `shift` places along `axis`. Those that fall off the end return at the start.

    `shift` and `axis` may be tuples, to roll several axes. With no axis, the elements move through the flattened
    tensor. A shift may be an integer tensor, which may change from call to call under `mg.jit`.

    Examples:
        >>> mg.roll([1, 2, 3, 4], 1)
        tensor([4, 1, 2, 3])
    """
    x = as_tensor(a)
    if axis is None:
        return roll(ravel(x), shift, 0).reshape(x.shape)
    shifts, axes = _shifts(shift), integers(axis, "An axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll needs one shift for each axis, but got {shift} and {axis}.")
    for i, j in np.broadcast(range(len(shifts)), range(len(axes))):
        places, each_axis = shifts[i], one_axis("roll", axes[j], x.shape)
        length = max(x.shape[each_axis], 1)
        if isinstance(places, Tensor):
            # The indices are negative for the elements that come round from the far end.
            x = x[along(each_axis, np.arange(x.shape[each_axis]) - places.to(x.device).astype(int64) % length)]
        else:
            x = concatenate(split(x, [-places % length], each_axis)[::-1], each_axis)
    return x


def _shifts(shift: Any) -> list[int | Tensor]:
    """Return the shifts of `roll` as ints, except for any that is a tensor whose value cannot be read."""
    is_sequence = isinstance(shift, (list, tuple)) or (isinstance(shift, Tensor) and shift.ndim == 1)
    shifts: list[int | Tensor] = []
    for each in shift if is_sequence else [shift]:
        is_one_integer = isinstance(each, Tensor) and not each.ndim and each.dtype.kind in "iu"
        if is_one_integer and (is_mapped(each) or not current().values_known):
            shifts.append(each)
        else:
            shifts += integers(each, "A shift")
    return shifts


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
    return apply(ARGSORT, a, axis=axis, descending=bool(descending), ranks=(0, a.shape[axis]))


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
    order = apply(ARGSORT, x, axis=axis, descending=True, ranks=(0, operator.index(k)))
    return TopK(take_along_axis(x, order, axis), order)
