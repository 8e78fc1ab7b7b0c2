"""Finding values among other values (`searchsorted`, `isin`), and counting them (`count_nonzero`, `bincount`).

These are written in tensor ops, rather than as calls to NumPy, so that they work under `mg.jit` and `mg.vmap`.
"""

from __future__ import annotations

import operator

import numpy as np

from minigrad.core import Tensor, apply, bool_, current, int64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.slots import is_mapped
from minigrad.ops.axes import Axes, advises_on_dim
from minigrad.ops.checks import check_range
from minigrad.ops.data_movement import GATHER, SCATTER
from minigrad.ops.grids import on_one_device
from minigrad.ops.logic import comparable, isnan, values_for_shape, where
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, promote
from minigrad.ops.ordering import sort
from minigrad.ops.views import broadcast_to

__all__ = ["bincount", "count_nonzero", "isin", "searchsorted"]

# Up to this many test elements, `isin` compares every pair. With more, it sorts them and does a binary search.
_MOST_TO_COMPARE = 16


def searchsorted(a: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Tensor:
    """Return, for each value in `v`, the index at which it could be inserted into the sorted vector `a`.

    Args:
        a: A vector in ascending order, with any NaN at the end.
        v: The values to look up, in any shape.
        side: Whether a value goes before the elements that equal it ("left") or after them ("right").
        sorter: If `a` is not sorted, the indices that would sort it, as from `mg.argsort`.

    Examples:
        >>> mg.searchsorted([10, 20, 30], [20, 25])
        tensor([1, 2])
    """
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted's side is 'left' or 'right', not {side!r}.")
    table, values = comparable(a, v)
    if table.ndim != 1:
        raise ShapeError(f"searchsorted looks in a vector, but got shape {table.shape}.", "For a batch, use mg.vmap.")
    if sorter is not None:
        order = as_tensor(sorter, device=table.device)
        if order.shape != table.shape:
            raise ShapeError(f"searchsorted got a sorter of shape {order.shape} for shape {table.shape}.")
        table = table[order]

    def precedes(places: Tensor) -> Tensor:
        """Return whether the table's element at each place belongs before the matching value. NaN sorts last."""
        found = apply(GATHER, table, places)
        if side == "right":
            return (found <= values) | isnan(values)
        return ~((found >= values) | isnan(found))

    # This is a binary search for all the values at once. Each answer lies from `low` to `low + span`. The span is the
    # same for every value, so the number of rounds does not depend on the data.
    low = broadcast_to(as_tensor(0, int64, table.device), values.shape).copy()
    span = len(table)
    while span:
        half = span - span // 2
        low = where(precedes(low + (half - 1)), low + max(span - half, 1), low)
        span = half if span > 1 else 0
    return low


def isin(element: TensorLike, test_elements: TensorLike, *, invert: bool = False) -> Tensor:
    """Return bools, in the shape of `element`, that say which of its values occur in `test_elements`.

    With `invert`, they say which values do not occur.

    Examples:
        >>> mg.isin([1, 2, 3], [3, 1])
        tensor([ True, False,  True])
    """
    values, table = comparable(element, test_elements)
    if table.size <= _MOST_TO_COMPARE:
        found = (values[..., None] == table.ravel()).any(-1)
    else:
        table = sort(table, None)
        # Leaving the last element out of the search keeps every index in range.
        found = table[searchsorted(table[:-1], values)] == values
    return ~found if invert else found


@advises_on_dim
def count_nonzero(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the number of non-zero elements, along `axis` or in the whole tensor."""
    return as_tensor(a, bool_).sum(axis, keepdims=keepdims)


def bincount(x: TensorLike, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """Return a vector whose element `i` counts how often `i` occurs in `x`.

    Args:
        x: A vector of integers that are not negative.
        weights: A weight for each element of `x`. The result then holds sums of weights rather than counts, and is
            differentiable in the weights.
        minlength: The least length of the result, which is otherwise `max(x) + 1`. Under `mg.jit` and `mg.vmap` the
            length must be known in advance, so `minlength` must then exceed every value, or an error is raised.

    Examples:
        >>> mg.bincount([0, 2, 2], minlength=4)
        tensor([1, 0, 2, 0])
    """
    labels, terms = on_one_device(x, 1 if weights is None else weights)
    if labels.dtype.kind == "f" and labels.size:
        raise DTypeError(f"bincount counts integers, not {labels.dtype}.", "Convert with .astype('int64').")
    if labels.ndim != 1 or (weights is not None and terms.shape != labels.shape):
        got = f"shape {labels.shape}" if weights is None else f"shapes {labels.shape} and {terms.shape}"
        raise ShapeError(f"bincount needs a vector, and perhaps a weight for each element, but got {got}.")
    length = operator.index(minlength)
    if length < 0:
        raise ValueError(f"bincount's minlength cannot be negative, but is {length}.")
    # Lengthen the result to fit the largest label. Under `mg.jit` and `mg.vmap` a tensor's labels cannot be read, so
    # there `minlength` is trusted if it was given, and the labels are checked against it below.
    if not isinstance(x, (Tensor, Proxy)):
        length = max(length, int(np.max(np.asarray(x), initial=0)) + 1 if labels.size else 0)
    elif labels.size:
        can_read_labels = current().values_known and not is_mapped(labels)
        if can_read_labels or length == 0:
            remedy = "Give it a minlength that exceeds every value."
            length = max(length, int(values_for_shape("bincount", labels.max(), remedy)) + 1)

    def outside(label: int) -> Exception:
        if label < 0:
            return ValueError(f"bincount cannot count the negative number {label}.")
        return ValueError(f"bincount got {label}, but under mg.jit and mg.vmap all must be below minlength={length}.")

    if weights is not None:
        (terms,) = promote(terms, floating=True)
    places = check_range(as_tensor(labels, int64), 0, length - 1, outside)
    return apply(SCATTER, broadcast_to(terms, labels.shape), places, shape=(length,), add=True)
