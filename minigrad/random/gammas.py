"""Gamma draws in doubles, their cdf and implicit gradient. Beta, Dirichlet and Student's t are made of them."""

from __future__ import annotations

import numpy as np

from minigrad.core import DType, Tensor, apply, no_grad
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.elementwise import chain, elementwise
from minigrad.ops.logic import where
from minigrad.ops.piecewise import maximum
from minigrad.ops.special import digamma, lgamma
from minigrad.random import portable_maths
from minigrad.random.stirling import LARGE, log_gamma_term
from minigrad.random.stream import first_accepted, unit

_TRIES = 8  # each is accepted 95 times in 100, or more
_TERMS, _NODES, _DEPTH = 18, 32, 36  # of the series and of the quadrature, whose integrand falls to exp(-_DEPTH)


def _series(a: Tensor, log_z: Tensor) -> tuple[Tensor, Tensor]:
    """Below 1: the terms of the incomplete gamma function's power series, and the `1 / (a + k)` in them."""
    z, inverses = where(log_z < 0, log_z, 0).exp(), 1 / (a + np.arange(_TERMS))
    return (where(np.arange(_TERMS) > 0, z, 1) * inverses).cumprod(-1), inverses


def _quadrature(a: Tensor, log_z: Tensor, is_upper: Tensor) -> tuple[Tensor, Tensor]:
    """From 1 up: Gauss's nodes `s`, and his terms for the integral of `exp(a s - z expm1(s))` from 0 to an infinity."""
    z = where(log_z < 0, 0, log_z).exp()
    with no_grad():
        fall = abs(z - a)
        end = 2 * _DEPTH / (fall + sqrt(fall * fall + 2 * _DEPTH * z))  # if the exponent were a parabola
        above = ((_DEPTH + a * end) / z).log1p()
        below = end - (a * end + z * (-end).expm1() - _DEPTH) / (a - z * (-end).exp())  # a step of Newton's
        end = where(is_upper, where(above < end, above, end), -below)
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    s = end * ((nodes + 1) / 2)
    return s, (a * s - z * s.expm1()).exp() * end * (weights / 2)


def share_below(a: Tensor, log_z: Tensor) -> Tensor:
    """The share of the standard gamma distribution that is below `z`."""
    a, log_z = a[..., None], log_z[..., None]
    is_upper, z = log_z.clip(0) > digamma(a), log_z.exp()
    factor = where(a > LARGE, log_gamma_term(a, z), a * log_z - z - lgamma(a)).exp()
    by_series = factor * _series(a, log_z)[0].sum(-1, keepdims=True)
    by_quadrature = is_upper - factor * _quadrature(a, log_z, is_upper)[1].sum(-1, keepdims=True)
    return where(log_z < 0, by_series, by_quadrature)[..., 0]


def _slope(a: Tensor, log_z: Tensor) -> Tensor:
    """How fast `log z` must move with `a` for the share of the distribution below `z` to stay the same.

    This is the implicit gradient of Figurnov et al. (2018). With `t = z exp(s)` it is the integral of
    `(log t - digamma(a)) exp(a s - t + z)` from `s = 0` to either infinity.
    """
    a, log_z = a[..., None], log_z[..., None]
    mean_log = digamma(a)
    terms, inverses = _series(a, log_z)
    by_series = (terms * (mean_log + inverses.cumsum(-1) - log_z)).sum(-1)  # differentiated term by term
    excess = where(log_z < 0, 0, log_z) - mean_log
    s, terms = _quadrature(a, log_z, excess > 0)  # on the side where the integrand keeps its sign
    return where(log_z[..., 0] < 0, by_series, ((excess + s) * terms).sum(-1))


# Its second input, the logarithm of a draw, as the function of the concentration that a fixed quantile is.
GAMMA_QUANTILE = elementwise(
    "gamma_quantile",
    "{1}",
    lambda g, out, a, log_z: chain(g, _slope(a, out)),
    lambda g, out, a, log_z: None,
    forward=lambda xp, a, log_z: xp.broadcast_to(log_z, np.broadcast_shapes(a.shape, log_z.shape)).copy(),
)


def _factors(a: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Draws as `size * exp(shrink)`, since for a small `a` the product underflows. The gradient goes through `size`.

    The method is Marsaglia and Tsang's (2000). Below 1 it draws for `a + 1`, and shrinks that.
    """
    with no_grad():
        tries, device = (_TRIES, *shape), a.device
        d = where(a < 1, a + 1, a) - 1 / 3
        x = apply(portable_maths.GAUSSIAN, unit(tries, device), unit(tries, device))
        v = (1 + x / sqrt(9 * d)) ** 3
        is_accepted = (v > 0) & (unit(tries, device).log() < x * x / 2 + d * (1 - v + where(v > 0, v, 1).log()))
        size = d * first_accepted(v, is_accepted, 1)
        shrink = where(a < 1, -portable_maths.exponential(unit(shape, device), sqrt) / maximum(a, 1e-100), 0)
    if a.requires_grad:
        log_z = size.log() + shrink
        size = size * (apply(GAMMA_QUANTILE, a, log_z) - log_z).exp()  # times exactly 1
    return size, shrink


def standard_gamma(a: Tensor, shape: tuple[int, ...]) -> Tensor:
    size, shrink = _factors(a, shape)
    return size * portable_maths.exp(shrink)


def gamma_shares(a: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Draws divided by their sum along the last axis. None rounds to 0 or 1 in `dtype`."""
    size, shrink = _factors(a, shape)
    draws, limits = size * portable_maths.exp(shrink - shrink.max(-1, keepdims=True)), np.finfo(dtype)
    # A running sum adds in the same order when compiled.
    return (draws / draws.cumsum(-1)[..., -1:]).clip(float(limits.tiny), 1 - float(limits.epsneg))
