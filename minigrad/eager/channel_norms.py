"""Compiled kernels for batch, instance and group norm. `routes.py` sends large calls here.

Most kernels in this package treat each example independently, but batch norm mixes the examples. So the work is split.
A *plane* is one channel of one example. Compiled kernels do all that touches the pixels, plane by plane, and NumPy
combines the few numbers that they give for each plane, in float64:

1. A kernel computes the mean and the variance of each plane.
2. NumPy combines those over the planes that are normalised together: a channel across the batch, or a group.
3. A kernel shifts and scales each plane.

The backward pass, `normalise_vjp` (the vector-Jacobian product), has the same three stages. Both passes return `None`
if a kernel is not available or a statistic is not finite, and the op then runs on NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import CPU, Primitive, Tensor, wrap
from minigrad.core.slots import array_of
from minigrad.eager.kernels import run_on_rows
from minigrad.eager.routes import LARGEST_SIDE
from minigrad.eager.strided import dense, run_on_elements
from minigrad.eager.tiles import rows_in_a_tile


def _moments(x: Tensor) -> tuple[Tensor, ...]:
    """Return, for each plane, a rough mean, the error of that mean, and the mean square distance from the rough mean.

    Rounding makes the first mean inexact for values far from zero. The mean of the centred values is its error.
    """
    rough_mean = x.mean(1, keepdims=True)
    centred = x - rough_mean
    return rough_mean, centred.mean(1, keepdims=True), (centred * centred).mean(1, keepdims=True)


def _scale(x: Tensor, centre: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    """Stage 3 of the forward pass. All arguments but `x` hold one number for each plane."""
    return (x - centre) * gain + offset


def _gradient_sums(g: Tensor, x: Tensor, centre: Tensor) -> tuple[Tensor, ...]:
    """Stage 1 of the backward pass: the two sums over each plane from which all the gradients follow."""
    return g.sum(1, keepdims=True), (g * (x - centre)).sum(1, keepdims=True)


def _gradient(g: Tensor, x: Tensor, centre: Tensor, gain: Tensor, slope: Tensor, offset: Tensor) -> Tensor:
    """Stage 3 of the backward pass: the gradient of `x`. `normalise_vjp` explains the coefficients."""
    return g * gain - (x - centre) * slope + offset


def _sums_over_planes(
    function: Callable[..., Sequence[Tensor]], images: Sequence[np.ndarray], *per_plane: np.ndarray
) -> list[np.ndarray] | None:
    """Return `function(*images, *per_plane)`, where the function takes each plane as a row, and sums along the rows.

    Each array in `per_plane` broadcasts to `(batch, channels)`, and each result has that shape, in float64.
    """
    batch, channels, *sides = images[0].shape
    arrays = [x.reshape(batch * channels, -1) for x in images]
    arrays += [np.broadcast_to(values, (batch, channels)).reshape(-1, 1) for values in per_plane]
    if len(sides) == 2 and sides[0] == sides[1] <= LARGEST_SIDE:
        cache_key = ("a norm", function)  # the first item names the kernel in a message about compiling
        results = run_on_rows(cache_key, function, arrays, [True] * len(arrays), rows_in_a_tile(arrays[0].shape[1]))
    else:
        # That kernel serves one size of plane. Sequences and uncropped pictures come in many, so they go op by op.
        results = [array_of(result) for result in function(*(wrap(x, CPU) for x in arrays))]
    return results and [result.reshape(batch, channels).astype(np.float64) for result in results]


def _on_pixels(
    function: Callable[..., Tensor], images: Sequence[np.ndarray], *per_plane: np.ndarray
) -> np.ndarray | None:
    """Return an element-wise `function(*images, *per_plane)`. The latter arrays broadcast to `(batch, channels)`."""
    x = images[0]
    numbers = [values.astype(x.dtype).reshape(values.shape + (1,) * (x.ndim - 2)) for values in per_plane]
    results = run_on_elements(function, "a norm", function, [*images, *numbers])
    return results[0] if results else None


def _means(values: np.ndarray, groups: int | None) -> np.ndarray:
    """Average `values`, of shape `(batch, channels)`, over the planes that are normalised together.

    If `groups` is `None`, those planes are one channel across the batch. Otherwise they are a group of channels in one
    image. The result broadcasts to the shape of `values`.
    """
    if groups is None:
        return values.sum(0, keepdims=True) / len(values)
    grouped = values.reshape(len(values), groups, -1)
    return (grouped.sum(2) / grouped.shape[2]).repeat(grouped.shape[2], 1)


class Saved(NamedTuple):
    """What the forward pass keeps for the backward pass. Each array broadcasts to `(batch, channels)`."""

    groups: int | None  # None for batch norm. Instance norm has a group for each channel.
    centre: np.ndarray  # the mean, rounded to the input's dtype
    mean_error: np.ndarray  # the exact mean minus `centre`
    scale: np.ndarray  # one over the standard deviation


def normalise(
    op: Primitive, needs: Sequence[bool], x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, **attrs: Any
) -> tuple[np.ndarray | tuple[np.ndarray, ...], Saved] | None:
    """Return `(results, saved)`, where the first result is `(x - mean) / sqrt(variance + eps) * weight + bias`.

    Group norm has only that result. Batch and instance norm also give the mean and the variance.
    """
    if attrs.get("is_batch"):
        groups = None
    elif "groups" in attrs:
        groups = attrs["groups"]
    else:  # instance norm, in which each channel is a group
        groups = x.shape[1]
    moments = _sums_over_planes(_moments, [x])
    if not moments:
        return None
    rough_mean, mean_error, square = moments
    mean = _means(rough_mean + mean_error, groups)
    # The variance of all the values is the mean of the planes' own variances, plus the variance of the planes' means.
    variance = _means(np.maximum(square - mean_error * mean_error, 0) + (rough_mean + mean_error - mean) ** 2, groups)
    centre = mean.astype(x.dtype)
    saved = Saved(groups, centre, mean - centre, 1 / np.sqrt(variance + eps))
    gain = weight.reshape(-1) * saved.scale
    if not math.isfinite(variance.sum() + gain.sum()):
        return None
    out = _on_pixels(_scale, [x], centre, gain, bias.reshape(-1) - saved.mean_error * gain)
    if out is None:
        return None
    if "groups" in attrs:
        return out, saved
    statistics = (each.astype(x.dtype).reshape(-1, *weight.shape) for each in (mean, variance))
    return (out, *statistics), saved


def normalise_vjp(
    op: Primitive, needs: Sequence[bool], g: np.ndarray, out: object, saved: Saved, *inputs: np.ndarray, **attrs: object
) -> Sequence[np.ndarray | None] | None:
    """Return the gradients of `x`, `weight` and `bias`, given the gradient `g` of the normalised result.

    With `u = (x - mean) * scale`, the result is `u * weight + bias`. The mean and the scale depend on `x` too, which
    gives the last two terms of the first line. The averages run over all the values that are normalised together:

        grad_x = scale * (g * weight - average(g * weight) - u * average(g * weight * u))
        grad_weight = sum(g * u)
        grad_bias = sum(g)

    Within a plane, the first line has the form `g * gain - (x - centre) * slope + offset`.
    """
    x, weight, _ = inputs
    groups, centre, mean_error, scale = saved
    g = dense(g)  # two kernels read `g`, and each would otherwise make its own copy
    totals = _sums_over_planes(_gradient_sums, [g, x], centre)
    if not totals:
        return None
    bias_grads, g_dot_centred = totals
    weight_grads = (g_dot_centred - mean_error * bias_grads) * scale
    gain = weight.reshape(-1) * scale
    pixels = math.prod(x.shape[2:])
    slope = _means(weight_grads * gain, groups) * scale / pixels
    offset = mean_error * slope - _means(bias_grads * gain, groups) / pixels
    if not math.isfinite(offset.sum()):
        return None
    x_grad = _on_pixels(_gradient, [g, x], centre, gain, slope, offset)
    if x_grad is None:
        return None
    parameter_grads = (each.sum(0).astype(x.dtype).reshape(weight.shape) for each in (weight_grads, bias_grads))
    return [x_grad, *parameter_grads]
