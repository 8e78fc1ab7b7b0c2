"""Distributions over the real numbers from 0 up: the log-normal, the exponential and the gamma.

The classes supply the formulas that `Distribution`, in `base.py`, calls.
"""

from __future__ import annotations

import math

from minigrad import random
from minigrad.core import Tensor, float64
from minigrad.distributions.all_reals import Normal, standard_exponential
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import FINITE, POSITIVE
from minigrad.nn.functional.fusing import fused
from minigrad.ops.creation import zeros_like
from minigrad.ops.failures import tolerant_chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.special import lgamma
from minigrad.random.gammas import standard_gamma_cdf
from minigrad.random.stirling import LARGE, gamma_entropy, log_gamma_term_by_series


class _NonNegative(Distribution):
    """A continuous family whose values run from 0 to infinity."""

    has_rsample = True
    _support = "at least 0"

    def _bounds(self) -> tuple[float, float]:
        return 0, math.inf


class LogNormal(_NonNegative):
    r"""The distribution of $e^y$, where $y$ is drawn from a normal distribution.

    $$
    p(x) = \frac{1}{x \sigma \sqrt{2 \pi}} \exp\left(-\frac{(\log x - \mu)^2}{2 \sigma^2}\right), \quad x > 0
    $$

    Args:
        loc: The mean $\mu$ of the logarithm.
        scale: The standard deviation $\sigma$ of the logarithm, above 0.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape that the parameters broadcast to.
        - Event: `()`.

    Examples:
        >>> mg.distributions.LogNormal(0, 1).cdf(1).item()  # the median is exp(0)
        0.5
    """

    _support = "positive"

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.loc, self.scale = self._read_parameters(loc=(loc, FINITE), scale=(scale, POSITIVE))

    @property
    def base_dist(self) -> Normal:
        """The normal distribution of the logarithm of a draw."""
        return Normal(self.loc, self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expm1() * self.mean.square()

    def _is_outside_bounds(self, x: Tensor) -> Tensor:
        return x <= 0

    def _is_in_support(self, x: Tensor) -> Tensor:
        return x > 0

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return self.base_dist._draw(shape).exp()

    def _log_prob(self, x: Tensor) -> Tensor:
        log_x = x.log()
        # Changing the variable from log(x) to x multiplies the density by the slope of the logarithm, which is 1 / x.
        return self.base_dist._log_prob(log_x) - log_x

    def _cdf(self, x: Tensor) -> Tensor:
        return where(x <= 0, 0, self.base_dist._cdf(x.log()))

    def _icdf(self, probability: Tensor) -> Tensor:
        return self.base_dist._icdf(probability).exp()

    def _entropy(self) -> Tensor:
        return self.base_dist._entropy() + self.loc


class Exponential(_NonNegative):
    r"""The exponential distribution: the waiting time for an event that happens at a constant rate.

    $$
    p(x) = \lambda e^{-\lambda x}, \quad x \ge 0
    $$

    Draws are made by inverting the cumulative distribution function: $x = -\log(1 - U) / \lambda$ for a uniform $U$.

    Args:
        rate: The rate $\lambda$, above 0. The mean is $1 / \lambda$.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape of `rate`.
        - Event: `()`.

    Examples:
        >>> mg.distributions.Exponential(1).log_prob(3).item()
        -3.0
    """

    def __init__(self, rate: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        (self.rate,) = self._read_parameters(rate=(rate, POSITIVE))

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.mean.square()

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return as_tensor(standard_exponential(shape, self.rate.device), self.rate.dtype) / self.rate

    def _log_prob(self, x: Tensor) -> Tensor:
        return self.rate.log() - self.rate * x

    def _cdf(self, x: Tensor) -> Tensor:
        return where(x < 0, 0, -(-self.rate * x).expm1())

    def _icdf(self, probability: Tensor) -> Tensor:
        return -(-probability).log1p() / self.rate

    def _entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Gamma(_NonNegative):
    r"""The gamma distribution. For a whole number $a$, it describes a sum of $a$ exponential waiting times.

    $$
    p(x) = \frac{\lambda^a}{\Gamma(a)} \, x^{a - 1} e^{-\lambda x}, \quad x \ge 0
    $$

    Draws come from `mg.random.gamma`, which uses Marsaglia and Tsang's rejection method. The gradient of `rsample` is
    implicit: when $a$ changes, a draw moves so as to stay at the same quantile.

    Args:
        concentration: The shape parameter $a$, above 0.
        rate: The rate $\lambda$, above 0, which is 1 over the scale.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape that the parameters broadcast to.
        - Event: `()`.

    Examples:
        >>> d = mg.distributions.Gamma(6, 2)
        >>> d.mean.item(), d.variance.item()
        (3.0, 1.5)

    References:
        Figurnov, Mohamed and Mnih (2018), "Implicit Reparameterization Gradients".
    """

    _needs_doubles = True

    def __init__(self, concentration: TensorLike, rate: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.concentration, self.rate = self._read_parameters(
            concentration=(concentration, POSITIVE), rate=(rate, POSITIVE)
        )

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return (self.concentration - 1).clip(0) / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.gamma(self.concentration, shape, scale=1 / as_tensor(self.rate, float64), dtype=self.rate.dtype)

    def _log_prob(self, x: Tensor) -> Tensor:
        return fused(_gamma_log_density, x, self.concentration, self.rate)

    def _cdf(self, x: Tensor) -> Tensor:
        z = self.rate * x
        # At the two ends the cdf is exactly 0 or 1, which is the value of `z > 0`.
        is_end = (z <= 0) | (z == math.inf)
        return where(is_end, z > 0, standard_gamma_cdf(self.concentration, where(is_end, 1, z).log()))

    def _entropy(self) -> Tensor:
        return gamma_entropy(self.concentration) - self.rate.log()


def _gamma_log_density(x: Tensor, a: Tensor, rate: Tensor) -> Tensor:
    z = rate * x
    direct = a * rate.log() + tolerant_chain(a - 1, x.log()) - z - lgamma(a)
    # For a large `a` the terms of `direct` nearly cancel. It equals (a log(z) - z - lgamma(a)) - log(x), and the series
    # computes that bracket without the cancellation.
    is_large = (a > LARGE) & (z > 0)
    return where(z == math.inf, -math.inf, where(is_large, log_gamma_term_by_series(a, z) - x.log(), direct))
