"""Norms of the last axes, and of channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array, sums
from minigrad.core.arrays import has_nan
from minigrad.core.kernel_registry import register
from minigrad.nn.functional.normalization import CHANNEL_NORM, GROUP_NORM, LAYER_NORM, RMS_NORM
from minigrad.numpy_kernels.scratch import channel_sums, dot, filled, row_dots, row_sums, unless_nan


def layer_norm(xp: Any, x: Array, weight: Array, *bias: Array, eps: float) -> Any:
    """With no bias it is RMS norm, which leaves the mean in."""
    size = weight.size
    unit = x.reshape(-1, size)
    if bias:
        unit = unit - row_sums(unit, 1 / size)
        unit -= row_sums(unit, 1 / size)
    scale = 1 / np.sqrt(row_dots(unit, unit) / size + eps)
    unit = np.multiply(unit, scale, out=unit if bias else None)
    out = np.multiply(unit, weight.reshape(-1), order="C")
    if bias:
        out += bias[0].reshape(-1)
    return None if has_nan(scale) else (out.reshape(x.shape), (unit, scale))


def layer_norm_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, *bias: Array, eps: float
) -> Any:
    (unit, scale), gain = saved, weight.reshape(-1)
    g, ones = g.reshape(unit.shape), filled(len(unit), 1.0, x.dtype)
    along = g * unit
    for_affine = [dot(ones, each).reshape(weight.shape) for each in (along, g)[: 1 + len(bias)]]
    np.multiply(unit, (dot(along, gain) / gain.size)[:, None], out=along)
    grad = np.multiply(g, gain, order="C")
    grad -= along
    if bias:
        grad -= (dot(g, gain) / gain.size)[:, None]
    grad *= scale
    return unless_nan(grad.reshape(x.shape), *for_affine)


class _Channels:
    """Figures for each channel of (batch, channels, pixels): of the whole batch, or with `groups` of each example."""

    def __init__(self, x: Array, groups: int | None) -> None:
        self.shape, self.groups = (*x.shape[:2], math.prod(x.shape[2:])), groups
        self.count = x.size // (x.shape[1] if groups is None else len(x) * groups)

    def sums(self, x: Array) -> Array:
        return channel_sums(x)[None] if self.groups is None else row_sums(x)[..., 0]

    def means(self, totals: Array) -> Array:
        """Over all the values that are normalised together."""
        if self.groups is not None:
            parts = totals.reshape(len(totals), self.groups, -1)
            totals = parts.sum(2).repeat(parts.shape[2], 1)
        return totals / self.count

    def at_pixels(self, values: Array) -> Array:
        """NumPy is much quicker to repeat a whole image than bare values."""
        return values[..., None].repeat(self.shape[2], 2) if self.groups is None else values[..., None]


def _by_channel(x: Array, weight: Array, bias: Array, eps: float, groups: int | None) -> Any:
    """The result, the mean and the variance; and what to save."""
    each = _Channels(x, groups)
    images = x.reshape(each.shape)
    rough = each.means(each.sums(images))
    centred = np.subtract(images, each.at_pixels(rough), order="C")
    out, rest = centred * centred, each.means(each.sums(centred))
    variance = np.maximum(each.means(each.sums(out)) - rest * rest, 0)
    scale = 1 / np.sqrt(variance + eps)
    gain = weight.reshape(-1) * scale
    if not math.isfinite(variance.sum() + gain.sum()):
        return None
    np.multiply(centred, each.at_pixels(gain), out=out)
    out += each.at_pixels(bias.reshape(-1) - rest * gain)
    mean, variance = (figures.reshape(-1, *weight.shape) for figures in (rough + rest, variance))
    return (out.reshape(x.shape), mean, variance), (each, centred, rest, scale, gain)


def channel_norm(xp: Any, x: Array, weight: Array, bias: Array, eps: float, is_batch: bool) -> Any:
    return _by_channel(x, weight, bias, eps, None if is_batch else x.shape[1])


def group_norm(xp: Any, x: Array, weight: Array, bias: Array, eps: float, groups: int) -> Any:
    return (found := _by_channel(x, weight, bias, eps, groups)) and (found[0][0], found[1])


def by_channel_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, bias: Array, **attrs: Any
) -> Any:
    each, centred, rest, scale, gain = saved
    g = g.reshape(each.shape)
    for_bias, grad = each.sums(g), np.multiply(g, centred, order="C")
    for_weight = (each.sums(grad) - rest * for_bias) * scale
    slope = each.means(for_weight * gain) * scale
    offset = rest * slope - each.means(for_bias * gain)
    if not math.isfinite(offset.sum()):
        return None
    np.multiply(g, each.at_pixels(gain), out=grad)
    grad -= centred * each.at_pixels(slope)
    grad += each.at_pixels(offset)
    return [
        grad.reshape(x.shape),
        *(sums.total(np, part, (0,), False).reshape(bias.shape) for part in (for_weight, for_bias)),
    ]


register(LAYER_NORM, "numpy", layer_norm, layer_norm_vjp)
register(RMS_NORM, "numpy", layer_norm, layer_norm_vjp)
register(CHANNEL_NORM, "numpy", channel_norm, by_channel_vjp)
register(GROUP_NORM, "numpy", group_norm, by_channel_vjp)
