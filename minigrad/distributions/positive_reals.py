"""Distributions over the numbers from 0 up."""

from __future__ import annotations

import math

from minigrad import random
from minigrad.core import Tensor, float64
from minigrad.distributions.all_reals import Normal, standard_exponential
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import FINITE, POSITIVE
from minigrad.ops.creation import zeros_like
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.special import lgamma
from minigrad.random.gammas import share_below
from minigrad.random.stirling import LARGE, gamma_entropy, log_gamma_term


class _FromZero(Distribution):
    has_rsample = True
    _support = "at least 0"

    def _ends(self) -> tuple[float, float]:
        return 0, math.inf


class LogNormal(_FromZero):
    """`exp(x)`, where `x` is `Normal(loc, scale)`."""

    _support = "positive"

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.loc, self.scale = self._read(loc=(loc, FINITE), scale=(scale, POSITIVE))

    @property
    def base_dist(self) -> Normal:
        """The distribution of the logarithm."""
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

    def _is_beyond(self, x: Tensor) -> Tensor:
        return x <= 0

    def _is_possible(self, x: Tensor) -> Tensor:
        return x > 0

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return self.base_dist._draw(shape).exp()

    def _log_prob(self, x: Tensor) -> Tensor:
        log_x = x.log()
        return self.base_dist._log_prob(log_x) - log_x

    def _cdf(self, x: Tensor) -> Tensor:
        return where(x <= 0, 0, self.base_dist._cdf(x.log()))

    def _icdf(self, share: Tensor) -> Tensor:
        return self.base_dist._icdf(share).exp()

    def _entropy(self) -> Tensor:
        return self.base_dist._entropy() + self.loc


class Exponential(_FromZero):
    """Waiting times with the mean `1 / rate`."""

    def __init__(self, rate: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        (self.rate,) = self._read(rate=(rate, POSITIVE))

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

    def _icdf(self, share: Tensor) -> Tensor:
        return -(-share).log1p() / self.rate

    def _entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Gamma(_FromZero):
    """The density that is proportional to `x ** (concentration - 1) * exp(-rate * x)`."""

    _needs_doubles = True

    def __init__(self, concentration: TensorLike, rate: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.concentration, self.rate = self._read(concentration=(concentration, POSITIVE), rate=(rate, POSITIVE))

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
        a, z = self.concentration, self.rate * x
        direct = a * self.rate.log() + chain(a - 1, x.log()) - z - lgamma(a)
        is_large = (a > LARGE) & (z > 0)
        return where(z == math.inf, -math.inf, where(is_large, log_gamma_term(a, z) - x.log(), direct))

    def _cdf(self, x: Tensor) -> Tensor:
        z = self.rate * x
        is_end = (z <= 0) | (z == math.inf)
        return where(is_end, z > 0, share_below(self.concentration, where(is_end, 1, z).log()))

    def _entropy(self) -> Tensor:
        return gamma_entropy(self.concentration) - self.rate.log()
