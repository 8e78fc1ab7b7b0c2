"""Normalisation layers as functions, and the normalisation of vectors to unit length.

The layers subtract a mean, divide by a standard deviation, and then apply a learned weight and bias, which together are
called `affine`. (RMS norm has no mean and no bias.) They differ in which elements share their statistics:

- Layer norm and RMS norm: the last axes of one example.
- Group norm: a group of channels of one example.
- Instance norm: one channel of one example.
- Batch norm: one channel of the whole batch.

Each public layer checks its arguments and applies an op, such as `LAYER_NORM`. The private function of the same name
defines that op in simpler ops, and a faster kernel may run in its place.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Primitive, Tensor, apply, no_grad
from minigrad.core.errors import ShapeError
from minigrad.linalg import norm
from minigrad.ops.axes import Axes, ShapeLike, advises_on_dim, as_shape
from minigrad.ops.creation import ones, zeros
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import broadcast_to

__all__ = ["batch_norm", "cosine_similarity", "group_norm", "instance_norm", "layer_norm", "normalize", "rms_norm"]


def _checked_operands(
    name: str, input: TensorLike, feature_axes: slice, *per_feature: TensorLike | None
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the input in the layer's dtype, and a list of the tensors in `per_feature`, ready to broadcast against it.

    `per_feature` holds the layer's weight, bias and running statistics. Each is None or has the shape
    `input.shape[feature_axes]`.
    """
    like = next((value for value in per_feature if isinstance(value, Tensor)), None)
    x = promote(input, floating=True)[0] if like is None else as_tensor(input, like.dtype, like.device)
    checked: list[Tensor | None] = []
    for value in per_feature:
        tensor = None if value is None else as_tensor(value, x.dtype, x.device)
        if tensor is not None and tensor.shape != x.shape[feature_axes]:
            raise ShapeError(f"{name} is made for features of shape {tensor.shape}, but its input has shape {x.shape}.")
        trailing = 0 if feature_axes.stop is None else x.ndim - feature_axes.stop
        if tensor is not None and trailing:
            tensor = tensor.reshape(*tensor.shape, *[1] * trailing)
        checked.append(tensor)
    return x, checked


def _apply_norm(
    op: Primitive, x: Tensor, shape: tuple[int, ...], affine: list[Tensor | None], eps: float, **attrs: object
) -> Any:
    """Apply the normalisation `op`, with ones of `shape` for a missing weight and zeros for a missing bias."""
    filled = [make(shape, x.dtype, x.device) if given is None else given for given, make in zip(affine, (ones, zeros))]
    if type(eps) is float:
        return apply(op, x, *filled, eps=eps, **attrs)
    # An op's attributes are fixed, so an `eps` that can vary, such as a tensor, goes through the simple ops instead.
    return op.definition(x, *filled, eps=eps, **attrs)


def _centred_and_variance(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return `x` minus its mean over `axes`, and its variance over those axes.

    The mean is subtracted twice. The second pass removes the rounding error of the first, which matters when `x` is far
    from zero. The first mean needs no gradient, because subtracting a constant does not change the results.
    """
    with no_grad():
        rough_mean = x.mean(axes, keepdims=True)
    x = x - rough_mean
    centred = x - x.mean(axes, keepdims=True)
    return centred, centred.square().mean(axes, keepdims=True)


def _divided_by_std(centred: Tensor, variance: Tensor, eps: float) -> Tensor:
    return centred * (1 / (variance + eps).sqrt())


def _checked_last_axes(name: str, x: Tensor, normalized_shape: ShapeLike) -> tuple[int, ...]:
    """Return `normalized_shape` as a tuple, after checking that the shape of `x` ends in it."""
    shape = as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name} needs an input whose last axes are {shape}, but got shape {x.shape}.")
    return shape


def _per_channel_shape(x: Tensor) -> tuple[int, ...]:
    """Return the shape in which one value for each channel broadcasts against `x` of `(batch, channels, ...)`."""
    return (x.shape[1], *[1] * (x.ndim - 2))


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _divided_by_std(*_centred_and_variance(x, tuple(range(-weight.ndim, 0))), eps) * weight + bias


LAYER_NORM = inlined_composite("layer_norm", _layer_norm)


def layer_norm(
    input: TensorLike,
    normalized_shape: ShapeLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    r"""Normalise the last axes of each example to mean 0 and variance 1, then scale and shift each element.

    $$
    y = \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma + \beta
    $$

    The mean $\mu$ and the variance $\sigma^2$ are taken over the last axes. The variance divides by the number of
    elements $n$, not by $n - 1$.

    Args:
        input: The values $x$.
        normalized_shape: The sizes of the last axes, which are normalised together.
        weight: The scale $\gamma$. The default is 1.
        bias: The shift $\beta$. The default is 0.
        eps: The small number $\epsilon$ that prevents a division by zero.

    Shapes:
        - Input: `(..., *normalized_shape)`.
        - Weight and bias: `normalized_shape`.
        - Output: the shape of the input.

    Examples:
        >>> F.layer_norm(mg.tensor([[1.0, 5.0]]), 2, eps=0.0).tolist()
        [[-1.0, 1.0]]

    References:
        Ba, Kiros and Hinton (2016), "Layer Normalization".
    """
    x, affine = _checked_operands("layer_norm", input, slice(-len(as_shape(normalized_shape)), None), weight, bias)
    return _apply_norm(LAYER_NORM, x, _checked_last_axes("layer_norm", x, normalized_shape), affine, eps)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _divided_by_std(x, x.square().mean(tuple(range(-weight.ndim, 0)), keepdims=True), eps) * weight


RMS_NORM = inlined_composite("rms_norm", _rms_norm)


def rms_norm(
    input: TensorLike, normalized_shape: ShapeLike, weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    r"""Divide the last axes of each example by their root mean square, then scale each element.

    $$
    y = \frac{x}{\sqrt{\text{mean}(x^2) + \epsilon}} \, \gamma
    $$

    Args:
        input: The values $x$.
        normalized_shape: The sizes of the last axes, over which the mean is taken.
        weight: The scale $\gamma$. The default is 1.
        eps: The small number $\epsilon$ that prevents a division by zero. The default is the dtype's machine epsilon.

    Shapes:
        - Input: `(..., *normalized_shape)`.
        - Weight: `normalized_shape`.
        - Output: the shape of the input.

    Examples:
        >>> F.rms_norm(mg.tensor([[4.0, 0.0, 0.0, 0.0]]), 4, eps=0.0).tolist()
        [[2.0, 0.0, 0.0, 0.0]]

    References:
        Zhang and Sennrich (2019), "Root Mean Square Layer Normalization".
    """
    x, affine = _checked_operands("rms_norm", input, slice(-len(as_shape(normalized_shape)), None), weight)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return _apply_norm(RMS_NORM, x, _checked_last_axes("rms_norm", x, normalized_shape), affine, eps)


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, groups: int) -> Tensor:
    centred, variance = _centred_and_variance(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), (2,))
    return _divided_by_std(centred, variance, eps).reshape(x.shape) * weight + bias


GROUP_NORM = inlined_composite("group_norm", _group_norm)


def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    r"""Normalise each group of channels of each example to mean 0 and variance 1, then scale and shift each channel.

    $$
    y = \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma + \beta
    $$

    The mean $\mu$ and the variance $\sigma^2$ are taken over the channels of a group and all later axes, so they do not
    depend on the rest of the batch.

    Args:
        input: The values $x$.
        num_groups: The number of groups of consecutive channels. It must divide the number of channels.
        weight: The scale $\gamma$ of each channel. The default is 1.
        bias: The shift $\beta$ of each channel. The default is 0.
        eps: The small number $\epsilon$ that prevents a division by zero.

    Shapes:
        - Input: `(batch, channels, ...)`.
        - Weight and bias: `(channels,)`.
        - Output: the shape of the input.

    Examples:
        >>> F.group_norm(mg.tensor([[1.0, 3.0, 10.0, 18.0]]), 2, eps=0.0).tolist()
        [[-1.0, 1.0, -1.0, 1.0]]

    References:
        Wu and He (2018), "Group Normalization".
    """
    x, affine = _checked_operands("group_norm", input, slice(1, 2), weight, bias)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ShapeError(f"group_norm cannot split axis 1 of shape {x.shape} into {num_groups} groups.")
    return _apply_norm(GROUP_NORM, x, _per_channel_shape(x), affine, eps, groups=operator.index(num_groups))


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
    r"""Normalise each channel over the whole batch to mean 0 and variance 1, then scale and shift it.

    $$
    y = \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma + \beta
    $$

    In training, $\mu$ and $\sigma^2$ are the mean and the variance of the channel's $n$ values in this batch, and the
    running statistics $\hat{\mu}$ and $\hat{\sigma}^2$ move towards them:

    $$
    \begin{aligned}
    \hat{\mu} &\leftarrow (1 - m) \, \hat{\mu} + m \, \mu \\
    \hat{\sigma}^2 &\leftarrow (1 - m) \, \hat{\sigma}^2 + m \, \frac{n}{n - 1} \, \sigma^2
    \end{aligned}
    $$

    Outside training, the running statistics serve as $\mu$ and $\sigma^2$, and are left unchanged.

    Args:
        input: The values $x$.
        running_mean: The running mean of each channel, which is updated in place, or None to keep none.
        running_var: The running variance of each channel, which is updated in place, or None to keep none.
        weight: The scale $\gamma$ of each channel. The default is 1.
        bias: The shift $\beta$ of each channel. The default is 0.
        training: Whether to use the batch's statistics, which needs $n \ge 2$, rather than the running statistics.
        momentum: The weight $m$ of this batch in the running statistics.
        eps: The small number $\epsilon$ that prevents a division by zero.

    Shapes:
        - Input: `(batch, channels, ...)`.
        - Running statistics, weight and bias: `(channels,)`.
        - Output: the shape of the input.

    Examples:
        >>> mean, var = mg.zeros(1), mg.ones(1)
        >>> F.batch_norm(mg.tensor([[1.0], [5.0]]), mean, var, training=True, momentum=0.5, eps=0.0).tolist()
        [[-1.0], [1.0]]
        >>> mean.item(), var.item()  # halfway from 0 to 3, and from 1 to 8
        (1.5, 4.5)

    References:
        Ioffe and Szegedy (2015), "Batch Normalization: Accelerating Deep Network Training by Reducing Internal
            Covariate Shift".
    """
    return _normalise_channels("batch_norm", input, running_mean, running_var, weight, bias, training, momentum, eps)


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
    r"""Normalise each channel of each example to mean 0 and variance 1, then scale and shift it.

    $$
    y = \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma + \beta
    $$

    The mean $\mu$ and the variance $\sigma^2$ are taken over the axes after the channels. The running statistics are
    updated as in `F.batch_norm`, with the examples' statistics averaged over the batch.

    Args:
        input: The values $x$.
        running_mean: The running mean of each channel, which is updated in place, or None to keep none.
        running_var: The running variance of each channel, which is updated in place, or None to keep none.
        weight: The scale $\gamma$ of each channel. The default is 1.
        bias: The shift $\beta$ of each channel. The default is 0.
        use_input_stats: Whether to use the input's statistics. Otherwise the running statistics are used, and are left
            unchanged.
        momentum: The weight of this batch in the running statistics.
        eps: The small number $\epsilon$ that prevents a division by zero.

    Shapes:
        - Input: `(batch, channels, ...)`.
        - Running statistics, weight and bias: `(channels,)`.
        - Output: the shape of the input.

    Examples:
        >>> F.instance_norm(mg.tensor([[[1.0, 3.0]], [[10.0, 18.0]]]), eps=0.0).tolist()
        [[[-1.0, 1.0]], [[-1.0, 1.0]]]

    References:
        Ulyanov, Vedaldi and Lempitsky (2016), "Instance Normalization: The Missing Ingredient for Fast Stylization".
    """
    return _normalise_channels(
        "instance_norm", input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


def _normalise_channels(
    name: str,
    input: TensorLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: TensorLike | None,
    bias: TensorLike | None,
    use_input_stats: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Compute `batch_norm` or `instance_norm`, whichever `name` says, and update the running statistics."""
    x, (scale, shift, mean, variance) = _checked_operands(
        name, input, slice(1, 2), weight, bias, running_mean, running_var
    )
    is_batch = name == "batch_norm"
    if x.ndim < 2:
        raise ShapeError(f"{name} needs (batch, channels, ...), but got shape {x.shape}.")
    if not use_input_stats:
        if mean is None or variance is None:
            switch = "training" if is_batch else "use_input_stats"
            raise ValueError(f"{name} needs running statistics, unless {switch}=True.")
        return _scale_and_shift(x - mean, 0, variance, eps, scale, shift)
    count = math.prod(x.shape[2:]) * (len(x) if is_batch else 1)
    if count < 2:
        raise ShapeError(
            f"{name} needs more than one value for each channel in training, but got shape {x.shape}.",
            "Call model.eval() to predict, or give the loader drop_last=True." if is_batch else "Use a larger input.",
        )
    out, mean, variance = _apply_norm(CHANNEL_NORM, x, _per_channel_shape(x), [scale, shift], eps, is_batch=is_batch)
    with no_grad():
        # The factor count / (count - 1) makes the variance an unbiased estimate (Bessel's correction).
        for running, observed in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None and len(x):
                running.assign(
                    (1 - momentum) * running + momentum * (observed if is_batch else observed.mean(0)).ravel()
                )
    return out


def _channel_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, is_batch: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Define the op `CHANNEL_NORM`, which is batch norm if `is_batch` is true, and otherwise instance norm.

    Return the normalised `x`, its mean and its variance. The last two are for the running statistics, and carry no
    gradient.
    """
    axes = (0, *range(2, x.ndim)) if is_batch else tuple(range(2, x.ndim))
    with no_grad():
        rough_mean = x.mean(axes, keepdims=True)
    # The variance is mean(x**2) - mean(x)**2, which loses digits if the mean is large. After this subtraction only the
    # rounding error of the mean remains, and that is tiny.
    x = x - rough_mean
    remaining_mean = x.mean(axes, keepdims=True)
    variance = (x.square().mean(axes, keepdims=True) - remaining_mean.square()).clip(0)
    out = _scale_and_shift(x, remaining_mean, variance, eps, weight, bias)
    with no_grad():
        return out, rough_mean + remaining_mean, variance.copy()


CHANNEL_NORM = inlined_composite("channel_norm", _channel_norm)


def _scale_and_shift(
    x: Tensor, mean: Tensor | float, variance: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, rearranged as `x * gain + offset`.

    The gain and the offset have only one value for each channel. With them worked out first, the large tensor `x` and
    its gradient take the fewest passes over memory.
    """
    gain = (1 if weight is None else weight) / (variance + eps).sqrt()
    return x * gain + ((0 if bias is None else bias) - mean * gain)


@advises_on_dim
def normalize(input: TensorLike, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    r"""Scale the vectors along an axis to length 1.

    $$
    y = \frac{x}{\max(\|x\|_p, \epsilon)}
    $$

    Args:
        input: The vectors $x$.
        p: The order $p$ of the norm. The default, 2, is the Euclidean length.
        axis: The axis, or axes, along which each vector lies.
        eps: The least divisor $\epsilon$, so that a vector of zeros stays zero.

    Shapes:
        - Input: any shape that has `axis`.
        - Output: the shape of the input.

    Examples:
        >>> F.normalize(mg.tensor([[3.0, 4.0]]))
        tensor([[0.6, 0.8]])
    """
    (x,) = promote(input, floating=True)
    return x / norm(x, None if p == 2 else p, axis, keepdims=True).clip(eps)


@advises_on_dim
def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    r"""Return the cosine of the angle between each pair of vectors.

    $$
    y = \frac{a \cdot b}{\max(\|a\|_2, \epsilon) \, \max(\|b\|_2, \epsilon)}
    $$

    Args:
        x1: The vectors $a$.
        x2: The vectors $b$.
        axis: The axis along which each vector lies.
        eps: The least length $\epsilon$ that is divided by, so that a vector of zeros gives 0.

    Shapes:
        - Inputs: two shapes that broadcast together.
        - Output: the broadcast shape without `axis`.

    Examples:
        >>> F.cosine_similarity([[2.0, 0.0]], [[5.0, 0.0], [0.0, 3.0], [-1.0, 0.0]]).tolist()
        [1.0, 0.0, -1.0]
    """
    a, b = promote(x1, x2, floating=True)
    shape = broadcast_shapes("cosine_similarity", a.shape, b.shape)
    return (normalize(broadcast_to(a, shape), 2, axis, eps) * normalize(broadcast_to(b, shape), 2, axis, eps)).sum(axis)
