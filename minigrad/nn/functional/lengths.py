"""The mask that tells the real time steps of padded sequences from their padding, for the recurrent layers."""

from __future__ import annotations

import numpy as np

from minigrad.core import Tensor, int64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.ops.checks import check_range
from minigrad.ops.operands import TensorLike, as_tensor


def real_steps_mask(name: str, lengths: TensorLike, x: Tensor) -> Tensor:
    """Return a mask of shape `(steps, *batch, 1)` that is True at the real time steps of `x` and False in its padding.

    For example, with 3 time steps, a sequence of length 2 gets `[True, True, False]` along the first axis.

    Args:
        name: The layer's name, for error messages.
        lengths: The number of real time steps in each sequence, of shape `batch`.
        x: The padded sequences, of shape `(steps, *batch, features)`.
    """
    counts = as_tensor(lengths).to(x.device)
    batch = x.shape[1:-1]
    if counts.dtype.kind not in "iu" and counts.size:
        raise DTypeError(f"{name}'s lengths are integers, not {counts.dtype}.", "Count a mask's steps with .sum(axis).")
    if counts.shape != batch:
        raise ShapeError(
            f"{name} needs one length for each sequence, so shape {batch}, but got {counts.shape}.",
            "If the batch is the input's first axis, build the layer with batch_first=True.",
        )
    steps = len(x)
    counts = check_range(
        counts.astype(int64), 0, steps, lambda bad: ValueError(f"{name} got a length of {bad}, but has {steps} steps.")
    )
    return counts[..., None] > np.arange(steps).reshape(steps, *[1] * (x.ndim - 1))
