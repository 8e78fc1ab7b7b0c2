"""Layer norm and batch norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array
from minigrad.core.arrays import has_nan
from minigrad.core.fast_forms import register
from minigrad.fast.scratch import channel_sums, dot, filled, row_dots, row_sums, unless_nan
from minigrad.nn.functional.normalization import BATCH_NORM, LAYER_NORM


def layer_norm(xp: Any, x: Array, weight: Array, bias: Array, eps: float) -> Any:
    size = weight.size
    rows = x.reshape(-1, size)
    unit = rows - row_sums(rows, 1 / size)
    unit -= row_sums(unit, 1 / size)
    scale = 1 / np.sqrt(row_dots(unit, unit) / size + eps)
    unit *= scale
    out = np.multiply(unit, weight.reshape(-1), order="C")
    out += bias.reshape(-1)
    return None if has_nan(scale) else (out.reshape(x.shape), (unit, scale))


def layer_norm_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, bias: Array, eps: float
) -> Any:
    (unit, scale), gain = saved, weight.reshape(-1)
    g, ones = g.reshape(unit.shape), filled(len(unit), 1.0, x.dtype)
    along = g * unit
    for_weight, for_bias = dot(ones, along), dot(ones, g)
    np.multiply(unit, (dot(along, gain) / gain.size)[:, None], out=along)
    grad = np.multiply(g, gain, order="C")
    grad -= along
    grad -= (dot(g, gain) / gain.size)[:, None]
    grad *= scale
    return unless_nan(grad.reshape(x.shape), for_weight.reshape(weight.shape), for_bias.reshape(bias.shape))


def _as_image(values: Array, x: Array) -> Array:
    """A value for each channel, at all of its pixels. NumPy is much quicker to repeat that than the bare values."""
    return values.reshape(-1, 1).repeat(x.shape[2], 1)


def batch_norm(xp: Any, x: Array, weight: Array, bias: Array, eps: float) -> Any:
    images, count = x.reshape(*x.shape[:2], -1), x.size // x.shape[1]
    rough = channel_sums(images) / count
    centred = np.subtract(images, _as_image(rough, images), order="C")
    out, rest = centred * centred, channel_sums(centred) / count
    variance = np.maximum(channel_sums(out) / count - rest * rest, 0)
    scale = 1 / np.sqrt(variance + eps)
    gain = weight.reshape(-1) * scale
    np.multiply(centred, _as_image(gain, images), out=out)
    out += _as_image(bias.reshape(-1) - rest * gain, images)
    if not math.isfinite(variance.sum() + gain.sum()):
        return None
    mean, variance = (each.reshape(1, *weight.shape) for each in (rough + rest, variance))
    return (out.reshape(x.shape), mean, variance), (centred, rest, scale, gain)


def batch_norm_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, bias: Array, eps: float
) -> Any:
    (centred, rest, scale, gain), count = saved, x.size // x.shape[1]
    g = g.reshape(centred.shape)
    for_bias, grad = channel_sums(g), np.multiply(g, centred, order="C")
    for_weight = (channel_sums(grad) - rest * for_bias) * scale
    slope = for_weight * scale / count
    np.multiply(centred, _as_image(-slope, g), out=grad)
    grad += g
    grad += _as_image(rest * slope - for_bias / count, g)
    grad *= _as_image(gain, g)
    grads = grad.reshape(x.shape), for_weight.reshape(weight.shape), for_bias.reshape(bias.shape)
    return grads if math.isfinite(slope.sum() + for_bias.sum()) else None


register(LAYER_NORM, "numpy", layer_norm, layer_norm_vjp)
register(BATCH_NORM, "numpy", batch_norm, batch_norm_vjp)
