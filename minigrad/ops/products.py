"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minigrad.core import Tensor, apply
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import ShapeLike, some_axes
from minigrad.ops.basics import MATMUL
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import moveaxis, reshape, squeeze

__all__ = ["dot", "matmul", "outer", "tensordot"]


def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 @ x2`. Leading axes broadcast; a 1-D operand is a row on the left and a column on the right.

    >>> (mg.ones((5, 2, 3)) @ mg.ones(3)).shape
    (5, 2)
    """
    a, b = promote(x1, x2)
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul got shapes {a.shape} and {b.shape}.", "To scale by a number, use *.")
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(
            f"matmul got shapes {a.shape} and {b.shape}, whose inner sizes {a.shape[-1]} and "
            f"{b.shape[-min(b.ndim, 2)]} differ.",
            "Does one of them need .mT?",
        )
    if b.ndim == 1:
        return squeeze(matmul(a, b[:, None]), -1)
    if a.ndim == 1:
        return squeeze(matmul(a[None], b), -2)
    if a.ndim > 2 and b.ndim == 2:  # one tall product is faster, and so is its gradient for b
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(apply(MATMUL, rows, b), (*a.shape[:-1], b.shape[1]))
    if b.ndim > 2:
        broadcast_shapes(f"matmul of {a.shape} and {b.shape}", a.shape[:-2], b.shape[:-2])
    return apply(MATMUL, a, b)


def tensordot(a: TensorLike, b: TensorLike, axes: int | Sequence[ShapeLike] = 2) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    a, b = promote(a, b)
    if isinstance(axes, (int, np.integer)):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise ShapeError(f"tensordot cannot sum over {axes} axes of shapes {a.shape} and {b.shape}.")
        axes = range(a.ndim - axes, a.ndim), range(axes)
    left, right = some_axes("tensordot", axes[0], a.shape), some_axes("tensordot", axes[1], b.shape)
    summed = [a.shape[i] for i in left]
    if summed != [b.shape[i] for i in right]:
        raise ShapeError(f"tensordot cannot pair axes {left} of shape {a.shape} with axes {right} of shape {b.shape}.")
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    rows, depth, columns = a.shape[: a.ndim - len(left)], math.prod(summed), b.shape[len(right) :]
    return reshape(reshape(a, (math.prod(rows), depth)) @ reshape(b, (depth, math.prod(columns))), rows + columns)


def dot(a: TensorLike, b: TensorLike) -> Tensor:
    """Sum products over the last axis of `a` and the last but one of `b`, or its only one."""
    a, b = promote(a, b)
    if not a.ndim or not b.ndim:
        return a * b
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"dot got shapes {a.shape} and {b.shape}, whose inner sizes differ.")
    return tensordot(a, b, (-1, -min(b.ndim, 2)))


def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """Each element of `a` times each of `b`, as a matrix."""
    a, b = promote(a, b)
    return a.ravel()[:, None] * b.ravel()
