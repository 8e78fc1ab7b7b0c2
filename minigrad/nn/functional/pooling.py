"""Pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply, int64, no_grad, sums
from minigrad.core.errors import ShapeError
from minigrad.nn.functional.windows import Sizes, Window, padded, per_axis, require_images
from minigrad.ops.axes import ShapeLike, along
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import run
from minigrad.ops.joining import stack
from minigrad.ops.logic import isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.piecewise import MAXIMUM
from minigrad.ops.taking import take_along_axis

__all__ = ["adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool1d", "avg_pool2d"]
__all__ += ["max_pool1d", "max_pool2d"]


def _maxima(x: Tensor, window: Window, widths: Sequence[tuple[int, int]]) -> Tensor:
    positions, x = window.positions("max_pool", x.shape, widths), padded(x, widths, fill=-math.inf)
    # One axis at a time, and the last one first, so that of equal values the first in reading order wins.
    for axis in range(-1, -len(widths) - 1, -1):
        keys = Window(*((sizes[axis],) for sizes in window)).keys((positions[axis],))
        first, *rest = (x[along(x.ndim + axis, key)] for _, key in keys)
        x = functools.reduce(lambda a, b: run(MAXIMUM, a, b, tie=1.0), rest, first) if rest else first.copy()
    return x


def _totals(x: Tensor, window: Window, widths: Sequence[tuple[int, int]]) -> Tensor:
    wide = padded(cast(x, sums.running_type(x.dtype, math.prod(window.kernel))), widths)
    first, *rest = (wide[key] for key in window.keys(window.positions("sum_pool", x.shape, widths)))
    return cast(sum(rest, first), x.dtype) if rest else first.copy()


MAX_POOL, SUM_POOL = inlined_composite("max_pool", _maxima), inlined_composite("sum_pool", _totals)


class _Pool:
    """Where a pool's windows lie in `x`."""

    def __init__(
        self,
        name: str,
        count: int,
        input: TensorLike,
        kernel_size: ShapeLike,
        stride: ShapeLike | None,
        padding: ShapeLike,
        dilation: ShapeLike,
        ceil_mode: bool,
    ) -> None:
        (self.x,) = promote(input, floating=True)
        require_images(name, self.x, count)
        kernel, self.padding = per_axis("kernel_size", kernel_size, count), per_axis("padding", padding, count, least=0)
        strides = kernel if stride is None else per_axis("stride", stride, count)
        self.window = Window(kernel, strides, per_axis("dilation", dilation, count))
        if any(2 * n > size for n, size in zip(self.padding, kernel)):
            raise ShapeError(f"{name}'s padding {self.padding} can be at most half of its kernel, {kernel}.")
        self.widths = [(n, n) for n in self.padding]
        for axis, (size, n, span, step) in enumerate(
            zip(self.x.shape[-count:], self.padding, self.window.span, strides)
        ):
            overhang = (span - size - 2 * n) % step
            if ceil_mode and size + 2 * n + overhang - span < size + n:  # a last window may not start in the padding
                self.widths[axis] = (n, n + overhang)
        self.positions: Sizes = self.window.positions(name, self.x.shape, self.widths)

    def parts(self, x: Tensor, fill: float) -> list[Tensor]:
        x = padded(x, self.widths, fill=fill)
        return [x[key] for key in self.window.keys(self.positions)]

    def max(self, return_indices: bool) -> Tensor | tuple[Tensor, Tensor]:
        out = apply(MAX_POOL, self.x, window=self.window, widths=tuple(self.widths))
        if not return_indices:
            return out
        parts = self.parts(self.x, -math.inf)
        plane = self.x.shape[-len(self.padding) :]
        places = self.parts(as_tensor(np.arange(math.prod(plane)).reshape(plane), int64, out.device), -1)
        indices = places[-1]
        for part, place in zip(parts[::-1], places[::-1]):
            indices = where(((part == out) | isnan(part)) & (place >= 0), place, indices)
        return out, indices

    def mean(self, count_include_pad: bool, divisor: int | None) -> Tensor:
        counts = np.ones(())
        sizes = self.x.shape[-len(self.padding) :]
        for size, n, kernel, step, places in zip(sizes, self.padding, *self.window[:2], self.positions):
            starts, margin = np.arange(places) * step - n, n if count_include_pad else 0
            counts = np.multiply.outer(counts, np.minimum(starts + kernel, size + margin) - np.maximum(starts, -margin))
        return apply(SUM_POOL, self.x, window=self.window, widths=tuple(self.widths)) / (divisor or counts)


def max_pool1d(
    input: TensorLike,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    dilation: ShapeLike = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of `(batch, channels, length)`. The first of equal ones gets the gradient.

    With `return_indices`, also the flat position of each within its channel.
    """
    return _Pool("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode).max(return_indices)


def max_pool2d(
    input: TensorLike,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    dilation: ShapeLike = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `max_pool1d`, over `(batch, channels, height, width)`."""
    return _Pool("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode).max(return_indices)


def avg_pool1d(
    input: TensorLike,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of `(batch, channels, length)`."""
    return _Pool("avg_pool1d", 1, input, kernel_size, stride, padding, 1, ceil_mode).mean(count_include_pad, None)


def avg_pool2d(
    input: TensorLike,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `avg_pool1d`, over `(batch, channels, height, width)`."""
    pool = _Pool("avg_pool2d", 2, input, kernel_size, stride, padding, 1, ceil_mode)
    return pool.mean(count_include_pad, divisor_override)


def _cells(name: str, count: int, x: Tensor, output_size: int | Sequence[int | None]) -> Sizes:
    """How many cells an adaptive pool has along each axis."""
    require_images(name, x, count)
    if isinstance(output_size, Sequence) and len(output_size) == count:
        output_size = [size if n is None else n for n, size in zip(output_size, x.shape[-count:])]
    return per_axis("output_size", output_size, count)  # type: ignore[arg-type]


def _adaptive_mean(count: int, input: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    (x,) = promote(input, floating=True)
    for axis, n in enumerate(_cells(f"adaptive_avg_pool{count}d", count, x, output_size), x.ndim - count):
        size = x.shape[axis]
        if size % n == 0:
            x = x.reshape(*x.shape[:axis], n, size // n, *x.shape[axis + 1 :]).mean(axis + 1)
        else:
            x = stack(
                [x[along(axis, slice(i * size // n, -(-(i + 1) * size // n)))].mean(axis) for i in range(n)], axis
            )
    return x


def adaptive_avg_pool1d(input: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Means over as many stretches of the last axis as `output_size` says."""
    return _adaptive_mean(1, input, output_size)


def adaptive_avg_pool2d(input: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Means over a grid of `output_size` cells. `None` keeps an axis as it is."""
    return _adaptive_mean(2, input, output_size)


def _stretches(size: int, count: int) -> np.ndarray:
    """A row of positions for each of `count` stretches of an axis. A short one repeats its last position."""
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)


def adaptive_max_pool2d(
    input: TensorLike, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """The largest value in each of a grid of `output_size` cells. Ties and indices are as in `max_pool1d`."""
    (x,) = promote(input, floating=True)
    cells = _cells("adaptive_max_pool2d", 2, x, output_size)
    *leading, height, width = x.shape
    if not height * width:
        raise ShapeError(f"adaptive_max_pool2d has no values to choose from in shape {x.shape}.")
    rows, columns = map(_stretches, (height, width), cells)
    places = (rows[:, None, :, None] * width + columns[:, None]).reshape(math.prod(cells), -1)
    flat = x.reshape(*leading, height * width)
    with no_grad():
        indices = as_tensor(places, int64, x.device)[np.arange(len(places)), flat[..., places].argmax(-1)]
    out = take_along_axis(flat, indices).reshape(*leading, *cells)
    return (out, indices.reshape(out.shape)) if return_indices else out
