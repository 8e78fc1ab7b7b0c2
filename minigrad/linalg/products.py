"""The functions whose namesakes in the main namespace take other axes or other arguments."""

from __future__ import annotations

from minigrad.core import DTypeLike, Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops import diagonals, products
from minigrad.ops.axes import takes_axis
from minigrad.ops.operands import TensorLike, promote


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """A diagonal of the last two axes, where `mg.diagonal` takes the first two."""
    return diagonals.diagonal(x, offset, -2, -1)


def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum along a diagonal of the last two axes, where `mg.trace` takes the first two."""
    return diagonal(x, offset=offset).sum(-1, dtype)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`mg.outer`, for vectors only."""
    a, b = promote(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"linalg.outer needs two vectors, but got shapes {a.shape} and {b.shape}.", "Use mg.outer.")
    return products.outer(a, b)


@takes_axis
def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of 3 elements along `axis`."""
    return products.cross(x1, x2, axis=axis)
