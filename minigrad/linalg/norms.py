"""Norms of vectors and of matrices. They are written in other tensor ops, so they need no derivative rules."""

from __future__ import annotations

import math

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply
from minigrad.core.errors import ShapeError
from minigrad.core.kernel_registry import may_use_kernels
from minigrad.linalg.eigh_and_svd import svdvals
from minigrad.linalg.shared import as_matrices
from minigrad.ops.axes import Axes, advises_on_dim, some_axes
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import moveaxis, with_axes_kept

# From the reciprocal of this size up to it, numbers can be squared with a wide margin, even in float32.
MODERATE = 1e8


@advises_on_dim
def norm(x: TensorLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return a vector norm over one axis, or a matrix norm over two.

    By default it is the square root of the sum of the squares of all the elements. The squares do not overflow, and at
    zero the gradient is zero.

    Args:
        x: The tensor to measure.
        ord: Which norm: one of `linalg.vector_norm` for one axis, or one of `linalg.matrix_norm` for two. `None` gives
            the root of the sum of squares, over any number of axes.
        axis: The axis, or the pair of axes, to measure along. `None` means all of them.
        keepdims: Whether those axes stay in the result, with size 1.

    Shapes:
        - Output: that of `x` without the axes in `axis`.

    Examples:
        >>> mg.linalg.norm([3.0, 4.0])
        tensor(5.)
        >>> mg.linalg.norm([[1.0, -2.0], [3.0, 4.0]], ord=1, axis=1)
        tensor([3., 7.])
        >>> mg.linalg.norm(mg.tensor([3e20, 4e20])) / 1e20  # the squares would be too large for float32
        tensor(5.)
    """
    (x,) = promote(x, floating=True)
    axes = some_axes("norm", axis, x.shape)
    if ord is None or (ord == "fro" and len(axes) == 2):
        out = _vector_norm(x, 2, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        out = _vector_norm(x, ord, axes)
    elif len(axes) == 2 and ord in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        out = _matrix_norm(moveaxis(x, axes, (-2, -1)), ord)
    else:
        raise ShapeError(f"norm has no ord={ord!r} over {len(axes)} axes of shape {x.shape}.", "Pass one axis, or two.")
    return with_axes_kept(out, x, axes) if keepdims else out


@advises_on_dim
def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    r"""Return the $p$-norm of the elements along `axis`, taken together as one vector.

    $$
    \|x\|_p = \left( \sum_i |x_i|^p \right)^{1/p}
    $$

    Args:
        x: The tensor to measure.
        axis: The axis or axes to measure along. `None` means all of them.
        keepdims: Whether those axes stay in the result, with size 1.
        ord: The power $p$. With `inf` the result is the largest absolute value, with `-inf` the smallest, and with 0
            the number of elements that are not zero.

    Shapes:
        - Output: that of `x` without the axes in `axis`.

    Examples:
        >>> mg.linalg.vector_norm([[3.0, 4.0], [0.0, -2.0]], axis=1)
        tensor([5., 2.])
    """
    (x,) = promote(x, floating=True)
    if isinstance(ord, str):
        raise ValueError(f"vector_norm's ord is a number, not {ord!r}. Use matrix_norm.")
    axes = some_axes("vector_norm", axis, x.shape)
    out = _vector_norm(x, ord, axes)
    return with_axes_kept(out, x, axes) if keepdims else out


@advises_on_dim
def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Return the norm of each matrix in the last two axes.

    Args:
        x: A matrix, or a batch of them.
        keepdims: Whether the two axes stay in the result, with size 1.
        ord: Which norm. `"fro"` (Frobenius) is the root of the sum of squares, and `"nuc"` (nuclear) the sum of the
            singular values. 2 is the largest singular value, 1 the largest sum of absolute values in a column, and
            `inf` the largest such sum in a row. With -2, -1 and `-inf` it is the smallest instead.

    Shapes:
        - Input: `(..., m, n)`.
        - Output: `(...)`, or with `keepdims`, `(..., 1, 1)`.

    Examples:
        >>> mg.linalg.matrix_norm([[1.0, -2.0], [3.0, 4.0]], ord=1)
        tensor(6.)
    """
    return norm(as_matrices("matrix_norm", x), ord, (-2, -1), keepdims)


def _matrix_norm(x: Tensor, ord: float | str) -> Tensor:
    """Return any matrix norm but Frobenius's. Each is the sum, the largest or the smallest of a vector of sizes."""
    if ord in ("nuc", 2, -2):
        sizes = abs(svdvals(x))
    elif ord in (1, -1):
        sizes = abs(x).sum(-2)
    else:
        sizes = abs(x).sum(-1)
    if isinstance(ord, str) or not sizes.shape[-1]:  # any norm of an empty matrix is 0
        return sizes.sum(-1)
    return sizes.max(-1) if ord > 0 else sizes.min(-1)


def _vector_norm(x: Tensor, p: float, axes: tuple[int, ...]) -> Tensor:
    """Return the `p`-norm over `axes`, which are dropped from the shape."""
    if p == 0:
        return abs(x).sign().sum(axes)
    if p == 1 or not math.prod(x.shape[i] for i in axes):  # any norm of an empty vector is 0
        return abs(x).sum(axes)
    if math.isinf(p):
        return abs(x).max(axes) if p > 0 else abs(x).min(axes)
    if p == 2 and may_use_kernels(x.device):
        return apply(TWO_NORM, x, axes=axes)
    return _scaled_norm(x, axes, p)


def _scaled_norm(x: Tensor, axes: tuple[int, ...], p: float = 2) -> Tensor:
    """Return the `p`-norm of vectors that are not empty, for a finite `p`."""
    # The elements are divided by the largest, so that their powers cannot overflow or underflow.
    largest = abs(x.detach()).max(axes)
    needs_scaling = isfinite(largest) & (largest > 0)
    if p == 2:
        needs_scaling = needs_scaling & ((largest < 1 / MODERATE) | (largest > MODERATE))
    scale = where(needs_scaling, largest, 1)
    scaled = x / with_axes_kept(scale, x, axes)
    total = (scaled.square() if p == 2 else abs(scaled) ** p).sum(axes)
    # `abs` changes no value here. Its slope at 0 is 0, which stops the infinite slope of the root there.
    return abs(total ** (1 / p) * scale)


# In eager mode the usual norm is one op, whose kernel is in `numpy_kernels/lengths.py`.
TWO_NORM = inlined_composite("two_norm", _scaled_norm)
