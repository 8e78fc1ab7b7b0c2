"""The diagonals of matrices, and the triangles above and below them.

Diagonal 0 is the main diagonal. Positive numbers count the diagonals above it, and negative numbers those below.
"""

from __future__ import annotations

import operator

import numpy as np

from minigrad.core import Tensor, apply
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import one_axis
from minigrad.ops.data_movement import JOIN
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import moveaxis
from minigrad.porting.hooks import advised

__all__ = ["diag", "diagonal", "trace", "tril", "triu"]


def _with_lower_mask(name: str, m: TensorLike, k: int) -> tuple[Tensor, Tensor]:
    """Return `m` as a tensor, and a mask that is true on and below diagonal `k`."""
    x = as_tensor(m)
    if not x.ndim:
        raise ShapeError(f"{name} needs a matrix, but got shape ().")
    # As in NumPy, a vector counts as a square matrix with that vector in every row.
    rows, columns = x.shape[-2:] if x.ndim > 1 else (x.size, x.size)
    return x, as_tensor(np.arange(columns), device=x.device) <= np.arange(rows)[:, None] + operator.index(k)


def tril(m: TensorLike, k: int = 0) -> Tensor:
    """Return the lower triangle of `m`: a copy with zeros above diagonal `k` of the last two axes.

    `k` is 0 for the main diagonal, positive above it and negative below it.

    Examples:
        >>> mg.tril([[1, 2], [3, 4]])
        tensor([[1, 0],
                [3, 4]])
    """
    x, below = _with_lower_mask("tril", m, k)
    return where(below, x, False)  # `False` is a zero that does not change the dtype


def triu(m: TensorLike, k: int = 0) -> Tensor:
    """Return the upper triangle of `m`: a copy with zeros below diagonal `k` of the last two axes.

    `k` is 0 for the main diagonal, positive above it and negative below it.
    """
    x, below = _with_lower_mask("triu", m, k - 1)
    return where(below, False, x)


@advised  # a TypeError from another library's argument, such as `dim=`, gains advice on what to write
def diagonal(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a copy of the elements `a[i, i + offset]`.

    The two indices apply to `axis1` and `axis2`. Those axes are removed, and the diagonal becomes a new last axis.

    Examples:
        >>> mg.diagonal([[1, 2], [3, 4]])
        tensor([1, 4])
    """
    x = as_tensor(a)
    first, second = one_axis("diagonal", axis1, x.shape), one_axis("diagonal", axis2, x.shape)
    if first == second:
        raise ShapeError(f"diagonal needs two different axes of {x.shape}, but got {axis1} and {axis2}.")
    matrices = moveaxis(x, (first, second), (-2, -1))
    *batch, rows, columns = matrices.shape
    return matrices.reshape(*batch, rows * columns)[..., _flat_diagonal(rows, columns, operator.index(offset))].copy()


def _flat_diagonal(rows: int, columns: int, offset: int) -> slice:
    """Return the slice that picks a diagonal from a flattened matrix. Its elements lie a row and a column apart."""
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    return slice(start, start + length * (columns + 1), columns + 1)


def trace(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return the sum of the elements `a[i, i + offset]`, where the two indices apply to `axis1` and `axis2`."""
    return diagonal(a, offset, axis1, axis2).sum(-1)


def diag(v: TensorLike, k: int = 0) -> Tensor:
    """Return the matrix that has the vector `v` on diagonal `k`. If `v` is a matrix, return its diagonal `k` instead.

    `k` is 0 for the main diagonal, positive above it and negative below it.

    Examples:
        >>> mg.diag([1, 2])
        tensor([[1, 0],
                [0, 2]])
    """
    x = as_tensor(v)
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, but got shape {x.shape}.", "Use diagonal.")
    if x.ndim == 2:
        return diagonal(x, k)
    side = len(x) + abs(operator.index(k))
    # JOIN leaves zeros wherever no part goes.
    flat = apply(JOIN, x, keys=[(_flat_diagonal(side, side, operator.index(k)),)], shape=(side * side,), add=True)
    return flat.reshape(side, side)
