"""Diagonals, and the triangles beside them."""

from __future__ import annotations

import operator

import numpy as np

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import one_axis
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.repeats import pad
from minigrad.ops.views import moveaxis
from minigrad.porting.hooks import advised

__all__ = ["diag", "diagonal", "trace", "tril", "triu"]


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


@advised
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
