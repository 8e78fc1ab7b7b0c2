"""NumPy kernels for convolution and transposed convolution, as matrix products that stay in the processor's cache.

A convolution becomes a matrix product if the pixels that each output reads are copied into one column of a *patch
matrix*. The usual method, im2col, copies each pixel once for each element of the filter. This file copies it only once
for each column of the filter (Cho and Brand, 2017, "MEC: Memory-efficient Convolution for Deep Neural Network"). For a
2 by 2 filter:

    image      copied lines      patch matrix of      patch matrix of
                                 output row 0         output row 1
    a b c      a b               a b
    d e f      b c               b c
    g h i      d e               d e                  d e
               e f               e f                  e f
               g h                                    g h
               h i                                    h i

Each output row is the flattened filter times that row's patch matrix. The matrices overlap, so all are views of the
same copy. A *line* is a row of that copy, and so of a patch matrix, whereas *row* below means a row of an image. More
channels add more lines, and a batch of images makes the lines longer.

The backward passes, or *vjps* (vector-Jacobian products), use the same machinery. A convolution is linear in its input,
so the input's gradient is the transposed convolution of the output's gradient `g`, and the other way round. The
weight's gradient is the product of the patch matrices and `g`.

In the helpers, `x` is always on the input side of an ordinary convolution, and `y` on the output side. Both have the
shape `(batch, groups, channels, height, width)`. `down` and `across` describe the window's two axes.

A kernel that returns `None` declines the call, and the op's definition or derivative rule runs instead (see
`core/kernel_registry.py`).
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Array, ArrayModule, float64, sums
from minigrad.core.arrays import has_nan, strided
from minigrad.core.kernel_registry import GradArrays, ResultAndSaved, register
from minigrad.nn.functional.convolution import CONVOLUTION, TRANSPOSED_CONVOLUTION, uncropped_output_sizes
from minigrad.nn.functional.windows import Sizes, Window
from minigrad.numpy_kernels.scratch import channel_sums, copy_lines, keep_freed_memory, unless_nan

CHUNK_BYTES = 1 << 20  # roughly how much scratch memory is in use at a time
# OpenBLAS, which does NumPy's products, is at its best on small ones: it neither copies their operands nor wakes a
# thread. A product is small if it has at most this many multiplications.
SMALL_PRODUCT = 1_000_000
# If the right operand is transposed, the result of a small product must also have at most this many elements.
SMALL_RESULT = 1200
NARROW = 48  # the fewest columns for which a small product pays
WIDE = 512  # the number of columns that is enough for a large product

Widths = Sequence[tuple[int, int]]  # for each axis of the window, a number of pixels before and after


class _Axis(NamedTuple):
    """How the window moves along one axis. Output `j` reads the input at `j * stride + offset`, for each offset.

    A filter of size 3 with a padding of 1 has the offsets -1, 0 and 1. A position outside the input reads as zero.
    """

    offsets: range
    stride: int


_SINGLE_ROW = _Axis(range(1), 1)  # the vertical axis of a sequence, which is treated as an image with one row


def _axes(window: Window, widths: Widths) -> list[_Axis]:
    """Return the window's vertical and horizontal axes. `widths` has the padding before and after each axis."""
    settings = zip(*window, widths)
    axes = [_Axis(range(-before, size * gap - before, gap), stride) for size, stride, gap, (before, _) in settings]
    return [_SINGLE_ROW, *axes][-2:]


def _as_images(x: Array, groups: int, count: int) -> Array:
    """Return `x` as `(batch, groups, channels, height, width)`. `count` is the number of the window's axes."""
    return x.reshape(-1, groups, x.shape[-count - 1] // groups, *(1, *x.shape[-count:])[-2:])


def _as_filters(weight: Array, groups: int) -> Array:
    """Return the weight as `(groups, output channels, height, width, input channels)`."""
    return weight.reshape(groups, -1, weight.shape[1], *(1, *weight.shape[2:])[-2:]).transpose(0, 1, 3, 4, 2)


def _by_rows(images: Array) -> Array:
    """Return the images as `(groups, height, channels, batch, width)`, the order that the products need."""
    return images.transpose(1, 3, 2, 0, 4)


def _inside(start: int, step: int, count: int, size: int) -> tuple[slice, slice]:
    """Of the positions `start + i * step` for `i` in `range(count)`, find those that lie in `range(size)`.

    Return a slice of their numbers `i`, and a slice of the positions themselves. The others are in the padding.
    """
    first = max(0, -(start // step))
    end = max(first, min(count, -((start - size) // step)))
    return slice(first, end), slice(start + first * step, start + end * step, step)


def _images_at_a_time(x: Array, y: Array, down: _Axis, across: _Axis) -> int:
    """Return how many images to put side by side in a patch matrix. Each image adds `width` columns."""
    groups, inputs, height = x.shape[1:4]
    outputs, rows, width = y.shape[2:]
    lines_per_row = inputs * len(across.offsets)
    most = CHUNK_BYTES // (groups * (lines_per_row * height + outputs * rows) * width * x.itemsize)
    # An image's rows are all multiplied in one NumPy call, and share its overhead. A sequence has only one row, so it
    # needs as large a product as the memory allows.
    if rows == 1:
        return max(1, most)
    columns = SMALL_PRODUCT // (lines_per_row * len(down.offsets) * outputs)
    if columns < max(NARROW, width):  # a small product would be too narrow, so make a large product
        return max(1, WIDE // width)
    return max(1, NARROW // width, min(most, columns // width))


def _patch_matrices(x: Array, y: Array, down: _Axis, across: _Axis) -> Iterator[tuple[Array, Array]]:
    """Yield views that together cover `y`, each with the patch matrices of the pixels of `x` that its rows read.

    A view has the shape `(groups, rows, channels, images, width)`. Its matrices are valid until the next yield, and
    have the shape `(groups, rows, filter height * filter width * input channels, images * width)`.
    """
    is_1_by_1 = down.offsets == across.offsets == range(1)
    sampled = x[..., :: down.stride, :: across.stride]
    if is_1_by_1 and sampled.shape[3:] == y.shape[3:] and y.flags.c_contiguous and y[0, 0, 0].size >= NARROW:
        # For a 1 by 1 filter, an image is its own patch matrix. So each whole image is treated as one row.
        yield y.reshape(*y.shape[:3], 1, -1).swapaxes(0, 1), sampled.reshape(*x.shape[:3], -1).swapaxes(0, 1)
        return
    groups, channels, height, width = x.shape[1:]
    images_at_a_time = _images_at_a_time(x, y, down, across)
    lines = np.empty((0,) * 6)  # a placeholder until the first iteration of the loop

    # A dilated filter reads only every `gap`-th input row, and the lines of a patch matrix must be neighbours in the
    # copy. So the output rows are divided into interleaved sets, and each set gets a copy of just the rows that it
    # reads. With a dilation of 2 and a stride of 1, the even output rows form one set, and the odd rows another.
    gap = down.offsets.step if len(down.offsets) > 1 else down.stride
    sets = gap // math.gcd(gap, down.stride)
    hop = down.stride * sets // gap  # the number of copied rows from one patch matrix to the next

    # Strided copies are slow. So the input's columns are first split by their remainder `r` modulo the stride. Each
    # column of the filter then reads a contiguous run of one of those arrays, moved by `shift`.
    shifts_and_remainders = [divmod(offset, across.stride) for offset in across.offsets]
    remainders = {r for _, r in shifts_and_remainders}
    # For each column of the filter: its remainder, the part of a line to fill, and the run to fill that part from.
    spans = [
        (r, *_inside(shift, 1, y.shape[4], len(range(r, width, across.stride)))) for shift, r in shifts_and_remainders
    ]

    for first, start in itertools.product(range(min(sets, y.shape[3])), range(0, len(x), images_at_a_time)):
        part = _by_rows(y[start : start + images_at_a_time, :, :, first::sets])
        rows = (part.shape[1] - 1) * hop + len(down.offsets)
        into_rows, input_rows = _inside(down.offsets[0] + first * down.stride, gap, rows, height)
        # The padding is never written, so it stays zero, and `lines` is reused while the layout stays the same.
        if not start or lines.shape[4] != part.shape[3]:
            lines = np.zeros((groups, rows, len(spans), channels, *part.shape[3:]), x.dtype)
        pixels = x[start : start + images_at_a_time, :, :, input_rows]
        by_remainder = {r: _by_rows(np.ascontiguousarray(pixels[..., r :: across.stride])) for r in remainders}
        for i, (r, into_columns, input_columns) in enumerate(spans):
            copy_lines(lines[:, into_rows, i, ..., into_columns], by_remainder[r][..., input_columns])

        lines_per_row = len(spans) * channels
        length = math.prod(part.shape[3:])
        shape = (*part.shape[:2], len(down.offsets) * lines_per_row, length)
        yield part, strided(lines, shape, (lines[0].size, hop * lines_per_row * length, length, 1))


def _convolve(x: Array, filters: Array, y: Array, axes: Sequence[_Axis], bias: Sequence[Array] = ()) -> None:
    """Fill `y` with the convolution of `x`. `bias` holds one array or none."""
    flat_filters = np.ascontiguousarray(filters).reshape(len(filters), 1, filters.shape[1], -1)
    for part, patches in _patch_matrices(x, y, *axes):
        products = sums.product(np, flat_filters, patches)  # this is `@`, with less rounding in long sums
        if bias:  # NumPy is much quicker to broadcast a whole matrix than a single column
            products += bias[0].reshape(*flat_filters.shape[:3], 1).repeat(products.shape[-1], -1)
        copy_lines(part, products.reshape(part.shape))


def _transposed_axis(axis: _Axis, first: int) -> tuple[list[int], _Axis]:
    """Describe the transposed convolution along one axis, for the positions `first`, `first + stride`, ... of `x`.

    Only some elements of the filter ever meet those positions. Return the indices of those elements, in reverse order,
    and the axis of an ordinary convolution of `y` with them, whose stride is 1.
    """
    elements = [i for i, offset in enumerate(axis.offsets) if (first - offset) % axis.stride == 0][::-1]
    start = (first - axis.offsets[elements[0]]) // axis.stride if elements else 0
    gap = axis.offsets.step // math.gcd(axis.offsets.step, axis.stride)
    return elements, _Axis(range(start, start + gap * len(elements), gap), 1)


def _convolve_transposed(y: Array, filters: Array, x: Array, axes: Sequence[_Axis]) -> None:
    """Fill `x`, which must hold zeros, with the transposed convolution of `y`.

    With a stride of 2, the even and the odd positions of `x` meet different elements of the filter. So each remainder
    modulo the strides gets its own ordinary convolution, with its elements of the filter flipped.
    """
    if x.shape[2] < 8 and 4 * x.shape[2] <= y.shape[2]:  # `x` has few channels, as an RGB image does
        _convolve_transposed_thin(y, filters, x, *axes)
        return
    for firsts in itertools.product(*(range(min(axis.stride, size)) for axis, size in zip(axes, x.shape[3:]))):
        (rows, down), (columns, across) = map(_transposed_axis, axes, firsts)
        part = x[..., firsts[0] :: axes[0].stride, firsts[1] :: axes[1].stride]
        if rows and columns:
            _convolve(y, filters[:, :, rows][:, :, :, columns].swapaxes(1, 4), part, (down, across))


def _convolve_transposed_thin(y: Array, filters: Array, x: Array, down: _Axis, across: _Axis) -> None:
    """Add the transposed convolution of `y` to `x`, in the way that is quicker when `x` has few channels.

    One product gives what each element of the filter contributes, and each contribution is then added in its place.
    """
    shares = sums.product(np, filters.reshape(*filters.shape[:2], -1).mT, y.reshape(*y.shape[:3], -1))
    shares = shares.reshape(*y.shape[:2], *filters.shape[2:], *y.shape[3:])
    for (i, top), (j, left) in itertools.product(enumerate(down.offsets), enumerate(across.offsets)):
        rows, into_rows = _inside(top, down.stride, y.shape[3], x.shape[3])
        columns, into_columns = _inside(left, across.stride, y.shape[4], x.shape[4])
        x[..., into_rows, into_columns] += shares[:, :, i, j, :, rows, columns]


def _weight_grad(x: Array, y: Array, weight: Array, axes: Sequence[_Axis]) -> Array:
    """Return the weight's gradient: the sum, over all rows and images, of `patches @ y.T`.

    For a convolution, `x` is the op's input and `y` is the gradient of its result. For a transposed convolution, `y` is
    the op's input and `x` is the gradient of its result.
    """
    groups, inputs = x.shape[1:3]
    outputs = y.shape[2]
    total: Array = np.zeros((), float64)
    # One product takes `depth` lines of a patch matrix. Each element of the filter has `inputs` lines, and gets its own
    # product if they are not too few and the result is small enough for OpenBLAS's quick path. Otherwise one product
    # takes the whole patch matrix.
    depth = inputs if inputs >= 8 and inputs * outputs <= SMALL_RESULT else weight.size // (groups * outputs)
    # Each output row gives a product as large as the weight, so only `band` rows are multiplied at a time.
    band = max(1, 4 * CHUNK_BYTES // weight.nbytes)
    for part, patches in _patch_matrices(x, y, *axes):
        rows = part
        if not part[0, 0].flags.c_contiguous:
            rows = np.empty(part.shape, y.dtype)
            copy_lines(rows, part)
        patches = patches.reshape(*part.shape[:2], -1, depth, patches.shape[-1])
        rows = rows.reshape(*part.shape[:2], 1, outputs, -1).mT
        bands = (slice(start, start + band) for start in range(0, part.shape[1], band))
        products = (sums.product(np, patches[:, each], rows[:, each]) for each in bands)
        band_sums = (sums.total(np, product, (1,), False) for product in products)
        total = total + functools.reduce(operator.iadd, band_sums)
    total = total.reshape(groups, -1, inputs, outputs).transpose(0, 3, 2, 1)
    return total.astype(x.dtype, order="C").reshape(weight.shape)


def _bias_grad(g: Array, bias: Sequence[Array]) -> list[Array]:
    """Return a list with the bias's gradient, the sum of `g` for each channel, or an empty list for no bias."""
    return [channel_sums(g.reshape(-1, len(b), math.prod(g.shape[1 - b.ndim :]))).reshape(b.shape) for b in bias]


def convolution(
    xp: ArrayModule, x: Array, weight: Array, *bias: Array, window: Window, widths: Widths, groups: int
) -> ResultAndSaved:
    """Return the convolution, and `()` since nothing is saved. `widths` has the padding around each axis."""
    keep_freed_memory()  # so that each step need not get its large arrays from the operating system again
    count = len(widths)
    out = np.empty((*x.shape[: -count - 1], len(weight), *window.positions("conv", x.shape, widths)), x.dtype)
    images = _as_images(x, groups, count)
    _convolve(images, _as_filters(weight, groups), _as_images(out, groups, count), _axes(window, widths), bias)
    return out, ()


def convolution_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: tuple[()], x: Array, weight: Array, *bias: Array, **attrs: Any
) -> GradArrays | None:
    axes = _axes(attrs["window"], attrs["widths"])
    layout = (attrs["groups"], weight.ndim - 2)
    x_grad = np.zeros(x.shape, x.dtype) if needs[0] else None
    g_images = _as_images(g, *layout)
    if needs[0]:
        _convolve_transposed(g_images, _as_filters(weight, attrs["groups"]), _as_images(x_grad, *layout), axes)
    weight_grad = _weight_grad(_as_images(x, *layout), g_images, weight, axes) if needs[1] else None
    # This kernel pads `g` with zeros, and a zero times an infinite weight gives a NaN that the definition would not.
    return unless_nan(x_grad, weight_grad, *_bias_grad(g, bias))


def transposed(
    xp: ArrayModule, x: Array, weight: Array, *bias: Array, window: Window, crops: Widths, extra: Sizes, groups: int
) -> ResultAndSaved | None:
    """Return the transposed convolution, or `None` if it has a NaN, which may have come from this kernel's own padding.

    `crops` says how much is cut from both ends of each axis of the result, and `extra` how much is added at the end.
    """
    keep_freed_memory()  # so that each step need not get its large arrays from the operating system again
    count = len(crops)
    sizes = (size - sum(crop) for size, crop in zip(uncropped_output_sizes(x.shape, window, extra), crops))
    out = np.zeros((*x.shape[: -count - 1], weight.shape[1] * groups, *sizes), x.dtype)
    images = _as_images(x, groups, count)
    _convolve_transposed(images, _as_filters(weight, groups), _as_images(out, groups, count), _axes(window, crops))
    if bias:
        out += bias[0]
    return None if has_nan(out) else (out, ())


def transposed_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: tuple[()], x: Array, weight: Array, *bias: Array, **attrs: Any
) -> GradArrays | None:
    axes = _axes(attrs["window"], attrs["crops"])
    layout = (attrs["groups"], weight.ndim - 2)
    x_grad = np.empty(x.shape, x.dtype) if needs[0] else None
    g_images = _as_images(g, *layout)
    if needs[0]:
        _convolve(g_images, _as_filters(weight, attrs["groups"]), _as_images(x_grad, *layout), axes)
    weight_grad = _weight_grad(g_images, _as_images(x, *layout), weight, axes) if needs[1] else None
    return unless_nan(x_grad, weight_grad, *_bias_grad(g, bias))


register(CONVOLUTION, "numpy", convolution, convolution_vjp)
register(TRANSPOSED_CONVOLUTION, "numpy", transposed, transposed_vjp)
