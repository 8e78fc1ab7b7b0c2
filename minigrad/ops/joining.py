"""Putting tensors side by side, and cutting them apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import ShapeLike, along, integers, one_axis, takes_axis
from minigrad.ops.moves import side_by_side, stacked
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import ravel

__all__ = ["concatenate", "split", "stack"]


def _parts(name: str, arrays: Iterable[TensorLike]) -> Sequence[Tensor]:
    arrays = list(arrays)
    if not arrays:
        raise ShapeError(f"{name} needs at least one tensor.")
    return promote(*arrays)


@takes_axis
def concatenate(arrays: Iterable[TensorLike], axis: int | None = 0) -> Tensor:
    """Join along an existing axis; with `axis=None`, flatten first."""
    parts = _parts("concatenate", arrays)
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    first = parts[0].shape
    axis = one_axis("concatenate", axis, first)
    for position, part in enumerate(parts):
        if part.ndim != len(first) or any(a != b for i, (a, b) in enumerate(zip(part.shape, first)) if i != axis):
            raise ShapeError(
                f"concatenate needs shapes that differ only in axis {axis}, "
                f"but tensor 0 has {first} and tensor {position} has {part.shape}."
            )
    return side_by_side(parts, axis)


@takes_axis
def stack(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return stacked(_parts("stack", arrays), axis)


@takes_axis
def split(ary: TensorLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """Cut into that *number* of equal parts (PyTorch takes their size), or at the given positions."""
    x = as_tensor(ary)
    axis = one_axis("split", axis, x.shape)
    size, cuts = x.shape[axis], integers(indices_or_sections, "What split cuts by")
    if not np.ndim(indices_or_sections):
        if cuts[0] < 1 or size % cuts[0]:
            raise ShapeError(f"split cannot cut axis {axis} of shape {x.shape} into {cuts[0]} equal parts.")
        cuts = tuple(size // cuts[0] * part for part in range(1, cuts[0]))
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts, size])]
