"""Convolution and max pooling."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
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

    So NumPy copies and adds long stretches, at the price of a few outputs that hang over the edge. With a stride,
    the image is first dealt out into one such row for each remainder.
    """

    padded: tuple[int, ...]  # of each row
    pieces: list[tuple[Any, Any]]  # for each row: which pixels it holds, and where they lie within the padding
    valid: tuple[Any, ...]  # the outputs that count
    grid: tuple[int, ...]  # all outputs
    offsets: list[int]
    length: int  # of all the rows, with room for the last offset

    @staticmethod
    @functools.lru_cache(256)
    def of(sizes: tuple[int, ...], window: Window, widths: tuple[tuple[int, int], ...]) -> _Flat:
        positions, strides = window.positions("conv", sizes, widths), window.stride
        padded = tuple(-(-sum(width, size) // step) for width, size, step in zip(widths, sizes, strides))
        axes = [[divmod(i * gap, step) for i in range(size)] for size, step, gap in zip(*window)]
        taps = [tuple(zip(*tap)) for tap in itertools.product(*axes)]  # each a shift and a remainder
        remainders = list(dict.fromkeys(remainder for _, remainder in taps))
        offsets = [
            int(np.ravel_multi_index((remainders.index(r), *shift), (len(remainders), *padded))) for shift, r in taps
        ]
        pieces = []
        for remainder in remainders:
            firsts = [(r - before) % step for r, (before, _), step in zip(remainder, widths, strides)]
            pixels = [range(first, size, step) for first, size, step in zip(firsts, sizes, strides)]
            starts = [(each.start + before) // each.step for each, (before, _) in zip(pixels, widths)]
            places = (slice(start, start + len(each)) for start, each in zip(starts, pixels))
            pieces.append(((..., *(slice(each.start, None, each.step) for each in pixels)), (..., *places)))
        grid = (positions[0], *padded[1:])
        length = max(math.prod(grid) + max(offsets), len(pieces) * math.prod(padded))
        return _Flat(padded, pieces, (..., *map(slice, positions)), grid, offsets, length)

    def pairs(self, x: Array, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Views of the same pixels in the image and in the rows."""
        planes = rows[..., : len(self.pieces) * math.prod(self.padded)].reshape(*rows.shape[:2], -1, *self.padded)
        return ((x[pixels], planes[:, :, i][places]) for i, (pixels, places) in enumerate(self.pieces))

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
    if groups != 1 or x.ndim != weight.ndim or weight[0].size > 8 * sums.SHORT_PRODUCT:
        return None
    keep_freed_memory()
    flat, outputs = _Flat.of(x.shape[2:], window, tuple(widths)), len(weight)
    rows = np.zeros((*x.shape[:2], flat.length), x.dtype)
    for pixels, places in flat.pairs(x, rows):
        places[...] = pixels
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
    for_x = np.zeros(x.shape, x.dtype) if needs[0] else None
    for pixels, places in flat.pairs(for_x, for_rows) if needs[0] else ():
        pixels[...] = places
    grads = [for_x, for_kernels.T.astype(x.dtype, order="C").reshape(weight.shape)]
    if bias:
        ones = filled(math.prod(g.shape[2:]), 1.0, g.dtype)
        each = dot(g.reshape(-1, len(ones)), ones).reshape(-1, outputs)
        grads.append(sums.total(np, each, (0,), False).reshape(bias[0].shape))
    return unless_nan(*grads)  # the overhang holds zeros, and zero times infinity is not


def _places(x: Array, axis: int, window: Window, count: int) -> list[Array]:
    """For each element of the window, all the places that it visits."""
    (size,), (stride,), (gap,) = window
    after = math.prod(x.shape[axis + 1 :])
    if size == stride and gap == 1 and count * size == x.shape[axis]:  # side by side, so NumPy needs no rows
        return list(x.reshape(-1, size, after).swapaxes(0, 1))
    return [x.reshape(-1, x.shape[axis], after)[:, key] for _, key in window.keys((count,))]


def running_maximum(xp: Any, x: Array, axis: int, window: Window, count: int) -> Any:
    (best, *rest), wins = _places(x, axis, window, count), []
    for values in rest:
        latest, best = best, np.maximum(best, values, order="C")
        wins.append(best != latest)
    return None if not rest or has_nan(best) else (best.reshape(*x.shape[:axis], count, *x.shape[axis + 1 :]), wins)


def running_maximum_vjp(needs: Sequence[bool], g: Array, out: Array, wins: Any, x: Array, **attrs: Any) -> Any:
    if not math.isfinite(np.vdot(g, g)):
        return None
    rest, is_tiled = g.reshape(wins[0].shape), wins[0].ndim == 2
    grad = (np.empty if is_tiled else np.zeros)(x.shape, g.dtype)
    for places, won in reversed(list(zip(_places(grad, **attrs), [None, *wins]))):
        taken = rest if won is None else rest * won
        np.copyto(places, taken) if is_tiled else np.add(places, taken, out=places)
        rest = rest if won is None else np.subtract(rest, taken, out=taken)
    return [grad]


register(CONVOLUTION, "numpy", convolution, convolution_vjp)
register(MAX_POOL, "numpy", running_maximum, running_maximum_vjp)
