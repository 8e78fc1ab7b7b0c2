"""Taking entries along an axis by their indices."""

from __future__ import annotations

import numpy as np

from minigrad.core import Tensor, int64
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import along, one_axis, takes_axis
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import ravel

__all__ = ["take", "take_along_axis"]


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
