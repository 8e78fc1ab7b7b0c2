"""Finding values among others, and counting them."""

from __future__ import annotations

import operator

import numpy as np

from minigrad.core import Tensor, apply, bool_, current, int64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.slots import is_mapped
from minigrad.ops.axes import Axes, takes_axis
from minigrad.ops.checks import check_range
from minigrad.ops.data_movement import GATHER, SCATTER
from minigrad.ops.grids import on_one_device
from minigrad.ops.logic import comparable, isnan, values_for_shape, where
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, promote
from minigrad.ops.ordering import sort
from minigrad.ops.views import broadcast_to

__all__ = ["bincount", "count_nonzero", "isin", "searchsorted"]


def searchsorted(a: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Tensor:
    """Where each of `v` would go in the rising vector `a`: before its equals, or with `side="right"` after them."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted's side is 'left' or 'right', not {side!r}.")
    table, values = comparable(a, v)
    if table.ndim != 1:
        raise ShapeError(f"searchsorted looks in a vector, but got shape {table.shape}.", "For a batch, use mg.vmap.")
    if sorter is not None:
        if (order := as_tensor(sorter, device=table.device)).shape != table.shape:
            raise ShapeError(f"searchsorted got a sorter of shape {order.shape} for shape {table.shape}.")
        table = table[order]

    def precedes(places: Tensor) -> Tensor:  # NaN sorts last
        found = apply(GATHER, table, places)
        return (found <= values) | isnan(values) if side == "right" else ~((found >= values) | isnan(found))

    # A binary search for all the values at once. Each answer lies between `low` and `low + span`.
    low, span = broadcast_to(as_tensor(0, int64, table.device), values.shape).copy(), len(table)
    while span:
        half = span - span // 2
        low, span = where(precedes(low + (half - 1)), low + max(span - half, 1), low), half if span > 1 else 0
    return low


def isin(element: TensorLike, test_elements: TensorLike, *, invert: bool = False) -> Tensor:
    """Where `element` equals one of `test_elements`, or with `invert` none."""
    values, table = comparable(element, test_elements)
    if table.size <= 16:
        found = (values[..., None] == table.ravel()).any(-1)
    else:
        table = sort(table, None)
        found = table[searchsorted(table[:-1], values)] == values
    return ~found if invert else found


@takes_axis
def count_nonzero(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many values are not zero."""
    return as_tensor(a, bool_).sum(axis, keepdims=keepdims)


def bincount(x: TensorLike, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """How often 0, 1, 2 and so on occur in `x`, or the sum of each one's `weights`.

    Under `mg.jit` and `mg.vmap` the length must be known: give a `minlength` that exceeds every value, or it raises.

    >>> mg.bincount([0, 2, 2], minlength=4)
    tensor([1, 0, 2, 0])
    """
    labels, terms = on_one_device(x, 1 if weights is None else weights)
    if labels.dtype.kind == "f" and labels.size:
        raise DTypeError(f"bincount counts integers, not {labels.dtype}.", "Convert with .astype('int64').")
    if labels.ndim != 1 or (weights is not None and terms.shape != labels.shape):
        got = f"shape {labels.shape}" if weights is None else f"shapes {labels.shape} and {terms.shape}"
        raise ShapeError(f"bincount needs a vector, and perhaps a weight for each element, but got {got}.")
    if (length := operator.index(minlength)) < 0:
        raise ValueError(f"bincount's minlength cannot be negative, but is {length}.")
    if not isinstance(x, (Tensor, Proxy)):
        length = max(length, int(np.max(np.asarray(x), initial=0)) + 1 if labels.size else 0)
    elif labels.size and not (length and (is_mapped(labels) or not current().values_known)):
        cure = "Give it a minlength that exceeds every value."
        length = max(length, int(values_for_shape("bincount", labels.max(), cure)) + 1)

    def outside(label: int) -> Exception:
        if label < 0:
            return ValueError(f"bincount cannot count the negative number {label}.")
        return ValueError(f"bincount got {label}, but under mg.jit and mg.vmap all must be below minlength={length}.")

    if weights is not None:
        (terms,) = promote(terms, floating=True)
    places = check_range(as_tensor(labels, int64), 0, length - 1, outside)
    return apply(SCATTER, broadcast_to(terms, labels.shape), places, shape=(length,), add=True)
