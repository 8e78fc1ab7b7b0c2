"""Distributions over all the real numbers: the normal, the Laplace and Student's t.

Each is a *location-scale* family: a draw is `loc + scale * z`, where `z` comes from the family's *standard*
distribution. The classes supply the formulas that `Distribution`, in `base.py`, calls. "cdf" is the cumulative
distribution function, and its inverse gives the *quantiles*. `LOG_ROOT_TAU` is `log(sqrt(2 pi))`.
"""

from __future__ import annotations

import math

from minigrad import random
from minigrad.core import Device, Tensor, float64
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import FINITE, POSITIVE
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.special import erfc, erfinv
from minigrad.random import portable_maths
from minigrad.random.stirling import LOG_ROOT_TAU, digamma_half_step, log_half_step
from minigrad.random.stream import unit_uniform

# Below this probability p, `2 * p - 1` has lost too many digits for `erfinv` to give an accurate normal quantile.
_FAR_TAIL = 1e-4


def standard_exponential(shape: tuple[int, ...], device: Device) -> Tensor:
    """Draw doubles from the exponential distribution with a rate of 1, as `-log(1 - u)` for a uniform `u`."""
    # `portable_maths` builds the logarithm from square roots, which give the same bits on every device.
    return portable_maths.exponential(unit_uniform(shape, device), sqrt)


def _log_lower_tail(z: Tensor) -> Tensor:
    """Return the logarithm of the standard normal's cdf at a negative `z`.

    Below -30 the cdf is close to underflowing, so the logarithm is taken of its asymptotic series instead:
    `cdf(z) = density(z) / -z * (1 - 1 / z**2 + 3 / z**4 - 15 / z**6 + 105 / z**8 - ...)`.
    """
    inverse_square = 1 / z.square()
    series = inverse_square * (-1 + inverse_square * (3 + inverse_square * (-15 + inverse_square * 105)))
    far = -z.square() / 2 - (-z).log() - LOG_ROOT_TAU + series.log1p()
    return where(z < -30, far, (erfc(z.clip(-30) * -math.sqrt(0.5)) / 2).log())


def _lower_quantile(probability: Tensor) -> Tensor:
    """Return the standard normal's quantile for a small `probability`, by Newton's method on the log of the cdf."""
    log_probability = probability.log()
    magnitude = (-2 * log_probability).sqrt()
    # The first estimate solves `density(z) / -z = probability` approximately, since that is the cdf's leading term.
    z = (magnitude.log() + LOG_ROOT_TAU) / magnitude - magnitude
    for _ in range(3):
        log_tail = _log_lower_tail(z)
        # The slope of log(cdf) is density / cdf. The exponential here is its reciprocal.
        z = z - (log_tail - log_probability) * (log_tail + z.square() / 2 + LOG_ROOT_TAU).exp()
    return z


class _LocationScale(Distribution):
    """A family whose draws are `loc + scale * z`, for a standard draw `z` that is symmetric about 0."""

    has_rsample = True
    loc: Tensor
    scale: Tensor

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _standardised(self, x: Tensor) -> Tensor:
        return (x - self.loc) / self.scale

    def _scaled_and_shifted(self, standard: Tensor) -> Tensor:
        return self.loc + self.scale * as_tensor(standard, self.loc.dtype)


class Normal(_LocationScale):
    r"""The normal, or Gaussian, distribution.

    $$
    p(x) = \frac{1}{\sigma \sqrt{2 \pi}} \exp\left(-\frac{(x - \mu)^2}{2 \sigma^2}\right)
    $$

    Draws come from `mg.random.normal`, which uses the Box-Muller transform.

    Args:
        loc: The mean $\mu$.
        scale: The standard deviation $\sigma$, above 0.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape that the parameters broadcast to.
        - Event: `()`.

    Examples:
        >>> round(mg.distributions.Normal(0, 1).cdf(1.96).item(), 3)
        0.975
    """

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.loc, self.scale = self._read_parameters(loc=(loc, FINITE), scale=(scale, POSITIVE))

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return self._scaled_and_shifted(random.normal(shape, dtype=self.loc.dtype, device=self.loc.device))

    def _log_prob(self, x: Tensor) -> Tensor:
        return -0.5 * self._standardised(x).square() - self.scale.log() - LOG_ROOT_TAU

    def _cdf(self, x: Tensor) -> Tensor:
        # This equals (1 + erf(z / sqrt(2))) / 2, but keeps its digits in the lower tail, where erf is nearly -1.
        return erfc(self._standardised(x) * -math.sqrt(0.5)) / 2

    def _icdf(self, probability: Tensor) -> Tensor:
        is_far = (probability > 0) & (probability < _FAR_TAIL)
        far = _lower_quantile(where(is_far, probability, _FAR_TAIL))
        return self._scaled_and_shifted(where(is_far, far, math.sqrt(2) * erfinv(2 * probability - 1)))

    def _entropy(self) -> Tensor:
        return self.scale.log() + (LOG_ROOT_TAU + 0.5)


class Laplace(_LocationScale):
    r"""The Laplace distribution, whose density falls exponentially on both sides of its peak.

    $$
    p(x) = \frac{1}{2 b} \exp\left(-\frac{|x - \mu|}{b}\right)
    $$

    A draw is $\mu$ plus $b$ times an exponential draw with a random sign.

    Args:
        loc: The mean $\mu$.
        scale: The mean distance $b$ from $\mu$, above 0.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape that the parameters broadcast to.
        - Event: `()`.

    Examples:
        >>> d = mg.distributions.Laplace(1, 3)
        >>> d.cdf(1).item(), d.variance.item()
        (0.5, 18.0)
    """

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.loc, self.scale = self._read_parameters(loc=(loc, FINITE), scale=(scale, POSITIVE))

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale.square()

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        magnitude = standard_exponential(shape, self.loc.device)
        return self._scaled_and_shifted(where(unit_uniform(shape, magnitude.device) < 0.5, -magnitude, magnitude))

    def _log_prob(self, x: Tensor) -> Tensor:
        return -abs(self._standardised(x)) - (2 * self.scale).log()

    def _cdf(self, x: Tensor) -> Tensor:
        z = self._standardised(x)
        return where(z < 0, z.exp() / 2, 1 - (-z).exp() / 2)

    def _icdf(self, probability: Tensor) -> Tensor:
        return self._scaled_and_shifted(where(probability < 0.5, (2 * probability).log(), -(2 - 2 * probability).log()))

    def _entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


class StudentT(_LocationScale):
    r"""Student's t distribution, a bell curve with heavier tails than the normal.

    $$
    p(x) = \frac{\Gamma((\nu + 1) / 2)}{\Gamma(\nu / 2) \, \sigma \sqrt{\nu \pi}}
    \left(1 + \frac{(x - \mu)^2}{\nu \sigma^2}\right)^{-(\nu + 1) / 2}
    $$

    For $\nu \le 1$ there is no mean, and `mean` and `variance` are NaN. For $1 < \nu \le 2$ the variance is infinite. A
    standard draw is a normal draw divided by the square root of a gamma draw with the shape $\nu / 2$ and the
    mean 1.

    Args:
        df: The degrees of freedom $\nu$, above 0. The fewer there are, the heavier the tails.
        loc: The centre $\mu$.
        scale: The scale $\sigma$, above 0.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape that the parameters broadcast to.
        - Event: `()`.

    Examples:
        >>> mg.distributions.StudentT([2, 4]).variance.tolist()
        [inf, 2.0]
    """

    _needs_doubles = True  # the formulas run in float64, since they subtract large logarithms of gamma functions

    def __init__(
        self, df: TensorLike, loc: TensorLike = 0.0, scale: TensorLike = 1.0, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self.df, self.loc, self.scale = self._read_parameters(
            df=(df, POSITIVE), loc=(loc, FINITE), scale=(scale, POSITIVE)
        )

    @property
    def mean(self) -> Tensor:
        return where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / (self.df - 2)
        return where(self.df > 1, where(self.df > 2, finite, math.inf), math.nan)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        half_df = as_tensor(self.df, float64) / 2
        precision = random.gamma(half_df, shape, dtype=float64) / half_df
        return self._scaled_and_shifted(random.normal(shape, dtype=float64, device=half_df.device) / precision.sqrt())

    def _log_normaliser(self) -> Tensor:
        """Return minus the logarithm of the density at its peak.

        With h = df / 2, this is `log(scale) + log(2 pi h) / 2 + lgamma(h) - lgamma(h + 1/2)`. `log_half_step` gathers
        the terms in h, which nearly cancel for a large `df`.
        """
        return self.scale.log() + LOG_ROOT_TAU - log_half_step(self.df / 2)

    def _log_prob(self, x: Tensor) -> Tensor:
        z = self._standardised(x) / self.df.sqrt()
        # `log_term` is log(1 + z**2). For a huge z the square could overflow, and the 1 is negligible, so it is 2
        # log|z|. The inner `where`s give each branch a harmless argument where it is not chosen.
        is_far = abs(z) > 1e100
        log_term = where(is_far, 2 * abs(where(is_far, z, 1)).log(), where(is_far, 0, z).square().log1p())
        return -(self.df + 1) / 2 * log_term - self._log_normaliser()

    def _entropy(self) -> Tensor:
        half_df = self.df / 2
        # `digamma_half_step(h)` is `digamma(h + 1/2) - digamma(h)`.
        return (half_df + 0.5) * digamma_half_step(half_df) + self._log_normaliser()
