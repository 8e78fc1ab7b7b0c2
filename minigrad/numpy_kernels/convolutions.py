"""Convolution, its transpose and their gradients, as products of matrices that stay in the cache."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Array, float64, sums
from minigrad.core.arrays import has_nan, strided
from minigrad.core.kernel_registry import register
from minigrad.nn.functional.convolution import CONVOLUTION, TRANSPOSED_CONVOLUTION, spread_sizes
from minigrad.nn.functional.windows import Window
from minigrad.numpy_kernels.scratch import channel_sums, copy_lines, keep_freed_memory, unless_nan

CHUNK_BYTES = 1 << 20  # of scratch memory at a time
# OpenBLAS is at its best on small products, for which it neither copies the operands nor wakes a thread.
SMALL_PRODUCT = 1_000_000  # multiplications
SMALL_RESULT = 1200  # elements, if the right side is transposed
NARROW, WIDE = 48, 512  # columns: the fewest that pay in a small product, and enough for a large one


class _Axis(NamedTuple):
    """Output `j` reads the input at `j * stride + offset`, for each offset. Outside the input lie zeros."""

    offsets: range
    stride: int


_POINT = _Axis(range(1), 1)


def _axes(window: Window, widths: Sequence[tuple[int, int]]) -> list[_Axis]:
    """Down and across. A sequence is an image of one row."""
    settings = zip(*window, widths)
    axes = [_Axis(range(-before, size * gap - before, gap), stride) for size, stride, gap, (before, _) in settings]
    return [_POINT, *axes][-2:]


def _images(x: Array, groups: int, count: int) -> Array:
    """As (batch, groups, channels, height, width), given how many axes the window has."""
    return x.reshape(-1, groups, x.shape[-count - 1] // groups, *(1, *x.shape[-count:])[-2:])


def _filters(weight: Array, groups: int) -> Array:
    """As (groups, outputs, height, width, inputs)."""
    return weight.reshape(groups, -1, weight.shape[1], *(1, *weight.shape[2:])[-2:]).transpose(0, 1, 3, 4, 2)


def _by_rows(images: Array) -> Array:
    """As (groups, height, channels, batch, width), the order in which the products take them."""
    return images.transpose(1, 3, 2, 0, 4)


def _inside(start: int, step: int, count: int, size: int) -> tuple[slice, slice]:
    """Which of `count` places, from `start` on, lie within `size`; and where they lie."""
    first = max(0, -(start // step))
    end = max(first, min(count, -((start - size) // step)))
    return slice(first, end), slice(start + first * step, start + end * step, step)


def _chunk(x: Array, y: Array, down: _Axis, across: _Axis) -> int:
    """How many images to take at a time."""
    (groups, inputs, height), (outputs, rows, width) = x.shape[1:4], y.shape[2:]
    inputs *= len(across.offsets)
    most = CHUNK_BYTES // (groups * (inputs * height + outputs * rows) * width * x.itemsize)
    if rows == 1:  # a sequence has no rows to share the Python around one small product
        return max(1, most)
    columns = SMALL_PRODUCT // (inputs * len(down.offsets) * outputs)
    if columns < max(NARROW, width):
        return max(1, WIDE // width)
    return max(1, NARROW // width, min(most, columns // width))


def _columns(x: Array, y: Array, down: _Axis, across: _Axis) -> Iterator[tuple[Array, Array]]:
    """Parts of the output `y`, by rows, each with the matrices of the pixels of `x` that its rows read.

    Each row of `x` is copied once for each offset across. The matrix of an output row is then a run of neighbouring
    rows, so the offsets down need no copies: the matrices overlap in memory (Cho and Brand, 2017).
    """
    is_point = down.offsets == across.offsets == range(1)
    under = x[..., :: down.stride, :: across.stride]
    if is_point and under.shape[3:] == y.shape[3:] and y.flags.c_contiguous and y[0, 0, 0].size >= NARROW:
        # A 1 by 1 filter needs no columns: take each whole image for a row.
        yield y.reshape(*y.shape[:3], 1, -1).swapaxes(0, 1), under.reshape(*x.shape[:3], -1).swapaxes(0, 1)
        return
    (groups, channels, height, width), step, lines = x.shape[1:], _chunk(x, y, down, across), np.empty((0,) * 6)
    gap = down.offsets.step if len(down.offsets) > 1 else down.stride
    sets = gap // math.gcd(gap, down.stride)  # with a dilation, each set of output rows reads rows of its own
    hop = down.stride * sets // gap
    taps = [divmod(offset, across.stride) for offset in across.offsets]
    spans = [(r, *_inside(shift, 1, y.shape[4], len(range(r, width, across.stride)))) for shift, r in taps]
    for first, start in itertools.product(range(min(sets, y.shape[3])), range(0, len(x), step)):
        part = _by_rows(y[start : start + step, :, :, first::sets])
        rows = (part.shape[1] - 1) * hop + len(down.offsets)
        places, wanted = _inside(down.offsets[0] + first * down.stride, gap, rows, height)
        if not start or lines.shape[4] != part.shape[3]:
            lines = np.zeros((groups, rows, len(spans), channels, *part.shape[3:]), x.dtype)
        pixels = x[start : start + step, :, :, wanted]  # a stride is slow, so each remainder is dealt out just once
        dealt = {r: _by_rows(np.ascontiguousarray(pixels[..., r :: across.stride])) for r in {r for _, r in taps}}
        for i, (r, into, taken) in enumerate(spans):
            copy_lines(lines[:, places, i, ..., into], dealt[r][..., taken])
        depth, length = len(spans) * channels, math.prod(part.shape[3:])
        shape = (*part.shape[:2], len(down.offsets) * depth, length)
        yield part, strided(lines, shape, (lines[0].size, hop * depth * length, length, 1))


def _slide(x: Array, filters: Array, y: Array, axes: Sequence[_Axis], bias: Sequence[Array] = ()) -> None:
    """Fill `y` with the convolution of `x`."""
    kernels = np.ascontiguousarray(filters).reshape(len(filters), 1, filters.shape[1], -1)
    for part, columns in _columns(x, y, *axes):
        products = sums.product(np, kernels, columns)
        if bias:  # NumPy is much quicker to repeat a whole matrix than a column
            products += bias[0].reshape(*kernels.shape[:3], 1).repeat(products.shape[-1], -1)
        copy_lines(part, products.reshape(part.shape))


def _reversed(axis: _Axis, first: int) -> tuple[list[int], _Axis]:
    """For the inputs `first`, `first + stride` and so on: the offsets that meet them, and the outputs that do."""
    taps = [i for i, offset in enumerate(axis.offsets) if (first - offset) % axis.stride == 0][::-1]
    start = (first - axis.offsets[taps[0]]) // axis.stride if taps else 0
    gap = axis.offsets.step // math.gcd(axis.offsets.step, axis.stride)
    return taps, _Axis(range(start, start + gap * len(taps), gap), 1)


def _spread(y: Array, filters: Array, x: Array, axes: Sequence[_Axis]) -> None:
    """Put the transposed convolution of `y` into the zeros of `x`: a plain one for each remainder of the strides."""
    if x.shape[2] < 8 and 4 * x.shape[2] <= y.shape[2]:
        _spread_thin(y, filters, x, *axes)
        return
    for firsts in itertools.product(*(range(min(axis.stride, size)) for axis, size in zip(axes, x.shape[3:]))):
        (rows, down), (columns, across) = map(_reversed, axes, firsts)
        part = x[..., firsts[0] :: axes[0].stride, firsts[1] :: axes[1].stride]
        if rows and columns:
            _slide(y, filters[:, :, rows][:, :, :, columns].swapaxes(1, 4), part, (down, across))


def _spread_thin(y: Array, filters: Array, x: Array, down: _Axis, across: _Axis) -> None:
    """Into so few channels, it is quicker to multiply first, and then to add each offset's share in its place."""
    shares = sums.product(np, filters.reshape(*filters.shape[:2], -1).mT, y.reshape(*y.shape[:3], -1))
    shares = shares.reshape(*y.shape[:2], *filters.shape[2:], *y.shape[3:])
    for (i, top), (j, left) in itertools.product(enumerate(down.offsets), enumerate(across.offsets)):
        rows, into_rows = _inside(top, down.stride, y.shape[3], x.shape[3])
        columns, into_columns = _inside(left, across.stride, y.shape[4], x.shape[4])
        x[..., into_rows, into_columns] += shares[:, :, i, j, :, rows, columns]


def _for_weight(x: Array, y: Array, weight: Array, axes: Sequence[_Axis]) -> Array:
    """The gradient of the weight that turns `x` into `y`, where one of the two is a gradient."""
    (groups, inputs), outputs = x.shape[1:3], y.shape[2]
    total: Array = np.zeros((), float64)
    depth = inputs if inputs >= 8 and inputs * outputs <= SMALL_RESULT else weight.size // (groups * outputs)
    band = max(1, 4 * CHUNK_BYTES // weight.nbytes)  # each row gives a whole weight's worth of products
    for part, columns in _columns(x, y, *axes):
        if not (rows := part)[0, 0].flags.c_contiguous:
            copy_lines(rows := np.empty(part.shape, y.dtype), part)
        columns = columns.reshape(*part.shape[:2], -1, depth, columns.shape[-1])
        rows = rows.reshape(*part.shape[:2], 1, outputs, -1).mT
        bands = (slice(start, start + band) for start in range(0, part.shape[1], band))
        products = (sums.product(np, columns[:, each], rows[:, each]) for each in bands)
        total = total + functools.reduce(operator.iadd, (sums.total(np, each, (1,), False) for each in products))
    total = total.reshape(groups, -1, inputs, outputs).transpose(0, 3, 2, 1)
    return total.astype(x.dtype, order="C").reshape(weight.shape)


def _for_bias(g: Array, bias: Sequence[Array]) -> list[Array]:
    return [channel_sums(g.reshape(-1, len(b), math.prod(g.shape[1 - b.ndim :]))).reshape(b.shape) for b in bias]


def convolution(xp: Any, x: Array, weight: Array, *bias: Array, window: Window, widths: Any, groups: int) -> Any:
    keep_freed_memory()
    count = len(widths)
    out = np.empty((*x.shape[: -count - 1], len(weight), *window.positions("conv", x.shape, widths)), x.dtype)
    _slide(
        _images(x, groups, count), _filters(weight, groups), _images(out, groups, count), _axes(window, widths), bias
    )
    return out, ()


def convolution_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, *bias: Array, **attrs: Any
) -> Any:
    axes, layout = _axes(attrs["window"], attrs["widths"]), (attrs["groups"], weight.ndim - 2)
    for_x, y = np.zeros(x.shape, x.dtype) if needs[0] else None, _images(g, *layout)
    if needs[0]:
        _spread(y, _filters(weight, attrs["groups"]), _images(for_x, *layout), axes)
    for_weight = _for_weight(_images(x, *layout), y, weight, axes) if needs[1] else None
    return unless_nan(for_x, for_weight, *_for_bias(g, bias))  # zeros lie around `g`, and zero times infinity is not


def transposed(
    xp: Any, x: Array, weight: Array, *bias: Array, window: Window, crops: Any, extra: Any, groups: int
) -> Any:
    keep_freed_memory()
    count, sizes = len(crops), (size - sum(crop) for size, crop in zip(spread_sizes(x.shape, window, extra), crops))
    out = np.zeros((*x.shape[: -count - 1], weight.shape[1] * groups, *sizes), x.dtype)
    _spread(_images(x, groups, count), _filters(weight, groups), _images(out, groups, count), _axes(window, crops))
    if bias:
        out += bias[0]
    return None if has_nan(out) else (out, ())


def transposed_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, *bias: Array, **attrs: Any
) -> Any:
    axes, layout = _axes(attrs["window"], attrs["crops"]), (attrs["groups"], weight.ndim - 2)
    for_x, y = np.empty(x.shape, x.dtype) if needs[0] else None, _images(g, *layout)
    if needs[0]:
        _slide(y, _filters(weight, attrs["groups"]), _images(for_x, *layout), axes)
    for_weight = _for_weight(y, _images(x, *layout), weight, axes) if needs[1] else None
    return unless_nan(for_x, for_weight, *_for_bias(g, bias))


register(CONVOLUTION, "numpy", convolution, convolution_vjp)
register(TRANSPOSED_CONVOLUTION, "numpy", transposed, transposed_vjp)
