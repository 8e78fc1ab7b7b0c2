"""Lab 4: the ops that move or combine the elements of an array."""

import math

import numpy as np

from engine.tensors import Primitive, Tensor

Ints = tuple[int, ...]  # a shape, or some axes


def as_axes(axis: int | Ints | None, shape: Ints) -> Ints:
    """Return NumPy's `axis` argument as a tuple with no negative numbers. None means all the axes."""
    axes = tuple(range(len(shape))) if axis is None else axis
    return tuple(np.lib.array_utils.normalize_axis_tuple(axes, len(shape)))


def reshape_vjp(g: Tensor, out: Tensor, x: Tensor, shape: Ints) -> tuple[Tensor]:
    # BEGIN TASK 4.1
    return (g.reshape(x.shape),)
    # END TASK


def transpose_vjp(g: Tensor, out: Tensor, x: Tensor, axes: Ints) -> tuple[Tensor]:
    # BEGIN TASK 4.1
    inverse = [axes.index(axis) for axis in range(len(axes))]
    return (g.transpose(inverse),)
    # END TASK


def sum_vjp(g: Tensor, out: Tensor, x: Tensor, axis: Ints, keepdims: bool) -> tuple[Tensor]:
    # BEGIN TASK 4.2
    kept_shape = [1 if i in axis else length for i, length in enumerate(x.shape)]
    return (g.reshape(kept_shape).broadcast_to(x.shape),)
    # END TASK


def mean(x: Tensor, axis: Ints, keepdims: bool) -> Tensor:
    # BEGIN TASK 4.2
    count = math.prod(x.shape[i] for i in axis)
    return x.sum(axis, keepdims) / count
    # END TASK


def sum_to(grad: Tensor, shape: Ints) -> Tensor:
    """Return `grad` summed down to `shape`, over the axes that broadcasting from `shape` added or stretched."""
    # BEGIN TASK 4.3
    added = len(grad.shape) - len(shape)
    grad = grad.sum(tuple(range(added)))
    stretched = tuple(i for i, length in enumerate(shape) if length == 1)
    return grad.sum(stretched, keepdims=True)
    # END TASK


def matmul_forward(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.ndim < 2 or b.ndim < 2:
        raise ValueError(f"@ needs matrices, but got the shapes {a.shape} and {b.shape}. Reshape a vector to a matrix.")
    return a @ b


def matmul_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # BEGIN TASK 4.4
    return g @ b.mT, a.mT @ g
    # END TASK


RESHAPE = Primitive("reshape", lambda x, shape: x.reshape(shape), reshape_vjp)
TRANSPOSE = Primitive("transpose", np.transpose, transpose_vjp)
SUM = Primitive("sum", np.sum, sum_vjp)
BROADCAST_TO = Primitive("broadcast_to", np.broadcast_to, lambda g, out, x, shape: (sum_to(g, x.shape),), "{0}")
MATMUL = Primitive("matmul", matmul_forward, matmul_vjp)
