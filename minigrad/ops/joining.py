"""Putting tensors side by side, and cutting them apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError, warn
from minigrad.core.slots import are_alike
from minigrad.ops.axes import ShapeLike, along, integers, one_axis, takes_axis
from minigrad.ops.data_movement import side_by_side, stacked
from minigrad.ops.grids import atleast_1d, atleast_2d
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import ravel

__all__ = ["array_split", "column_stack", "concatenate", "hstack", "split", "stack", "unstack", "vstack"]


def _parts(name: str, arrays: Iterable[TensorLike]) -> Sequence[Tensor]:
    arrays = list(arrays)
    if not arrays:
        raise ShapeError(f"{name} needs at least one tensor.")
    return arrays if are_alike(arrays) else promote(*arrays)  # type: ignore[return-value]


@takes_axis
def concatenate(arrays: Iterable[TensorLike], axis: int | None = 0) -> Tensor:
    """Join along an existing axis; with `axis=None`, flatten first."""
    parts = _parts("concatenate", arrays)
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    return side_by_side(parts, axis, "concatenate")


@takes_axis
def stack(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return stacked(_parts("stack", arrays), axis)


def hstack(tup: Iterable[TensorLike]) -> Tensor:
    """Join side by side: along axis 1, or vectors end to end."""
    parts = [atleast_1d(part) for part in _parts("hstack", tup)]
    return side_by_side(parts, min(parts[0].ndim - 1, 1), "hstack")


def vstack(tup: Iterable[TensorLike]) -> Tensor:
    """Join along axis 0, with each vector as a row."""
    return side_by_side([atleast_2d(part) for part in _parts("vstack", tup)], 0, "vstack")


def column_stack(tup: Iterable[TensorLike]) -> Tensor:
    """Join along axis 1, with each vector as a column."""
    parts = [part if part.ndim > 1 else part.reshape(part.size, 1) for part in _parts("column_stack", tup)]
    return side_by_side(parts, 1, "column_stack")


@takes_axis
def unstack(x: TensorLike, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along `axis`, each without that axis."""
    x = as_tensor(x)
    axis = one_axis("unstack", axis, x.shape)
    return tuple(x[along(axis, place)] for place in range(x.shape[axis]))


@takes_axis
def split(ary: TensorLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """Cut into that *number* of equal parts, or at the given *positions*. PyTorch takes the parts' sizes."""
    return _cut("split", as_tensor(ary), indices_or_sections, axis)


@takes_axis
def array_split(ary: TensorLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """As `split`, but the number need not divide the axis: the first parts are then longer by one."""
    return _cut("array_split", as_tensor(ary), indices_or_sections, axis)


def _cut(name: str, x: Tensor, indices_or_sections: ShapeLike, axis: int) -> list[Tensor]:
    axis = one_axis(name, axis, x.shape)
    size, cuts = x.shape[axis], integers(indices_or_sections, f"What {name} cuts by")
    if not np.ndim(indices_or_sections):
        if (count := cuts[0]) < 1:
            raise ShapeError(f"{name} cannot cut axis {axis} of shape {x.shape} into {count} parts.")
        if name == "split" and size % count:
            problem = f"split cannot cut axis {axis} of shape {x.shape} into {count} equal parts."
            raise ShapeError(problem, "For parts that are nearly equal, use mg.array_split.")
        cuts = tuple(size // count * part + min(part, size % count) for part in range(1, count))
    elif any(a >= b for a, b in itertools.pairwise(cut + size * (cut < 0) for cut in cuts)):
        warn(
            f"{name} cuts at positions, as in NumPy, and {list(cuts)} do not rise, so some parts are empty. "
            f"For parts of those sizes, write mg.{name}(x, {list(itertools.accumulate(cuts[:-1]))})."
        )
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts, size])]
