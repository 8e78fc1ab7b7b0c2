"""`x.at[key].set(values)` and its relatives: indexed updates that return a new tensor, and leave `x` unchanged.

Unlike `x[key] = values`, these updates are ordinary ops, so gradients flow through them to both `x` and `values`.

A key is first taken apart into a view of `x` and some index arrays, just as for reading (see `indexing.py`). Most of
the work is for index arrays that select the same element more than once. That work is done on `x` flattened to a
vector: the key becomes `places`, a vector of positions in the flattened `x`, with one value for each position.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from minigrad.core import Tensor, apply, int64
from minigrad.core.errors import ShapeError
from minigrad.core.hint_base import HintBase
from minigrad.ops.axes import Index
from minigrad.ops.basics import multiply
from minigrad.ops.composites import composite
from minigrad.ops.data_movement import GATHER, SCATTER
from minigrad.ops.indexing import as_mask, select
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.ordering import argsort
from minigrad.ops.piecewise import maximum, minimum
from minigrad.ops.putting import PUT, WHOLE
from minigrad.ops.views import broadcast_to, broadcasts_to, ravel


class Updater(HintBase):
    """The object that `x.at` and `x.at[key]` return. Each of its methods returns an updated copy of `x`.

    The key is anything that `x[key]` accepts, and the values are broadcast to the shape of `x[key]`.

    Examples:
        >>> mg.zeros(3).at[[0, 2, 2]].add([1, 2, 3])
        tensor([1., 0., 5.])
    """

    def __init__(self, x: Tensor, key: Index = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Index) -> Updater:
        return Updater(self._x, key)

    def add(self, values: TensorLike) -> Tensor:
        """Return a copy of `x` with `values` added at the key. If an index repeats, all of its values are added."""
        x, values = promote(self._x, values)
        # One value under a mask needs only `where`. No shape then depends on the mask, so the update can be compiled.
        mask = None if values.ndim else as_mask(x, self._key)
        if mask is not None:
            return where(mask, x + values, x)
        selection = select(x, self._key)
        if selection.indices and selection.recipe == WHOLE:
            rows = selection.to_front(_filling(values, selection.shape))
            return x + apply(SCATTER, rows, *selection.indices, shape=x.shape, add=True)
        if not self.may_repeat():
            return self.set(x[self._key] + _filling(values, selection.shape))
        places, values = self._places_and_values(values)
        return x + apply(SCATTER, values, places, shape=(x.size,), add=True).reshape(x.shape)

    def set(self, values: TensorLike) -> Tensor:
        """Return a copy of `x` with `values` at the key.

        If an index repeats, its last value is the one that is stored and that gets the gradient.
        """
        x, values = promote(self._x, values)
        mask = None if values.ndim else as_mask(x, self._key)
        if mask is not None:
            return where(mask, values, x)
        selection = select(x, self._key)
        values = selection.to_front(_filling(values, selection.shape))
        if not values.size:
            # Nothing is selected. Adding the empty sum changes no value, but keeps `values` on the tape.
            return x + values.sum().astype(x.dtype)
        return apply(PUT, x, values, *selection.indices, view=selection.recipe, may_repeat=self.may_repeat())

    def multiply(self, values: TensorLike) -> Tensor:
        """Return a copy of `x` multiplied by `values` at the key. If an index repeats, all its values are factors."""
        return self._combine(multiply, values)

    def max(self, values: TensorLike) -> Tensor:
        """Return a copy of `x` that holds, at the key, the larger of `x` and `values`.

        A NaN counts as the largest value. Values that tie for the largest share the gradient equally.
        """
        return self._combine(maximum, values)

    def min(self, values: TensorLike) -> Tensor:
        """Return a copy of `x` that holds, at the key, the smaller of `x` and `values`.

        A NaN counts as the smallest value. Values that tie for the smallest share the gradient equally.
        """
        return self._combine(minimum, values)

    def _combine(self, op: Callable[[Tensor, Tensor], Tensor], values: TensorLike) -> Tensor:
        """Return a copy of `x` with `op(x[key], values)` at the key. `op` is `multiply`, `maximum` or `minimum`."""
        x, values = promote(self._x, values)
        mask = None if values.ndim else as_mask(x, self._key)
        if mask is not None:
            return where(mask, op(x, values), x)
        if not self.may_repeat():
            old = x[self._key]
            return self.set(op(old, _filling(values, old.shape)))
        places, flat = self._places_and_values(values)
        if not places.size:
            return self.set(op(x[self._key], values))
        if op is multiply:
            return _scatter_product(x, places, flat)
        return apply(SCATTER_EXTREME, ravel(x), flat, places, largest=op is maximum).reshape(x.shape)

    def may_repeat(self) -> bool:
        """Return whether the key could select some element more than once."""
        return not all(map(_cannot_repeat, self._key if isinstance(self._key, tuple) else (self._key,)))

    def _places_and_values(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return two vectors: the positions in the flattened `x` that the key selects, and the value for each."""
        x = self._x
        places = as_tensor(np.arange(x.size).reshape(x.shape), device=x.device)[self._key]
        return ravel(places), ravel(_filling(values, places.shape))


def _filling(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `values` broadcast to the shape that a key selects."""
    if not broadcasts_to(values.shape, shape):
        raise ShapeError(f"x.at[...] selects shape {shape}, which values of shape {values.shape} cannot fill.")
    return values if values.shape == shape else broadcast_to(values, shape)


def _cannot_repeat(item: Index) -> bool:
    """Return whether this entry of a key is of a kind that never selects a position twice, unlike an index array."""
    return item is None or item is ... or isinstance(item, (int, slice)) or getattr(item, "shape", None) == ()


def _last_at_each_place(x: Tensor, places: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return two tensors shaped like `x`: whether any value goes to each element, and the last value that does."""
    # The values are numbered from 1. The last number that is written to an element stays, and 0 means that none was.
    numbers = as_tensor(np.arange(1, places.size + 1), device=x.device)
    winner = apply(SCATTER, numbers, places, shape=(x.size,), add=False).reshape(x.shape)
    return winner > 0, apply(GATHER, values, winner - 1)


def _scatter_product(x: Tensor, places: Tensor, factors: Tensor) -> Tensor:
    """Return `x` multiplied by `factors` at `places`, where a place may occur many times.

    Sorting brings the factors for each place together. A running product within each such group then leaves the whole
    product in the group's last element. Nothing is divided, so the gradient is right even if a factor is zero.
    """
    order = argsort(places)
    places, factors = places[order], factors[order]
    # Each element holds the product of up to `span` factors of its group, and each round doubles the span.
    # `True` serves as a 1 that does not change the dtype.
    span = 1
    while span < len(places):
        earlier = where(places[span:] == places[:-span], factors[:-span], True)
        factors = concatenate([factors[:span], factors[span:] * earlier])
        span *= 2
    is_hit, product = _last_at_each_place(x, places, factors)
    return x * where(is_hit, product, True)


def _scatter_extreme(x: Tensor, values: Tensor, places: Tensor, largest: bool) -> Tensor:
    """Return the vector `x`, with each element replaced by the largest, or the smallest, of it and its `values`.

    The values are sorted so that the best one, or a NaN, comes last. The last value for each place is then its winner.
    On the CPU, kernels that make a single pass take the place of this definition.
    """
    if largest:
        order = argsort(values)
    else:
        # `~` reverses the order of unsigned integers and bools too.
        order = argsort(-values if x.dtype.kind == "f" else ~values)
    is_hit, best = _last_at_each_place(x, places[order], values[order])
    return where(is_hit, (maximum if largest else minimum)(x, best), x)


def _scatter_extreme_vjp(
    needs: Sequence[bool], g: Tensor, out: Tensor, x: Tensor, values: Tensor, places: Tensor, largest: bool
) -> list[Tensor | None]:
    """The gradient of each element is shared equally among all that tie for it. A NaN always wins."""
    x_wins = (x == out) | isnan(x)
    wins = (values == apply(GATHER, out, places)) | isnan(values)
    share = g / (x_wins + apply(SCATTER, wins.astype(int64), places, shape=x.shape, add=True)).astype(g.dtype)
    return [where(x_wins, share, 0), where(wins, apply(GATHER, share, places), 0), None]


SCATTER_EXTREME = composite("scatter_extreme", _scatter_extreme, _scatter_extreme_vjp)
