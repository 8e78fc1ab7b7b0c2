"""`x.at[key].set(v)`, `.add(v)` and their kin: indexed writes that return a new tensor, so they differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core import Tensor, apply
from minigrad.core.errors import ShapeError
from minigrad.core.hint_base import Advisable
from minigrad.ops.basics import multiply
from minigrad.ops.data_movement import GATHER, PUT, SCATTER
from minigrad.ops.indexing import as_mask
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.ordering import argsort
from minigrad.ops.piecewise import maximum, minimum
from minigrad.ops.views import broadcast_to, broadcasts_to, ravel


class Updater(Advisable):
    """What `x.at` and `x.at[key]` are.

    >>> mg.zeros(3).at[[0, 2, 2]].add([1, 2, 3])
    tensor([1., 0., 5.])
    """

    def __init__(self, x: Tensor, key: Any = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> Updater:
        return Updater(self._x, key)

    def add(self, values: TensorLike) -> Tensor:
        """`x`, with `values` added at the key. Where an index repeats, all its values are added."""
        x, values = promote(self._x, values)
        if not values.ndim and (mask := as_mask(x, self._key)) is not None:
            return where(mask, x + values, x)
        places, values = self._flat(values)
        return x + apply(SCATTER, values, places, shape=(x.size,), add=True).reshape(x.shape)

    def set(self, values: TensorLike) -> Tensor:
        """`x`, with `values` at the key. Where an index repeats, the last value wins and gets the gradient."""
        x, values = promote(self._x, values)
        if not values.ndim and (mask := as_mask(x, self._key)) is not None:
            return where(mask, values, x)
        places, values = self._flat(values)
        if not places.size:
            return x + values.sum().astype(x.dtype)  # an empty sum: it keeps `values` on the tape
        if not self._may_repeat():
            return apply(PUT, ravel(x), values, places).reshape(x.shape)  # which a compiled loop does in place
        is_hit, last = _last_at_each_place(x, places, values)
        return where(is_hit, last, x)

    def multiply(self, values: TensorLike) -> Tensor:
        """`x`, multiplied by `values` at the key. Where an index repeats, all its values are factors."""
        return self._combine(multiply, values)

    def max(self, values: TensorLike) -> Tensor:
        """`x`, raised to `values` at the key where they are larger. NaN wins, and ties share the gradient."""
        return self._combine(maximum, values)

    def min(self, values: TensorLike) -> Tensor:
        """`x`, lowered to `values` at the key where they are smaller. NaN wins, and ties share the gradient."""
        return self._combine(minimum, values)

    def _combine(self, op: Callable[[Tensor, Tensor], Tensor], values: TensorLike) -> Tensor:
        x, values = promote(self._x, values)
        if not values.ndim and (mask := as_mask(x, self._key)) is not None:
            return where(mask, op(x, values), x)
        places, flat = self._flat(values)
        if not places.size or not self._may_repeat():
            return self.set(op(x[self._key], values))
        return _products(x, places, flat) if op is multiply else _extremes(op, x, places, flat)

    def _may_repeat(self) -> bool:
        return not all(map(_picks_once, self._key if isinstance(self._key, tuple) else (self._key,)))

    def _flat(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The flat positions that the key selects, and a value for each."""
        x = self._x
        places = as_tensor(np.arange(x.size).reshape(x.shape), device=x.device)[self._key]
        if not broadcasts_to(values.shape, places.shape):
            raise ShapeError(
                f"x.at[...] selects shape {places.shape}, which values of shape {values.shape} cannot fill."
            )
        return ravel(places), ravel(broadcast_to(values, places.shape))


def _picks_once(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, (int, slice)) or getattr(item, "shape", None) == ()


def _last_at_each_place(x: Tensor, places: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """In the shape of `x`: whether any of the values goes there, and the last that does."""
    numbers = as_tensor(np.arange(1, places.size + 1), device=x.device)
    winner = apply(SCATTER, numbers, places, shape=(x.size,), add=False).reshape(x.shape)
    return winner > 0, apply(GATHER, values, winner - 1)


def _products(x: Tensor, places: Tensor, factors: Tensor) -> Tensor:
    """Sorted by place, each factor takes in twice as many before it in each round. Nothing divides by a zero."""
    order = argsort(places)
    places, factors, reach = places[order], factors[order], 1
    while reach < len(places):
        earlier = where(places[reach:] == places[:-reach], factors[:-reach], True)
        factors, reach = concatenate([factors[:reach], factors[reach:] * earlier]), 2 * reach
    is_hit, product = _last_at_each_place(x, places, factors)
    return x * where(is_hit, product, True)


def _extremes(op: Callable[[Tensor, Tensor], Tensor], x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """The best value comes last in the order, as does NaN."""
    is_float = x.dtype.kind == "f"
    order = argsort(values if op is maximum else -values if is_float else ~values)
    is_hit, best = _last_at_each_place(x, places[order], values[order])
    out = where(is_hit, op(x, best), x)
    if not is_float:
        return out

    # To share the gradient, add the mean of the tied values' distances from the winner. That is zero.
    def total(terms: Tensor) -> Tensor:
        return apply(SCATTER, terms, places, shape=(x.size,), add=True).reshape(x.shape)

    winners = ravel(out)[places]
    is_tied, stays = (values == winners) & isfinite(values), (x == out) & isfinite(x)
    distances = total(where(is_tied, values - winners, 0)) + where(stays, x - out, 0)
    return out + distances / maximum(total(is_tied.astype("int64")) + stays, 1)
