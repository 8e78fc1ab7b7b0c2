"""The op that makes Poisson draws. The compiler's functions/random.h has the same methods in C.

Both methods stop early for most elements, which a fixed sequence of tensor ops could not do. Each element has its own
outputs of the generator set aside for every try that it might need, so stopping early changes no other element's draw.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad.core import Array, ArrayModule, Tensor, apply
from minigrad.ops.elementwise import elementwise
from minigrad.random.sampling import Noise
from minigrad.random.stream import FRACTION, RANDOM_BITS

# A draw whose rate is below `_SMALL_RATE` searches the first `_SEARCHED_COUNTS` counts. At such a rate, a larger count
# has a probability below 1e-15.
_SMALL_RATE = 32
_SEARCHED_COUNTS = 88
# Any other draw makes up to this many tries of rejection sampling. Each try is accepted at least 4 times in 5.
TRIES = 14


def _is_known_false(xp: ArrayModule, mask: Array) -> bool:
    """Return whether no element is true. On a GPU the answer is always no, since looking would make the host wait."""
    return xp is np and not mask.any()


def _by_search(xp: ArrayModule, lam: Array, uniform: Array) -> Array:
    """Draw counts for a small rate by inversion: find where the cumulative probability passes a uniform number."""
    # P(0) = exp(-lam), and P(k) = P(k - 1) * lam / k.
    probability = cumulative = xp.exp(-lam)
    counts = xp.zeros(())
    for k in range(1, _SEARCHED_COUNTS + 1):
        is_further = cumulative <= uniform
        counts = counts + is_further
        if _is_known_false(xp, is_further):
            break
        probability = probability * (lam / k)
        cumulative = cumulative + probability
    return counts


def _by_rejection(xp: ArrayModule, lam: Array, u_state: Array, v_state: Array, block_size: Array) -> Array:
    """Draw counts for a large rate, by the transformed rejection of Hörmann (1993).

    The uniform number `u` is transformed into a proposal whose distribution is close to the Poisson. The *hat* is that
    distribution's density, scaled to lie above the Poisson probabilities. The uniform number `v` then accepts the
    proposal `k` with the probability `P(k) / hat`. The constants, and the names `a` and `b`, come from the paper.
    """
    b = 0.931 + 2.53 * xp.sqrt(lam)
    a = 0.02483 * b - 0.059
    counts = xp.floor(lam)  # for the very rare case that every try fails
    is_waiting = xp.asarray(True)
    for attempt in range(TRIES):
        position = block_size * np.uint64(attempt)
        u, v = (FRACTION.forward(xp, RANDOM_BITS.forward(xp, state, position)) for state in (u_state, v_state))
        u = u - 0.5
        margin = 0.5 - xp.abs(u)
        k = xp.floor((2 * a / margin + b) * u + lam + 0.43)
        hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
        # log P(k) is k log(lam) - lam - log(k!), whose terms are huge and nearly cancel. Stirling's series,
        #     log(k!) = k log(k) - k + log(2 pi k) / 2 + 1 / (12 k) - 1 / (360 k**3),
        # cancels them by algebra, before anything is rounded.
        leading_terms = (k - lam) - k * xp.log1p((k - lam) / lam) - xp.log(2 * math.pi * k) / 2
        log_mass = leading_terms - (1 - 1 / (30 * k * k)) / (12 * k)
        is_accepted = is_waiting & (k >= 1) & (xp.log(v * hat) <= log_mass)
        counts = xp.where(is_accepted, k, counts)
        is_waiting = is_waiting & ~is_accepted
        if _is_known_false(xp, is_waiting):
            break
    return counts


def _poisson(xp: ArrayModule, lam: Array, uniform: Array, u_state: Array, v_state: Array, block_size: Array) -> Array:
    """Return each element's count from the method that suits its rate. A method that no element needs is skipped."""
    is_small = lam < _SMALL_RATE
    searched = accepted = xp.zeros(np.broadcast_shapes(lam.shape, uniform.shape))
    if not _is_known_false(xp, is_small):
        searched = _by_search(xp, xp.where(is_small, lam, 0), uniform)
    if not _is_known_false(xp, ~is_small):
        accepted = _by_rejection(xp, xp.maximum(lam, _SMALL_RATE), u_state, v_state, block_size)
    return xp.where(is_small, searched, accepted)


POISSON = elementwise("poisson", "mg_poisson({0}, {1}, {2}, {3}, {4})", forward=_poisson)


def poisson_counts(noise: Noise, lam: Tensor) -> list[Tensor]:
    """The sampler of the Poisson distribution. The counts are doubles."""
    return [apply(POISSON, lam, noise.uniform(), noise.reserve(TRIES), noise.reserve(TRIES), noise.block_size())]
