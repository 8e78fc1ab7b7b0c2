"""Distributions that are made of others."""

from __future__ import annotations

import math
import operator
from typing import Any

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.distributions.base import Distribution, over_last
from minigrad.distributions.discrete import Categorical
from minigrad.ops.axes import ShapeLike
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike
from minigrad.ops.reductions import logsumexp
from minigrad.ops.taking import take_along_axis
from minigrad.ops.views import expand_dims


def _check_kind(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not a {type(value).__name__}.")


class Independent(Distribution):
    """`base_distribution` with its last batch axes read as part of the event, so that `log_prob` sums over them.

    >>> D = mg.distributions
    >>> D.Independent(D.Normal(mg.zeros((8, 2)), 1), 1).log_prob(mg.ones(2)).shape
    (8,)
    """

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        _check_kind(f"{self._name}'s base_distribution", base_distribution, Distribution)
        count, shape = operator.index(reinterpreted_batch_ndims), base_distribution.batch_shape
        if not 0 <= count <= len(shape):
            raise ShapeError(
                f"{self._name} cannot take {count} axes from the batch_shape {shape}.",
                f"reinterpreted_batch_ndims can be 0 to {len(shape)}.",
            )
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample, self._event_ndim = base_distribution.has_rsample, base_distribution._event_ndim + count
        self.has_enumerate_support = base_distribution.has_enumerate_support and not count
        self._support = base_distribution._support

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: TensorLike) -> Tensor:
        base = self.base_dist if self._validates else self.base_dist._unchecked()
        return over_last(Tensor.sum, base.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return over_last(Tensor.sum, self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.base_dist._shape

    def _arguments(self) -> dict[str, Any]:
        return {"base_distribution": self.base_dist, "reinterpreted_batch_ndims": self.reinterpreted_batch_ndims}

    def _values(self) -> Tensor:
        return self.base_dist._values() if self.has_enumerate_support else super()._values()

    def _is_possible(self, x: Tensor) -> Tensor:
        return over_last(Tensor.all, self.base_dist._is_possible(x), self.reinterpreted_batch_ndims)


class MixtureSameFamily(Distribution):
    """A draw from one of the components in the last batch axis, which a `Categorical` picks."""

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        _check_kind(f"{self._name}'s mixture_distribution", mixture_distribution, Categorical)
        _check_kind(f"{self._name}'s component_distribution", component_distribution, Distribution)
        count, theirs = mixture_distribution._given.shape[-1], component_distribution.batch_shape
        if theirs[-1:] != (count,):
            raise ShapeError(
                f"{self._name} has {count} weights, but the components' batch_shape {theirs} does not end in {count}.",
                "If each component is over vectors, wrap them in Independent(..., 1).",
            )
        shape = broadcast_shapes(f"{self._name}, for its two batches,", mixture_distribution.batch_shape, theirs[:-1])
        self.mixture_distribution = mixture_distribution.expand(shape)
        self.component_distribution = component_distribution.expand((*shape, count))
        self._event_ndim, self._support = component_distribution._event_ndim, component_distribution._support

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._averaged(parts.variance + (parts.mean - self._for_each(self.mean)).square())

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.mixture_distribution.batch_shape + self.component_distribution.event_shape

    def _for_each(self, x: Tensor) -> Tensor:
        """`x` with an axis for the components."""
        return expand_dims(x, -1 - self._event_ndim)

    def _averaged(self, values: Tensor) -> Tensor:
        weights = self.mixture_distribution._shares()
        # With `chain`, a component of weight 0 adds nothing, even if its value is infinite.
        return chain(weights.reshape(weights.shape + (1,) * self._event_ndim), values).sum(-1 - self._event_ndim)

    def _is_possible(self, x: Tensor) -> Tensor:
        return self.component_distribution._is_possible(self._for_each(x)).any(-1)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        sample_shape, axis = shape[: len(shape) - len(self._shape)], -1 - self._event_ndim
        picks = self.mixture_distribution.sample(sample_shape)
        index = picks.reshape(picks.shape + (1,) * -axis)
        return take_along_axis(self.component_distribution.sample(sample_shape), index, axis).squeeze(axis)

    def _log_prob(self, x: Tensor) -> Tensor:
        each = self.component_distribution._unchecked().log_prob(self._for_each(x))  # some may rule it out
        if self.mixture_distribution._kind == "logits":
            return logsumexp(each + self.mixture_distribution._log_probs(), -1)
        # A weight of 0 has a slope, which its logarithm would lose. So those components are added as factors.
        weights = self.mixture_distribution._shares()
        is_zero = weights == 0
        others = logsumexp(where(is_zero, -math.inf, each + where(is_zero, 1, weights).log()), -1, keepdims=True)
        ratios = where(others == -math.inf, 0, each - others).exp()
        return others[..., 0] + chain(where(is_zero, weights, 0), ratios).sum(-1).log1p()

    def _cdf(self, x: Tensor) -> Tensor:
        return self._averaged(self.component_distribution.cdf(self._for_each(x)))
