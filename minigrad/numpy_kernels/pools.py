"""Pooling. NumPy is many times slower with a stride than without, so a window is taken at every pixel.

The images are then one long row, in which the window's elements are just offsets. Only the last pass has strides.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minigrad.core import Array, sums
from minigrad.core.arrays import strided
from minigrad.core.kernel_registry import register
from minigrad.nn.functional.pooling import MAX_POOL, SUM_POOL
from minigrad.nn.functional.windows import Sizes, Window
from minigrad.numpy_kernels.scratch import copy_lines, keep_freed_memory

CHUNK_BYTES = 1 << 18  # of images at a time
Widths = tuple[tuple[int, int], ...]


def _steps(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


class _Planes:
    """The channels of all the images, each with its padding."""

    def __init__(self, x: Array, window: Window, widths: Widths) -> None:
        keep_freed_memory()
        self.sizes, self.positions = x.shape[-len(widths) :], window.positions("pool", x.shape, widths)
        self.padded, self.count = tuple(map(sum, widths, self.sizes)), math.prod(x.shape[: -len(widths)])
        self.inside: Any = (..., *(slice(before, before + size) for (before, _), size in zip(widths, self.sizes)))
        self.pooled_shape = (*x.shape[: -len(widths)], *self.positions)
        self.chunk = min(self.count, max(1, CHUNK_BYTES // (math.prod(self.padded) * x.itemsize)))
        self.chunks = [slice(i, min(i + self.chunk, self.count)) for i in range(0, self.count, self.chunk)]
        self._strides = [math.prod(self.padded), *map(operator.mul, _steps(self.padded), window.stride)]

    def rows(self, x: Array, fill: float) -> Iterator[tuple[slice, Array]]:
        """A few at a time, as one long row."""
        x = x.reshape(-1, *self.sizes)
        room = None if self.padded == self.sizes else np.full((self.chunk, *self.padded), fill, x.dtype)
        for chunk in self.chunks:
            part = x[chunk]
            if room is not None:
                copy_lines(room[: len(part)][self.inside], part)
            yield chunk, (part if room is None else room[: len(part)]).ravel()

    def corners(self, row: Array, chunk: slice) -> Array:
        """A view of the places in such a row where the windows start."""
        return strided(row, (chunk.stop - chunk.start, *self.positions), self._strides)


@functools.lru_cache(64)
def _doublings(window: Window, sizes: Sizes, padded: Sizes) -> list[tuple[int, int]]:
    """The shifts by which one pixel grows into the window, the last axis first: in the padded image, and the image."""
    shifts: list[tuple[int, int]] = []
    for size, gap, step, padded_step in zip(window.kernel, window.dilation, _steps(sizes), _steps(padded)):
        lengths = [min(1 << i, size - (1 << i)) for i in range((size - 1).bit_length())]
        shifts[:0] = [(n * gap * padded_step, n * gap * step) for n in lengths]
    return shifts


def max_pool(xp: Any, x: Array, window: Window, widths: Widths) -> Any:
    """It saves the way from each window's corner to its winner."""
    planes = _Planes(x, window, widths)
    shifts = _doublings(window, planes.sizes, planes.padded)
    if not shifts or any(span > size for span, size in zip(window.span[1:], planes.sizes[1:])):
        return None  # what is later in the window must have the longer way
    out = np.empty((planes.count, *planes.positions), x.dtype)
    ways = np.empty(out.shape, np.min_scalar_type(sum(distance for _, distance in shifts)))
    for chunk, best in planes.rows(x, -np.inf):
        way = None
        for shift, distance in shifts:
            wins = np.greater(best[shift:], best[:-shift]).view(np.uint8)
            best = np.maximum(best[:-shift], best[shift:])
            if way is None:
                way = wins * ways.dtype.type(distance)
            else:
                later = way[shift:] + ways.dtype.type(distance)
                way = np.maximum(way[:-shift], np.multiply(later, wins, later), out=later)
        out[chunk], ways[chunk] = planes.corners(best, chunk), planes.corners(way, chunk)
    # With no NaN and no -inf, no winner lies in the padding.
    return (out.reshape(planes.pooled_shape), ways) if out.min() > -np.inf else None


def max_pool_vjp(
    needs: Sequence[bool], g: Array, out: Array, ways: Array, x: Array, window: Window, widths: Widths
) -> Any:
    sizes, count = x.shape[-len(widths) :], min(len(ways), max(1, CHUNK_BYTES // 8 // ways[0].size))
    corners = np.arange(count) * math.prod(sizes)
    for places, stride, (before, _), step in zip(ways.shape[1:], window.stride, widths, _steps(sizes)):
        corners = np.add.outer(corners, (np.arange(places) * stride - before) * step)
    grad, g = np.zeros(x.shape, x.dtype), g.reshape(ways.shape)
    for start in range(0, len(ways), count):
        places = ways[start : start + count].astype(np.intp)
        places += corners[: len(places)]
        np.add.at(grad.reshape(-1)[start * math.prod(sizes) :], places.ravel(), g[start : start + count].ravel())
    return [grad]


def _window_sums(row: Array, window: Window, padded: Sizes) -> Array:
    for size, gap, step in zip(window.kernel, window.dilation, _steps(padded)):
        length = len(row) - (size - 1) * gap * step
        first, *rest = (row[i * gap * step :][:length] for i in range(size))
        row = functools.reduce(operator.iadd, rest[1:], first + rest[0]) if rest else first
    return row


def sum_pool(xp: Any, x: Array, window: Window, widths: Widths) -> Any:
    if sum(window.kernel) > sums.SHORT_SUM:
        return None
    planes = _Planes(x, window, widths)
    out = np.empty((planes.count, *planes.positions), x.dtype)
    for chunk, row in planes.rows(x, 0):
        out[chunk] = planes.corners(_window_sums(row, window, planes.padded), chunk)
    return out.reshape(planes.pooled_shape), planes


def sum_pool_vjp(
    needs: Sequence[bool], g: Array, out: Array, planes: _Planes, x: Array, window: Window, widths: Widths
) -> Any:
    """With each gradient at the far corner of its window, these are the same sums."""
    reach = sum((span - 1) * step for span, step in zip(window.span, _steps(planes.padded)))
    row = np.zeros(planes.chunk * math.prod(planes.padded) + reach, x.dtype)
    grad, g = np.empty((planes.count, *planes.sizes), x.dtype), g.reshape(-1, *planes.positions)
    for chunk in planes.chunks:
        planes.corners(row[reach:], chunk)[...] = g[chunk]
        totals = _window_sums(row, window, planes.padded).reshape(-1, *planes.padded)
        copy_lines(grad[chunk], totals[: chunk.stop - chunk.start][planes.inside])
    return [grad.reshape(x.shape)]


register(MAX_POOL, "numpy", max_pool, max_pool_vjp)
register(SUM_POOL, "numpy", sum_pool, sum_pool_vjp)
