"""Distributions over whole numbers: the Bernoulli, the categorical and the Poisson.

Their draws are not differentiable, so they have no `rsample`. The classes supply the formulas that `Distribution`, in
`base.py`, calls. `chain(a, b)` is `a * b`, except that it is 0 where `a` is 0, which makes `0 * log(0)` come out as 0.
"""

from __future__ import annotations

import math

from minigrad import random
from minigrad.core import Tensor, float64, int64, using
from minigrad.core.errors import ShapeError
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import NOT_NEGATIVE, NUMBER, PROBABILITY, Range, require, the_only_given
from minigrad.nn.functional.activations import log_softmax, logsigmoid
from minigrad.nn.functional.fusing import fused
from minigrad.ops.creation import arange, full
from minigrad.ops.elementwise import chain
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike
from minigrad.ops.special import lgamma
from minigrad.ops.taking import take_along_axis
from minigrad.random.stirling import LARGE, log_gamma_term_by_series

_USE_LOGITS = "For a net's raw output, write logits=."
# The allowed ranges of Bernoulli's `probs`, of Categorical's `probs`, and of Categorical's `logits`.
_PROBS = PROBABILITY._replace(remedy=_USE_LOGITS)
_UNNORMALISED_PROBS = NOT_NEGATIVE._replace(remedy=_USE_LOGITS)
_LOGITS = Range("finite or -inf", -math.inf, math.inf, open_ends=(math.inf,))


def mean_over_classes(log_probs: Tensor, values: Tensor) -> Tensor:
    """Return the mean of `values` over the classes in the last axis, weighted by the classes' probabilities.

    A class of probability 0 adds nothing, either to the result or to its gradient.
    """
    # An infinite value makes the mean infinite even if its class's probability is so small that `exp` underflows to 0.
    terms = where(abs(values) == math.inf, values, log_probs.exp() * values)
    return where(log_probs == -math.inf, 0, terms).sum(-1)


class _IntegerValued(Distribution):
    """A family whose values are whole numbers."""

    def _is_in_support(self, x: Tensor) -> Tensor:
        return super()._is_in_support(x) & (x - x.floor() == 0)


class _OverClasses(_IntegerValued):
    """A family over a finite set of classes, which is given either `probs` or `logits`.

    It stores whichever it was given, and works out the other when asked.

    Attributes:
        _kind: The name of the argument that was given: "probs" or "logits".
        _given: The value of that argument. `Categorical` stores it normalised.
    """

    has_enumerate_support = True
    _kind: str
    _given: Tensor

    def _arguments(self) -> dict[str, Tensor]:
        return {self._kind: self._given}

    def _log_probs(self) -> Tensor:
        """Return the log-probabilities of all the classes, in the last axis."""
        raise NotImplementedError

    def _entropy(self) -> Tensor:
        log_probs = self._log_probs()
        return mean_over_classes(log_probs, -log_probs)


class Bernoulli(_OverClasses):
    r"""The distribution of a coin flip, which is 1 with the probability $p$, and otherwise 0.

    $$
    P(x) = p^x (1 - p)^{1 - x}, \quad x \in \{0, 1\}
    $$

    Draws are floats. They come from `mg.random.bernoulli`, which compares a uniform number with $p$.

    Args:
        probs: The probability $p$, from 0 to 1. Give either this or `logits`.
        logits: The log-odds, so that $p$ is their sigmoid.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape of `probs` or `logits`.
        - Event: `()`.

    Examples:
        >>> d = mg.distributions.Bernoulli(logits=0)
        >>> d.mean.item(), d.variance.item()
        (0.5, 0.25)
    """

    _support = "0 or 1"

    def __init__(
        self, probs: TensorLike | None = None, logits: TensorLike | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self._kind, given = the_only_given(self._name, probs=probs, logits=logits)
        (self._given,) = self._read_parameters(**{self._kind: (given, _PROBS if logits is None else NUMBER)})

    @property
    def probs(self) -> Tensor:
        """The probability $p$ of a 1."""
        return self._given if self._kind == "probs" else self._given.sigmoid()

    @property
    def logits(self) -> Tensor:
        r"""The log-odds $\log(p / (1 - p))$."""
        return self._given if self._kind == "logits" else self._given.log() - (-self._given).log1p()

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        """The more probable of 0 and 1, or NaN if they are equally probable."""
        logits = self.logits
        return where(logits == 0, math.nan, (logits > 0).astype(logits.dtype))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self._given if self._kind == "probs" else (-self._given).sigmoid())

    def _bounds(self) -> tuple[float, float]:
        return 0, 1

    def _support_values(self) -> Tensor:
        return arange(2, dtype=self._dtype, device=self._device)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.bernoulli(self._converted(float64, self._device).probs, shape, dtype=self._dtype)

    def _log_probs_of_0_and_1(self) -> list[Tensor]:
        given = self._given
        if self._kind == "probs":
            return [(-given).log1p(), given.log()]
        return [logsigmoid(-given), logsigmoid(given)]

    def _log_probs(self) -> Tensor:
        return stack(self._log_probs_of_0_and_1(), -1)

    def _log_prob(self, x: Tensor) -> Tensor:
        log_prob_0, log_prob_1 = self._log_probs_of_0_and_1()
        return chain(1 - x, log_prob_0) + chain(x, log_prob_1)


class Categorical(_OverClasses):
    r"""The distribution of a choice among $k$ classes, which are numbered from 0 to $k - 1$.

    $$
    P(i) = \frac{w_i}{\sum_j w_j}
    $$

    Draws are int64. They come from `mg.random.categorical`, which uses the Gumbel-max trick.

    Args:
        probs: The weights $w$, in the last axis. They must not be negative, and need not sum to 1. Give either this or
            `logits`.
        logits: The logarithms of the weights. `-inf` rules a class out.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Probs or logits: `(..., k)`.
        - Batch: `(...)`.
        - Event: `()`.

    Examples:
        >>> mg.distributions.Categorical(probs=[0, 5, 0]).sample((3,))
        tensor([1, 1, 1])
    """

    def __init__(
        self, probs: TensorLike | None = None, logits: TensorLike | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self._kind, given = the_only_given(self._name, probs=probs, logits=logits)
        (x,) = self._read_parameters(**{self._kind: (given, _UNNORMALISED_PROBS if logits is None else _LOGITS)})
        if not x.shape or x.shape[-1] == 0:
            raise ShapeError(f"{self._name} needs {self._kind} with the classes in the last axis, but got {x.shape}.")
        if self._validates:
            is_possible = x > (0 if logits is None else -math.inf)
            x = require(x, is_possible.any(-1), f"Each row of {self._name}'s {self._kind} must have a possible class")
        self._given = x / x.sum(-1, keepdims=True) if logits is None else log_softmax(x)

    @property
    def probs(self) -> Tensor:
        """The probabilities of the classes, normalised to sum to 1 along the last axis."""
        return self._given if self._kind == "probs" else self._log_probs().exp()

    @property
    def logits(self) -> Tensor:
        """The logarithms of `probs`."""
        return self._given if self._kind == "logits" else self._log_probs()

    @property
    def mean(self) -> Tensor:
        """NaN, as is the variance, because the numbers of the classes are only labels."""
        return full(self._shape, math.nan, dtype=self._dtype, device=self._device)

    @property
    def mode(self) -> Tensor:
        return self._given.argmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.mean

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._given.shape[:-1]

    @property
    def _support(self) -> str:  # type: ignore[override]
        return f"a whole number from 0 to {self._bounds()[1]}"

    def _bounds(self) -> tuple[int, int]:
        return 0, self._given.shape[-1] - 1

    def _support_values(self) -> Tensor:
        return arange(self._given.shape[-1], device=self._device)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.categorical(logits=self.logits, shape=shape)

    def _if_in_support(self, x: Tensor, log_prob: Tensor) -> Tensor:
        with using(nan_on_failure=False):  # a class is an index, and an index out of range always raises
            return super()._if_in_support(x, log_prob)

    def _normalised_probs(self) -> Tensor:
        """Return the probabilities, normalised again because `mg.tree.map` may have changed the stored values."""
        given = self._given
        return given / given.sum(-1, keepdims=True) if self._kind == "probs" else log_softmax(given).exp()

    def _log_probs(self) -> Tensor:
        return self._normalised_probs().log() if self._kind == "probs" else log_softmax(self._given)

    def _log_prob(self, x: Tensor) -> Tensor:
        is_class = self._is_in_support(x)
        table = self._log_probs()
        index = where(is_class, x, 0).astype(int64)[..., None]
        # `take_along_axis` needs equal numbers of axes, so the shorter shape gets leading axes of size 1.
        ndim = max(table.ndim, index.ndim)
        table = table.reshape((1,) * (ndim - table.ndim) + table.shape)
        index = index.reshape((1,) * (ndim - index.ndim) + index.shape)
        return where(is_class, take_along_axis(table, index)[..., 0], -math.inf)


class Poisson(_IntegerValued):
    r"""The Poisson distribution: the number of events in an interval, if they happen independently at a constant rate.

    $$
    P(k) = \frac{\lambda^k e^{-\lambda}}{k!}, \quad k = 0, 1, 2, \ldots
    $$

    Draws are floats. They come from `mg.random.poisson`, which uses inversion for a small rate and rejection for a
    large rate.

    Args:
        rate: The mean count $\lambda$, which must not be negative.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Batch: the shape of `rate`.
        - Event: `()`.

    Examples:
        >>> round(mg.distributions.Poisson(2).log_prob(0).item(), 4)
        -2.0
    """

    _support = "a whole number from 0 up"
    _needs_doubles = True  # `_log_prob` subtracts large, nearly equal terms, so it runs in float64

    def __init__(self, rate: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        (self.rate,) = self._read_parameters(rate=(rate, NOT_NEGATIVE))

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def _bounds(self) -> tuple[float, float]:
        return 0, math.inf

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.poisson(self.rate, shape, dtype=self._dtype)

    def _log_prob(self, x: Tensor) -> Tensor:
        return fused(_poisson_log_prob, x, self.rate)


def _poisson_log_prob(x: Tensor, rate: Tensor) -> Tensor:
    direct = chain(x, rate.log()) - rate - lgamma(x + 1)
    # For a large count the terms of `direct` nearly cancel. As lgamma(x + 1) = lgamma(x) + log(x), it equals
    # (x log(rate) - rate - lgamma(x)) - log(x), and the series computes that bracket without the cancellation.
    is_large = (x > LARGE) & (rate > 0)
    count = where(is_large, x, 1)
    return where(is_large, log_gamma_term_by_series(count, where(is_large, rate, 1)) - count.log(), direct)
