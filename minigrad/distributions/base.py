"""`Distribution`, the base class of every family of distributions, such as `Normal`.

The public methods here convert their argument and check it. They then call a private method that holds the family's
formula: `log_prob` calls `_log_prob`, `sample` calls `_draw`, and so on. The end of the file registers distributions as
*trees*: containers that `mg.tree.map`, `mg.vmap` and `mg.jit` can take apart into tensors and put together again.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeVar

import numpy as np

from minigrad.core import CPU, Device, DType, Tensor, float64, mode, no_grad, trees
from minigrad.core.errors import DeviceError, ShapeError
from minigrad.core.trees import Tree
from minigrad.distributions import parameters
from minigrad.distributions.parameters import PROBABILITY, Range, broadcast_if_needed, require
from minigrad.ops.axes import ShapeLike, as_shape
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype, in_common_dtype
from minigrad.ops.views import broadcasts_to

D = TypeVar("D", bound="Distribution")


class Distribution:
    """A batch of probability distributions of one family. This is the base class of all the families.

    A sample has the shape `sample_shape + batch_shape + event_shape`. The *event* is one draw from one distribution,
    the *batch* holds distributions with different parameters, and `sample_shape` counts independent draws.

    Every parameter is broadcast to have the whole `batch_shape` in front, and all shapes are read from the parameters.
    So a distribution that `mg.vmap` or `mg.scan` has stacked or sliced is still a valid distribution.

    Args:
        validate_args: Whether to check the parameters, and the values that `log_prob` and `icdf` are given. None means
            True.

    Attributes:
        has_rsample: Whether the family has `rsample`, whose draws are differentiable.
        has_enumerate_support: Whether the family has `enumerate_support`, which lists every possible value.

    Examples:
        >>> d = mg.distributions.Dirichlet(mg.ones((4, 3)))
        >>> d.batch_shape, d.event_shape, d.sample((5,)).shape
        ((4,), (3,), (5, 4, 3))
    """

    has_rsample = False
    has_enumerate_support = False
    # The number of axes of one event: 0 for a number, and 1 for a vector.
    _event_ndim = 0
    # The values that can occur, in words that complete the error message "Each value must be ...".
    _support = "a number"
    # Whether the formulas run in float64 whatever the dtype, because they subtract large logarithms of gamma functions.
    _needs_doubles = False
    # The names of the attributes that are children in the tree. `_split` normally recognises a child by its tensors,
    # but `mg.tree.map` may replace those with anything, such as shapes. So `_join` records the names here.
    _children: Sequence[str] = ()

    def __init__(self, validate_args: bool | None = None) -> None:
        if not (validate_args is None or isinstance(validate_args, (bool, np.bool_))):
            raise TypeError(f"{self._name} got {validate_args!r} for validate_args, which is True, False or None.")
        self._validates = validate_args is None or bool(validate_args)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch, which has one element for each distribution."""
        return self._shape[: len(self._shape) - self._event_ndim]

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one draw from one distribution."""
        return self._shape[len(self._shape) - self._event_ndim :]

    @property
    def mean(self) -> Tensor:
        """The mean of each distribution."""
        raise self._not_implemented("mean")

    @property
    def mode(self) -> Tensor:
        """The most probable value of each distribution."""
        raise self._not_implemented("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each distribution, for each element of an event."""
        raise self._not_implemented("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation, which is the square root of `variance`."""
        return self.variance.sqrt()

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Return draws in the shape `sample_shape + batch_shape + event_shape`. They carry no gradient."""
        with no_grad():
            return self.rsample(sample_shape) if self.has_rsample else self._draw(as_shape(sample_shape) + self._shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Return draws as `sample` does, but reparameterised, so that gradients pass through them to the parameters."""
        if not self.has_rsample:
            remedy = "Draw x = d.sample() and weight d.log_prob(x) by the reward, or see F.gumbel_softmax."
            raise NotImplementedError(f"{self._name} has no rsample, since its draws are not differentiable. {remedy}")
        return self._draw(as_shape(sample_shape) + self._shape)

    def log_prob(self, value: TensorLike) -> Tensor:
        """Return the logarithm of the density of each event in `value`, or for a discrete family of its probability.

        `value` broadcasts against `batch_shape + event_shape`, and the result has no event axes. A value outside the
        family's range raises a ValueError, or gives `-inf` if the distribution has `validate_args=False`.
        """

        def formula(self: Distribution, x: Tensor) -> Tensor:
            if not self._validates:
                is_outside = reduce_last_axes(Tensor.any, self._is_outside_bounds(x), self._event_ndim)
                return where(is_outside, -math.inf, self._log_prob(x))
            return self._if_in_support(x, self._log_prob(x))

        return self._evaluate(value, "log_prob", formula, self._needs_doubles)

    def cdf(self, value: TensorLike) -> Tensor:
        """Return the cumulative distribution function: the probability that a draw is at most `value`."""
        return self._evaluate(value, "cdf", type(self)._cdf, self._needs_doubles)

    def icdf(self, value: TensorLike) -> Tensor:
        """Return the inverse of `cdf`: the quantile below which a draw falls with the probability `value`."""

        def formula(self: Distribution, probability: Tensor) -> Tensor:
            if self._validates:
                probability = PROBABILITY.checked(f"The value for {self._name}.icdf", probability)
            return where((probability < 0) | (probability > 1), math.nan, self._icdf(probability))

        return self._evaluate(value, "icdf", formula, in_doubles=True)

    def entropy(self) -> Tensor:
        """Return the entropy of each distribution, in nats. It is the mean of `-log_prob(x)` over draws `x`."""
        working_dtype = float64 if self._needs_doubles else self._dtype
        return in_common_dtype(self._converted(working_dtype, self._device)._entropy(), trees.leaves(self))

    def perplexity(self) -> Tensor:
        """Return `exp(entropy)`. For `n` equally likely classes, this is `n`."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Return every possible value, along a new first axis.

        The batch's axes follow that axis. With `expand` they have their full size, and otherwise the size 1.
        """
        values = self._support_values().reshape(-1, *[1] * len(self.batch_shape))
        return broadcast_if_needed(values, (len(values), *self.batch_shape)) if expand else values

    def expand(self: D, batch_shape: ShapeLike) -> D:
        """Return the same distributions, broadcast to the larger `batch_shape`."""
        old, new = self.batch_shape, as_shape(batch_shape)
        if not broadcasts_to(old, new):
            raise ShapeError(f"{self._name} has the batch_shape {old}, which does not broadcast to {new}.")
        return self if old == new else trees.map(lambda x: broadcast_if_needed(x, new + x.shape[len(old) :]), self)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={_brief(value)}" for name, value in self._arguments().items())
        return f"{self._name}({arguments})"

    # A family overrides the methods below, as far as it has formulas for them. The argument of `_log_prob`, `_cdf` or
    # `_icdf` arrives in the dtype and on the device of the parameters.

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        """Return draws in `shape`, which already includes the batch and event axes."""
        raise self._not_implemented("sample")

    def _log_prob(self, x: Tensor) -> Tensor:
        raise self._not_implemented("log_prob")

    def _cdf(self, x: Tensor) -> Tensor:
        raise self._not_implemented("cdf", "Estimate it with (d.sample((n,)) <= x).mean(0).")

    def _icdf(self, probability: Tensor) -> Tensor:
        raise self._not_implemented("icdf", "Estimate it with mg.quantile(d.sample((n,)), q, axis=0).")

    def _entropy(self) -> Tensor:
        raise self._not_implemented("entropy", "Estimate it with -d.log_prob(d.sample((n,))).mean(0).")

    def _support_values(self) -> Tensor:
        """Return a vector of every possible value."""
        raise self._not_implemented("enumerate_support", "Only Bernoulli and Categorical have one.")

    def _bounds(self) -> tuple[Tensor | float, Tensor | float]:
        """Return the lower and upper ends of the support, which is the set of possible values."""
        return -math.inf, math.inf

    def _is_outside_bounds(self, x: Tensor) -> Tensor:
        """Return, for each element of `x`, whether it lies beyond the bounds, where the density is 0."""
        low, high = self._bounds()
        return (x < low) | (x > high)

    def _is_in_support(self, x: Tensor) -> Tensor:
        """Return, for each event in `x`, whether `log_prob` accepts it when arguments are validated."""
        low, high = self._bounds()
        return reduce_last_axes(Tensor.all, (x >= low) & (x <= high), self._event_ndim)

    @property
    def _shape(self) -> tuple[int, ...]:
        """The shape of one draw from the whole batch: `batch_shape + event_shape`."""
        return trees.leaves(self)[0].shape

    # The helpers below serve every family.

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _dtype(self) -> DType:
        return common_dtype(trees.leaves(self), floating=True)

    @property
    def _device(self) -> Device:
        return trees.leaves(self)[0].device

    def _read_parameters(self, **given: tuple[TensorLike, Range]) -> list[Tensor]:
        """Return the parameters, each given as `name=(value, allowed range)`, as checked tensors of one shape."""
        return parameters.read(self._name, self._validates, **given)

    def _if_in_support(self, x: Tensor, log_prob: Tensor) -> Tensor:
        """Return `log_prob`, which fails for each event of `x` that is outside the support."""
        is_valid = self._is_in_support(x)
        if mode.nan_on_failure:  # otherwise the error counts the values that were given, without their broadcast copies
            is_valid = broadcast_if_needed(is_valid, log_prob.shape)
        requirement = f"Each value for {self._name}.log_prob must be {self._support}"
        return require(log_prob, is_valid, requirement, "With validate_args=False there is no check.")

    def _not_implemented(self, what: str, remedy: str = "") -> NotImplementedError:
        """Return the error for a method or property, named `what`, that this family does not have."""
        return NotImplementedError(f"{self._name} has no {what}. {remedy}".strip())

    def _arguments(self) -> Mapping[str, object]:
        """Return the arguments that the repr shows, by name."""
        names, children, _ = _split(self)
        return {name.lstrip("_"): child for name, child in zip(names, children)}

    def _follows_other_devices(self) -> bool:
        """Return whether all parameters are scalars on the CPU, as in `Normal(0, 1)`.

        Such a distribution moves by itself to the device of any value or distribution that it is used with.
        """
        return self._device is CPU and not any(x.ndim for x in trees.leaves(self))

    def _converted(self: D, dtype: DType, device: Device) -> D:
        """Return this distribution with its parameters in `dtype` and on `device`. Raise if it may not move there."""
        if all(x.dtype == dtype and x.device is device for x in trees.leaves(self)):
            return self
        if device is not self._device and not self._follows_other_devices():
            raise DeviceError(
                f"This {self._name} is on '{self._device}', but is used with something on '{device}'.",
                f"Move one. For a distribution, write mg.tree.map(lambda x: x.to('{device}'), d).",
            )
        return trees.map(lambda x: as_tensor(x, dtype).to(device), self)

    def _evaluate(
        self, value: TensorLike, method: str, formula: Callable[[Self, Tensor], Tensor], in_doubles: bool
    ) -> Tensor:
        """Return `formula(self, value)`, with the parameters and the value converted to one dtype and one device.

        `method` is the public method's name, for error messages. With `in_doubles` the formula runs in float64, and its
        result is converted back.
        """
        operands = [*trees.leaves(self), value]
        x = as_tensor(value, float64 if in_doubles else common_dtype(operands, floating=True), self._device)
        if x.shape[x.ndim - self._event_ndim :] != self.event_shape:
            raise ShapeError(
                f"{self._name}.{method} got shape {x.shape}, which must end in the event_shape {self.event_shape}."
            )
        broadcast_shapes(f"{self._name}.{method}, for a value and a draw,", x.shape, self._shape)
        result = formula(self._converted(x.dtype, x.device), x)
        return in_common_dtype(result, operands) if in_doubles else as_tensor(result, x.dtype)

    def _unchecked(self: D) -> D:
        """Return a copy with validation turned off, in any distributions that it contains as well."""
        unchecked = copy.copy(self)
        inner = {name: value._unchecked() for name, value in vars(self).items() if isinstance(value, Distribution)}
        vars(unchecked).update(inner, _validates=False)
        return unchecked


def reduce_last_axes(reduction: Callable[..., Tensor], x: Tensor, count: int) -> Tensor:
    """Apply `reduction`, such as `Tensor.sum`, over the last `count` axes of `x`. For a count of 0, return `x`."""
    return reduction(x, tuple(range(-count, 0))) if count else x


def _brief(value: object) -> str:
    """Return the repr of an argument, with a large tensor shortened to its dtype and shape."""
    return f"<{value.dtype} of shape {value.shape}>" if isinstance(value, Tensor) and value.size > 4 else repr(value)


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _split(tree: Distribution) -> tuple[Sequence[str], Sequence[Tree], object]:
    """Take a distribution apart as a tree. Return the names of its children, the children, and its other attributes.

    The children are the attributes that hold tensors, including any that a user's subclass adds. `_shortcut` is left
    out, because it is only `MultivariateNormal`'s copy of a child, and would go stale if that child were replaced.
    """
    attributes = {name: value for name, value in vars(tree).items() if name not in ("_children", "_shortcut")}
    names = [name for name, x in attributes.items() if name in tree._children or trees.any_leaf(x, _is_tensor)]
    return tuple(names), [attributes.pop(name) for name in names], tuple(attributes.items())


def _join(shell: trees.ContainerSpec, children: list[Tree]) -> Distribution:
    """Put a distribution together again from what `_split` returned, with new `children`.

    `shell.kind` is the class, `shell.keys` has the names of the children, and `shell.extra` has the other attributes.
    No constructor runs, because the new leaves may be anything, such as gradients, and need not be valid parameters.
    """
    tree: Distribution = object.__new__(shell.kind)
    vars(tree).update([*shell.extra, *zip(shell.keys, children)], _children=shell.keys)
    return tree


trees.set_handler(Distribution, trees.TreeHandler(_split, _join))
