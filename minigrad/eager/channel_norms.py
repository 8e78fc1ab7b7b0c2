"""Batch, instance and group norm of images.

Batch norm mixes the examples, so its definition cannot be cut into tiles. But the work on the pixels can. Each channel
of each image is a row, and kernels sum over those rows and scale them. NumPy combines the few sums, in doubles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Primitive, Tensor
from minigrad.eager.kernels import run_on_rows
from minigrad.eager.tiles import rows_in_a_tile


def _moments(x: Tensor) -> tuple[Tensor, ...]:
    """A rough mean, what is left of the mean after that, and the mean square about the rough one."""
    rough = x.mean(1, keepdims=True)
    centred = x - rough
    return rough, centred.mean(1, keepdims=True), (centred * centred).mean(1, keepdims=True)


def _scale(x: Tensor, centre: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    return (x - centre) * gain + offset


def _gradient_sums(g: Tensor, x: Tensor, centre: Tensor) -> tuple[Tensor, ...]:
    return g.sum(1, keepdims=True), (g * (x - centre)).sum(1, keepdims=True)


def _gradient(g: Tensor, x: Tensor, centre: Tensor, gain: Tensor, slope: Tensor, offset: Tensor) -> Tensor:
    return g * gain - (x - centre) * slope + offset


def _on_planes(function: Callable[..., Any], images: Sequence[np.ndarray], figures: Sequence[np.ndarray] = ()) -> Any:
    """Each of `figures` broadcasts to (batch, channels). The results are (batch, channels, ...)."""
    (count, channels, *_), dtype = images[0].shape, images[0].dtype
    arrays = [x.reshape(count * channels, -1) for x in images]
    for figure in figures:
        arrays.append(np.empty((count * channels, 1), dtype))
        arrays[-1].reshape(count, channels)[...] = figure
    tile_rows = rows_in_a_tile(arrays[0].shape[1])
    found = run_on_rows(("a norm", function), function, arrays, [True] * len(arrays), tile_rows)
    return found and [each.reshape(count, channels, -1) for each in found]


def _means(values: np.ndarray, groups: int | None) -> np.ndarray:
    """From (batch, channels), the mean over all that is normalised together: the batch, or else a group."""
    if groups is None:
        return values.sum(0, keepdims=True) / len(values)
    grouped = values.reshape(len(values), groups, -1)
    return (grouped.sum(2) / grouped.shape[2]).repeat(grouped.shape[2], 1)


class Saved(NamedTuple):
    groups: int | None
    centre: np.ndarray  # the mean, rounded to the input's dtype
    rest: np.ndarray  # what that rounding has left out
    scale: np.ndarray  # one over the standard deviation


def normalise(
    op: Primitive, needs: Sequence[bool], x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, **attrs: Any
) -> Any:
    """The op's results, and what to save. Batch and instance norm give their mean and variance too."""
    groups = None if attrs.get("is_batch") else attrs.get("groups", x.shape[1])
    if not (moments := _on_planes(_moments, [x])):
        return None
    rough, rest, square = (each[..., 0].astype(np.float64) for each in moments)
    mean = _means(rough + rest, groups)
    variance = _means(np.maximum(square - rest * rest, 0) + (rough + rest - mean) ** 2, groups)
    centre = mean.astype(x.dtype)
    saved = Saved(groups, centre, mean - centre, 1 / np.sqrt(variance + eps))
    gain = weight.reshape(-1) * saved.scale
    if not math.isfinite(variance.sum() + gain.sum()):
        return None
    if not (found := _on_planes(_scale, [x], [centre, gain, bias.reshape(-1) - saved.rest * gain])):
        return None
    if "groups" in attrs:
        return found[0].reshape(x.shape), saved
    figures = (each.astype(x.dtype).reshape(-1, *weight.shape) for each in (mean, variance))
    return (found[0].reshape(x.shape), *figures), saved


def normalise_vjp(
    op: Primitive, needs: Sequence[bool], g: np.ndarray, out: Any, saved: Saved, *inputs: np.ndarray, **attrs: Any
) -> Any:
    (x, weight, _), (groups, centre, rest, scale) = inputs, saved
    g = np.ascontiguousarray(g)  # once for both passes
    if not (totals := _on_planes(_gradient_sums, [g, x], [centre])):
        return None
    for_bias, with_centred = (each[..., 0].astype(np.float64) for each in totals)
    for_weight = (with_centred - rest * for_bias) * scale
    gain, pixels = weight.reshape(-1) * scale, math.prod(x.shape[2:])
    slope = _means(for_weight * gain, groups) * scale / pixels
    offset = rest * slope - _means(for_bias * gain, groups) / pixels
    if not math.isfinite(offset.sum()):
        return None
    if not (found := _on_planes(_gradient, [g, x], [centre, gain, slope, offset])):
        return None
    shared = (each.sum(0).astype(x.dtype).reshape(weight.shape) for each in (for_weight, for_bias))
    return [found[0].reshape(x.shape), *shared]
