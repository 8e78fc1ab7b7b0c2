"""The gamma distribution's sampler, the gradient of its draws, and its cumulative distribution function (cdf).

Beta, Dirichlet and Student's t draws are all made from gamma draws. Everything here is in float64, and concerns the
*standard* gamma distribution, whose density is `z**(a - 1) * exp(-z) / Gamma(a)` for the *concentration* `a`.

The sampler uses rejection, which cannot be differentiated. So the gradient is defined *implicitly*, as in Figurnov,
Mohamed and Mnih (2018), "Implicit Reparameterization Gradients": when `a` changes, a draw `z` moves so as to stay at
the same quantile. If `P(a, z)` is the cdf, holding it constant gives `dz/da = -(dP/da) / (dP/dz)`.

Both the cdf and that gradient need an integral of the density, which has no closed form. With
`factor = z**a * exp(-z) / Gamma(a)`, it is computed in one of two ways:

- For z < 1, by the power series `P = factor * (the sum over k of z**k / (a (a + 1) ... (a + k)))`.
- For z >= 1, by Gauss-Legendre quadrature. Substituting `t = z exp(s)` for the density's argument `t` turns the
  probability of a tail into `factor` times the integral of `exp(a s - z expm1(s))`. The upper tail is s > 0, and the
  lower tail is s < 0.

The functions take `log_z` rather than `z`, because for a small `a` a draw can be too small for a float.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from minigrad.core import DType, Tensor, apply, no_grad
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.elementwise import chain, elementwise
from minigrad.ops.logic import where
from minigrad.ops.piecewise import maximum
from minigrad.ops.special import digamma, lgamma
from minigrad.random import portable_maths
from minigrad.random.sampling import Noise, sample
from minigrad.random.stirling import LARGE, log_gamma_term
from minigrad.random.stream import first_accepted

# The number of tries of rejection sampling. Each try is accepted at least 95 times in 100. In the very rare
# case that all the tries fail, the sampler uses `v = 1` (see `_factored_sampler`).
_TRIES = 8
# The number of terms of the power series.
_TERMS = 18
# The number of points at which the quadrature evaluates its integrand.
_NODES = 32
# The quadrature stops where its integrand has fallen from 1 to about exp(-_DEPTH).
_DEPTH = 36


def _series_terms(a: Tensor, log_z: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each term `z**k / (a (a + 1) ... (a + k))` of the power series, with the sum `1 / a + ... + 1 / (a + k)`.

    The terms hold only for z < 1. They are written out one by one, so that compiled code keeps them in registers.
    """
    z = log_z.clip(max=0).exp()
    term = inverse_sum = 1 / a
    yield term, inverse_sum
    for k in range(1, _TERMS):
        inverse = 1 / (a + k)
        term, inverse_sum = term * (z * inverse), inverse_sum + inverse
        yield term, inverse_sum


def _quadrature_terms(a: Tensor, log_z: Tensor, is_upper: Tensor) -> tuple[Tensor, Tensor]:
    """Return the quadrature's nodes `s`, and the terms that sum to the integral of `exp(a s - z expm1(s))`.

    The integral runs from 0 to +inf where `is_upper` is true. Elsewhere it runs from 0 to -inf, and so is negative. The
    inputs have a last axis of size 1, along which the nodes run in the results. The results hold only for z >= 1.
    """
    z = where(log_z < 0, 0, log_z).exp()
    # The integral is cut off at `end`, where the exponent `a s - z expm1(s)` has fallen to about -_DEPTH.
    with no_grad():
        # A first estimate treats the exponent as the parabola -decay_rate * |s| - z * s**2 / 2.
        decay_rate = abs(z - a)
        end = 2 * _DEPTH / (decay_rate + sqrt(decay_rate * decay_rate + 2 * _DEPTH * z))
        # For the upper tail, one iteration of s = log1p((_DEPTH + a s) / z) refines the estimate.
        upper_end = ((_DEPTH + a * end) / z).log1p()
        # For the lower tail, one iteration of Newton's method refines it.
        lower_distance = end - (a * end + z * (-end).expm1() - _DEPTH) / (a - z * (-end).exp())
        end = where(is_upper, where(upper_end < end, upper_end, end), -lower_distance)
    # The nodes and weights are for the interval from -1 to 1, and are mapped to the interval from 0 to `end`.
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    s = end * ((nodes + 1) / 2)
    return s, (a * s - z * s.expm1()).exp() * end * (weights / 2)


def standard_gamma_cdf(a: Tensor, log_z: Tensor) -> Tensor:
    """Return the probability that a standard gamma draw with the concentration `a` is below `z`."""
    a, log_z = a[..., None], log_z[..., None]
    # digamma(a) is the mean logarithm of a draw, so the quadrature covers the tail that leads away from the centre.
    is_upper = log_z.clip(0) > digamma(a)
    z = log_z.exp()
    # Both branches are `log(factor)`. For a large `a`, `log_gamma_term` avoids subtracting large, nearly equal terms.
    factor = where(a > LARGE, log_gamma_term(a, z), a * log_z - z - lgamma(a)).exp()
    by_series = factor * sum(term for term, _ in _series_terms(a, log_z))
    # This is 1 minus the upper tail, or else 0 minus the lower tail's negative integral.
    by_quadrature = is_upper - factor * _quadrature_terms(a, log_z, is_upper)[1].sum(-1, keepdims=True)
    return where(log_z < 0, by_series, by_quadrature)[..., 0]


def _log_quantile_slope(a: Tensor, log_z: Tensor) -> Tensor:
    """Return the implicit gradient: how fast `log z` must move with `a` for the cdf at `z` to stay the same.

    The cdf's derivative with respect to `log z` is exactly the `factor` of the module's docstring, so that factor
    cancels from the quotient. For z < 1, what remains is the power series, differentiated term by term. For z >= 1, it
    is the integral of `(log t - digamma(a)) * exp(a s - t + z)`, with `t = z exp(s)`, from s = 0 to either infinity.
    Both directions give the same value, because the integral over all `s` is 0.
    """
    a, log_z = a[..., None], log_z[..., None]
    mean_log = digamma(a)
    by_series = sum(term * (mean_log + inverse_sum - log_z) for term, inverse_sum in _series_terms(a, log_z))
    excess = where(log_z < 0, 0, log_z) - mean_log
    # `excess + s` is `log t - digamma(a)`. The integral runs to the side where that keeps its sign, so no terms cancel.
    s, terms = _quadrature_terms(a, log_z, excess > 0)
    by_quadrature = ((excess + s) * terms).sum(-1, keepdims=True)
    # Reusing the test `log_z < 0` would make an earlier kernel store it, and storing bytes slows that loop's compile.
    return where(log_z >= 0, by_quadrature, by_series)[..., 0]


def _slope_sampler(noise: Noise, a: Tensor, log_z: Tensor) -> list[Tensor]:
    """`_log_quantile_slope` as a sampler that takes no noise, so that eager mode can run it as one kernel."""
    return [_log_quantile_slope(a, log_z)]


def _quantile_rule(g: Tensor, out: Tensor, a: Tensor, log_z: Tensor) -> Tensor:
    (slope,) = sample(_slope_sampler, out.shape, out.device, a, out, tries=_TRIES)
    return chain(g, slope)


# This op attaches the implicit gradient to a draw. Its inputs are `a` and `log_z`, and its result is just `log_z`,
# which is what "{1}" says in C. But its derivative rules treat that result as a function of `a`: the logarithm of a
# fixed quantile.
GAMMA_QUANTILE = elementwise(
    "gamma_quantile",
    "{1}",
    _quantile_rule,
    lambda g, out, a, log_z: None,
    forward=lambda xp, a, log_z: xp.broadcast_to(log_z, np.broadcast_shapes(a.shape, log_z.shape)).copy(),
)


def _factored_sampler(noise: Noise, a: Tensor) -> list[Tensor]:
    """Draw from the standard gamma distribution, and return `[base, log_factor]` for a draw `base * exp(log_factor)`.

    The method is Marsaglia and Tsang's (2000), in their notation. It proposes `d * v`, where `v` is the cube of a
    shifted and scaled normal draw `x`, and accepts or rejects that with a uniform number. It needs a >= 1. For a
    smaller `a`, `base` is a draw for `a + 1`, and the factor is `U ** (1 / a)` for a uniform `U`. That factor is kept
    as a logarithm because it can underflow.
    """
    d = where(a < 1, a + 1, a) - 1 / 3
    x = noise.normal(_TRIES)
    v = (1 + x / sqrt(9 * d)) ** 3
    is_positive = v > 0
    log_uniform = noise.uniform(_TRIES).log()
    is_accepted = is_positive & (log_uniform < x * x / 2 + d * (1 - v + where(v > 0, v, 1).log()))
    base = d * first_accepted(v, is_accepted, 1)
    # An exponential draw is `-log(U)`. `portable_maths` builds it from `sqrt`, to get the same bits on any device.
    log_u = -portable_maths.exponential(noise.uniform(), sqrt)
    return [base, where(a < 1, log_u / maximum(a, 1e-100), 0)]


def _factored_draws(a: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the results of `_factored_sampler`, with the whole gradient for `a` going through `base`."""
    base, log_factor = sample(_factored_sampler, shape, a.device, a.detach(), tries=_TRIES)
    if a.requires_grad:
        log_z = base.log() + log_factor
        # This multiplies by exp(0), which is exactly 1. So the value is unchanged, but it gains the implicit gradient.
        base = base * (apply(GAMMA_QUANTILE, a, log_z) - log_z).exp()
    return base, log_factor


def standard_gamma(a: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Draw from the gamma distribution with the concentration `a` and a scale of 1."""
    base, log_factor = _factored_draws(a, shape)
    return base * portable_maths.exp(log_factor)


def dirichlet_draws(a: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Return gamma draws divided by their sum along the last axis, which makes them Dirichlet draws.

    The results are float64, clipped so that no value rounds to 0 or 1 when it is converted to `dtype`.
    """
    base, log_factor = _factored_draws(a, shape)
    # A common factor cancels in the division. Taking out the largest keeps a row from underflowing to all zeros.
    draws = base * portable_maths.exp(log_factor - log_factor.max(-1, keepdims=True))
    # Unlike `sum`, a running sum adds in the same order when it is compiled, and so gives the same bits.
    total = draws.cumsum(-1)[..., -1:]
    limits = np.finfo(dtype)
    return (draws / total).clip(float(limits.tiny), 1 - float(limits.epsneg))
