"""What all distributions share: shapes, checks on values, and being a tree."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from minigrad.core import CPU, Device, DType, Tensor, float64, no_grad, trees
from minigrad.core.errors import DeviceError, ShapeError
from minigrad.distributions import parameters
from minigrad.distributions.parameters import SHARE, Range, require, spread
from minigrad.ops.axes import ShapeLike, as_shape
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype
from minigrad.ops.views import broadcasts_to

D = TypeVar("D", bound="Distribution")


class Distribution:
    """A batch of distributions of one family.

    Every parameter has the whole `batch_shape` in front, and all shapes are read from the parameters. So one that
    `vmap` or `scan` has stacked or sliced is still a distribution.
    """

    has_rsample = False
    has_enumerate_support = False
    _event_ndim = 0
    _support = "a number"  # in words
    _needs_doubles = False  # where large logarithms of gamma functions cancel
    _children: Sequence[str] = ()  # known once it has been put together from leaves, which need not be tensors

    def __init__(self, validate_args: bool | None = None) -> None:
        if not (validate_args is None or isinstance(validate_args, (bool, np.bool_))):
            raise TypeError(f"{self._name} got {validate_args!r} for validate_args, which is True, False or None.")
        self._validates = validate_args is None or bool(validate_args)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch: one element for each distribution."""
        return self._shape[: len(self._shape) - self._event_ndim]

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one draw from one distribution."""
        return self._shape[len(self._shape) - self._event_ndim :]

    @property
    def mean(self) -> Tensor:
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Draws in the shape `sample_shape + batch_shape + event_shape`, with no gradient."""
        with no_grad():
            return self.rsample(sample_shape) if self.has_rsample else self._draw(as_shape(sample_shape) + self._shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """As `sample`, but the draws are differentiable in the parameters."""
        if not self.has_rsample:
            cure = "Draw x = d.sample() and weight d.log_prob(x) by the reward, or see F.gumbel_softmax."
            raise NotImplementedError(f"{self._name} has no rsample, since its draws jump. {cure}")
        return self._draw(as_shape(sample_shape) + self._shape)

    def log_prob(self, value: TensorLike) -> Tensor:
        """The logarithm of the density, or of the probability, of each event in `value`."""

        def formula(self: Distribution, x: Tensor) -> Tensor:
            if not self._validates:
                return where(over_last(Tensor.any, self._is_beyond(x), self._event_ndim), -math.inf, self._log_prob(x))
            cure = "With validate_args=False there is no check."
            require(self._is_possible(x), f"Each value for {self._name}.log_prob must be {self._support}", cure)
            return self._log_prob(x)

        return self._at(value, "log_prob", formula, self._needs_doubles)

    def cdf(self, value: TensorLike) -> Tensor:
        """The probability of a draw up to `value`."""
        return self._at(value, "cdf", type(self)._cdf, self._needs_doubles)

    def icdf(self, value: TensorLike) -> Tensor:
        """The inverse of `cdf`."""

        def formula(self: Distribution, share: Tensor) -> Tensor:
            if self._validates:
                SHARE.check(f"The value for {self._name}.icdf", share)
            return where((share < 0) | (share > 1), math.nan, self._icdf(share))

        return self._at(value, "icdf", formula, True)

    def entropy(self) -> Tensor:
        """The entropy of each distribution, in nats."""
        dtype = self._dtype
        return as_tensor(self._as(float64 if self._needs_doubles else dtype, self._device)._entropy(), dtype)

    def perplexity(self) -> Tensor:
        """`exp(entropy)`."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible value, along a new first axis. Without `expand`, the batch's axes have size 1."""
        values = self._values().reshape(-1, *[1] * len(self.batch_shape))
        return spread(values, (len(values), *self.batch_shape)) if expand else values

    def expand(self: D, batch_shape: ShapeLike) -> D:
        """The same distributions, broadcast to a larger batch."""
        old, new = self.batch_shape, as_shape(batch_shape)
        if not broadcasts_to(old, new):
            raise ShapeError(f"{self._name} has the batch_shape {old}, which does not broadcast to {new}.")
        return self if old == new else trees.map(lambda x: spread(x, new + x.shape[len(old) :]), self)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{name}={_brief(value)}' for name, value in self._arguments().items())})"

    # A family fills in those of these that it has.

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        raise self._lacks("sample")

    def _log_prob(self, x: Tensor) -> Tensor:
        raise self._lacks("log_prob")

    def _cdf(self, x: Tensor) -> Tensor:
        raise self._lacks("cdf", "Estimate it with (d.sample((n,)) <= x).mean(0).")

    def _icdf(self, share: Tensor) -> Tensor:
        raise self._lacks("icdf", "Estimate it with mg.quantile(d.sample((n,)), q, axis=0).")

    def _entropy(self) -> Tensor:
        raise self._lacks("entropy", "Estimate it with -d.log_prob(d.sample((n,))).mean(0).")

    def _values(self) -> Tensor:
        raise self._lacks("enumerate_support", "Only Bernoulli and Categorical have one.")

    def _ends(self) -> tuple[Tensor | float, Tensor | float]:
        return -math.inf, math.inf

    def _is_beyond(self, x: Tensor) -> Tensor:
        """For each element, whether it is past the ends, where there is no density."""
        low, high = self._ends()
        return (x < low) | (x > high)

    def _is_possible(self, x: Tensor) -> Tensor:
        """For each event, whether it passes validation."""
        low, high = self._ends()
        return over_last(Tensor.all, (x >= low) & (x <= high), self._event_ndim)

    @property
    def _shape(self) -> tuple[int, ...]:
        """That of one draw from the whole batch."""
        return trees.leaves(self)[0].shape

    # The rest is the same for all.

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _dtype(self) -> DType:
        return common_dtype(trees.leaves(self), floating=True)

    @property
    def _device(self) -> Device:
        return trees.leaves(self)[0].device

    def _read(self, **given: tuple[TensorLike, Range]) -> list[Tensor]:
        return parameters.read(self._name, self._validates, **given)

    def _lacks(self, what: str, cure: str = "") -> NotImplementedError:
        return NotImplementedError(f"{self._name} has no {what}. {cure}".strip())

    def _arguments(self) -> dict[str, Any]:
        return {name.lstrip("_"): child for name, child in zip(*_split(self)[:2])}

    def _follows(self) -> bool:
        """Whether it goes to the device of what it meets, as `Normal(0, 1)` should."""
        return self._device is CPU and not any(x.ndim for x in trees.leaves(self))

    def _as(self: D, dtype: DType, device: Device) -> D:
        if all(x.dtype == dtype and x.device is device for x in trees.leaves(self)):
            return self
        if device is not self._device and not self._follows():
            raise DeviceError(
                f"This {self._name} is on '{self._device}', but is used with something on '{device}'.",
                f"Move one. For a distribution, write mg.tree.map(lambda x: x.to('{device}'), d).",
            )
        return trees.map(lambda x: as_tensor(x, dtype).to(device), self)

    def _at(self, value: TensorLike, method: str, formula: Callable[[Any, Tensor], Tensor], in_doubles: bool) -> Tensor:
        """`formula(self, value)`, with both in one dtype and on one device."""
        dtype, device = common_dtype([*trees.leaves(self), value], floating=True), self._device
        x = as_tensor(value, float64 if in_doubles else dtype, device)
        if x.shape[x.ndim - self._event_ndim :] != self.event_shape:
            raise ShapeError(
                f"{self._name}.{method} got shape {x.shape}, which must end in the event_shape {self.event_shape}."
            )
        broadcast_shapes(f"{self._name}.{method}, for a value and a draw,", x.shape, self._shape)
        return as_tensor(formula(self._as(x.dtype, x.device), x), dtype)

    def _unchecked(self: D) -> D:
        twin, inner = copy.copy(self), {k: v._unchecked() for k, v in vars(self).items() if isinstance(v, Distribution)}
        vars(twin).update(inner, _validates=False)
        return twin


def over_last(reduction: Callable[..., Tensor], x: Tensor, count: int) -> Tensor:
    return reduction(x, tuple(range(-count, 0))) if count else x


def _brief(value: object) -> str:
    return f"<{value.dtype} of shape {value.shape}>" if isinstance(value, Tensor) and value.size > 4 else repr(value)


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _split(tree: Distribution) -> tuple[Sequence[str], Sequence[Any], Any]:
    """The attributes that hold tensors are its children, a subclass's own too. The rest are settings."""
    attributes = {name: value for name, value in vars(tree).items() if name not in ("_children", "_shortcut")}
    names = [name for name, x in attributes.items() if name in tree._children or trees.holds(x, _is_tensor)]
    return tuple(names), [attributes.pop(name) for name in names], tuple(attributes.items())


def _join(shell: trees.Shell, children: list[Any]) -> Distribution:
    """No constructor runs, since the leaves may be anything, such as gradients."""
    tree: Distribution = object.__new__(shell.kind)
    vars(tree).update([*shell.extra, *zip(shell.keys, children)], _children=shell.keys)
    return tree


trees.set_rule(Distribution, trees.Rule(_split, _join))
