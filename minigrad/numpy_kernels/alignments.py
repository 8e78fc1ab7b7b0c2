"""The NumPy kernel for the forward algorithm of the CTC loss, which `nn/functional/ctc.py` defines and explains.

The definition puts a dozen small ops on the tape for each time step. The kernel keeps no tape. It saves the share of
each state's probability that came by each of the three moves, and its derivative sends the gradient back in those
shares.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minigrad.core import Array, ArrayModule
from minigrad.core.arrays import has_nan
from minigrad.core.kernel_registry import register
from minigrad.nn.functional.ctc import FORWARD_ALGORITHM
from minigrad.numpy_kernels.scratch import unless_nan


def forward_algorithm(xp: ArrayModule, emissions: Array, may_skip: Array) -> tuple[Array, Array] | None:
    """Return `alpha` before each time step and after the last, and the shares of shape `(steps, 3, states, batch)`."""
    steps, states, batch = emissions.shape
    dtype = emissions.dtype
    # Two impossible states come first, so that every real state has two before it.
    alphas = np.full((steps + 1, states + 2, batch), -np.inf, dtype)
    alphas[0, 2] = 0
    skip_barrier = np.where(may_skip, 0, -np.inf).astype(dtype)
    shares = np.empty((steps, 3, states, batch), dtype)
    lowest = np.finfo(dtype).min
    for before, after, emission, moves in zip(alphas, alphas[1:], emissions, shares):
        moves[0] = before[2:]
        moves[1] = before[1:-1]
        np.add(before[:-2], skip_barrier, out=moves[2])
        # This is `logsumexp`. The peak is kept finite, since -inf minus -inf would be NaN.
        peak = np.maximum.reduce(moves, 0, initial=lowest)
        moves -= peak
        np.exp(moves, out=moves)
        np.add(np.log(np.add.reduce(moves, 0)) + peak, emission, out=after[2:])
    # The largest of a state's three terms is exp(0), so their total is less than 1 only if they are all 0.
    shares /= np.maximum(shares.sum(1, keepdims=True), 1)
    result = np.ascontiguousarray(alphas[:, 2:])
    return None if has_nan(result) else (result, shares)


def forward_algorithm_vjp(
    needs: Sequence[bool], g: Array, out: Array, shares: Array, emissions: Array, may_skip: Array
) -> Sequence[Array | None] | None:
    """Walk back in time, and hand each state's gradient to the three states from which it can be reached."""
    grads = g.copy()
    for before, after, moves in zip(grads[-2::-1], grads[::-1], shares[::-1]):
        parts = moves * after
        before += parts[0]
        before[:-1] += parts[1, 1:]
        before[:-2] += parts[2, 2:]
    # An emission is added to its step's `alpha`, so the two have the same gradient.
    return unless_nan(grads[1:], None)


register(FORWARD_ALGORITHM, "numpy", forward_algorithm, forward_algorithm_vjp)
