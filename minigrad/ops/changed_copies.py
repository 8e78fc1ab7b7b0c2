"""`x.at[key].set(v)` and `.add(v)`: indexed writes that return a new tensor, so they differentiate."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.core import Tensor, apply
from minigrad.core.errors import ShapeError
from minigrad.ops.indexing import as_mask
from minigrad.ops.logic import where
from minigrad.ops.moves import GATHER, PUT, SCATTER
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import broadcast_to, broadcasts_to, ravel


class Updater:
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
        if all(map(_picks_once, self._key if isinstance(self._key, tuple) else (self._key,))):
            return apply(PUT, ravel(x), values, places).reshape(x.shape)  # which a compiled loop does in place
        numbers = as_tensor(np.arange(1, places.size + 1), device=x.device)
        winner = apply(SCATTER, numbers, places, shape=(x.size,), add=False).reshape(x.shape)
        return where(winner > 0, apply(GATHER, values, winner - 1), x)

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
