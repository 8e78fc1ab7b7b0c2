"""Distributions over an interval, and over shares that add up to 1."""

from __future__ import annotations

import math

import numpy as np

from minigrad import random
from minigrad.core import Tensor, float64
from minigrad.core.errors import ShapeError
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import FINITE, POSITIVE, require
from minigrad.ops.creation import full_like
from minigrad.ops.elementwise import chain
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.special import digamma, lgamma
from minigrad.random.gammas import gamma_shares
from minigrad.random.stirling import LARGE, gamma_entropy, log_gamma_term


class Uniform(Distribution):
    """The same density all over `[low, high)`."""

    has_rsample = True
    _support = "between low and high"

    def __init__(self, low: TensorLike, high: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.low, self.high = self._read(low=(low, FINITE), high=(high, FINITE))
        if self._validates:
            require(self.low < self.high, f"{self._name}'s low must be below its high")

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return full_like(self.low, math.nan)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def _ends(self) -> tuple[Tensor, Tensor]:
        return self.low, self.high

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.uniform(shape, low=self.low, high=self.high, dtype=self.low.dtype)

    def _log_prob(self, x: Tensor) -> Tensor:
        flat = where(x == x, chain(0, x), x)  # so that x has a gradient, of 0, and a NaN stays one
        return where(x == self.high, -math.inf, flat - self._entropy())

    def _cdf(self, x: Tensor) -> Tensor:
        return ((x - self.low) / (self.high - self.low)).clip(0, 1)

    def _icdf(self, share: Tensor) -> Tensor:
        return self.low + share * (self.high - self.low)

    def _entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Dirichlet(Distribution):
    """Shares along the last axis, with a density that is proportional to `prod(x ** (concentration - 1))`."""

    has_rsample = _needs_doubles = True
    _event_ndim = 1
    _support = "shares that are not negative and add up to 1"

    def __init__(self, concentration: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        (self.concentration,) = self._read(concentration=(concentration, POSITIVE))
        if (shape := self.concentration.shape)[-1:] in ((), (0,)):
            raise ShapeError(f"{self._name} needs a concentration for each share in its last axis, but got {shape}.")

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdims=True)

    @property
    def mode(self) -> Tensor:
        """With no concentration above 1, the corner of the largest; but NaN if all are 1."""
        a = self.concentration
        excess, is_corner = (a - 1).clip(0), (a <= 1).all(-1, keepdims=True) & (a < 1).any(-1, keepdims=True)
        corner = a.argmax(-1, keepdims=True) == np.arange(a.shape[-1])
        return where(is_corner, corner, excess / excess.sum(-1, keepdims=True))

    @property
    def variance(self) -> Tensor:
        a = as_tensor(self.concentration, float64)
        total = a.sum(-1, keepdims=True)
        return as_tensor(a / total * ((total - a) / total) / (total + 1), self._dtype)

    def _ends(self) -> tuple[float, float]:
        return 0, 1

    def _is_possible(self, x: Tensor) -> Tensor:
        return (x >= 0).all(-1) & (abs(x.sum(-1) - 1) < 1e-5)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return as_tensor(gamma_shares(as_tensor(self.concentration, float64), shape, self._dtype), self._dtype)

    def _mean_logs(self) -> Tensor:
        return digamma(self.concentration) - digamma(self.concentration.sum(-1, keepdims=True))

    def _from_logs(self, logs: Tensor) -> Tensor:
        """The logarithm of the density. It is linear in those of the shares, so it takes their means too."""
        a = self.concentration
        return (chain(a - 1, logs) - lgamma(a)).sum(-1) + lgamma(a.sum(-1))

    def _log_density(self, x: Tensor, logs: Tensor) -> Tensor:
        """`_from_logs(logs)` for the shares `x`, in a form that keeps its digits where the concentration is large."""
        a = self.concentration
        total = a.sum(-1, keepdims=True)
        terms = log_gamma_term(a, total * x) - logs
        rearranged = terms.sum(-1) + (total * (x.sum(-1, keepdims=True) - 1) - log_gamma_term(total, total))[..., 0]
        return where((total[..., 0] > LARGE) & (x > 0).all(-1), rearranged, self._from_logs(logs))

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._log_density(x, x.log())

    def _entropy(self) -> Tensor:
        a = self.concentration
        total = a.sum(-1)
        return gamma_entropy(a).sum(-1) - gamma_entropy(total) - (a.shape[-1] - 1) * digamma(total)


class Beta(Distribution):
    """The density on [0, 1] that is proportional to `x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)`."""

    has_rsample = _needs_doubles = True
    _support = "between 0 and 1"

    def __init__(
        self, concentration1: TensorLike, concentration0: TensorLike, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self.concentration1, self.concentration0 = self._read(
            concentration1=(concentration1, POSITIVE), concentration0=(concentration0, POSITIVE)
        )

    @property
    def mean(self) -> Tensor:
        return self._pair().mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._pair().mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._pair().variance[..., 0]

    def _pair(self) -> Dirichlet:
        """The distribution of `(x, 1 - x)`."""
        return Dirichlet(stack([self.concentration1, self.concentration0], -1), validate_args=False)

    def _ends(self) -> tuple[float, float]:
        return 0, 1

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.beta(self.concentration1, self.concentration0, shape, dtype=self._dtype)

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._pair()._log_density(stack([x, 1 - x], -1), stack([x.log(), (-x).log1p()], -1))

    def _entropy(self) -> Tensor:
        return self._pair()._entropy()
