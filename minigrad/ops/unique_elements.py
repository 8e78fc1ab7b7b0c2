"""The distinct values of a tensor. How many there are depends on the values, so none of this compiles or maps."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor, int64
from minigrad.ops.axes import one_axis, takes_axis
from minigrad.ops.logic import values_for_shape
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.taking import take

__all__ = ["unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _distinct(name: str, a: TensorLike, axis: int | None = None, equal_nan: bool = False) -> UniqueAll:
    x = as_tensor(a)
    axis = None if axis is None else one_axis(name, axis, x.shape)
    values = values_for_shape(name, x, "Do this outside the function, or count with mg.bincount and a minlength.")
    _, *found = np.unique(values, True, True, True, axis, equal_nan=equal_nan)
    first, inverse, counts = (as_tensor(array, int64, x.device) for array in found)
    return UniqueAll(take(x, first, axis), first, inverse, counts)


@takes_axis
def unique(
    ar: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct values, or slices along `axis`, in rising order. The first of each gets the gradient.

    The flags make it a tuple, which adds where each first occurs, which of them each element is, and their counts.

    >>> mg.unique([5, 3, 5], return_counts=True)
    (tensor([3, 5]), tensor([1, 2]))
    """
    values, *more = _distinct("unique", ar, axis, equal_nan)
    asked = [part for part, wanted in zip(more, (return_index, return_inverse, return_counts)) if wanted]
    return (values, *asked) if asked else values


def unique_all(x: TensorLike) -> UniqueAll:
    """All that `unique` can return, by name. As in the other `unique_` functions, each NaN is distinct."""
    return _distinct("unique_all", x)


def unique_counts(x: TensorLike) -> UniqueCounts:
    """The distinct values, and how often each occurs."""
    found = _distinct("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: TensorLike) -> UniqueInverse:
    """The distinct values, and which of them each element is."""
    found = _distinct("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: TensorLike) -> Tensor:
    """The distinct values, in rising order."""
    return _distinct("unique_values", x).values
