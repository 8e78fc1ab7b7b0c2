"""Choosing which items a pass takes."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad import random
from minigrad.core.errors import ShapeError
from minigrad.data.reading import as_array


class WeightedRandomSampler:
    """On each pass, `num_samples` indices drawn from minigrad's generator in proportion to `weights`.

    There is one weight for each item, not for each class. They need not add up to 1.

    >>> list(mg.data.WeightedRandomSampler([0, 2.5, 0], 3))
    [1, 1, 1]
    """

    def __init__(self, weights: Any, num_samples: int, replacement: bool = True) -> None:
        self.weights = as_array("weights", weights).astype(np.float64)
        self.num_samples, self.replacement = operator.index(num_samples), bool(replacement)
        if self.weights.ndim != 1:
            raise ShapeError(f"weights needs one number for each item, but has shape {self.weights.shape}.")
        if not (np.isfinite(self.weights).all() and (self.weights >= 0).all() and self.weights.any()):
            raise ValueError("weights must be finite and not negative, and at least one must be above 0.")
        if self.num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, but got {num_samples}.")
        if not replacement and self.num_samples > (possible := np.count_nonzero(self.weights)):
            raise ValueError(
                f"Without replacement, {num_samples} samples cannot come from {possible} weights above 0. "
                "Lower num_samples, or pass replacement=True."
            )

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        possible = np.flatnonzero(self.weights)
        weights = self.weights[possible]
        if self.replacement:
            ends = np.cumsum(weights / weights.max())
            draws = random.uniform(self.num_samples, dtype="float64").numpy()
            chosen = np.searchsorted(ends[:-1], draws * ends[-1], side="right")
        else:  # each item waits an exponential time at its own rate, and the first to come are taken
            waits = -np.log1p(-random.uniform(len(weights), dtype="float64").numpy())
            chosen = np.argsort(np.log(waits + 1e-300) - np.log(weights), kind="stable")[: self.num_samples]
        return iter(possible[chosen].tolist())

    def __repr__(self) -> str:
        settings = f"num_samples={self.num_samples}, replacement={self.replacement}"
        return f"{type(self).__name__}({len(self.weights)} weights, {settings})"
