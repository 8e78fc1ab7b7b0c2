"""Normalising activations."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Primitive, Tensor, apply, no_grad
from minigrad.core.errors import ShapeError
from minigrad.linalg import norm
from minigrad.ops.axes import Axes, ShapeLike, as_shape, takes_axis
from minigrad.ops.creation import ones, zeros
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import broadcast_to

__all__ = ["batch_norm", "cosine_similarity", "group_norm", "instance_norm", "layer_norm", "normalize", "rms_norm"]


def _operands(
    name: str, input: TensorLike, shape_of: slice, *settings: TensorLike | None
) -> tuple[Tensor, list[Tensor | None]]:
    """The input in the layer's dtype, and its weights and statistics, which must match the axes in `shape_of`."""
    like = next((value for value in settings if isinstance(value, Tensor)), None)
    x = promote(input, floating=True)[0] if like is None else as_tensor(input, like.dtype, like.device)
    checked: list[Tensor | None] = []
    for value in settings:
        tensor = None if value is None else as_tensor(value, x.dtype, x.device)
        if tensor is not None and tensor.shape != x.shape[shape_of]:
            raise ShapeError(f"{name} is made for features of shape {tensor.shape}, but its input has shape {x.shape}.")
        trailing = 0 if shape_of.stop is None else x.ndim - shape_of.stop
        checked.append(tensor.reshape(*tensor.shape, *[1] * trailing) if tensor is not None and trailing else tensor)
    return x, checked


def _normalised(
    op: Primitive, x: Tensor, shape: tuple[int, ...], affine: list[Tensor | None], eps: float, **attrs: Any
) -> Any:
    """Apply a norm, with ones and zeros of `shape` for a missing weight and bias. A varying `eps` is no attribute."""
    filled = [make(shape, x.dtype, x.device) if given is None else given for given, make in zip(affine, (ones, zeros))]
    return (partial(apply, op) if type(eps) is float else op.definition)(x, *filled, eps=eps, **attrs)


def _moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and the variance."""
    with no_grad():
        rough = x.mean(axes, keepdims=True)
    x = x - rough  # a second pass removes the first one's rounding, which matters far from zero
    centred = x - x.mean(axes, keepdims=True)
    return centred, centred.square().mean(axes, keepdims=True)


def _scaled(centred: Tensor, variance: Tensor, eps: float) -> Tensor:
    return centred * (1 / (variance + eps).sqrt())


def _last_sizes(name: str, x: Tensor, normalized_shape: ShapeLike) -> tuple[int, ...]:
    shape = as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name} needs an input whose last axes are {shape}, but got shape {x.shape}.")
    return shape


def _per_channel(x: Tensor) -> tuple[int, ...]:
    return (x.shape[1], *[1] * (x.ndim - 2))


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _scaled(*_moments(x, tuple(range(-weight.ndim, 0))), eps) * weight + bias


LAYER_NORM = inlined_composite("layer_norm", _layer_norm)


def layer_norm(
    input: TensorLike,
    normalized_shape: ShapeLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last axes mean 0 and variance 1, then scale and shift them (Ba et al., 2016)."""
    x, affine = _operands("layer_norm", input, slice(-len(as_shape(normalized_shape)), None), weight, bias)
    return _normalised(LAYER_NORM, x, _last_sizes("layer_norm", x, normalized_shape), affine, eps)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _scaled(x, x.square().mean(tuple(range(-weight.ndim, 0)), keepdims=True), eps) * weight


RMS_NORM = inlined_composite("rms_norm", _rms_norm)


def rms_norm(
    input: TensorLike, normalized_shape: ShapeLike, weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    """Divide the last axes by their root mean square (Zhang and Sennrich, 2019). `eps` defaults to the dtype's."""
    x, affine = _operands("rms_norm", input, slice(-len(as_shape(normalized_shape)), None), weight)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return _normalised(RMS_NORM, x, _last_sizes("rms_norm", x, normalized_shape), affine, eps)


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, groups: int) -> Tensor:
    centred, variance = _moments(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), (2,))
    return _scaled(centred, variance, eps).reshape(x.shape) * weight + bias


GROUP_NORM = inlined_composite("group_norm", _group_norm)


def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each example of `(batch, channels, ...)` within groups of channels (Wu and He, 2018)."""
    x, affine = _operands("group_norm", input, slice(1, 2), weight, bias)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ShapeError(f"group_norm cannot split axis 1 of shape {x.shape} into {num_groups} groups.")
    return _normalised(GROUP_NORM, x, _per_channel(x), affine, eps, groups=operator.index(num_groups))


def batch_norm(
    input: TensorLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of `(batch, channels, ...)` (Ioffe and Szegedy, 2015).

    In training it uses the batch's statistics and updates the running ones in place; otherwise it uses those.
    """
    return _by_channel("batch_norm", input, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    input: TensorLike,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `batch_norm`, but each example has statistics of its own (Ulyanov et al., 2016)."""
    return _by_channel("instance_norm", input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _by_channel(
    name: str,
    input: TensorLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: TensorLike | None,
    bias: TensorLike | None,
    measures: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    x, (scale, shift, mean, variance) = _operands(name, input, slice(1, 2), weight, bias, running_mean, running_var)
    is_batch = name == "batch_norm"
    if x.ndim < 2:
        raise ShapeError(f"{name} needs (batch, channels, ...), but got shape {x.shape}.")
    if not measures:
        if mean is None or variance is None:
            switch = "training" if is_batch else "use_input_stats"
            raise ValueError(f"{name} needs running statistics, unless {switch}=True.")
        return _by_gain(x - mean, 0, variance, eps, scale, shift)
    count = math.prod(x.shape[2:]) * (len(x) if is_batch else 1)
    if count < 2:
        raise ShapeError(
            f"{name} needs more than one value for each channel in training, but got shape {x.shape}.",
            "Call model.eval() to predict, or give the loader drop_last=True." if is_batch else "Use a larger input.",
        )
    out, mean, variance = _normalised(CHANNEL_NORM, x, _per_channel(x), [scale, shift], eps, is_batch=is_batch)
    with no_grad():
        for running, seen in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None and len(x):
                running.assign((1 - momentum) * running + momentum * (seen if is_batch else seen.mean(0)).ravel())
    return out


def _measured(x: Tensor, weight: Tensor, bias: Tensor, eps: float, is_batch: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`x` normalised by its own mean and variance; and those two, off the tape."""
    axes = (*[0] * is_batch, *range(2, x.ndim))
    with no_grad():
        rough = x.mean(axes, keepdims=True)
    x = x - rough  # what is left of the mean is tiny, so the variance loses nothing to it
    rest = x.mean(axes, keepdims=True)
    variance = (x.square().mean(axes, keepdims=True) - rest.square()).clip(0)
    out = _by_gain(x, rest, variance, eps, weight, bias)
    with no_grad():
        return out, rough + rest, variance.copy()


CHANNEL_NORM = inlined_composite("channel_norm", _measured)


def _by_gain(x: Tensor, mean: Any, variance: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """With all that is the same for a whole channel worked out first, `x` and its gradient take the fewest passes."""
    gain = (1 if weight is None else weight) / (variance + eps).sqrt()
    return x * gain + ((0 if bias is None else bias) - mean * gain)


@takes_axis
def normalize(input: TensorLike, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    """`input` divided by its p-norm along `axis`, or by `eps` if that is larger."""
    (x,) = promote(input, floating=True)
    return x / norm(x, None if p == 2 else p, axis, keepdims=True).clip(eps)


@takes_axis
def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `axis`. The inputs broadcast."""
    a, b = promote(x1, x2, floating=True)
    shape = broadcast_shapes("cosine_similarity", a.shape, b.shape)
    return (normalize(broadcast_to(a, shape), 2, axis, eps) * normalize(broadcast_to(b, shape), 2, axis, eps)).sum(axis)
