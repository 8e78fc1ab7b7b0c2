"""Distributions over all real numbers: a standard shape, scaled and shifted."""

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
from minigrad.random.stream import unit

_FAR_TAIL = 1e-4  # a share below which `2 * share - 1` has lost too many digits


def standard_exponential(shape: tuple[int, ...], device: Device) -> Tensor:
    return portable_maths.exponential(unit(shape, device), sqrt)


def _log_lower_tail(z: Tensor) -> Tensor:
    """The logarithm of the standard normal's cdf. Below -30, where that is about to underflow, it is a series."""
    inverse = 1 / z.square()
    series = inverse * (-1 + inverse * (3 + inverse * (-15 + inverse * 105)))
    far = -z.square() / 2 - (-z).log() - LOG_ROOT_TAU + series.log1p()
    return where(z < -30, far, (erfc(z.clip(-30) * -math.sqrt(0.5)) / 2).log())


def _lower_quantile(share: Tensor) -> Tensor:
    """The standard normal's quantile for a small `share`: an estimate, and three of Newton's steps."""
    log_share = share.log()
    size = (-2 * log_share).sqrt()
    z = (size.log() + LOG_ROOT_TAU) / size - size
    for _ in range(3):
        log_tail = _log_lower_tail(z)
        z = z - (log_tail - log_share) * (log_tail + z.square() / 2 + LOG_ROOT_TAU).exp()
    return z


class _Shifted(Distribution):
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

    def _placed(self, standard: Tensor) -> Tensor:
        return self.loc + self.scale * as_tensor(standard, self.loc.dtype)


class Normal(_Shifted):
    """The bell curve with the mean `loc` and the standard deviation `scale`.

    >>> round(mg.distributions.Normal(0, 1).cdf(1.96).item(), 3)
    0.975
    """

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.loc, self.scale = self._read(loc=(loc, FINITE), scale=(scale, POSITIVE))

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return self._placed(random.normal(shape, dtype=self.loc.dtype, device=self.loc.device))

    def _log_prob(self, x: Tensor) -> Tensor:
        return -0.5 * self._standardised(x).square() - self.scale.log() - LOG_ROOT_TAU

    def _cdf(self, x: Tensor) -> Tensor:
        return erfc(self._standardised(x) * -math.sqrt(0.5)) / 2

    def _icdf(self, share: Tensor) -> Tensor:
        is_far = (share > 0) & (share < _FAR_TAIL)
        far = _lower_quantile(where(is_far, share, _FAR_TAIL))
        return self._placed(where(is_far, far, math.sqrt(2) * erfinv(2 * share - 1)))

    def _entropy(self) -> Tensor:
        return self.scale.log() + (LOG_ROOT_TAU + 0.5)


class Laplace(_Shifted):
    """The density `exp(-abs(x - loc) / scale) / (2 * scale)`."""

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.loc, self.scale = self._read(loc=(loc, FINITE), scale=(scale, POSITIVE))

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale.square()

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        size = standard_exponential(shape, self.loc.device)
        return self._placed(where(unit(shape, size.device) < 0.5, -size, size))

    def _log_prob(self, x: Tensor) -> Tensor:
        return -abs(self._standardised(x)) - (2 * self.scale).log()

    def _cdf(self, x: Tensor) -> Tensor:
        z = self._standardised(x)
        return where(z < 0, z.exp() / 2, 1 - (-z).exp() / 2)

    def _icdf(self, share: Tensor) -> Tensor:
        return self._placed(where(share < 0.5, (2 * share).log(), -(2 - 2 * share).log()))

    def _entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


class StudentT(_Shifted):
    """Student's t, whose tails are the heavier the lower `df` is. Up to a `df` of 1 it has no mean, which is NaN."""

    _needs_doubles = True

    def __init__(
        self, df: TensorLike, loc: TensorLike = 0.0, scale: TensorLike = 1.0, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self.df, self.loc, self.scale = self._read(df=(df, POSITIVE), loc=(loc, FINITE), scale=(scale, POSITIVE))

    @property
    def mean(self) -> Tensor:
        return where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / (self.df - 2)
        return where(self.df > 1, where(self.df > 2, finite, math.inf), math.nan)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        half = as_tensor(self.df, float64) / 2
        precision = random.gamma(half, shape, dtype=float64) / half
        return self._placed(random.normal(shape, dtype=float64, device=half.device) / precision.sqrt())

    def _log_width(self) -> Tensor:
        """Minus the logarithm of the density at its peak."""
        return self.scale.log() + LOG_ROOT_TAU - log_half_step(self.df / 2)

    def _log_prob(self, x: Tensor) -> Tensor:
        z = self._standardised(x) / self.df.sqrt()
        is_far = abs(z) > 1e100  # its square could overflow
        log_fall = where(is_far, 2 * abs(where(is_far, z, 1)).log(), where(is_far, 0, z).square().log1p())
        return -(self.df + 1) / 2 * log_fall - self._log_width()

    def _entropy(self) -> Tensor:
        half = self.df / 2
        return (half + 0.5) * digamma_half_step(half) + self._log_width()
