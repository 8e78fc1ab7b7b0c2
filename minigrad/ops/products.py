"""Products of vectors and matrices: `matmul`, `dot`, `tensordot`, `outer`, `vecdot`, `cross` and `kron`.

These functions check the shapes, and rearrange their operands for the primitives in `basics.py`, which supply the
derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.core import Tensor, apply, mode, per_input, sums
from minigrad.core.errors import ComplexOperandError, ShapeError
from minigrad.core.slots import share_float_dtype
from minigrad.ops import families
from minigrad.ops.axes import ShapeLike, advises_on_dim, one_axis, some_axes
from minigrad.ops.basics import MATMUL
from minigrad.ops.broadcast_products import broadcast_product
from minigrad.ops.complex_operands import on_complex
from minigrad.ops.data_movement import stacked
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import RESHAPE, moveaxis, reshape

__all__ = ["cross", "dot", "kron", "matmul", "outer", "tensordot", "vecdot"]


def _outer(a: Tensor, b: Tensor) -> Tensor:
    """Return the outer product of two vectors, or the ordinary product if either operand is a single number."""
    return (apply(RESHAPE, a, shape=(*a.shape, 1)) if a.ndim and b.ndim else a) * b


# `a @ b` where one operand is a vector, and the other is a vector or a matrix. It is one node on the tape, where
# reshaping for MATMUL would take three or four. Only eager mode uses it, so `mg.jit` and `mg.vmap` never see it.
WITH_A_VECTOR = replace(
    MATMUL,
    family=families.OPAQUE,
    # NumPy's `dot` will not do: it treats a vector of one element as a scale factor, and then 0 times NaN gives 0.
    forward=lambda xp, a, b: a @ b,
    vjp=per_input(
        lambda g, out, a, b: _outer(g, b) if b.ndim == 1 else b @ g,
        lambda g, out, a, b: _outer(a, g) if a.ndim == 1 else g @ a,
    ),
)


def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return the matrix product `x1 @ x2`.

    The last two axes of each operand hold the matrices, and any axes before them broadcast. A vector counts as a row on
    the left and as a column on the right, and that extra axis is left out of the result.

    For matrices $A$ and $B$, if $G$ is the gradient of $AB$, then $A$ gets the gradient $G B^T$ and $B$ gets $A^T G$.

    Shapes:
        - Inputs: `(..., n, k)` and `(..., k, m)`.
        - Output: `(..., n, m)`.

    Examples:
        >>> (mg.ones((5, 2, 3)) @ mg.ones(3)).shape
        (5, 2)
    """
    a: Any
    b: Any
    try:
        a, b = (x1, x2) if share_float_dtype((x1, x2)) else promote(x1, x2)
    except ComplexOperandError:
        return on_complex("matmul", x1, x2)
    left, right = a.shape, b.shape
    if not left or not right:
        raise ShapeError(f"matmul got shapes {left} and {right}.", "To scale by a number, use *.")
    depth = right[-2] if len(right) > 1 else right[0]
    if left[-1] != depth:
        raise ShapeError(
            f"matmul got shapes {left} and {right}, whose inner sizes {left[-1]} and {depth} differ.",
            "Does one of them need .mT?",
        )
    if len(left) == 2 == len(right):
        return apply(MATMUL, a, b)
    is_eager_on_cpu = mode.interpreter is None and mode.use_kernels and a.device.kind == "cpu"
    # A product over a long inner axis goes to MATMUL instead, which takes care to limit rounding.
    if len(left) + len(right) < 4 and depth <= sums.SHORT_PRODUCT and is_eager_on_cpu:
        return apply(WITH_A_VECTOR, a, b)
    if a.ndim == 1 == b.ndim and depth > sums.SHORT_PRODUCT:  # a kernel for matrices would be slow on one row
        return (a * b).sum(0, a.dtype)
    if a.ndim == 1 or b.ndim == 1:
        # Make the vector a matrix, multiply, and then reshape the result to drop the added axis.
        columns = b.shape[-1:] if b.ndim > 1 else ()
        shape = (*a.shape[:-1], *b.shape[:-2], *columns)
        a = apply(RESHAPE, a, shape=(1, *a.shape)) if a.ndim == 1 else a
        b = apply(RESHAPE, b, shape=(*b.shape, 1)) if b.ndim == 1 else b
        return apply(RESHAPE, apply(MATMUL, a, b) if a.ndim == b.ndim else matmul(a, b), shape=shape)
    # Multiplying all the rows of the batch as one tall matrix is faster, and so is the gradient for `b`.
    if b.ndim == 2:
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(apply(MATMUL, rows, b), (*a.shape[:-1], b.shape[1]))
    if left[:-2] == right[:-2]:
        return apply(MATMUL, a, b)
    return broadcast_product(a, b, broadcast_shapes(f"matmul of {left} and {right}", left[:-2], right[:-2]))


def tensordot(a: TensorLike, b: TensorLike, axes: int | Sequence[ShapeLike] = 2) -> Tensor:
    """Multiply `a` and `b`, and sum over pairs of their axes. The result has the other axes of `a`, and then of `b`.

    Args:
        a: The first tensor.
        b: The second tensor.
        axes: Either a number n, to pair the last n axes of `a` with the first n of `b`, or two lists of axes, one for
            `a` and one for `b`.

    Examples:
        >>> mg.tensordot(mg.ones((2, 3, 4)), mg.ones((3, 4, 5))).shape
        (2, 5)
    """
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
    rows = a.shape[: a.ndim - len(left)]
    depth = math.prod(summed)
    columns = b.shape[len(right) :]
    return reshape(reshape(a, (math.prod(rows), depth)) @ reshape(b, (depth, math.prod(columns))), rows + columns)


def dot(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the dot product of two vectors, or the matrix product of two matrices.

    In general, as in NumPy, it sums over the last axis of `a` and the last but one of `b`, or the only axis of a vector
    `b`. If either operand is a single number, the result is `a * b`.
    """
    try:
        a, b = promote(a, b)
    except ComplexOperandError:
        return on_complex("dot", a, b)
    if not a.ndim or not b.ndim:
        return a * b
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"dot got shapes {a.shape} and {b.shape}, whose inner sizes differ.")
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the matrix whose element `[i, j]` is `a[i] * b[j]`. The operands are flattened first."""
    a, b = promote(a, b)
    return a.ravel()[:, None] * b.ravel()


def _vectors(name: str, x1: TensorLike, x2: TensorLike, axis1: int, axis2: int) -> tuple[Tensor, Tensor]:
    """Return both operands with their vectors moved to the last axis, after checking that their shapes fit together."""
    x1, x2 = promote(x1, x2)
    a = moveaxis(x1, one_axis(name, axis1, x1.shape), -1)
    b = moveaxis(x2, one_axis(name, axis2, x2.shape), -1)
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(
            f"{name} got shapes {x1.shape} and {x2.shape}, whose vectors have {a.shape[-1]} and {b.shape[-1]} elements."
        )
    broadcast_shapes(f"{name} of {x1.shape} and {x2.shape}", a.shape[:-1], b.shape[:-1])
    return a, b


@advises_on_dim
def vecdot(x1: TensorLike, x2: TensorLike, *, axis: int = -1) -> Tensor:
    """Return the dot products of the vectors that lie along `axis`. The other axes broadcast."""
    a, b = _vectors("vecdot", x1, x2, axis, axis)
    return (a * b).sum(-1, a.dtype)


@advises_on_dim
def cross(
    a: TensorLike, b: TensorLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """Return the cross products of vectors that have 3 elements. The other axes broadcast.

    `axisa`, `axisb` and `axisc` say along which axis the vectors lie in `a`, in `b` and in the result. `axis` sets all
    three at once.

    Examples:
        >>> mg.cross([1, 0, 0], [0, 1, 0])
        tensor([0, 0, 1])
    """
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
    """Return the Kronecker product, in which each element of `a` is replaced by a block: that element times `b`.

    Examples:
        >>> mg.kron([1, 10], [1, 2, 3])
        tensor([ 1,  2,  3, 10, 20, 30])
    """
    a, b = promote(a, b)
    a_shape = (1,) * (b.ndim - a.ndim) + a.shape
    b_shape = (1,) * (a.ndim - b.ndim) + b.shape
    # Interleave the axes. For matrices, (m, 1, n, 1) times (1, p, 1, q) is (m, p, n, q), which becomes (m * p, n * q).
    a_spread = reshape(a, [n for size in a_shape for n in (size, 1)])
    b_spread = reshape(b, [n for size in b_shape for n in (1, size)])
    return reshape(a_spread * b_spread, [m * n for m, n in zip(a_shape, b_shape)])
