"""The Kullback-Leibler divergence, for the pairs of distributions where it has a closed form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core import Tensor, float64, trees
from minigrad.core.errors import ShapeError
from minigrad.distributions.all_reals import Laplace, Normal
from minigrad.distributions.base import Distribution, over_last
from minigrad.distributions.bounded import Beta, Dirichlet, Uniform
from minigrad.distributions.compound import Independent
from minigrad.distributions.discrete import Bernoulli, Categorical, Poisson, expected
from minigrad.distributions.multivariate import MultivariateNormal, log_determinant, times
from minigrad.distributions.parameters import spread
from minigrad.distributions.positive_reals import Exponential, Gamma, LogNormal
from minigrad.ops.creation import zeros_like
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.operands import as_tensor, common_dtype
from minigrad.ops.special import digamma, erf, lgamma
from minigrad.random.stirling import LOG_ROOT_TAU, deviance, digamma_less_log, gamma_entropy, log_gamma_term


def _normals(p: Normal | LogNormal, q: Normal | LogNormal) -> Tensor:
    ratio = p.scale / q.scale
    return (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) / 2 - ratio.log()


def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    whitener = q._whitener()
    ratio = whitener @ p._factor()
    squares = ratio.square().sum((-2, -1)) + times(whitener, p.loc - q.loc).square().sum(-1)
    return (squares - ratio.shape[-1]) / 2 - log_determinant(ratio)


def _laplaces(p: Laplace, q: Laplace) -> Tensor:
    ratio, shift = p.scale / q.scale, p.loc - q.loc
    gap = where(shift < 0, -shift, shift) / p.scale  # abs would lose the curvature at 0
    return ratio * (gap + (-gap).exp()) - ratio.log() - 1


def _normal_to_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / (math.sqrt(2) * p.scale)
    mean_distance = math.sqrt(2) * p.scale * ((-z * z).exp() / math.sqrt(math.pi) + z * erf(z))
    return mean_distance / q.scale + (2 * q.scale).log() - p._entropy()


def _classes(p: Bernoulli | Categorical, q: Bernoulli | Categorical) -> Tensor:
    ours, theirs = p._log_probs(), q._log_probs()
    if ours.shape[-1] != theirs.shape[-1]:
        raise ShapeError(f"kl_divergence got distributions over {ours.shape[-1]} and {theirs.shape[-1]} classes.")
    return expected(ours, ours - where(ours == -math.inf, 0, theirs))


def _gamma_gap(a: Tensor, b: Tensor, mean: Tensor) -> Tensor:
    """The divergence of a gamma distribution of concentration `a` and this `mean` from the standard one of `b`.

    It is put together from terms that keep their digits where the concentrations are large.
    """
    return a.log() - gamma_entropy(a) - log_gamma_term(b, mean) - (b - 1) * digamma_less_log(a)


def _gammas(p: Gamma, q: Gamma) -> Tensor:
    return _gamma_gap(p.concentration, q.concentration, q.rate * p.mean)


def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    """Gamma draws are their shares times their sum, and the two are independent. So the divergences subtract."""
    a, b = p.concentration, q.concentration
    ours, theirs = a.sum(-1, keepdims=True), b.sum(-1, keepdims=True)
    return _gamma_gap(a, b, theirs * (a / ours)).sum(-1) - _gamma_gap(ours, theirs, theirs)[..., 0]


def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return where(p.rate == 0, q.rate - p.rate, deviance(where(p.rate == 0, 1, p.rate), q.rate))


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    low_part = where(low == 0, 0, low * low.log())
    return (high * high.log() - low_part) / (high - low) - 1


def _mean_log(p: Any) -> Tensor:
    """That of a draw. Where a draw can be negative it is never used."""
    if isinstance(p, Gamma):
        return digamma(p.concentration) - p.rate.log()
    if isinstance(p, Exponential):
        return -np.euler_gamma - p.rate.log()
    if isinstance(p, Beta):
        return p._pair()._mean_logs()[..., 0]
    return _mean_log_between(p.low, p.high) if isinstance(p, Uniform) else p.loc


def _mean_log_density(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `q.log_prob` over draws from `p`. For these families it needs only a few of `p`'s moments."""
    if isinstance(q, Normal):
        return -(p.variance + (p.mean - q.loc).square()) / (2 * q.variance) - q.scale.log() - LOG_ROOT_TAU
    if isinstance(q, Exponential):
        return q._log_prob(p.mean)
    if isinstance(q, Gamma):
        a = q.concentration
        return a * q.rate.log() + chain(a - 1, _mean_log(p)) - q.rate * p.mean - lgamma(a)
    if isinstance(q, Beta):
        rest = _mean_log_between(1 - p.high, 1 - p.low) if isinstance(p, Uniform) else zeros_like(p.mean)
        return q._pair()._from_logs(stack([_mean_log(p), rest], -1))
    return -q._entropy()  # uniform


def _by_moments(p: Distribution, q: Distribution) -> Tensor:
    finite, (low, high), (floor, ceiling) = -p._entropy() - _mean_log_density(p, q), p._ends(), q._ends()
    zeros = zeros_like(finite)  # the ends may all be Python numbers
    return where((zeros + low < floor) | (zeros + high > ceiling), math.inf, finite)


def _bernoulli_to_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - chain(p.probs, q.rate.log()) - p._entropy()


def _poisson_to_bernoulli(p: Poisson, q: Bernoulli) -> Tensor:
    return where(p.rate > 0, math.inf, -q._log_no_and_yes()[0])


def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("kl_divergence needs two Independents with the same reinterpreted_batch_ndims.")
    return over_last(Tensor.sum, kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


_MOMENTS_SUFFICE = (Normal, Exponential, Gamma, Beta, Uniform)
# The kinds of p and of q, and their formula. The first that fits is used.
_FORMULAS: list[tuple[Any, Any, Callable[[Any, Any], Tensor]]] = [
    (Normal, Normal, _normals),
    (LogNormal, LogNormal, _normals),
    (MultivariateNormal, MultivariateNormal, _multivariate_normals),
    (Laplace, Laplace, _laplaces),
    (Normal, Laplace, _normal_to_laplace),
    (Bernoulli, Bernoulli, _classes),
    (Categorical, Categorical, _classes),
    (Gamma, Gamma, _gammas),
    (Dirichlet, Dirichlet, _dirichlets),
    (Beta, Beta, lambda p, q: _dirichlets(p._pair(), q._pair())),
    (Poisson, Poisson, _poissons),
    (Bernoulli, Poisson, _bernoulli_to_poisson),
    (Poisson, Bernoulli, _poisson_to_bernoulli),
    (Independent, Independent, _independents),
    ((*_MOMENTS_SUFFICE, Laplace, LogNormal), _MOMENTS_SUFFICE, _by_moments),
]


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over draws from `p`, exactly. The batches broadcast.

    >>> D = mg.distributions
    >>> D.kl_divergence(D.Normal([0.0, 2.0], 1), D.Normal(0, 1))
    tensor([0., 2.])
    """
    names = f"{type(p).__name__} and {type(q).__name__}"
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        raise TypeError(f"kl_divergence takes two distributions, not {names}. For tensors, see F.kl_div.")
    formula = next((f for ours, theirs, f in _FORMULAS if isinstance(p, ours) and isinstance(q, theirs)), None)
    if formula is None:
        cure = "Estimate it: draw x from p, and take the mean of p.log_prob(x) - q.log_prob(x)."
        if isinstance(p, Independent) != isinstance(q, Independent):
            cure = f"Wrap both in Independent, or neither. Or else: {cure[0].lower()}{cure[1:]}"
        raise NotImplementedError(f"kl_divergence has no formula for {names}. {cure}")
    if p.event_shape != q.event_shape:
        raise ShapeError(f"kl_divergence needs one event_shape, but got {p.event_shape} and {q.event_shape}.")
    shape = broadcast_shapes("kl_divergence, for its two batches,", p.batch_shape, q.batch_shape)
    dtype, device = common_dtype(trees.leaves((p, q))), (q if p._follows() else p)._device
    wide = float64 if p._needs_doubles or q._needs_doubles else dtype
    return spread(as_tensor(formula(p._as(wide, device), q._as(wide, device)), dtype), shape)
