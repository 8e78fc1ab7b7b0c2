"""Formulas with `lgamma` and `digamma`, rearranged for large arguments.

At a = 1e16, `a * log(a) - lgamma(a)` is the difference of two numbers near 4e17, and has no digit left. Stirling's
series takes the large terms out by algebra. All of these expect doubles.
"""

from __future__ import annotations

import math

from minigrad.core import Tensor
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import where
from minigrad.ops.special import digamma, lgamma

LOG_ROOT_TAU = math.log(2 * math.pi) / 2
LARGE = 1e3  # from here on, the series below are exact to a double


def _stirlings_rest(a: Tensor) -> Tensor:
    """`lgamma(a) - ((a - 0.5) * log(a) - a + LOG_ROOT_TAU)`, for a large `a`."""
    return (1 - 1 / (30 * a * a)) / (12 * a)


def _digamma_less_log(a: Tensor) -> Tensor:
    """`digamma(a) - log(a)`, for a large `a`."""
    inverse = 1 / a
    return -inverse / 2 - inverse * inverse * (1 - inverse * inverse / 10) / 12


def digamma_less_log(a: Tensor) -> Tensor:
    return where(a > LARGE, _digamma_less_log(a), digamma(a) - a.log())


def deviance(a: Tensor, z: Tensor) -> Tensor:
    """`a * log(a / z) + z - a`, which is nearly 0 where the two are close."""
    gap = (z - a) / a
    is_close = abs(gap) < 0.5
    return a * (gap - where(is_close, where(is_close, gap, 0).log1p(), z.log() - a.log()))


def log_gamma_term(a: Tensor, z: Tensor) -> Tensor:
    """`a * log(z) - z - lgamma(a)`, for a positive `z`."""
    by_series = a.log() / 2 - LOG_ROOT_TAU - _stirlings_rest(a) - deviance(a, z)
    return where(a > LARGE, by_series, chain(a, z.log()) - z - lgamma(a))


def gamma_entropy(a: Tensor) -> Tensor:
    """`a + lgamma(a) + (1 - a) * digamma(a)`: the entropy of the standard gamma distribution."""
    by_series = a.log() / 2 + LOG_ROOT_TAU + _stirlings_rest(a) + (1 - a) * _digamma_less_log(a)
    return where(a > LARGE, by_series, a + lgamma(a) + (1 - a) * digamma(a))


def log_half_step(a: Tensor) -> Tensor:
    """`lgamma(a + 0.5) - lgamma(a) - log(a) / 2`."""
    by_series = -(1 - 1 / (24 * a * a)) / (8 * a)
    return where(a > LARGE, by_series, lgamma(a + 0.5) - lgamma(a) - a.log() / 2)


def digamma_half_step(a: Tensor) -> Tensor:
    """`digamma(a + 0.5) - digamma(a)`."""
    inverse = 1 / a
    by_series = inverse / 2 + inverse * inverse * (1 - inverse * inverse / 8) / 8
    return where(a > LARGE, by_series, digamma(a + 0.5) - digamma(a))
