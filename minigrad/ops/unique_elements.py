"""Finding the distinct values of a tensor.

The shape of the result depends on the values, so none of these functions works under `mg.jit` or `mg.vmap`. The four
`unique_` functions are the array API standard's versions of NumPy's `unique`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor, int64
from minigrad.ops.axes import advises_on_dim, one_axis
from minigrad.ops.logic import values_for_shape
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.sorted_order import sorted_order
from minigrad.ops.taking import take

__all__ = ["unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAll(NamedTuple):
    """The result of `mg.unique_all`."""

    values: Tensor  # the distinct values, in ascending order
    indices: Tensor  # where each of them first occurs in the flattened input
    inverse_indices: Tensor  # for each element of the input, the index of its value in `values`
    counts: Tensor  # how often each of the values occurs


class UniqueCounts(NamedTuple):
    """The result of `mg.unique_counts`. The fields are as in `UniqueAll`."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `mg.unique_inverse`. The fields are as in `UniqueAll`."""

    values: Tensor
    inverse_indices: Tensor


def _runs_of_equal_values(values: np.ndarray, equal_nan: bool) -> tuple[np.ndarray, ...]:
    """Return the indices, the inverse and the counts as `np.unique` does, but by the quicker sort of `argsort`."""
    flat = values.ravel()
    order = sorted_order(np, flat, 0, False, (0, flat.size))
    in_order = flat[order]
    starts_a_run = np.ones(flat.size, bool)
    starts_a_run[1:] = in_order[1:] != in_order[:-1]
    if equal_nan and flat.dtype.kind == "f":
        starts_a_run[1:] &= ~np.isnan(in_order[:-1])  # the NaNs come last
    starts = np.flatnonzero(starts_a_run)
    counts = np.diff(starts, append=flat.size)
    inverse = np.empty(flat.size, int64)
    inverse[order] = np.arange(len(starts)).repeat(counts)
    return order[starts], inverse.reshape(values.shape), counts


def _distinct(name: str, a: TensorLike, axis: int | None = None, equal_nan: bool = False) -> UniqueAll:
    """Let NumPy find the indices, and then take the values from the tensor itself, so that it gets gradients."""
    x = as_tensor(a)
    axis = None if axis is None else one_axis(name, axis, x.shape)
    values = values_for_shape(name, x, "Do this outside the function, or count with mg.bincount and a minlength.")
    if axis is None:
        found = _runs_of_equal_values(values, equal_nan)
    else:
        flags = {"return_index": True, "return_inverse": True, "return_counts": True}
        found = np.unique(values, axis=axis, equal_nan=equal_nan, **flags)[1:]  # type: ignore[call-overload]
    first, inverse, counts = (as_tensor(array, int64, x.device) for array in found)
    return UniqueAll(take(x, first, axis), first, inverse, counts)


@advises_on_dim
def unique(
    ar: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """Return the distinct values of `ar` in ascending order. The first occurrence of each value gets its gradient.

    If any `return_` flag is set, the result is a tuple of the values and whatever was asked for, in the order below.
    This function does not work under `mg.jit` or `mg.vmap`, since the size of the result depends on the values.

    Args:
        ar: The tensor to examine.
        return_index: Whether to return the index at which each value first occurs.
        return_inverse: Whether to return, for each element of `ar`, the index of its value in the result.
        return_counts: Whether to return how often each value occurs.
        axis: If given, whole slices along this axis are compared, such as the rows for axis 0.
        equal_nan: Whether all NaNs count as one value.

    Examples:
        >>> mg.unique([5, 3, 5], return_counts=True)
        (tensor([3, 5]), tensor([1, 2]))
    """
    values, *more = _distinct("unique", ar, axis, equal_nan)
    asked = [part for part, wanted in zip(more, (return_index, return_inverse, return_counts)) if wanted]
    return (values, *asked) if asked else values


def unique_all(x: TensorLike) -> UniqueAll:
    """Return all that `mg.unique` can, as a named tuple `(values, indices, inverse_indices, counts)`.

    Each NaN counts as a distinct value.
    """
    return _distinct("unique_all", x)


def unique_counts(x: TensorLike) -> UniqueCounts:
    """Return a named tuple `(values, counts)`: the distinct values, and how often each occurs. Each NaN is distinct."""
    found = _distinct("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: TensorLike) -> UniqueInverse:
    """Return a named tuple `(values, inverse_indices)` such that `values[inverse_indices]` rebuilds `x`.

    The values are the distinct values in ascending order. Each NaN counts as a distinct value.
    """
    found = _distinct("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: TensorLike) -> Tensor:
    """Return the distinct values of `x` in ascending order. Each NaN counts as a distinct value."""
    return _distinct("unique_values", x).values
