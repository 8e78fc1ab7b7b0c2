"""Products of vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.core import Tensor, apply, each, mode, sums
from minigrad.core.errors import ShapeError
from minigrad.core.slots import are_alike
from minigrad.ops import families
from minigrad.ops.axes import ShapeLike, one_axis, some_axes, takes_axis
from minigrad.ops.basics import MATMUL
from minigrad.ops.data_movement import stacked
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import RESHAPE, moveaxis, reshape

__all__ = ["cross", "dot", "kron", "matmul", "outer", "tensordot", "vecdot"]


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return (apply(RESHAPE, a, shape=(*a.shape, 1)) if a.ndim and b.ndim else a) * b


# A product with a vector as one node rather than three or four, in eager mode. No interpreter meets it.
WITH_A_VECTOR = replace(
    MATMUL,
    family=families.OPAQUE,
    forward=lambda xp, a, b: a @ b,  # `dot` takes one element for a scale, and makes 0 of 0 times NaN
    vjp=each(
        lambda g, out, a, b: _outer(g, b) if b.ndim == 1 else b @ g,
        lambda g, out, a, b: _outer(a, g) if a.ndim == 1 else g @ a,
    ),
)


def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 @ x2`. Leading axes broadcast; a 1-D operand is a row on the left and a column on the right.

    >>> (mg.ones((5, 2, 3)) @ mg.ones(3)).shape
    (5, 2)
    """
    a: Any
    b: Any
    a, b = (x1, x2) if are_alike((x1, x2)) else promote(x1, x2)
    left, right = a.shape, b.shape
    if not left or not right:
        raise ShapeError(f"matmul got shapes {left} and {right}.", "To scale by a number, use *.")
    if left[-1] != (depth := right[-2 if len(right) > 1 else 0]):
        raise ShapeError(
            f"matmul got shapes {left} and {right}, whose inner sizes {left[-1]} and {depth} differ.",
            "Does one of them need .mT?",
        )
    if len(left) == 2 == len(right):
        return apply(MATMUL, a, b)
    is_plain = mode.interpreter is None and mode.use_kernels and a.device.kind == "cpu"
    if len(left) + len(right) < 4 and depth <= sums.SHORT_PRODUCT and is_plain:
        return apply(WITH_A_VECTOR, a, b)
    if a.ndim == 1 or b.ndim == 1:
        shape = (*a.shape[:-1], *b.shape[:-2], *b.shape[1:][-1:])
        a = apply(RESHAPE, a, shape=(1, *a.shape)) if a.ndim == 1 else a
        b = apply(RESHAPE, b, shape=(*b.shape, 1)) if b.ndim == 1 else b
        return apply(RESHAPE, apply(MATMUL, a, b) if a.ndim == b.ndim else matmul(a, b), shape=shape)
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


def _vectors(name: str, x1: TensorLike, x2: TensorLike, axis1: int, axis2: int) -> tuple[Tensor, Tensor]:
    """Both operands with their vectors along the last axis. The other axes are known to broadcast."""
    x1, x2 = promote(x1, x2)
    a, b = moveaxis(x1, one_axis(name, axis1, x1.shape), -1), moveaxis(x2, one_axis(name, axis2, x2.shape), -1)
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(
            f"{name} got shapes {x1.shape} and {x2.shape}, whose vectors have {a.shape[-1]} and {b.shape[-1]} elements."
        )
    broadcast_shapes(f"{name} of {x1.shape} and {x2.shape}", a.shape[:-1], b.shape[:-1])
    return a, b


@takes_axis
def vecdot(x1: TensorLike, x2: TensorLike, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    a, b = _vectors("vecdot", x1, x2, axis, axis)
    return (a * b).sum(-1, a.dtype)


@takes_axis
def cross(
    a: TensorLike, b: TensorLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """The cross products of vectors of 3 elements. `axis` says where they lie in `a`, `b` and the result alike."""
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = _vectors("cross", a, b, axisa, axisb)
    if u.shape[-1] != 3:
        raise ShapeError(
            f"cross needs vectors of 3 elements, but got {u.shape[-1]}, in shapes {u.shape} and {v.shape}.",
            "Give vectors in the plane a third element of 0.",
        )
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stacked(parts, one_axis("cross", axisc, parts[0].shape, added=1))


def kron(a: TensorLike, b: TensorLike) -> Tensor:
    """The Kronecker product: a copy of `b` for each element of `a`, scaled by it."""
    a, b = promote(a, b)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape))
    blocks = reshape(a, [n for m, _ in pairs for n in (m, 1)]) * reshape(b, [m for _, n in pairs for m in (1, n)])
    return reshape(blocks, [m * n for m, n in pairs])
