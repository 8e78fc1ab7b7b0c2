"""Distributions over whole numbers."""

from __future__ import annotations

import math

from minigrad import random
from minigrad.core import Tensor, float64, int64
from minigrad.core.errors import ShapeError
from minigrad.distributions.base import Distribution
from minigrad.distributions.parameters import NOT_NEGATIVE, NUMBER, SHARE, Range, require, the_one_given
from minigrad.nn.functional.activations import log_softmax, logsigmoid
from minigrad.ops.creation import arange, full
from minigrad.ops.elementwise import chain
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.special import lgamma
from minigrad.ops.taking import take_along_axis
from minigrad.random.stirling import LARGE, log_gamma_term

_USE_LOGITS = "For a net's raw output, write logits=."
_CHANCE, _WEIGHT = SHARE._replace(cure=_USE_LOGITS), NOT_NEGATIVE._replace(cure=_USE_LOGITS)
_SCORE = Range("finite or -inf", -math.inf, math.inf, (math.inf,))


def expected(log_probs: Tensor, values: Tensor) -> Tensor:
    """The mean of `values` over the classes in the last axis. An impossible class adds nothing, to gradients too."""
    terms = where(abs(values) == math.inf, values, log_probs.exp() * values)  # even if its chance underflows
    return where(log_probs == -math.inf, 0, terms).sum(-1)


class _Whole(Distribution):
    def _is_possible(self, x: Tensor) -> Tensor:
        return super()._is_possible(x) & (x % 1 == 0)


class _Classes(_Whole):
    """It keeps `probs` or `logits`, whichever it was given, and works out the other when asked."""

    has_enumerate_support = True
    _kind: str
    _given: Tensor

    def _arguments(self) -> dict[str, Tensor]:
        return {self._kind: self._given}

    def _log_probs(self) -> Tensor:
        """Those of all the classes, in the last axis."""
        raise NotImplementedError

    def _entropy(self) -> Tensor:
        log_probs = self._log_probs()
        return expected(log_probs, -log_probs)


class Bernoulli(_Classes):
    """1 with the probability `probs`, or `sigmoid(logits)`, and else 0. Draws are floats."""

    _support = "0 or 1"

    def __init__(
        self, probs: TensorLike | None = None, logits: TensorLike | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self._kind, given = the_one_given(self._name, probs=probs, logits=logits)
        (self._given,) = self._read(**{self._kind: (given, _CHANCE if logits is None else NUMBER)})

    @property
    def probs(self) -> Tensor:
        return self._given if self._kind == "probs" else self._given.sigmoid()

    @property
    def logits(self) -> Tensor:
        return self._given if self._kind == "logits" else self._given.log() - (-self._given).log1p()

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        logits = self.logits
        return where(logits == 0, math.nan, (logits > 0).astype(logits.dtype))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self._given if self._kind == "probs" else (-self._given).sigmoid())

    def _ends(self) -> tuple[float, float]:
        return 0, 1

    def _values(self) -> Tensor:
        return arange(2, dtype=self._dtype, device=self._device)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.bernoulli(self._as(float64, self._device).probs, shape, dtype=self._dtype)

    def _log_no_and_yes(self) -> list[Tensor]:
        given = self._given
        return [(-given).log1p(), given.log()] if self._kind == "probs" else [logsigmoid(-given), logsigmoid(given)]

    def _log_probs(self) -> Tensor:
        return stack(self._log_no_and_yes(), -1)

    def _log_prob(self, x: Tensor) -> Tensor:
        no, yes = self._log_no_and_yes()
        return chain(1 - x, no) + chain(x, yes)


class Categorical(_Classes):
    """The number of a class, with `probs` or `logits` in the last axis. Neither has to be normalised.

    >>> mg.distributions.Categorical(probs=[0, 5, 0]).sample((3,))
    tensor([1, 1, 1])
    """

    def __init__(
        self, probs: TensorLike | None = None, logits: TensorLike | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self._kind, given = the_one_given(self._name, probs=probs, logits=logits)
        (x,) = self._read(**{self._kind: (given, _WEIGHT if logits is None else _SCORE)})
        if x.shape[-1:] in ((), (0,)):
            raise ShapeError(f"{self._name} needs {self._kind} with the classes in the last axis, but got {x.shape}.")
        if self._validates:
            is_possible = x > (0 if logits is None else -math.inf)
            require(is_possible.any(-1), f"Each row of {self._name}'s {self._kind} must have a possible class")
        self._given = x / x.sum(-1, keepdims=True) if logits is None else log_softmax(x)

    @property
    def probs(self) -> Tensor:
        return self._given if self._kind == "probs" else self._log_probs().exp()

    @property
    def logits(self) -> Tensor:
        """The logarithms of `probs`."""
        return self._given if self._kind == "logits" else self._log_probs()

    @property
    def mean(self) -> Tensor:
        """NaN, as is the variance: the classes' numbers are only names."""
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
        return f"a whole number from 0 to {self._ends()[1]}"

    def _ends(self) -> tuple[int, int]:
        return 0, self._given.shape[-1] - 1

    def _values(self) -> Tensor:
        return arange(self._given.shape[-1], device=self._device)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return random.categorical(logits=self.logits, shape=shape)

    def _shares(self) -> Tensor:
        """The probabilities, normalised anew, since `tree.map` may have changed what was given."""
        given = self._given
        return given / given.sum(-1, keepdims=True) if self._kind == "probs" else log_softmax(given).exp()

    def _log_probs(self) -> Tensor:
        return self._shares().log() if self._kind == "probs" else log_softmax(self._given)

    def _log_prob(self, x: Tensor) -> Tensor:
        is_class = self._is_possible(x)
        table, index = self._log_probs(), where(is_class, x, 0).astype(int64)[..., None]
        table, index = (t.reshape((1,) * (max(table.ndim, index.ndim) - t.ndim) + t.shape) for t in (table, index))
        return where(is_class, take_along_axis(table, index)[..., 0], -math.inf)


class Poisson(_Whole):
    """Counts with the mean `rate`. Draws are floats."""

    _support = "a whole number from 0 up"
    _needs_doubles = True

    def __init__(self, rate: TensorLike, validate_args: bool | None = None) -> None:
        super().__init__(validate_args)
        (self.rate,) = self._read(rate=(rate, NOT_NEGATIVE))

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def _ends(self) -> tuple[float, float]:
        return 0, math.inf

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return as_tensor(random.poisson(self.rate, shape), self._dtype)

    def _log_prob(self, x: Tensor) -> Tensor:
        direct = chain(x, self.rate.log()) - self.rate - lgamma(x + 1)
        is_large = (x > LARGE) & (self.rate > 0)
        count, rate = where(is_large, x, 1), where(is_large, self.rate, 1)
        return where(is_large, log_gamma_term(count, rate) - count.log(), direct)
