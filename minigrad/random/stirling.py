"""Formulas with `lgamma` and `digamma`, rearranged to stay accurate for large arguments.

The gamma, beta, Dirichlet, Poisson and Student's t distributions use them. `lgamma` is the logarithm of the gamma
function, and `digamma` is the derivative of `lgamma`.

At a = 1e16, `a * log(a) - lgamma(a)` is the difference of two numbers near 4e17, and rounding leaves few of its digits
correct. Stirling's series writes out the large terms, so that they can be cancelled by algebra:

    lgamma(a)  = (a - 1/2) log(a) - a + log(2 pi) / 2 + R(a),  where  R(a) = 1 / (12 a) - 1 / (360 a**3) + ...
    digamma(a) = log(a) - 1 / (2 a) - 1 / (12 a**2) + 1 / (120 a**4) - ...

The functions here use the series above `LARGE`, and the direct formula elsewhere. All of them expect float64.
"""

from __future__ import annotations

import math

from minigrad.core import Tensor
from minigrad.ops.failures import tolerant_chain
from minigrad.ops.logic import where
from minigrad.ops.special import digamma, lgamma

# The logarithm of the square root of tau, where tau is 2 pi.
LOG_ROOT_TAU = math.log(2 * math.pi) / 2
# Above this argument, the terms that the series leave out are too small to matter in float64.
LARGE = 1e3


def _stirling_remainder(a: Tensor) -> Tensor:
    """Return R(a) = `lgamma(a) - ((a - 0.5) * log(a) - a + LOG_ROOT_TAU)`, for a large `a`."""
    return (1 - 1 / (30 * a * a)) / (12 * a)


def _digamma_minus_log_series(a: Tensor) -> Tensor:
    """Return `digamma(a) - log(a)`, for a large `a`."""
    inverse = 1 / a
    return -inverse / 2 - inverse * inverse * (1 - inverse * inverse / 10) / 12


def digamma_minus_log(a: Tensor) -> Tensor:
    """Return `digamma(a) - log(a)`, for any positive `a`."""
    return where(a > LARGE, _digamma_minus_log_series(a), digamma(a) - a.log())


def deviance(a: Tensor, z: Tensor) -> Tensor:
    """Return `a * log(a / z) + z - a`, accurately even where `z` is close to `a` and the result is nearly 0.

    With the relative gap `g = (z - a) / a`, it equals `a * (g - log(1 + g))`, and `log1p` is accurate for a small `g`.
    """
    gap = (z - a) / a
    is_close = abs(gap) < 0.5
    small_gap = where(is_close, gap, 0)  # the branch that is not taken must not reach log1p(-1), which is infinite
    log_ratio = where(is_close, small_gap.log1p(), z.log() - a.log())
    return a * (gap - log_ratio)


def log_gamma_term_by_series(a: Tensor, z: Tensor) -> Tensor:
    """Return `log_gamma_term(a, z)` for an `a` above `LARGE`.

    Substituting Stirling's series for `lgamma(a)` gives `log(a) / 2 - LOG_ROOT_TAU - R(a) - deviance(a, z)`.
    """
    return a.log() / 2 - LOG_ROOT_TAU - _stirling_remainder(a) - deviance(a, z)


def log_gamma_term(a: Tensor, z: Tensor) -> Tensor:
    """Return `a * log(z) - z - lgamma(a)`, for a positive `z`. This is the logarithm of `z` times the gamma density."""
    # `chain` is a product that is zero wherever `a` is, even if the logarithm is infinite.
    return where(a > LARGE, log_gamma_term_by_series(a, z), tolerant_chain(a, z.log()) - z - lgamma(a))


def gamma_entropy(a: Tensor) -> Tensor:
    """Return `a + lgamma(a) + (1 - a) * digamma(a)`, the entropy of the gamma distribution with a scale of 1.

    With both series substituted, the terms in `a` and in `a * log(a)` cancel, and `log(a) / 2` leads what is left.
    """
    by_series = a.log() / 2 + LOG_ROOT_TAU + _stirling_remainder(a) + (1 - a) * _digamma_minus_log_series(a)
    return where(a > LARGE, by_series, a + lgamma(a) + (1 - a) * digamma(a))


def log_half_step(a: Tensor) -> Tensor:
    """Return `lgamma(a + 0.5) - lgamma(a) - log(a) / 2`, whose series is `-1 / (8 a) + 1 / (192 a**3) - ...`."""
    by_series = -(1 - 1 / (24 * a * a)) / (8 * a)
    return where(a > LARGE, by_series, lgamma(a + 0.5) - lgamma(a) - a.log() / 2)


def digamma_half_step(a: Tensor) -> Tensor:
    """Return `digamma(a + 0.5) - digamma(a)`, whose series is `1 / (2 a) + 1 / (8 a**2) - 1 / (64 a**4) + ...`."""
    inverse = 1 / a
    by_series = inverse / 2 + inverse * inverse * (1 - inverse * inverse / 8) / 8
    return where(a > LARGE, by_series, digamma(a + 0.5) - digamma(a))
