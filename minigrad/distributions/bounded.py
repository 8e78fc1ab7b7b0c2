"""Distributions with bounded values: the uniform and the beta on an interval, and the Dirichlet on *shares*.

Shares are a vector of non-negative numbers that add up to 1. A beta draw `x` is the two shares `(x, 1 - x)`, so `Beta`
takes most of its formulas from `Dirichlet`. The classes supply the formulas that `Distribution`, in `base.py`, calls.
`chain(a, b)` is `a * b`, except that it is 0 where `a` is 0, even if `b` is infinite.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad import random
from minigrad.core import Tensor, float64
from minigrad.core.errors import ShapeError
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import FINITE, POSITIVE, require
from minigrad.nn.functional.fusing import fused
from minigrad.ops.creation import full_like
from minigrad.ops.elementwise import chain
from minigrad.ops.failures import tolerant_chain
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, in_common_dtype
from minigrad.ops.special import digamma, lgamma
from minigrad.random.gammas import dirichlet_draws
from minigrad.random.stirling import LARGE, gamma_entropy, log_gamma_term


class Uniform(Distribution):
    r"""The uniform distribution on an interval. It has no single most probable value, so its `mode` is NaN.

    $$
    p(x) = \frac{1}{b - a}, \quad a \le x < b
    $$

    Args:
        low: The lower end $a$.
        high: The upper end $b$, above `low`. It is never drawn, and its density is 0.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape that the parameters broadcast to.
        - Event: `()`.

    Examples:
        >>> mg.distributions.Uniform(0, 4).cdf([1, 2, 5]).tolist()
        [0.25, 0.5, 1.0]
    """

    has_rsample = True
    _support = "between low and high"

    def __init__(self, low: TensorLike, high: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        self.low, self.high = self._read_parameters(low=(low, FINITE), high=(high, FINITE))
        if self._validates:
            requirement = f"{self._name}'s low must be below its high"
            self.low, self.high = require((self.low, self.high), self.low < self.high, requirement)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return full_like(self.low, math.nan)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return self.low, self.high

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.uniform(shape, low=self.low, high=self.high, dtype=self.low.dtype)

    def _log_prob(self, x: Tensor) -> Tensor:
        # The density does not depend on x. Adding this term gives x a gradient, of 0, and lets a NaN in x show.
        zero_or_nan = where(x == x, chain(0, x), x)
        return where(x == self.high, -math.inf, zero_or_nan - self._entropy())

    def _cdf(self, x: Tensor) -> Tensor:
        return ((x - self.low) / (self.high - self.low)).clip(0, 1)

    def _icdf(self, probability: Tensor) -> Tensor:
        return self.low + probability * (self.high - self.low)

    def _entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Dirichlet(Distribution):
    r"""The Dirichlet distribution, over vectors of non-negative shares that add up to 1.

    $$
    p(x) = \frac{\Gamma\left(\sum_i a_i\right)}{\prod_i \Gamma(a_i)} \prod_i x_i^{a_i - 1}
    $$

    A draw is made from a gamma draw for each $a_i$, divided by their sum.

    Args:
        concentration: The concentrations $a_i$, above 0, in the last axis. The mean is proportional to them, and the
            larger they are, the closer the draws lie to the mean.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Concentration: `(..., k)`.
        - Batch: `(...)`.
        - Event: `(k,)`.

    Examples:
        >>> mg.distributions.Dirichlet([1, 1, 2]).mean.tolist()
        [0.25, 0.25, 0.5]
    """

    has_rsample = _needs_doubles = True
    _event_ndim = 1
    _support = "shares that are not negative and add up to 1"

    def __init__(self, concentration: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        (self.concentration,) = self._read_parameters(concentration=(concentration, POSITIVE))
        shape = self.concentration.shape
        if not shape or shape[-1] == 0:
            raise ShapeError(f"{self._name} needs a concentration for each share in its last axis, but got {shape}.")

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdims=True)

    @property
    def mode(self) -> Tensor:
        """The most probable shares, which are proportional to `max(concentration - 1, 0)`.

        If no concentration is above 1, the mode is the one-hot vector at the largest concentration. If all are exactly
        1, the density is flat and the mode is NaN.
        """
        a = self.concentration
        excess = (a - 1).clip(0)
        is_corner = (a <= 1).all(-1, keepdims=True) & (a < 1).any(-1, keepdims=True)
        corner = a.argmax(-1, keepdims=True) == np.arange(a.shape[-1])
        return where(is_corner, corner, excess / excess.sum(-1, keepdims=True))

    @property
    def variance(self) -> Tensor:
        a = as_tensor(self.concentration, float64)
        total = a.sum(-1, keepdims=True)
        return in_common_dtype(a / total * ((total - a) / total) / (total + 1), [self.concentration])

    def _bounds(self) -> tuple[float, float]:
        return 0, 1

    def _is_in_support(self, x: Tensor) -> Tensor:
        return (x >= 0).all(-1) & (abs(x.sum(-1) - 1) < 1e-5)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return as_tensor(dirichlet_draws(as_tensor(self.concentration, float64), shape, self._dtype), self._dtype)

    def _mean_logs(self) -> Tensor:
        """Return the mean of the logarithm of each share."""
        return digamma(self.concentration) - digamma(self.concentration.sum(-1, keepdims=True))

    def _log_density_from_logs(self, logs: Tensor) -> Tensor:
        """Return the log-density, given the logarithms of the shares.

        The formula is linear in `logs`. So given their means under some distribution, it returns the mean log-density.
        """
        a = self.concentration
        return (tolerant_chain(a - 1, logs) - lgamma(a)).sum(-1) + lgamma(a.sum(-1))

    def _log_density(self, x: Tensor, logs: Tensor) -> Tensor:
        """Return the log-density of the shares `x`, with the logarithms `logs`, accurately for large concentrations.

        The terms of the direct formula are then huge and nearly cancel. Let A be the sum of the concentrations `a`, and
        let `T(a, z) = a log(z) - z - lgamma(a)`, which `log_gamma_term` computes without cancellation. Then

            log p(x) = sum(T(a, A x) - log(x)) + A (sum(x) - 1) - T(A, A)

        because the terms `A log(A)` and `A sum(x)` that the T's bring in cancel again.
        """
        a = self.concentration
        total = a.sum(-1, keepdims=True)
        terms = fused(log_gamma_term, a, total * x) - logs
        rearranged = terms.sum(-1) + (total * (x.sum(-1, keepdims=True) - 1) - log_gamma_term(total, total))[..., 0]
        return where((total[..., 0] > LARGE) & (x > 0).all(-1), rearranged, self._log_density_from_logs(logs))

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._log_density(x, x.log())

    def _entropy(self) -> Tensor:
        a = self.concentration
        total = a.sum(-1)
        # Take k independent draws from Gamma(a_i), and change variables to their shares and their sum. The shares have
        # this distribution, the sum is Gamma(total), and the two are independent. The Jacobian is sum**(k - 1), so
        #     entropy of the draws = entropy of the shares + entropy of the sum + (k - 1) * mean of log(sum)
        # where the mean of log(sum) is digamma(total).
        return gamma_entropy(a).sum(-1) - gamma_entropy(total) - (a.shape[-1] - 1) * digamma(total)


class Beta(Distribution):
    r"""The beta distribution, over the numbers from 0 to 1.

    $$
    p(x) = \frac{\Gamma(a + b)}{\Gamma(a) \, \Gamma(b)} \, x^{a - 1} (1 - x)^{b - 1}
    $$

    Draws come from `mg.random.beta`, which divides a gamma draw by its sum with another.

    Args:
        concentration1: The concentration $a$, above 0, which pulls the draws towards 1.
        concentration0: The concentration $b$, above 0, which pulls the draws towards 0.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape that the parameters broadcast to.
        - Event: `()`.

    Examples:
        >>> mg.distributions.Beta(3, 1).mean.item()
        0.75
    """

    has_rsample = _needs_doubles = True
    _support = "between 0 and 1"

    def __init__(
        self, concentration1: TensorLike, concentration0: TensorLike, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self.concentration1, self.concentration0 = self._read_parameters(
            concentration1=(concentration1, POSITIVE), concentration0=(concentration0, POSITIVE)
        )

    @property
    def mean(self) -> Tensor:
        return self._as_dirichlet().mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._as_dirichlet().mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._as_dirichlet().variance[..., 0]

    def _as_dirichlet(self) -> Dirichlet:
        """Return the distribution of the two shares `(x, 1 - x)`."""
        return Dirichlet(stack([self.concentration1, self.concentration0], -1), validate_args=False)

    def _bounds(self) -> tuple[float, float]:
        return 0, 1

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.beta(self.concentration1, self.concentration0, shape, dtype=self._dtype)

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._as_dirichlet()._log_density(stack([x, 1 - x], -1), stack([x.log(), (-x).log1p()], -1))

    def _entropy(self) -> Tensor:
        return self._as_dirichlet()._entropy()
