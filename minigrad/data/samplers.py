"""Samplers, which choose the items that a `DataLoader` takes in one pass over its data.

A sampler is any iterable of indices. The loader iterates over it once for each pass.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator

import numpy as np

from minigrad import random
from minigrad.core.errors import ShapeError
from minigrad.data.reading import as_array
from minigrad.ops.operands import TensorLike


class WeightedRandomSampler:
    """A sampler for `DataLoader` that draws items at random, each with a probability in proportion to its weight.

    Each pass over the sampler makes new draws from minigrad's random generator. A common use is to show rare classes
    more often than they occur.

    Args:
        weights: One weight for each item, not for each class. The weights need not add up to 1.
        num_samples: How many indices each pass draws.
        replacement: Whether an item may be drawn more than once in a pass.

    Examples:
        >>> list(mg.data.WeightedRandomSampler([0, 2.5, 0], 3))
        [1, 1, 1]
    """

    def __init__(self, weights: TensorLike, num_samples: int, replacement: bool = True) -> None:
        self.weights = as_array("weights", weights).astype(np.float64)
        self.num_samples = operator.index(num_samples)
        self.replacement = bool(replacement)
        if self.weights.ndim != 1:
            raise ShapeError(f"weights needs one number for each item, but has shape {self.weights.shape}.")
        if not (np.isfinite(self.weights).all() and (self.weights >= 0).all() and self.weights.any()):
            raise ValueError("weights must be finite and not negative, and at least one must be above 0.")
        if self.num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, but got {num_samples}.")
        possible = np.count_nonzero(self.weights)
        if not replacement and self.num_samples > possible:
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
            # Lay the weights end to end along a line, and see in whose interval each uniform draw lands.
            ends = np.cumsum(weights / weights.max())
            draws = random.uniform(self.num_samples, dtype="float64").numpy()
            chosen = np.searchsorted(ends[:-1], draws * ends[-1], side="right")
        else:
            # Hold a race, which is equivalent to drawing one item after another. Each item waits for an exponentially
            # distributed time divided by its weight, and the first to arrive are taken. The times are compared as logs.
            waits = -np.log1p(-random.uniform(len(weights), dtype="float64").numpy())
            chosen = np.argsort(np.log(waits + 1e-300) - np.log(weights), kind="stable")[: self.num_samples]
        return iter(possible[chosen].tolist())

    def __repr__(self) -> str:
        settings = f"num_samples={self.num_samples}, replacement={self.replacement}"
        return f"{type(self).__name__}({len(self.weights)} weights, {settings})"
