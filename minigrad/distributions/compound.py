"""Distributions that are built from other distributions: `Independent` and `MixtureSameFamily`.

Both rearrange the axes of the distribution that they wrap. Its *batch* axes index separate distributions, and its
*event* axes belong to one draw (see `base.py`). `Independent` turns batch axes into event axes, and a mixture sums over
the last batch axis.
"""

from __future__ import annotations

import math
import operator

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.distributions.base import Distribution, reduce_last_axes
from minigrad.distributions.discrete import Categorical
from minigrad.ops.axes import ShapeLike
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.failures import tolerant_chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike
from minigrad.ops.reductions import logsumexp
from minigrad.ops.taking import take_along_axis
from minigrad.ops.views import expand_dims


def _check_type(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not a {type(value).__name__}.")


class Independent(Distribution):
    r"""A batch of distributions, regarded as one distribution over vectors or arrays with independent elements.

    $$
    \log p(x) = \sum_i \log p_i(x_i)
    $$

    The draws are those of `base_distribution`. But its last batch axes count as part of the event, so `log_prob` and
    `entropy` sum over them. The usual use is a normal distribution with a diagonal covariance.

    Args:
        base_distribution: The distributions $p_i$.
        reinterpreted_batch_ndims: How many of the last batch axes become event axes.
        validate_args: With False, `log_prob` does not check its values, even if `base_distribution` would.

    Shapes:
        - Batch: the base's `batch_shape` without its last `reinterpreted_batch_ndims` axes.
        - Event: those axes, followed by the base's `event_shape`.

    Examples:
        >>> D = mg.distributions
        >>> D.Independent(D.Normal(mg.zeros((8, 2)), 1), 1).log_prob(mg.ones(2)).shape
        (8,)
    """

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        _check_type(f"{self._name}'s base_distribution", base_distribution, Distribution)
        count = operator.index(reinterpreted_batch_ndims)
        shape = base_distribution.batch_shape
        if not 0 <= count <= len(shape):
            raise ShapeError(
                f"{self._name} cannot take {count} axes from the batch_shape {shape}.",
                f"reinterpreted_batch_ndims can be 0 to {len(shape)}.",
            )
        self.base_dist = base_distribution
        self.reinterpreted_batch_ndims = count
        self.has_rsample = base_distribution.has_rsample
        self._event_ndim = base_distribution._event_ndim + count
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
        return reduce_last_axes(Tensor.sum, base.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return reduce_last_axes(Tensor.sum, self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.base_dist._shape

    def _arguments(self) -> dict[str, object]:
        return {"base_distribution": self.base_dist, "reinterpreted_batch_ndims": self.reinterpreted_batch_ndims}

    def _support_values(self) -> Tensor:
        return self.base_dist._support_values() if self.has_enumerate_support else super()._support_values()

    def _is_in_support(self, x: Tensor) -> Tensor:
        return reduce_last_axes(Tensor.all, self.base_dist._is_in_support(x), self.reinterpreted_batch_ndims)


class MixtureSameFamily(Distribution):
    r"""A mixture of distributions of one family. A draw picks a component at random, and then draws from it.

    $$
    p(x) = \sum_{i = 1}^{k} w_i \, p_i(x)
    $$

    The pick is discrete, so there is no `rsample`.

    Args:
        mixture_distribution: A `Categorical` over the $k$ components, whose probabilities are the weights $w_i$.
        component_distribution: The components $p_i$, along its last batch axis.
        validate_args: Whether to check the parameters, and the values that methods are given. None means True.

    Shapes:
        - Components: the `batch_shape` `(..., k)`.
        - Batch: `(...)`, broadcast with the `batch_shape` of `mixture_distribution`.
        - Event: the `event_shape` of the components.

    Examples:
        >>> D = mg.distributions
        >>> D.MixtureSameFamily(D.Categorical([0.75, 0.25]), D.Normal([0, 8], 1)).mean.item()
        2.0
    """

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        _check_type(f"{self._name}'s mixture_distribution", mixture_distribution, Categorical)
        _check_type(f"{self._name}'s component_distribution", component_distribution, Distribution)
        count = mixture_distribution._given.shape[-1]  # `_given` holds the probabilities or the logits
        component_shape = component_distribution.batch_shape
        if component_shape[-1:] != (count,):
            raise ShapeError(
                f"{self._name} has {count} weights, but the components' batch_shape {component_shape} "
                f"does not end in {count}.",
                "If each component is over vectors, wrap them in Independent(..., 1).",
            )
        shape = broadcast_shapes(
            f"{self._name}, for its two batches,", mixture_distribution.batch_shape, component_shape[:-1]
        )
        self.mixture_distribution = mixture_distribution.expand(shape)
        self.component_distribution = component_distribution.expand((*shape, count))
        self._event_ndim = component_distribution._event_ndim
        self._support = component_distribution._support

    @property
    def mean(self) -> Tensor:
        return self._weighted_mean(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        # By the law of total variance, this is the mean of the variances plus the variance of the means.
        components = self.component_distribution
        return self._weighted_mean(
            components.variance + (components.mean - self._with_component_axis(self.mean)).square()
        )

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.mixture_distribution.batch_shape + self.component_distribution.event_shape

    def _with_component_axis(self, x: Tensor) -> Tensor:
        """Return `x` with an axis of size 1 before its event axes, so that it broadcasts against the components."""
        return expand_dims(x, -1 - self._event_ndim)

    def _weighted_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over the components' axis, weighted by the mixture's weights."""
        weights = self.mixture_distribution._normalised_probs()
        # With `chain`, a component of weight 0 adds nothing, even if its value is infinite.
        weights = weights.reshape(weights.shape + (1,) * self._event_ndim)
        return tolerant_chain(weights, values).sum(-1 - self._event_ndim)

    def _is_in_support(self, x: Tensor) -> Tensor:
        return self.component_distribution._is_in_support(self._with_component_axis(x)).any(-1)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        # Every component is drawn from, and the picks then select among those draws along the components' axis.
        sample_shape = shape[: len(shape) - len(self._shape)]
        axis = -1 - self._event_ndim
        picks = self.mixture_distribution.sample(sample_shape)
        index = picks.reshape(picks.shape + (1,) * -axis)
        return take_along_axis(self.component_distribution.sample(sample_shape), index, axis).squeeze(axis)

    def _log_prob(self, x: Tensor) -> Tensor:
        # The components do not validate x, because a valid x may lie outside the support of some of them.
        log_densities = self.component_distribution._unchecked().log_prob(self._with_component_axis(x))
        if self.mixture_distribution._kind == "logits":
            return logsumexp(log_densities + self.mixture_distribution._log_probs(), -1)
        # A weight that is 0 still has a gradient, which taking log(0) would lose. So the sum of w * p is split into S,
        # from the weights that are not 0, and the rest: log(S + rest) = log(S) + log1p(rest / S). The second term is 0,
        # but carries that gradient.
        weights = self.mixture_distribution._normalised_probs()
        is_zero = weights == 0
        log_terms = where(is_zero, -math.inf, log_densities + where(is_zero, 1, weights).log())
        log_nonzero_part = logsumexp(log_terms, -1, keepdims=True)
        ratios = where(log_nonzero_part == -math.inf, 0, log_densities - log_nonzero_part).exp()
        return log_nonzero_part[..., 0] + chain(where(is_zero, weights, 0), ratios).sum(-1).log1p()

    def _cdf(self, x: Tensor) -> Tensor:
        return self._weighted_mean(self.component_distribution.cdf(self._with_component_axis(x)))
