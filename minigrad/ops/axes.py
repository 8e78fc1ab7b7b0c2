"""Checking and normalising the `axis` and `shape` arguments of ops.

Where a function here takes a `name`, it is the name of the op that the user called, for use in error messages.
"""

import operator
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from minigrad.core.errors import AxisError, ShapeError
from minigrad.porting.hooks import F, advised

Axes: TypeAlias = int | Sequence[int] | None  # None means every axis
ShapeLike: TypeAlias = int | Sequence[int]
# The key in `x[key]`, or one item of it: an int, a slice, `None`, `...`, or integers or bools in a list, array or
# tensor. The code tells these apart in ways that a type checker cannot follow.
Index: TypeAlias = Any
SliceKey: TypeAlias = tuple[int | slice | EllipsisType | None, ...]  # a key with no arrays in it, which selects a view


def advises_on_dim(function: F) -> F:
    """Decorate an op so that PyTorch's `dim=` or `keepdim=` raises an error that names the keyword to use instead."""
    return advised(function)


def integers(value: Any, what: str) -> tuple[int, ...]:
    """Return one integer, or a sequence of integers, as a tuple. An error message calls the value `what`."""
    if type(value) is int:
        return (value,)
    is_sequence = type(value) is tuple or (isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0)
    try:
        return tuple(map(operator.index, value if is_sequence else [value]))
    except TypeError:
        raise TypeError(f"{what} must be an integer or a tuple of integers, not {value!r}.") from None


def as_shape(shape: ShapeLike) -> tuple[int, ...]:
    """Return `shape` as a tuple of sizes, none of which may be negative."""
    sizes = integers(shape, "A shape")
    if sizes and min(sizes) < 0:
        raise ShapeError(f"A shape cannot have negative sizes, but got {sizes}.")
    return sizes


def one_axis(name: str, axis: int, shape: tuple[int, ...], added: int = 0) -> int:
    """Return `axis` as a number that is not negative, after checking that a tensor of `shape` has such an axis.

    For an op that inserts axes, such as `stack`, `added` is how many it inserts, and `axis` refers to the result.
    """
    ndim = len(shape) + added
    if not -ndim <= operator.index(axis) < ndim:
        choices = f"Use {-ndim} to {ndim - 1}." if ndim else "It is a single number."
        raise AxisError(f"{name} got axis {axis} for a tensor of shape {shape}.", choices)
    return operator.index(axis) % ndim


def some_axes(name: str, axis: Axes, shape: tuple[int, ...], added: int = 0) -> tuple[int, ...]:
    """Do what `one_axis` does for each of several different axes, and return a tuple. `None` means every axis."""
    if axis is None:
        return tuple(range(len(shape)))
    if type(axis) is int:
        return (one_axis(name, axis, shape, added),)
    axes = tuple(one_axis(name, a, shape, added) for a in integers(axis, "An axis"))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name} got the same axis twice in {axis}.")
    return axes


def along(axis: int, index: Index) -> tuple[Index, ...]:
    """Return the key that applies `index` to one axis: `x[along(2, i)]` is `x[:, :, i]`. `axis` cannot be negative."""
    return (*[slice(None)] * axis, index)
