"""The handwritten digits that come with minigrad, by Alpaydin and Kaynak (CC BY 4.0), and helpers to train on them."""

from collections.abc import Iterator

import numpy as np

from minigrad.data import digits

# Each image is a row of 64 pixels between 0 and 1, and each label is a digit.
(x_train, y_train), (x_test, y_test) = digits()


def batches(x: np.ndarray, y: np.ndarray, size: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield one epoch of batches, in a random order."""
    order = rng.permutation(len(x))
    for start in range(0, len(x), size):
        rows = order[start : start + size]
        yield x[rows], y[rows]


def accuracy(logits: np.ndarray) -> float:
    """Return the share of the test images whose largest logit is that of the right digit."""
    return float((logits.argmax(axis=1) == y_test).mean())
