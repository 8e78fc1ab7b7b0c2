"""The Kullback-Leibler divergence KL(p || q), for the pairs of distributions where it has a closed form.

`kl_divergence`, at the end of the file, looks up the families of `p` and `q` in the table `_FORMULAS`. Each formula is
named after the families that it takes, and receives two distributions of one dtype on one device. Many mixed pairs
share `_by_moments`, which uses KL(p || q) = -entropy(p) - (the mean of log q(x) over draws x from p).

`chain(a, b)` is `a * b`, except that a zero `a` gives zero even if `b` is infinite. So it takes 0 * log(0) to be 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core import Tensor, float64, trees
from minigrad.core.errors import ShapeError
from minigrad.distributions.all_reals import Laplace, Normal
from minigrad.distributions.base import Distribution, reduce_last_axes
from minigrad.distributions.bounded import Beta, Dirichlet, Uniform
from minigrad.distributions.compound import Independent
from minigrad.distributions.discrete import Bernoulli, Categorical, Poisson, mean_over_classes
from minigrad.distributions.multivariate import MultivariateNormal, log_determinant, matrix_times_vector
from minigrad.distributions.parameters import broadcast_if_needed
from minigrad.distributions.positive_reals import Exponential, Gamma, LogNormal
from minigrad.ops.creation import zeros_like
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.failures import tolerant_chain
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.operands import common_dtype, in_common_dtype
from minigrad.ops.special import digamma, erf, lgamma
from minigrad.random.stirling import LOG_ROOT_TAU, deviance, digamma_minus_log, gamma_entropy, log_gamma_term


def _normals(p: Normal | LogNormal, q: Normal | LogNormal) -> Tensor:
    """Return KL for two normals, or two log-normals: applying `exp` to both draws does not change a divergence."""
    ratio = p.scale / q.scale
    return (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) / 2 - ratio.log()


def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    """Return `(|R|**2 + |W (p.loc - q.loc)|**2 - k) / 2 - log(det(R))`, for vectors of k elements.

    W is the inverse of q's Cholesky factor, R is W times p's Cholesky factor, and `|.|**2` is the sum of squares.
    """
    whitener = q._whitener()
    ratio = whitener @ p._factor()
    squares = ratio.square().sum((-2, -1)) + matrix_times_vector(whitener, p.loc - q.loc).square().sum(-1)
    return (squares - ratio.shape[-1]) / 2 - log_determinant(ratio)


def _laplaces(p: Laplace, q: Laplace) -> Tensor:
    ratio = p.scale / q.scale
    shift = p.loc - q.loc
    # `abs` has a slope of 0 at 0, which would make the second derivative wrong where the two locations are equal.
    gap = where(shift < 0, -shift, shift) / p.scale
    return ratio * (gap + (-gap).exp()) - ratio.log() - 1


def _normal_to_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / (math.sqrt(2) * p.scale)
    # This is the mean of |x - q.loc| over draws x from p, which is the mean of a folded normal distribution.
    mean_distance = math.sqrt(2) * p.scale * ((-z * z).exp() / math.sqrt(math.pi) + z * erf(z))
    return mean_distance / q.scale + (2 * q.scale).log() - p._entropy()


def _classes(p: Bernoulli | Categorical, q: Bernoulli | Categorical) -> Tensor:
    """Return the sum over the classes of `p * (log(p) - log(q))`."""
    log_p, log_q = p._log_probs(), q._log_probs()
    if log_p.shape[-1] != log_q.shape[-1]:
        raise ShapeError(f"kl_divergence got distributions over {log_p.shape[-1]} and {log_q.shape[-1]} classes.")
    # The `where` prevents inf - inf for a class that both rule out.
    return mean_over_classes(log_p, log_p - where(log_p == -math.inf, 0, log_q))


def _gamma_divergence(a: Tensor, b: Tensor, mean: Tensor) -> Tensor:
    """Return KL(p || q) for two gammas: p with the concentration `a` and this `mean`, and q with `b` and a rate of 1.

    The divergence is minus the sum of these two terms:

        entropy(p)     = gamma_entropy(a) + log(mean) - log(a)
        mean of log(q) = (b - 1) * (digamma(a) - log(a) + log(mean)) - mean - lgamma(b)

    They are regrouped into the functions of `random/stirling.py`, which stay accurate for large concentrations.
    """
    return a.log() - gamma_entropy(a) - log_gamma_term(b, mean) - (b - 1) * digamma_minus_log(a)


def _gammas(p: Gamma, q: Gamma) -> Tensor:
    """Return KL for two gammas. Scaling both draws by `q.rate` leaves it unchanged, and gives `q` a rate of 1."""
    return _gamma_divergence(p.concentration, q.concentration, q.rate * p.mean)


def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    """Return KL for two Dirichlets, from the divergences of gamma distributions.

    A vector of gamma draws with one rate is a Dirichlet draw times the vector's sum, and those two are independent.
    So the Dirichlets' divergence is that of the vectors minus that of the sums. Any rates would do, and p's rate is
    chosen to give both sums the same mean.
    """
    a, b = p.concentration, q.concentration
    a_total, b_total = a.sum(-1, keepdims=True), b.sum(-1, keepdims=True)
    of_vectors = _gamma_divergence(a, b, b_total * (a / a_total)).sum(-1)
    of_sums = _gamma_divergence(a_total, b_total, b_total)[..., 0]
    return of_vectors - of_sums


def _poissons(p: Poisson, q: Poisson) -> Tensor:
    """Return `p.rate * log(p.rate / q.rate) + q.rate - p.rate`, whose first term is 0 where `p.rate` is 0."""
    # `deviance` computes that formula, and stays accurate where the two rates are close.
    return where(p.rate == 0, q.rate - p.rate, deviance(where(p.rate == 0, 1, p.rate), q.rate))


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    """Return the mean of log(x) for x uniform from `low` to `high`. The integral of log(x) is `x log(x) - x`."""
    low_term = where(low == 0, 0, low * low.log())
    return (high * high.log() - low_term) / (high - low) - 1


def _mean_log(p: Any) -> Tensor:
    """Return the mean of log(x) over draws x from `p`.

    If a draw can be negative the result is meaningless, but `_by_moments` then discards it.
    """
    if isinstance(p, Gamma):
        return digamma(p.concentration) - p.rate.log()
    if isinstance(p, Exponential):
        return -np.euler_gamma - p.rate.log()
    if isinstance(p, Beta):
        return p._as_dirichlet()._mean_logs()[..., 0]
    if isinstance(p, Uniform):
        return _mean_log_between(p.low, p.high)
    return p.loc  # for a LogNormal, `loc` is the mean of the logarithm


def _mean_log_density(p: Distribution, q: Distribution) -> Tensor:
    """Return the mean of `q.log_prob(x)` over draws x from `p`, assuming that they lie in the support of `q`.

    For these families of `q`, the log-density is linear in x, x**2, log(x) and log(1 - x), so their means suffice.
    """
    if isinstance(q, Normal):
        return -(p.variance + (p.mean - q.loc).square()) / (2 * q.variance) - q.scale.log() - LOG_ROOT_TAU
    if isinstance(q, Exponential):
        return q._log_prob(p.mean)
    if isinstance(q, Gamma):
        a = q.concentration
        return a * q.rate.log() + tolerant_chain(a - 1, _mean_log(p)) - q.rate * p.mean - lgamma(a)
    if isinstance(q, Beta):
        # This is the mean of log(1 - x). Only a uniform `p` needs it: a beta `p` has its own formula, and the other
        # families reach outside [0, 1], which makes the divergence infinite.
        mean_log_complement = _mean_log_between(1 - p.high, 1 - p.low) if isinstance(p, Uniform) else zeros_like(p.mean)
        return q._as_dirichlet()._log_density_from_logs(stack([_mean_log(p), mean_log_complement], -1))
    return -q._entropy()  # `q` is uniform, so its log-density is a constant


def _by_moments(p: Distribution, q: Distribution) -> Tensor:
    """Return KL as `-entropy(p) - mean(log q)`, or infinity where `p` can draw a value that `q` cannot."""
    finite = -p._entropy() - _mean_log_density(p, q)
    p_low, p_high = p._bounds()
    q_low, q_high = q._bounds()
    # The bounds may all be Python numbers, so adding zeros makes the comparisons tensors.
    zeros = zeros_like(finite)
    return where((zeros + p_low < q_low) | (zeros + p_high > q_high), math.inf, finite)


def _bernoulli_to_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - tolerant_chain(p.probs, q.rate.log()) - p._entropy()


def _poisson_to_bernoulli(p: Poisson, q: Bernoulli) -> Tensor:
    """Return infinity, since `p` can draw counts above 1, unless its rate is 0 and it always draws 0."""
    return where(p.rate > 0, math.inf, -q._log_probs_of_0_and_1()[0])


def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("kl_divergence needs two Independents with the same reinterpreted_batch_ndims.")
    return reduce_last_axes(Tensor.sum, kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


# The families of `q` that `_mean_log_density` can handle.
_MOMENTS_SUFFICE = (Normal, Exponential, Gamma, Beta, Uniform)
# Each row has the class or classes of `p`, those of `q`, and the formula. The first row that matches is used.
_FORMULAS: list[tuple[type | tuple[type, ...], type | tuple[type, ...], Callable[[Any, Any], Tensor]]] = [
    (Normal, Normal, _normals),
    (LogNormal, LogNormal, _normals),
    (MultivariateNormal, MultivariateNormal, _multivariate_normals),
    (Laplace, Laplace, _laplaces),
    (Normal, Laplace, _normal_to_laplace),
    (Bernoulli, Bernoulli, _classes),
    (Categorical, Categorical, _classes),
    (Gamma, Gamma, _gammas),
    (Dirichlet, Dirichlet, _dirichlets),
    (Beta, Beta, lambda p, q: _dirichlets(p._as_dirichlet(), q._as_dirichlet())),
    (Poisson, Poisson, _poissons),
    (Bernoulli, Poisson, _bernoulli_to_poisson),
    (Poisson, Bernoulli, _poisson_to_bernoulli),
    (Independent, Independent, _independents),
    ((*_MOMENTS_SUFFICE, Laplace, LogNormal), _MOMENTS_SUFFICE, _by_moments),
]


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    r"""Return the Kullback-Leibler divergence $\text{KL}(p \| q)$ between two distributions, from its closed form.

    $$
    \text{KL}(p \| q) = E_{x \sim p} \left[\log p(x) - \log q(x)\right]
    $$

    It is infinite where $p$ can draw a value that $q$ cannot. These pairs have a formula, and any other pair raises a
    NotImplementedError:

    - Two distributions of the same family, except `StudentT` and `MixtureSameFamily`.
    - A `p` that is `Normal`, `Exponential`, `Gamma`, `Beta`, `Uniform`, `Laplace` or `LogNormal`, with a `q` from the
      first five of those families.
    - A `Normal` `p` with a `Laplace` `q`.
    - A `Bernoulli` and a `Poisson`, in either order.

    Args:
        p: The distribution that the mean is taken over.
        q: The distribution that it is compared with, which must have the same `event_shape`.

    Shapes:
        - Output: the shape that the two `batch_shape`s broadcast to.

    Examples:
        >>> D = mg.distributions
        >>> D.kl_divergence(D.Normal([0.0, 2.0], 1), D.Normal(0, 1))
        tensor([0., 2.])

    References:
        Kullback and Leibler (1951), "On Information and Sufficiency".
    """
    names = f"{type(p).__name__} and {type(q).__name__}"
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        raise TypeError(f"kl_divergence takes two distributions, not {names}. For tensors, see F.kl_div.")
    matches = (f for p_class, q_class, f in _FORMULAS if isinstance(p, p_class) and isinstance(q, q_class))
    formula = next(matches, None)
    if formula is None:
        remedy = "Estimate it: draw x from p, and take the mean of p.log_prob(x) - q.log_prob(x)."
        if isinstance(p, Independent) != isinstance(q, Independent):
            remedy = f"Wrap both in Independent, or neither. Or else: {remedy[0].lower()}{remedy[1:]}"
        raise NotImplementedError(f"kl_divergence has no formula for {names}. {remedy}")
    if p.event_shape != q.event_shape:
        raise ShapeError(f"kl_divergence needs one event_shape, but got {p.event_shape} and {q.event_shape}.")
    shape = broadcast_shapes("kl_divergence, for its two batches,", p.batch_shape, q.batch_shape)
    dtype = common_dtype(trees.leaves((p, q)))
    # If `p` has only scalar parameters on the CPU, as `Normal(0, 1)` has, it moves to the device of `q`.
    device = q._device if p._follows_other_devices() else p._device
    working_dtype = float64 if p._needs_doubles or q._needs_doubles else dtype
    divergence = formula(p._converted(working_dtype, device), q._converted(working_dtype, device))
    return broadcast_if_needed(in_common_dtype(divergence, trees.leaves((p, q))), shape)
