"""Norms of vectors and of matrices."""

from __future__ import annotations

import math

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.linalg.eigh_and_svd import svdvals
from minigrad.linalg.shared import matrices
from minigrad.ops.axes import Axes, some_axes, takes_axis
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import moveaxis, with_axes_kept


@takes_axis
def norm(x: TensorLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """A vector norm over one axis, or a matrix norm over two. At zero, the gradient is zero.

    >>> mg.linalg.norm(mg.tensor([3e20, 4e20])) / 1e20
    tensor(5.)
    """
    (x,) = promote(x, floating=True)
    axes = some_axes("norm", axis, x.shape)
    if ord is None or (ord == "fro" and len(axes) == 2):
        out = _vector_norm(x, 2, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        out = _vector_norm(x, ord, axes)
    elif len(axes) == 2 and ord in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        moved = moveaxis(x, axes, (-2, -1))
        sizes = abs(svdvals(moved)) if ord in ("nuc", 2, -2) else abs(moved).sum(-2 if ord in (1, -1) else -1)
        out = sizes.sum(-1) if isinstance(ord, str) else _vector_norm(sizes, math.inf * ord, (sizes.ndim - 1,))
    else:
        raise ShapeError(f"norm has no ord={ord!r} over {len(axes)} axes of shape {x.shape}.", "Pass one axis, or two.")
    return with_axes_kept(out, x, axes) if keepdims else out


@takes_axis
def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The norm of all the elements along `axis`, or of everything, taken as one vector."""
    (x,) = promote(x, floating=True)
    if isinstance(ord, str):
        raise ValueError(f"vector_norm's ord is a number, not {ord!r}. Use matrix_norm.")
    out = _vector_norm(x, ord, axes := some_axes("vector_norm", axis, x.shape))
    return with_axes_kept(out, x, axes) if keepdims else out


@takes_axis
def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """`norm` over the last two axes."""
    return norm(matrices("matrix_norm", x), ord, (-2, -1), keepdims)


def _vector_norm(x: Tensor, p: float, axes: tuple[int, ...]) -> Tensor:
    if p == 0:
        return abs(x).sign().sum(axes)
    if p == 1 or not math.prod(x.shape[i] for i in axes):
        return abs(x).sum(axes)
    if math.isinf(p):
        return abs(x).max(axes) if p > 0 else abs(x).min(axes)
    peak = abs(x.detach()).max(axes)
    unit = where(isfinite(peak) & (peak > 0), peak, 1)  # in units of the largest element, no power overflows
    scaled = x / with_axes_kept(unit, x, axes)
    total = (scaled.square() if p == 2 else abs(scaled) ** p).sum(axes)
    return abs(total ** (1 / p) * unit)  # abs passes no gradient at 0
