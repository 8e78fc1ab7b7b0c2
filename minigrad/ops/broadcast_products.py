"""Batched matrix products in which several matrices of one operand meet the same matrix of the other.

That happens when `matmul` broadcasts, and under `mg.vmap` when the examples share a weight. Take a weight `w` and a
batch of columns `x[0]`, `x[1]` and so on. The products `w @ x[i]` are the columns of the single product `w @ X`, where
`X` holds all the `x[i]` side by side. To put them so is to **fold** the batch axis into the columns. Likewise, a batch
axis that only the left operand has can be folded into the rows.

One large product reads the weight once, and not once for each example. The gradient gains even more. Without folding,
it is a whole matrix like `w` for each example, and these are then summed. With folding, the product does that sum.
"""

from __future__ import annotations

import math

from minigrad.core import Tensor, apply, current
from minigrad.ops.basics import MATMUL
from minigrad.ops.views import RESHAPE, TRANSPOSE, inverse_order

# A matrix with this many rows or columns fills the processor's vector registers by itself.
WIDE_ENOUGH = 16


def broadcast_product(a: Tensor, b: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Return `a @ b`, with batch axes folded where that pays. The operands' batch axes broadcast to `batch`."""
    if getattr(current(), "is_exporting", False):  # an exported file may need the same ops for every batch size
        return apply(MATMUL, a, b)
    rows, depth = a.shape[-2:]
    columns = b.shape[-1]
    a_shape, b_shape = ((1,) * (len(batch) + 2 - x.ndim) + x.shape for x in (a, b))
    # The batch axes that will join the rows, those that will join the columns, and those that stay.
    into_rows, into_columns = [], []
    if _folding_pays(rows, depth, columns):
        into_rows = [axis for axis, size in enumerate(batch) if size > b_shape[axis]]
    if _folding_pays(columns, depth, rows):
        into_columns = [axis for axis, size in enumerate(batch) if size > a_shape[axis]]
    if not into_rows and not into_columns:
        return apply(MATMUL, a, b)
    if columns == 1 and not into_rows:
        # A batch of vectors lies in memory as the rows of a matrix. So the transposed product needs no copies.
        return broadcast_product(b.mT, a.mT, batch).mT
    staying = [axis for axis in range(len(batch)) if axis not in into_rows + into_columns]

    # Each operand has size 1 along the axes that only the other has, so it does not matter where those go.
    row_axis, column_axis = len(batch), len(batch) + 1
    row_axes = [*into_rows, row_axis]
    column_axes = [*into_columns, column_axis]
    left = _as_matrices(a, a_shape, staying, row_axes, column_axes)
    right = _as_matrices(b, b_shape, staying, row_axes, column_axes)
    product = apply(MATMUL, left, right)

    shape = (*batch, rows, columns)
    order = (*staying, *row_axes, *column_axes)
    long_axes = [axis for axis in order if shape[axis] != 1]
    if long_axes == sorted(long_axes):
        return apply(RESHAPE, product, shape=shape)
    unfolded = apply(RESHAPE, product, shape=tuple(shape[axis] for axis in order))
    # The copy puts the result in row-major order, as that of any other product is.
    return apply(TRANSPOSE, unfolded, axes=inverse_order(order)).copy()


def _folding_pays(own: int, depth: int, other: int) -> bool:
    """Return whether to fold a batch of matrices of `own` by `depth` that all meet one matrix of `depth` by `other`.

    For each matrix of the batch, folding may copy that matrix and its result. It saves a pass over the shared matrix.
    """
    copied = own * (depth + other)
    if own >= WIDE_ENOUGH:
        copied *= 4  # the separate products are efficient already, so the copies must be cheap by comparison
    return own == 1 or copied < depth * other


def _as_matrices(
    x: Tensor, shape: tuple[int, ...], batch_axes: list[int], row_axes: list[int], column_axes: list[int]
) -> Tensor:
    """Return `x`, read in `shape`, with the `row_axes` merged into one axis and the `column_axes` into another."""
    ordered = apply(TRANSPOSE, apply(RESHAPE, x, shape=shape), axes=(*batch_axes, *row_axes, *column_axes))
    rows, columns = (math.prod(shape[axis] for axis in axes) for axes in (row_axes, column_axes))
    # The compiler has more ways to speed up a product that has no batch axes, so a batch of one is left out.
    batch = tuple(shape[axis] for axis in batch_axes)
    return apply(RESHAPE, ordered, shape=(rows, columns) if math.prod(batch) == 1 else (*batch, rows, columns))
