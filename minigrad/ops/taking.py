"""`take` and `take_along_axis`, which select elements along one axis by their indices. Both are built on `x[key]`."""

from __future__ import annotations

import numpy as np

from minigrad.core import Tensor, int64
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import advises_on_dim, along, one_axis
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import ravel

__all__ = ["take", "take_along_axis"]


@advises_on_dim
def take(a: TensorLike, indices: TensorLike, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """Return the elements of `a` at `indices` along `axis`. If an index repeats, its gradients add up.

    Args:
        a: The tensor to read.
        indices: Integers, in any shape. In the result, their axes take the place of `axis`.
        axis: The axis to index. By default, the tensor is flattened first.
        mode: What to do with an index that is out of range: "raise" an error, "wrap" it round, or "clip" it to the
            nearest end. With "clip", a negative index becomes 0 rather than counting from the end.

    Examples:
        >>> mg.take([10, 20, 30], [2, 0])
        tensor([30, 10])
    """
    x = ravel(a) if axis is None else as_tensor(a)
    axis = one_axis("take", axis or 0, x.shape)
    index = as_tensor(indices, device=x.device)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take's mode is 'raise', 'wrap' or 'clip', not {mode!r}.")
    # Floats are left for `x[key]` to refuse. An empty list also arrives as floats, but is a valid index.
    if index.dtype.kind != "f" or not index.size:
        index = as_tensor(index, int64)
    if mode != "raise":
        index = index % x.shape[axis] if mode == "wrap" else index.clip(0, x.shape[axis] - 1)
    return x[along(axis, index)]


@advises_on_dim
def take_along_axis(arr: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Return elements of `arr` along `axis`, with separate indices for each row. This is PyTorch's `gather`.

    For a matrix and the last axis, `result[i, j] = arr[i, indices[i, j]]`. `indices` must have as many axes as `arr`,
    and the axes other than `axis` broadcast. With `axis=None`, the tensor is flattened first.

    Examples:
        >>> mg.take_along_axis([[10, 20], [30, 40]], [[1], [0]])
        tensor([[20],
                [30]])
    """
    x = ravel(arr) if axis is None else as_tensor(arr)
    axis = one_axis("take_along_axis", axis or 0, x.shape)
    index = as_tensor(indices, device=x.device)
    if index.ndim != x.ndim or index.dtype.kind not in "iu":
        raise ShapeError(
            f"take_along_axis needs integer indices with as many axes as {x.shape}, not {index.dtype} {index.shape}."
        )
    others = [(*shape[:axis], 1, *shape[axis + 1 :]) for shape in (x.shape, index.shape)]
    broadcast_shapes(f"take_along_axis of {x.shape} and {index.shape}", *others)
    # Every other axis is indexed by 0, 1, 2, ..., so that each index stays in its own row.
    return x[tuple(index if i == axis else grid for i, grid in enumerate(np.indices(others[0], sparse=True)))]
