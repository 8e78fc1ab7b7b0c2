"""NumPy kernels for max pooling, and for the sum pooling from which average pooling is made.

NumPy is many times slower on strided slices than on contiguous ones. So these kernels compute a window at every pixel,
and only the last pass picks out the windows that the stride asks for. For a window of 2 with a stride of 2:

    row                              3  1  4  1  5  9
    maximum(row[:-1], row[1:])       3  4  4  5  9
    every second window              3     4     9

Images work in the same way. A *plane* is one channel of one image. Several padded planes are flattened into one long
row, in which the pixel below is just a shift by the padded width. Windows that run over the edge of a plane are
computed too, but are never picked. A window's *corner* is its first pixel. Along each axis, `window.kernel` is the
number of pixels that a window reads, and `window.span` is its length, including the gaps that dilation leaves.

A function whose name ends in `_vjp` (vector-Jacobian product) is a backward pass: it turns the gradient `g` of the op's
result into the gradients of the op's inputs. A forward function returns the result, and what to save for the backward
pass. Either may return `None`, and the op is then computed from its definition in terms of simpler ops.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from minigrad.core import Array, ArrayModule, sums
from minigrad.core.arrays import strided
from minigrad.core.kernel_registry import GradArrays, ResultAndSaved, register
from minigrad.nn.functional.pooling import MAX_POOL, SUM_POOL
from minigrad.nn.functional.windows import Sizes, Window
from minigrad.numpy_kernels.scratch import copy_lines, keep_freed_memory
from minigrad.ops.axes import SliceKey

CHUNK_BYTES = 1 << 18  # the planes are processed in chunks of about this size
Widths = tuple[tuple[int, int], ...]  # for each axis of the window, the padding before and after


def _element_strides(sizes: Sequence[int]) -> list[int]:
    """Return the strides, in elements, of a contiguous array of this shape: `[5, 1]` for the shape `(4, 5)`."""
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


class _Planes:
    """The layout of the input's planes, with their padding, as long rows.

    Attributes:
        sizes: The shape of a plane.
        padded: The shape of a plane with its padding.
        positions: The shape of a pooled plane, which is the number of windows along each axis.
        count: The number of planes.
        inside: The index that selects the real pixels of padded planes.
        pooled_shape: The shape of the op's result.
        chunk: The number of planes in a full chunk.
        chunks: The range of planes in each chunk.
    """

    def __init__(self, x: Array, window: Window, widths: Widths) -> None:
        keep_freed_memory()
        self.sizes = x.shape[-len(widths) :]
        self.positions = window.positions("pool", x.shape, widths)
        self.padded = tuple(map(sum, widths, self.sizes))
        self.count = math.prod(x.shape[: -len(widths)])
        self.inside: SliceKey = (..., *(slice(before, before + size) for (before, _), size in zip(widths, self.sizes)))
        self.pooled_shape = (*x.shape[: -len(widths)], *self.positions)
        self.chunk = min(self.count, max(1, CHUNK_BYTES // (math.prod(self.padded) * x.itemsize)))
        self.chunks = [slice(i, min(i + self.chunk, self.count)) for i in range(0, self.count, self.chunk)]
        self._strides = [math.prod(self.padded), *map(operator.mul, _element_strides(self.padded), window.stride)]

    def rows(self, x: Array, fill: float) -> Iterator[tuple[slice, Array]]:
        """Yield each chunk's range of planes, and those planes as one long row, padded with the value `fill`."""
        x = x.reshape(-1, *self.sizes)
        padded_planes = None if self.padded == self.sizes else np.full((self.chunk, *self.padded), fill, x.dtype)
        for chunk in self.chunks:
            part = x[chunk]
            if padded_planes is not None:
                copy_lines(padded_planes[: len(part)][self.inside], part)
            yield chunk, (part if padded_planes is None else padded_planes[: len(part)]).ravel()

    def corners(self, row: Array, chunk: slice) -> Array:
        """Return a view of `row` at the corners of the wanted windows, with the shape `(planes, *positions)`."""
        return strided(row, (chunk.stop - chunk.start, *self.positions), self._strides)


@functools.lru_cache(64)
def _doublings(window: Window, sizes: Sizes, padded: Sizes) -> list[tuple[int, int]]:
    """Return the shifts that grow a maximum from one pixel to the whole window, starting with the last axis.

    Taking the maximum of a row and a shifted copy of it can double the window each time. A window of 5 takes the shifts
    1, 2 and 1, after which the maxima cover 2, 4 and 5 pixels. Each pair gives one shift twice: as a distance in the
    flattened padded plane, and as a distance in the flattened plane without padding.
    """
    shifts: list[tuple[int, int]] = []
    for size, gap, step, padded_step in zip(
        window.kernel, window.dilation, _element_strides(sizes), _element_strides(padded)
    ):
        lengths = [min(1 << i, size - (1 << i)) for i in range((size - 1).bit_length())]
        shifts[:0] = [(n * gap * padded_step, n * gap * step) for n in lengths]
    return shifts


def max_pool(xp: ArrayModule, x: Array, window: Window, widths: Widths) -> ResultAndSaved | None:
    """Return each window's maximum, and save where the maximum lies. Of equal values, the first one wins.

    The place is saved as an offset from the window's corner, in the flattened plane without padding.
    """
    planes = _Planes(x, window, widths)
    shifts = _doublings(window, planes.sizes, planes.padded)
    # The loop below relies on a later pixel of a window having a larger offset. That fails if the window is wider than
    # the plane.
    if not shifts or any(span > size for span, size in zip(window.span[1:], planes.sizes[1:])):
        return None
    out = np.empty((planes.count, *planes.positions), x.dtype)
    offsets = np.empty(out.shape, np.min_scalar_type(sum(distance for _, distance in shifts)))
    for chunk, best in planes.rows(x, -np.inf):
        offset = None
        for shift, distance in shifts:
            wins = np.greater(best[shift:], best[:-shift]).view(np.uint8)
            best = np.maximum(best[:-shift], best[shift:])
            if offset is None:
                offset = wins * offsets.dtype.type(distance)
            else:
                # Where the shifted window wins, take its offset, which is the larger. Elsewhere `later` becomes 0.
                later = offset[shift:] + offsets.dtype.type(distance)
                offset = np.maximum(offset[:-shift], np.multiply(later, wins, later), out=later)
        out[chunk], offsets[chunk] = planes.corners(best, chunk), planes.corners(offset, chunk)
    # If a maximum is NaN or -inf, its offset may be wrong or may point into the padding, so the kernel declines.
    return (out.reshape(planes.pooled_shape), offsets) if out.min() > -np.inf else None


def max_pool_vjp(
    needs: Sequence[bool], g: Array, out: Array, offsets: Array, x: Array, window: Window, widths: Widths
) -> GradArrays:
    """Add each window's gradient to the pixel that held its maximum. All other pixels get zero."""
    sizes = x.shape[-len(widths) :]
    # Take `count` planes at a time, at 8 bytes for each index. `corners` has the flat index of each window's corner.
    count = min(len(offsets), max(1, CHUNK_BYTES // 8 // offsets[0].size))
    corners = np.arange(count) * math.prod(sizes)
    for windows, stride, (before, _), step in zip(offsets.shape[1:], window.stride, widths, _element_strides(sizes)):
        corners = np.add.outer(corners, (np.arange(windows) * stride - before) * step)
    grad = np.zeros(x.shape, x.dtype)
    g = g.reshape(offsets.shape)
    for start in range(0, len(offsets), count):
        winners = offsets[start : start + count].astype(np.intp)
        winners += corners[: len(winners)]
        np.add.at(grad.reshape(-1)[start * math.prod(sizes) :], winners.ravel(), g[start : start + count].ravel())
    return [grad]


def _window_sums(row: Array, window: Window, padded: Sizes) -> Array:
    """Return the sum of the window that starts at each pixel of a long row, by summing along one axis at a time."""
    for size, gap, step in zip(window.kernel, window.dilation, _element_strides(padded)):
        length = len(row) - (size - 1) * gap * step
        first, *rest = (row[i * gap * step :][:length] for i in range(size))
        row = functools.reduce(operator.iadd, rest[1:], first + rest[0]) if rest else first
    return row


def sum_pool(xp: ArrayModule, x: Array, window: Window, widths: Widths) -> ResultAndSaved | None:
    """Return each window's sum. Decline a large window, whose sum needs more care about rounding."""
    if sum(window.kernel) > sums.SHORT_SUM:
        return None
    planes = _Planes(x, window, widths)
    out = np.empty((planes.count, *planes.positions), x.dtype)
    for chunk, row in planes.rows(x, 0):
        out[chunk] = planes.corners(_window_sums(row, window, planes.padded), chunk)
    return out.reshape(planes.pooled_shape), planes


def sum_pool_vjp(
    needs: Sequence[bool], g: Array, out: Array, planes: _Planes, x: Array, window: Window, widths: Widths
) -> GradArrays:
    """Return, for each pixel, the sum of the gradients of all the windows that cover it.

    That is sum pooling again: put each window's gradient at the window's last pixel, with zeros elsewhere, and take the
    window sums of that row.
    """
    # This is the distance in the row from a window's first pixel to its last.
    far_corner = sum((span - 1) * step for span, step in zip(window.span, _element_strides(planes.padded)))
    row = np.zeros(planes.chunk * math.prod(planes.padded) + far_corner, x.dtype)
    grad = np.empty((planes.count, *planes.sizes), x.dtype)
    g = g.reshape(-1, *planes.positions)
    for chunk in planes.chunks:
        planes.corners(row[far_corner:], chunk)[...] = g[chunk]
        totals = _window_sums(row, window, planes.padded).reshape(-1, *planes.padded)
        copy_lines(grad[chunk], totals[: chunk.stop - chunk.start][planes.inside])
    return [grad.reshape(x.shape)]


register(MAX_POOL, "numpy", max_pool, max_pool_vjp)
register(SUM_POOL, "numpy", sum_pool, sum_pool_vjp)
