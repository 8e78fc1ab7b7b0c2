"""Reading `axis` and `shape` arguments."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from minigrad.core.errors import AxisError, ShapeError
from minigrad.porting.hooks import F, advised

Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]


def takes_axis(function: F) -> F:
    """Answer PyTorch's `dim=` and `keepdim=` with the word to use instead."""
    return advised(function)


def integers(value: Any, what: str) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if type(value) is int:
        return (value,)
    is_sequence = type(value) is tuple or (isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0)
    try:
        return tuple(map(operator.index, value if is_sequence else [value]))
    except TypeError:
        raise TypeError(f"{what} must be an integer or a tuple of integers, not {value!r}.") from None


def as_shape(shape: ShapeLike) -> tuple[int, ...]:
    sizes = integers(shape, "A shape")
    if sizes and min(sizes) < 0:
        raise ShapeError(f"A shape cannot have negative sizes, but got {sizes}.")
    return sizes


def one_axis(name: str, axis: int, shape: tuple[int, ...], added: int = 0) -> int:
    """`axis` counted from the front, in `shape` once `added` more axes are put in."""
    ndim = len(shape) + added
    if not -ndim <= operator.index(axis) < ndim:
        choices = f"Use {-ndim} to {ndim - 1}." if ndim else "It is a single number."
        raise AxisError(f"{name} got axis {axis} for a tensor of shape {shape}.", choices)
    return operator.index(axis) % ndim


def some_axes(name: str, axis: Axes, shape: tuple[int, ...], added: int = 0) -> tuple[int, ...]:
    """Several different axes counted from the front; `None` means all."""
    if axis is None:
        return tuple(range(len(shape)))
    if type(axis) is int:
        return (one_axis(name, axis, shape, added),)
    axes = tuple(one_axis(name, a, shape, added) for a in integers(axis, "An axis"))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name} got the same axis twice in {axis}.")
    return axes


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis, counted from the front."""
    return (*[slice(None)] * axis, index)
