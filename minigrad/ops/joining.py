"""Joining tensors together, and cutting them apart. Gradients go back to where each element came from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError, warn
from minigrad.core.slots import share_float_dtype
from minigrad.ops.axes import ShapeLike, advises_on_dim, along, integers, one_axis
from minigrad.ops.data_movement import concatenated, stacked
from minigrad.ops.grids import atleast_1d, atleast_2d
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import ravel

__all__ = ["array_split", "column_stack", "concatenate", "hstack", "split", "stack", "unstack", "vstack"]


def _parts(name: str, arrays: Iterable[TensorLike]) -> Sequence[Tensor]:
    """Return `arrays` as tensors of one dtype, for the op called `name`."""
    arrays = list(arrays)
    if not arrays:
        raise ShapeError(f"{name} needs at least one tensor.")
    # Tensors that already have the same float dtype need no promotion.
    return arrays if share_float_dtype(arrays) else promote(*arrays)  # type: ignore[return-value]


@advises_on_dim
def concatenate(arrays: Iterable[TensorLike], axis: int | None = 0) -> Tensor:
    """Join tensors end to end along an existing axis. Their other axes must have the same sizes.

    With `axis=None`, the tensors are flattened first.

    Examples:
        >>> mg.concatenate([[1, 2], [3]])
        tensor([1, 2, 3])
    """
    parts = _parts("concatenate", arrays)
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    return concatenated(parts, axis, "concatenate")


@advises_on_dim
def stack(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors that all have the same shape along a new axis, which becomes axis `axis` of the result.

    Examples:
        >>> mg.stack([[1, 2], [3, 4]], axis=1)
        tensor([[1, 3],
                [2, 4]])
    """
    return stacked(_parts("stack", arrays), axis)


def hstack(tup: Iterable[TensorLike]) -> Tensor:
    """Join tensors horizontally, which is along axis 1. Vectors are joined end to end."""
    parts = [atleast_1d(part) for part in _parts("hstack", tup)]
    return concatenated(parts, min(parts[0].ndim - 1, 1), "hstack")


def vstack(tup: Iterable[TensorLike]) -> Tensor:
    """Join tensors vertically, which is along axis 0. Each vector counts as one row."""
    return concatenated([atleast_2d(part) for part in _parts("vstack", tup)], 0, "vstack")


def column_stack(tup: Iterable[TensorLike]) -> Tensor:
    """Join tensors along axis 1. Each vector counts as one column."""
    parts = [part if part.ndim > 1 else part.reshape(part.size, 1) for part in _parts("column_stack", tup)]
    return concatenated(parts, 1, "column_stack")


@advises_on_dim
def unstack(x: TensorLike, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return the slices of `x` along `axis`, each without that axis. This is the inverse of `mg.stack`."""
    x = as_tensor(x)
    axis = one_axis("unstack", axis, x.shape)
    return tuple(x[along(axis, place)] for place in range(x.shape[axis]))


@advises_on_dim
def split(ary: TensorLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """Cut a tensor into parts along `axis`, and return a list of views.

    Args:
        ary: The tensor to cut.
        indices_or_sections: Either the *number* of equal parts, which must divide the size of the axis, or a list of
            the *positions* at which to cut. This follows NumPy; PyTorch's `split` takes the sizes of the parts instead.
        axis: The axis to cut.

    Examples:
        >>> mg.split(mg.arange(4), 2)
        [tensor([0, 1]), tensor([2, 3])]
        >>> mg.split(mg.arange(4), [1])
        [tensor([0]), tensor([1, 2, 3])]
    """
    return _cut("split", as_tensor(ary), indices_or_sections, axis)


@advises_on_dim
def array_split(ary: TensorLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """Cut a tensor as `mg.split` does, except that the number of parts need not divide the size of the axis.

    If it does not, the first few parts are one element longer than the rest.
    """
    return _cut("array_split", as_tensor(ary), indices_or_sections, axis)


def _cut(name: str, x: Tensor, indices_or_sections: ShapeLike, axis: int) -> list[Tensor]:
    """Implement `split` or `array_split`, whichever `name` says."""
    axis = one_axis(name, axis, x.shape)
    size = x.shape[axis]
    cuts = integers(indices_or_sections, f"What {name} cuts by")
    if not np.ndim(indices_or_sections):
        count = cuts[0]
        if count < 1:
            raise ShapeError(f"{name} cannot cut axis {axis} of shape {x.shape} into {count} parts.")
        if name == "split" and size % count:
            problem = f"split cannot cut axis {axis} of shape {x.shape} into {count} equal parts."
            raise ShapeError(problem, "For parts that are nearly equal, use mg.array_split.")
        cuts = tuple(size // count * part + min(part, size % count) for part in range(1, count))
    elif any(a >= b for a, b in itertools.pairwise(cut + size if cut < 0 else cut for cut in cuts)):
        # The user has probably given the sizes of the parts, as in PyTorch.
        warn(
            f"{name} cuts at positions, as in NumPy, and {list(cuts)} do not rise, so some parts are empty. "
            f"For parts of those sizes, write mg.{name}(x, {list(itertools.accumulate(cuts[:-1]))})."
        )
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts, size])]
