"""Normalising activations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minigrad.autodiff.by_definition import transparent
from minigrad.core import Tensor, apply, no_grad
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


def _moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean, and the variance."""
    with no_grad():
        rough = x.mean(axes, keepdims=True)
    x = x - rough  # a second pass removes the first one's rounding, which matters far from zero
    rest = x.mean(axes, keepdims=True)
    centred = x - rest
    return centred, rough + rest, centred.square().mean(axes, keepdims=True)


def _scaled(centred: Tensor, variance: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    out = centred * (1 / (variance + eps).sqrt())
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def _last_axes(name: str, x: Tensor, normalized_shape: ShapeLike) -> tuple[int, ...]:
    shape = as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name} needs an input whose last axes are {shape}, but got shape {x.shape}.")
    return tuple(range(-len(shape), 0))


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred, _, variance = _moments(x, tuple(range(-weight.ndim, 0)))
    return _scaled(centred, variance, eps, weight, bias)


LAYER_NORM = transparent("layer_norm", _layer_norm)


def layer_norm(
    input: TensorLike,
    normalized_shape: ShapeLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last axes mean 0 and variance 1, then scale and shift them (Ba et al., 2016)."""
    x, affine = _operands("layer_norm", input, slice(-len(as_shape(normalized_shape)), None), weight, bias)
    axes, (scale, shift) = _last_axes("layer_norm", x, normalized_shape), affine
    if type(eps) is float:
        scale = ones(x.shape[-len(axes) :], x.dtype, x.device) if scale is None else scale
        shift = zeros(scale.shape, x.dtype, x.device) if shift is None else shift
        return apply(LAYER_NORM, x, scale, shift, eps=eps)
    centred, _, variance = _moments(x, axes)
    return _scaled(centred, variance, eps, scale, shift)


def rms_norm(
    input: TensorLike, normalized_shape: ShapeLike, weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    """Divide the last axes by their root mean square (Zhang and Sennrich, 2019). `eps` defaults to the dtype's."""
    x, (scale,) = _operands("rms_norm", input, slice(-len(as_shape(normalized_shape)), None), weight)
    power = x.square().mean(_last_axes("rms_norm", x, normalized_shape), keepdims=True)
    return _scaled(x, power, float(np.finfo(x.dtype).eps) if eps is None else eps, scale)


def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each example of `(batch, channels, ...)` within groups of channels (Wu and He, 2018)."""
    x, (scale, shift) = _operands("group_norm", input, slice(1, 2), weight, bias)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ShapeError(f"group_norm cannot split axis 1 of shape {x.shape} into {num_groups} groups.")
    centred, _, variance = _moments(x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups), (2,))
    out = _scaled(centred, variance, eps, None).reshape(x.shape)
    out = out if scale is None else out * scale
    return out if shift is None else out + shift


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
    if is_batch and type(eps) is float:
        scale = ones((x.shape[1], *[1] * (x.ndim - 2)), x.dtype, x.device) if scale is None else scale
        shift = zeros(scale.shape, x.dtype, x.device) if shift is None else shift
        out, mean, variance = apply(BATCH_NORM, x, scale, shift, eps=eps)
    else:
        out, mean, variance = _measured(x, scale, shift, eps, is_batch)
    with no_grad():
        for running, seen in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None and len(x):
                running.assign((1 - momentum) * running + momentum * (seen if is_batch else seen.mean(0)).ravel())
    return out


def _measured(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_batch: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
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


BATCH_NORM = transparent("batch_norm", _measured)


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
