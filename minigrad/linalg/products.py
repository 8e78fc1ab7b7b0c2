"""The functions of `mg.linalg` that have a namesake in `mg`, but work on other axes or take other arguments."""

from __future__ import annotations

from minigrad.core import DTypeLike, Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops import diagonals, products
from minigrad.ops.axes import advises_on_dim
from minigrad.ops.operands import TensorLike, promote


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """Return a diagonal of each matrix. The matrices are the last two axes, whereas `mg.diagonal` takes the first two.

    Args:
        x: A matrix, or a batch of them.
        offset: Which diagonal to take: 0 is the main one, a positive offset lies above it, and a negative one below.

    Shapes:
        - Input: `(..., m, n)`.
        - Output: `(..., k)`, where `k` is the length of the diagonal.

    Examples:
        >>> mg.linalg.diagonal([[1, 2], [3, 4]]).tolist()
        [1, 4]
    """
    return diagonals.diagonal(x, offset, -2, -1)


def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Return the sum of a diagonal of each matrix in the last two axes, whereas `mg.trace` takes the first two.

    Args:
        x: A matrix, or a batch of them.
        offset: Which diagonal to sum: 0 is the main one, a positive offset lies above it, and a negative one below.
        dtype: The dtype in which to sum.

    Shapes:
        - Input: `(..., m, n)`.
        - Output: `(...)`.

    Examples:
        >>> mg.linalg.trace([[1, 2], [3, 4]]).item()
        5
    """
    return diagonal(x, offset=offset).sum(-1, dtype)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return the matrix of all products `x1[i] * x2[j]`. Unlike `mg.outer`, it accepts only vectors.

    Args:
        x1: The vector that gives the rows.
        x2: The vector that gives the columns.

    Shapes:
        - Inputs: `(m,)` and `(n,)`.
        - Output: `(m, n)`.

    Examples:
        >>> mg.linalg.outer([1, 2], [10, 20, 30]).tolist()
        [[10, 20, 30], [20, 40, 60]]
    """
    a, b = promote(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"linalg.outer needs two vectors, but got shapes {a.shape} and {b.shape}.", "Use mg.outer.")
    return products.outer(a, b)


@advises_on_dim
def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of vectors of 3 elements.

    Args:
        x1: The vectors on the left.
        x2: The vectors on the right.
        axis: The axis that holds the 3 elements, in both inputs and in the output.

    Shapes:
        - Inputs: `(..., 3)` by default. The other axes broadcast.
        - Output: `(..., 3)`.

    Examples:
        >>> mg.linalg.cross([1, 0, 0], [0, 1, 0]).tolist()
        [0, 0, 1]
    """
    return products.cross(x1, x2, axis=axis)
