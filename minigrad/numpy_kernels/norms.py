"""NumPy kernels for layer norm and RMS norm, which work on the last axes, and for batch, instance and group norm.

A function whose name ends in `_vjp` (vector-Jacobian product) is a backward pass: it turns the gradient `g` of the op's
result into the gradients of the op's inputs. A forward function returns the result, and what to save for the backward
pass. Either may return `None`, as when it meets a NaN. The op's definition in tensor ops, which is in
`nn/functional/normalization.py`, then runs instead.

All these norms compute `out = unit * weight + bias`, where `unit = (x - mean) * scale` and
`scale = 1 / sqrt(variance + eps)`. They differ in which values share a mean and a variance. With averages over those
same values, the gradients are:

    grad_x = scale * (g * weight - average(g * weight) - unit * average(g * weight * unit))
    grad_weight = sum(g * unit)
    grad_bias = sum(g)

The second term of `grad_x` comes from the mean's dependence on `x`, and the third term from the variance's. RMS norm
subtracts no mean, so it lacks the second term.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minigrad.core import Array, ArrayModule, sums
from minigrad.core.arrays import has_nan
from minigrad.core.kernel_registry import GradArrays, ResultAndSaved, register
from minigrad.nn.functional.normalization import CHANNEL_NORM, GROUP_NORM, LAYER_NORM, RMS_NORM
from minigrad.numpy_kernels.scratch import channel_sums, dot, filled, row_dots, row_sums, unless_nan


def layer_norm(xp: ArrayModule, x: Array, weight: Array, *bias: Array, eps: float) -> ResultAndSaved | None:
    """Return the result, and save `(unit, scale)`. A call with no bias is RMS norm, which subtracts no mean."""
    size = weight.size
    unit = x.reshape(-1, size)
    if bias:
        unit = unit - row_sums(unit, 1 / size)
        unit -= row_sums(unit, 1 / size)  # a second pass removes the rounding error of the first mean
    scale = 1 / np.sqrt(row_dots(unit, unit) / size + eps)
    unit = np.multiply(unit, scale, out=unit if bias else None)
    out = np.multiply(unit, weight.reshape(-1), order="C")
    if bias:
        out += bias[0].reshape(-1)
    return None if has_nan(scale) else (out.reshape(x.shape), (unit, scale))


def layer_norm_vjp(
    needs: Sequence[bool],
    g: Array,
    out: Array,
    saved: tuple[Array, Array],
    x: Array,
    weight: Array,
    *bias: Array,
    eps: float,
) -> GradArrays | None:
    unit, scale = saved
    gain = weight.reshape(-1)
    g = g.reshape(unit.shape)
    ones = filled(len(unit), 1.0, x.dtype)
    g_times_unit = g * unit
    parameter_grads = [dot(ones, g_times_unit).reshape(weight.shape)]
    if bias:
        parameter_grads.append(dot(ones, g).reshape(weight.shape))
    variance_term = np.multiply(unit, (dot(g_times_unit, gain) / gain.size)[:, None], out=g_times_unit)
    grad = np.multiply(g, gain, order="C")
    grad -= variance_term
    if bias:
        grad -= (dot(g, gain) / gain.size)[:, None]
    grad *= scale
    return unless_nan(grad.reshape(x.shape), *parameter_grads)


class _ChannelStatistics:
    """Takes sums and means for each channel of an input, which it views as `(batch, channels, pixels)`.

    Attributes:
        shape: The shape of that view.
        groups: `None` for batch norm, whose statistics cover the batch and have the shape `(1, channels)`. Otherwise it
            is the number of groups of channels in each example, and the statistics have the shape `(batch, channels)`.
        count: How many values are normalised together.
    """

    def __init__(self, x: Array, groups: int | None) -> None:
        self.shape = (*x.shape[:2], math.prod(x.shape[2:]))
        self.groups = groups
        self.count = x.size // (x.shape[1] if groups is None else len(x) * groups)

    def sums(self, x: Array) -> Array:
        """Return each channel's sum over the pixels, and for batch norm over the batch too."""
        return channel_sums(x)[None] if self.groups is None else row_sums(x)[..., 0]

    def means(self, totals: Array) -> Array:
        """Turn the result of `sums` into each channel's mean over all the values that are normalised with it."""
        if self.groups is not None:
            parts = totals.reshape(len(totals), self.groups, -1)
            totals = parts.sum(2).repeat(parts.shape[2], 1)
        return totals / self.count

    def at_pixels(self, values: Array) -> Array:
        """Return a statistic in a shape that broadcasts against the input.

        For batch norm it is written out for each pixel, since NumPy is much quicker to broadcast a whole image.
        """
        return values[..., None].repeat(self.shape[2], 2) if self.groups is None else values[..., None]


def _by_channel(x: Array, weight: Array, bias: Array, eps: float, groups: int | None) -> ResultAndSaved | None:
    """Return `((result, mean, variance), saved)` for batch, instance or group norm."""
    channels = _ChannelStatistics(x, groups)
    images = x.reshape(channels.shape)
    # Rounding makes this first mean inexact. The mean of the centred values is its error, which is corrected below.
    rough_mean = channels.means(channels.sums(images))
    centred = np.subtract(images, channels.at_pixels(rough_mean), order="C")
    out = centred * centred  # this array holds the squares first, and the result later
    mean_error = channels.means(channels.sums(centred))
    variance = np.maximum(channels.means(channels.sums(out)) - mean_error * mean_error, 0)
    scale = 1 / np.sqrt(variance + eps)
    gain = weight.reshape(-1) * scale
    if not math.isfinite(variance.sum() + gain.sum()):
        return None
    np.multiply(centred, channels.at_pixels(gain), out=out)
    out += channels.at_pixels(bias.reshape(-1) - mean_error * gain)
    mean, variance = (statistic.reshape(-1, *weight.shape) for statistic in (rough_mean + mean_error, variance))
    return (out.reshape(x.shape), mean, variance), (channels, centred, mean_error, scale, gain)


def channel_norm(
    xp: ArrayModule, x: Array, weight: Array, bias: Array, eps: float, is_batch: bool
) -> ResultAndSaved | None:
    """Compute batch norm, or else instance norm, which is group norm with a group for each channel."""
    return _by_channel(x, weight, bias, eps, None if is_batch else x.shape[1])


def group_norm(xp: ArrayModule, x: Array, weight: Array, bias: Array, eps: float, groups: int) -> ResultAndSaved | None:
    answer = _by_channel(x, weight, bias, eps, groups)
    if answer is None:
        return None
    results, saved = answer
    return results[0], saved  # group norm does not return its mean and variance


def by_channel_vjp(
    needs: Sequence[bool],
    g: Array,
    out: Array,
    saved: tuple[_ChannelStatistics, Array, Array, Array, Array],
    x: Array,
    weight: Array,
    bias: Array,
    **attrs: object,
) -> GradArrays | None:
    """Within one channel, the formula for `grad_x` has the form `g * gain - centred * slope + offset`."""
    channels, centred, mean_error, scale, gain = saved
    g = g.reshape(channels.shape)
    bias_grads = channels.sums(g)
    grad = np.multiply(g, centred, order="C")  # this array is reused for the gradient of `x`
    weight_grads = (channels.sums(grad) - mean_error * bias_grads) * scale
    slope = channels.means(weight_grads * gain) * scale
    offset = mean_error * slope - channels.means(bias_grads * gain)
    if not math.isfinite(offset.sum()):
        return None
    np.multiply(g, channels.at_pixels(gain), out=grad)
    grad -= centred * channels.at_pixels(slope)
    grad += channels.at_pixels(offset)
    return [
        grad.reshape(x.shape),
        *(sums.total(np, part, (0,), False).reshape(bias.shape) for part in (weight_grads, bias_grads)),
    ]


register(LAYER_NORM, "numpy", layer_norm, layer_norm_vjp)
register(RMS_NORM, "numpy", layer_norm, layer_norm_vjp)
register(CHANNEL_NORM, "numpy", channel_norm, by_channel_vjp)
register(GROUP_NORM, "numpy", group_norm, by_channel_vjp)
