"""Pooling: the maximum or the mean of each window of a signal or an image, channel by channel.

Ordinary pooling is given the size of a window that slides over the last `spatial_ndim` axes (see `windows.py`). `_Pool`
checks the arguments and applies the op `MAX_POOL` or `SUM_POOL`. The functions `_max_pool` and `_sum_pool` define those
ops in simpler ops, and faster kernels may run in their place. *Adaptive* pooling is given the size of the output
instead, and chooses windows that cover the input.

`window.keys` gives one *key*, a tuple of slices, for each element of the window. `x[key]` holds the value under that
element at every position of the window.
"""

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

# An adaptive pool with equal windows is an ordinary pool, whose code grows with the window. Beyond this many elements
# in a window, the general method is better.
_LARGEST_PLAIN_WINDOW = 81


def _max_pool(x: Tensor, window: Window, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Return the maximum of each window. `widths` is the padding `(before, after)` of each spatial axis."""
    positions = window.positions("max_pool", x.shape, widths)
    x = padded(x, widths, fill=-math.inf)
    # The maximum is taken along one axis at a time, and `tie=1.0` gives the whole gradient of a tie to the earlier
    # operand. The last axis goes first, so that among equal values the first in row-major order gets the gradient.
    for axis in range(-1, -len(widths) - 1, -1):
        window_1d = Window(*((sizes[axis],) for sizes in window))
        keys = window_1d.keys((positions[axis],))
        # Each key is `(..., a slice)`, and `along` applies that slice to this axis.
        first, *rest = (x[along(x.ndim + axis, key)] for _, key in keys)
        x = functools.reduce(lambda a, b: run(MAXIMUM, a, b, tie=1.0), rest, first) if rest else first.copy()
    return x


def _sum_pool(x: Tensor, window: Window, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Return the sum of each window. A large window is added up in a wider dtype, to limit the rounding error."""
    wide = padded(cast(x, sums.accumulator_dtype(x.dtype, math.prod(window.kernel))), widths)
    first, *rest = (wide[key] for key in window.keys(window.positions("sum_pool", x.shape, widths)))
    return cast(sum(rest, first), x.dtype) if rest else first.copy()


MAX_POOL = inlined_composite("max_pool", _max_pool)
SUM_POOL = inlined_composite("sum_pool", _sum_pool)


class _Pool:
    """The checked arguments of one call of a pooling function, which say where the windows lie in the input.

    Attributes:
        x: The input, as floats.
        window: The kernel size, stride and dilation.
        padding: The padding that the caller asked for, on each side of each spatial axis.
        widths: The padding `(before, after)` that is applied. With `ceil_mode`, `after` may be larger than `padding`.
        positions: The number of windows along each spatial axis.
    """

    def __init__(
        self,
        name: str,
        spatial_ndim: int,
        input: TensorLike,
        kernel_size: ShapeLike,
        stride: ShapeLike | None,
        padding: ShapeLike,
        dilation: ShapeLike,
        ceil_mode: bool,
    ) -> None:
        (self.x,) = promote(input, floating=True)
        require_images(name, self.x, spatial_ndim)
        kernel = per_axis("kernel_size", kernel_size, spatial_ndim)
        self.padding = per_axis("padding", padding, spatial_ndim, least=0)
        strides = kernel if stride is None else per_axis("stride", stride, spatial_ndim)
        self.window = Window(kernel, strides, per_axis("dilation", dilation, spatial_ndim))
        if any(2 * n > size for n, size in zip(self.padding, kernel)):
            raise ShapeError(f"{name}'s padding {self.padding} can be at most half of its kernel, {kernel}.")
        self.widths = [(n, n) for n in self.padding]
        axes = zip(self.x.shape[-spatial_ndim:], self.padding, self.window.span, strides)
        for axis, (size, pad, span, step) in enumerate(axes):
            # `ceil_mode` keeps a last window that sticks out of the padded input by `overhang`, unless that window
            # would start in the padding at the end.
            overhang = (span - size - 2 * pad) % step
            last_start = size + 2 * pad + overhang - span
            if ceil_mode and last_start < size + pad:
                self.widths[axis] = (pad, pad + overhang)
        self.positions: Sizes = self.window.positions(name, self.x.shape, self.widths)

    def parts(self, x: Tensor, fill: float) -> list[Tensor]:
        """Pad `x` with `fill`, and return for each element of the window the slice of `x` that the element visits."""
        x = padded(x, self.widths, fill=fill)
        return [x[key] for key in self.window.keys(self.positions)]

    def max(self, return_indices: bool) -> Tensor | tuple[Tensor, Tensor]:
        """Return the maximum of each window, and with `return_indices` also its flat index within its channel."""
        out = apply(MAX_POOL, self.x, window=self.window, widths=tuple(self.widths))
        if not return_indices:
            return out
        parts = self.parts(self.x, -math.inf)
        plane = self.x.shape[-len(self.padding) :]
        # Slicing a grid of flat indices in the same way tells where each value came from. The padding gets -1.
        pixel_indices = self.parts(as_tensor(np.arange(math.prod(plane)).reshape(plane), int64, out.device), -1)
        # The loop goes backwards through the window, so the first element that equals the maximum is written last.
        indices = pixel_indices[-1]
        for part, pixel_index in zip(parts[::-1], pixel_indices[::-1]):
            indices = where(((part == out) | isnan(part)) & (pixel_index >= 0), pixel_index, indices)
        return out, indices

    def mean(self, count_include_pad: bool, divisor: int | None) -> Tensor:
        """Return the sum of each window, divided by `divisor` or else by the number of elements that count in it."""
        counts = np.ones(())
        sizes = self.x.shape[-len(self.padding) :]
        axes = zip(sizes, self.padding, self.window.kernel, self.window.stride, self.positions)
        for size, pad, kernel, step, window_count in axes:
            # Along this axis, the elements from -margin up to size + margin count.
            margin = pad if count_include_pad else 0
            starts = np.arange(window_count) * step - pad
            lengths = np.minimum(starts + kernel, size + margin) - np.maximum(starts, -margin)
            counts = np.multiply.outer(counts, lengths)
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
    r"""Return the largest value in each window of a signal.

    $$
    y_i = \max_{0 \le u < k} x_{s i + d u - p}
    $$

    Among equal values in a window, the first gets the whole gradient.

    Args:
        input: The input $x$.
        kernel_size: The number $k$ of elements in a window, along each axis.
        stride: The distance $s$ between windows. The default is `kernel_size`.
        padding: The number $p$ of elements of $-\infty$ on each side, at most half of `kernel_size`.
        dilation: The distance $d$ between the elements of a window.
        ceil_mode: Whether to round the output's size up instead of down, which keeps a last window that sticks out of
            the input. A window never starts in the padding at the end.
        return_indices: Whether to return a pair: the maxima, and the index of each along the input's last axis.

    Shapes:
        - Input: `(batch, channels, length)`. The batch axis is optional.
        - Output: `(batch, channels, (length + 2 * p - d * (k - 1) - 1) // s + 1)`.

    Examples:
        >>> F.max_pool1d(mg.tensor([[1.0, 3.0, 4.0, 2.0]]), 2).tolist()
        [[3.0, 4.0]]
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
    r"""Return the largest value in each window of an image.

    $$
    y_{i, j} = \max_{0 \le u, v < k} x_{s i + d u - p, \, s j + d v - p}
    $$

    Among equal values in a window, the first in row-major order gets the whole gradient. The kernel size, stride,
    padding and dilation are each one number, or a pair for the height and the width.

    Args:
        input: The input $x$.
        kernel_size: The number $k$ of elements in a window, along each axis.
        stride: The distance $s$ between windows. The default is `kernel_size`.
        padding: The number $p$ of elements of $-\infty$ on each side, at most half of `kernel_size`.
        dilation: The distance $d$ between the elements of a window.
        ceil_mode: Whether to round the output's size up instead of down, which keeps a last window that sticks out of
            the input. A window never starts in the padding at the end.
        return_indices: Whether to return a pair: the maxima, and the index `row * width + column` of each in the input.

    Shapes:
        - Input: `(batch, channels, height, width)`. The batch axis is optional.
        - Output: `(batch, channels, out_height, out_width)`. An axis of size `n` gets the size
          `(n + 2 * p - d * (k - 1) - 1) // s + 1`.

    Examples:
        >>> maxima, indices = F.max_pool2d(mg.tensor([[[1.0, 2.0], [9.0, 4.0]]]), 2, return_indices=True)
        >>> maxima.item(), indices.item()
        (9.0, 2)
    """
    return _Pool("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode).max(return_indices)


def avg_pool1d(
    input: TensorLike,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    r"""Return the mean of each window of a signal.

    $$
    y_i = \frac{1}{n} \sum_{u = 0}^{k - 1} x_{s i + u - p}
    $$

    Here $n$ is the number of elements that count in the window, which is $k$ except perhaps at the ends.

    Args:
        input: The input $x$.
        kernel_size: The number $k$ of elements in a window, along each axis.
        stride: The distance $s$ between windows. The default is `kernel_size`.
        padding: The number $p$ of zeros on each side, at most half of `kernel_size`.
        ceil_mode: Whether to round the output's size up instead of down, which keeps a last window that sticks out of
            the input. A window never starts in the padding at the end.
        count_include_pad: Whether the padding counts towards $n$. What sticks out under `ceil_mode` never counts.

    Shapes:
        - Input: `(batch, channels, length)`. The batch axis is optional.
        - Output: `(batch, channels, (length + 2 * p - k) // s + 1)`.

    Examples:
        >>> F.avg_pool1d(mg.tensor([[1.0, 3.0, 4.0, 2.0]]), 2).tolist()
        [[2.0, 3.0]]
    """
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
    r"""Return the mean of each window of an image.

    $$
    y_{i, j} = \frac{1}{n} \sum_{0 \le u, v < k} x_{s i + u - p, \, s j + v - p}
    $$

    Here $n$ is the number of elements that count in the window, which is its area except perhaps at the edges. The
    kernel size, stride and padding are each one number, or a pair for the height and the width.

    Args:
        input: The input $x$.
        kernel_size: The number $k$ of elements in a window, along each axis.
        stride: The distance $s$ between windows. The default is `kernel_size`.
        padding: The number $p$ of zeros on each side, at most half of `kernel_size`.
        ceil_mode: Whether to round the output's size up instead of down, which keeps a last window that sticks out of
            the input. A window never starts in the padding at the end.
        count_include_pad: Whether the padding counts towards $n$. What sticks out under `ceil_mode` never counts.
        divisor_override: A number to use as $n$ for every window.

    Shapes:
        - Input: `(batch, channels, height, width)`. The batch axis is optional.
        - Output: `(batch, channels, (height + 2 * p - k) // s + 1, (width + 2 * p - k) // s + 1)`.

    Examples:
        >>> F.avg_pool2d(mg.tensor([[[1.0, 2.0], [9.0, 4.0]]]), 2).tolist()
        [[[4.0]]]
    """
    pool = _Pool("avg_pool2d", 2, input, kernel_size, stride, padding, 1, ceil_mode)
    return pool.mean(count_include_pad, divisor_override)


def _output_shape(name: str, spatial_ndim: int, x: Tensor, output_size: int | Sequence[int | None]) -> Sizes:
    """Return the spatial shape of an adaptive pool's output. A None in `output_size` stands for the input's size."""
    require_images(name, x, spatial_ndim)
    if isinstance(output_size, Sequence) and len(output_size) == spatial_ndim:
        output_size = [size if n is None else n for n, size in zip(output_size, x.shape[-spatial_ndim:])]
    return per_axis("output_size", output_size, spatial_ndim)  # type: ignore[arg-type]


def _adaptive_mean(spatial_ndim: int, input: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Compute adaptive average pooling, one spatial axis at a time."""
    (x,) = promote(input, floating=True)
    out_shape = _output_shape(f"adaptive_avg_pool{spatial_ndim}d", spatial_ndim, x, output_size)
    for axis, n in enumerate(out_shape, x.ndim - spatial_ndim):
        size = x.shape[axis]
        if size % n == 0:
            # The windows have one length and do not overlap, so a reshape gives them an axis of their own.
            x = x.reshape(*x.shape[:axis], n, size // n, *x.shape[axis + 1 :]).mean(axis + 1)
        else:
            means = []
            for i in range(n):
                start = i * size // n
                end = -(-(i + 1) * size // n)  # a division that rounds up
                means.append(x[along(axis, slice(start, end))].mean(axis))
            x = stack(means, axis)
    return x


def adaptive_avg_pool1d(input: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    r"""Average a signal to a given length. Each output is the mean of one window, and the windows cover the input.

    $$
    y_i = \frac{1}{b_i - a_i} \sum_{u = a_i}^{b_i - 1} x_u,
    \quad a_i = \lfloor i L / n \rfloor, \quad b_i = \lceil (i + 1) L / n \rceil
    $$

    Windows overlap if $n$ does not divide the input's length $L$.

    Args:
        input: The signals $x$.
        output_size: The output's length $n$.

    Shapes:
        - Input: `(batch, channels, length)`. The batch axis is optional.
        - Output: `(batch, channels, output_size)`.

    Examples:
        >>> F.adaptive_avg_pool1d(mg.tensor([[1.0, 3.0, 7.0]]), 2).tolist()
        [[2.0, 5.0]]
    """
    return _adaptive_mean(1, input, output_size)


def adaptive_avg_pool2d(input: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    r"""Average an image to a given size. Each output is the mean of one window, and the windows cover the input.

    $$
    y_{i, j} = \frac{1}{|R_i| \, |C_j|} \sum_{u \in R_i} \sum_{v \in C_j} x_{u, v}
    $$

    Along an axis of size $L$ with $n$ outputs, window $i$ runs from $\lfloor i L / n \rfloor$ up to, but not including,
    $\lceil (i + 1) L / n \rceil$. $R_i$ is such a window of rows, and $C_j$ of columns.

    Args:
        input: The images $x$.
        output_size: The output's height and width, or one number for both. A None keeps that axis's size.

    Shapes:
        - Input: `(batch, channels, height, width)`. The batch axis is optional.
        - Output: `(batch, channels, out_height, out_width)`.

    Examples:
        >>> F.adaptive_avg_pool2d(mg.tensor([[[1.0, 2.0], [9.0, 4.0]]]), 1).tolist()  # global average pooling
        [[[4.0]]]
    """
    return _adaptive_mean(2, input, output_size)


def _adaptive_windows(size: int, count: int) -> np.ndarray:
    """Split an axis of `size` into `count` windows, and return a matrix with the indices of each window in a row.

    A short window repeats its last index to fill its row, which does not change its maximum.
    """
    starts = np.arange(count) * size // count
    ends = -(-np.arange(1, count + 1) * size // count)  # a division that rounds up
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)


def adaptive_max_pool2d(
    input: TensorLike, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    r"""Max-pool an image to a given size. Each output is the maximum of one window, and the windows cover the input.

    $$
    y_{i, j} = \max_{u \in R_i, \, v \in C_j} x_{u, v}
    $$

    Along an axis of size $L$ with $n$ outputs, window $i$ runs from $\lfloor i L / n \rfloor$ up to, but not including,
    $\lceil (i + 1) L / n \rceil$. $R_i$ is such a window of rows, and $C_j$ of columns. Among equal values in a window,
    the first in row-major order gets the whole gradient.

    Args:
        input: The images $x$.
        output_size: The output's height and width, or one number for both. A None keeps that axis's size.
        return_indices: Whether to return a pair: the maxima, and the index `row * width + column` of each in the input.

    Shapes:
        - Input: `(batch, channels, height, width)`. The batch axis is optional.
        - Output: `(batch, channels, out_height, out_width)`.

    Examples:
        >>> F.adaptive_max_pool2d(mg.tensor([[[1.0, 2.0], [9.0, 4.0]]]), (None, 1)).tolist()
        [[[2.0], [9.0]]]
    """
    (x,) = promote(input, floating=True)
    out_shape = _output_shape("adaptive_max_pool2d", 2, x, output_size)
    *leading, height, width = x.shape
    if not height * width:
        raise ShapeError(f"adaptive_max_pool2d has no values to choose from in shape {x.shape}.")
    window = height // out_shape[0], width // out_shape[1]
    if (
        not (height % out_shape[0] or width % out_shape[1] or return_indices)
        and math.prod(window) <= _LARGEST_PLAIN_WINDOW
    ):
        return max_pool2d(x, window)
    rows, columns = map(_adaptive_windows, (height, width), out_shape)
    # Each row of `pixel_indices` holds the flat indices of the pixels in one window.
    pixel_indices = (rows[:, None, :, None] * width + columns[:, None]).reshape(math.prod(out_shape), -1)
    flat = x.reshape(*leading, height * width)
    with no_grad():
        candidates = as_tensor(pixel_indices, int64, x.device)
        indices = candidates[np.arange(len(pixel_indices)), flat[..., pixel_indices].argmax(-1)]
    out = take_along_axis(flat, indices).reshape(*leading, *out_shape)
    return (out, indices.reshape(out.shape)) if return_indices else out
