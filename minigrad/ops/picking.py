"""Picking elements out: by index, by rank, and by their place relative to the diagonal."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from minigrad.core.dtypes import int64
from minigrad.core.errors import ShapeError
from minigrad.ops.arranging import along, flip, pad
from minigrad.ops.axes import one_axis, takes_axis
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.reductions import argsort
from minigrad.ops.views import moveaxis, ravel

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor


@takes_axis
def take(a: TensorLike, indices: TensorLike, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """The entries at `indices` along `axis`. One out of range raises, or with `mode` is wrapped or clipped."""
    x = ravel(a) if axis is None else as_tensor(a)
    axis, index = one_axis("take", axis or 0, x.shape), as_tensor(indices, device=x.device)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take's mode is 'raise', 'wrap' or 'clip', not {mode!r}.")
    if index.dtype.kind != "f" or not index.size:
        index = as_tensor(index, int64)
    if mode != "raise":
        index = index % x.shape[axis] if mode == "wrap" else index.clip(0, x.shape[axis] - 1)
    return x[along(axis, index)]


@takes_axis
def take_along_axis(arr: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """For each row along `axis`, the entries at that row's `indices`. This is PyTorch's `gather`."""
    x = ravel(arr) if axis is None else as_tensor(arr)
    axis, index = one_axis("take_along_axis", axis or 0, x.shape), as_tensor(indices, device=x.device)
    if index.ndim != x.ndim or index.dtype.kind not in "iu":
        raise ShapeError(
            f"take_along_axis needs integer indices with as many axes as {x.shape}, not {index.dtype} {index.shape}."
        )
    others = [(*shape[:axis], 1, *shape[axis + 1 :]) for shape in (x.shape, index.shape)]
    broadcast_shapes(f"take_along_axis of {x.shape} and {index.shape}", *others)
    return x[tuple(index if i == axis else grid for i, grid in enumerate(np.indices(others[0], sparse=True)))]


@takes_axis
def sort(a: TensorLike, axis: int | None = -1) -> Tensor:
    """The values in rising order, with NaN last."""
    return take_along_axis(a, argsort(a, axis), axis)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@takes_axis
def top_k(a: TensorLike, k: int, axis: int = -1) -> TopK:
    """The `k` largest values along `axis`, largest first, and their positions. Of equal ones, the first wins."""
    x = as_tensor(a)
    axis = one_axis("top_k", axis, x.shape)
    if not 0 <= operator.index(k) <= x.shape[axis]:
        raise ShapeError(f"top_k cannot take {k} values from axis {axis} of shape {x.shape}.")
    order = x.shape[axis] - 1 - flip(argsort(flip(x, axis), axis), axis)[along(axis, slice(k))]
    return TopK(take_along_axis(x, order, axis), order)


def _below(name: str, m: TensorLike, k: int) -> tuple[Tensor, Tensor]:
    x = as_tensor(m)
    if not x.ndim:
        raise ShapeError(f"{name} needs a matrix, but got shape ().")
    rows, columns = (x.shape * 2)[-2:]
    return x, as_tensor(np.arange(columns), device=x.device) <= np.arange(rows)[:, None] + operator.index(k)


def tril(m: TensorLike, k: int = 0) -> Tensor:
    """Zeros above diagonal `k` of the last two axes."""
    x, below = _below("tril", m, k)
    return where(below, x, False)


def triu(m: TensorLike, k: int = 0) -> Tensor:
    """Zeros below diagonal `k` of the last two axes."""
    x, below = _below("triu", m, k - 1)
    return where(below, False, x)


def diagonal(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements `[i, i + offset]` of two axes, as a new last axis."""
    x = as_tensor(a)
    first, second = one_axis("diagonal", axis1, x.shape), one_axis("diagonal", axis2, x.shape)
    if first == second:
        raise ShapeError(f"diagonal needs two different axes of {x.shape}, but got {axis1} and {axis2}.")
    rows = np.arange(max(-offset, 0), min(x.shape[first], x.shape[second] - offset))
    return moveaxis(x, (first, second), (-2, -1))[..., rows, rows + offset]


def trace(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum along a diagonal."""
    return diagonal(a, offset, axis1, axis2).sum(-1)


def diag(v: TensorLike, k: int = 0) -> Tensor:
    """From a vector, the matrix with it on diagonal `k`; from a matrix, that diagonal."""
    x = as_tensor(v)
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, but got shape {x.shape}.", "Use diagonal.")
    if x.ndim == 2:
        return diagonal(x, k)
    return pad(where(np.eye(len(x), dtype=bool), x, False), [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])
