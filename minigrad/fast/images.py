"""Convolution and max pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Array, float64, sums
from minigrad.core.arrays import has_nan
from minigrad.core.fast_forms import register
from minigrad.fast.scratch import dot, filled, keep_freed_memory, unless_nan
from minigrad.nn.functional.convolution import CONVOLUTION
from minigrad.nn.functional.pooling import MAX_POOL
from minigrad.nn.functional.windows import Window

CHUNK_BYTES = 1 << 20  # of columns at a time


class _Flat(NamedTuple):
    """A padded image as one long row. There, each element of the window is just an offset.

    So NumPy copies and adds long stretches, at the price of a few outputs that hang over the edge.
    """

    padded: tuple[int, ...]
    inside: tuple[Any, ...]  # the image within the padding
    valid: tuple[Any, ...]  # the outputs that count
    grid: tuple[int, ...]  # all outputs
    offsets: list[int]
    length: int  # of the row, with room for the last offset

    @staticmethod
    def of(x: Array, window: Window, widths: Sequence[tuple[int, int]]) -> _Flat:
        sizes = x.shape[2:]
        padded = tuple(sum(width, size) for width, size in zip(widths, sizes))
        positions = [size - span + 1 for size, span in zip(padded, window.span)]
        steps = [gap * math.prod(padded[axis + 1 :]) for axis, gap in enumerate(window.dilation)]
        places = itertools.product(*map(range, window.kernel))
        offsets = [sum(i * step for i, step in zip(place, steps)) for place in places]
        inside = (..., *(slice(before, before + size) for (before, _), size in zip(widths, sizes)))
        grid = (positions[0], *padded[1:])
        return _Flat(padded, inside, (..., *map(slice, positions)), grid, offsets, math.prod(grid) + offsets[-1])

    def image(self, rows: Array) -> Array:
        return rows[..., : math.prod(self.padded)].reshape(*rows.shape[:2], *self.padded)[self.inside]

    def columns(self, rows: Array, into: Array) -> Array:
        count = math.prod(self.grid)
        into = into[: len(rows)]
        for i, offset in enumerate(self.offsets):
            into[:, :, i] = rows[..., offset : offset + count]
        return into.reshape(len(rows), -1, count)

    def scratch(self, x: Array, outputs: int) -> tuple[Array, Array]:
        """Room for the columns and the outputs of as many images as stay in the cache."""
        shape = (x.shape[1], len(self.offsets), math.prod(self.grid))
        images = min(len(x), max(1, CHUNK_BYTES // ((math.prod(shape) + outputs * shape[2]) * x.itemsize)))
        return np.empty((images, *shape), x.dtype), np.zeros((images, outputs, *self.grid), x.dtype)


def convolution(xp: Any, x: Array, weight: Array, *bias: Array, window: Window, widths: Any, groups: int) -> Any:
    if groups != 1 or set(window.stride) != {1} or x.ndim != weight.ndim or weight[0].size > 8 * sums.SHORT_PRODUCT:
        return None
    keep_freed_memory()
    flat, outputs = _Flat.of(x, window, widths), len(weight)
    rows = np.zeros((*x.shape[:2], flat.length), x.dtype)
    flat.image(rows)[...] = x
    columns, wide = flat.scratch(x, outputs)
    out, kernels = np.empty((len(x), *wide[flat.valid].shape[1:]), x.dtype), weight.reshape(outputs, -1)
    for start in range(0, len(x), len(wide)):
        part = flat.columns(rows[start : start + len(wide)], columns)
        products = np.matmul(kernels, part, out=wide[: len(part)].reshape(len(part), outputs, -1))
        if bias:
            products += bias[0].reshape(outputs, 1)
        out[start : start + len(part)] = wide[: len(part)][flat.valid]
    return out, (flat, rows)


def convolution_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, *bias: Array, **attrs: Any
) -> Any:
    (flat, rows), outputs = saved, len(weight)
    columns, wide = flat.scratch(x, outputs)
    kernels, count = weight.reshape(outputs, -1), math.prod(flat.grid)
    for_rows, for_kernels = np.zeros_like(rows) if needs[0] else rows, np.zeros(kernels.shape[::-1], float64)
    for start in range(0, len(x), len(wide)):
        chunk = slice(start, start + len(wide))
        images = len(rows[chunk])
        wide[:images][flat.valid] = g[chunk]
        part = wide[:images].reshape(images, outputs, count)
        if needs[1]:
            for_kernels += sums.total(np, sums.product(np, flat.columns(rows[chunk], columns), part.mT), (0,), False)
        if needs[0]:
            np.matmul(kernels.T, part, out=columns[:images].reshape(images, -1, count))
            for i, offset in enumerate(flat.offsets):
                for_rows[chunk, :, offset : offset + count] += columns[:images, :, i]
    grads = [
        flat.image(for_rows).copy() if needs[0] else None,
        for_kernels.T.astype(x.dtype, order="C").reshape(weight.shape),
    ]
    if bias:
        ones = filled(math.prod(g.shape[2:]), 1.0, g.dtype)
        each = dot(g.reshape(-1, len(ones)), ones).reshape(-1, outputs)
        grads.append(sums.total(np, each, (0,), False).reshape(bias[0].shape))
    return unless_nan(*grads)  # the overhang holds zeros, and zero times infinity is not


def running_maximum(xp: Any, x: Array, axis: int, window: Window, count: int) -> Any:
    """For windows that lie side by side along one axis."""
    (size,), (stride,), (gap,) = window
    if size == 1 or size != stride or gap != 1 or count * size != x.shape[axis]:
        return None
    windows = x.reshape(-1, size, math.prod(x.shape[axis + 1 :]))
    best, wins = windows[:, 0], []
    for i in range(1, size):
        latest, best = best, np.maximum(best, windows[:, i], order="C")
        wins.append(best != latest)
    return None if has_nan(best) else (best.reshape(*x.shape[:axis], count, *x.shape[axis + 1 :]), wins)


def running_maximum_vjp(needs: Sequence[bool], g: Array, out: Array, wins: Any, x: Array, **attrs: Any) -> Any:
    if not math.isfinite(np.vdot(g, g)):
        return None
    rest = g.reshape(wins[0].shape)
    grad = np.empty((len(rest), len(wins) + 1, rest.shape[1]), g.dtype)
    for i, won in reversed(list(enumerate(wins, 1))):
        taken = rest * won
        grad[:, i] = taken
        rest = np.subtract(rest, taken, out=taken)
    grad[:, 0] = rest
    return [grad.reshape(x.shape)]


register(CONVOLUTION, "numpy", convolution, convolution_vjp)
register(MAX_POOL, "numpy", running_maximum, running_maximum_vjp)
