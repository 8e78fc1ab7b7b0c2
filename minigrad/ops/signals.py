"""Ops on a function that is known only by its samples: differences, integrals, interpolation and convolution.

They are all written in other tensor ops, which supply their derivatives.
"""

from __future__ import annotations

import math
import operator

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import advises_on_dim, along, one_axis
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.grids import atleast_1d
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.ordering import argsort
from minigrad.ops.repeats import pad
from minigrad.ops.searching import searchsorted
from minigrad.ops.views import broadcast_to

__all__ = ["convolve", "diff", "interp", "trapezoid"]

# `convolve` works through a long filter in parts, so that it holds no more than about this many products at once.
PRODUCTS_AT_ONCE = 1 << 22
# `convolve` cuts a long signal into blocks of at least this many samples.
_LEAST_BLOCK = 256
# `interp` refuses a shorter period than this, which is just above the smallest normal float32.
_SHORTEST_PERIOD = 1e-37


@advises_on_dim
def diff(
    a: TensorLike, n: int = 1, axis: int = -1, prepend: TensorLike | None = None, append: TensorLike | None = None
) -> Tensor:
    """Return the differences between neighbours along `axis`: `a[i + 1] - a[i]`. For bools, whether they differ.

    Args:
        a: The values.
        n: How many times to take differences. Each time, the axis gets shorter by one.
        axis: The axis along which the neighbours lie.
        prepend: A number or a tensor to join on before `a`, ahead of taking the differences.
        append: A number or a tensor to join on after `a`.

    Examples:
        >>> mg.diff([1, 4, 9])
        tensor([3, 5])
    """
    if operator.index(n) < 0:
        raise ValueError(f"diff cannot take {n} differences.")
    x = as_tensor(a)
    axis = one_axis("diff", axis, x.shape)
    if n and (prepend is not None or append is not None):
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = promote(*(part for part in (prepend, x, append) if part is not None))
        x = concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x


@advises_on_dim
def trapezoid(y: TensorLike, x: TensorLike | None = None, dx: TensorLike = 1.0, axis: int = -1) -> Tensor:
    """Return the integral of the samples `y` along `axis`, by the trapezoidal rule.

    Args:
        y: The values of the function.
        x: The points at which the function was sampled: a vector, or a tensor that broadcasts against `y`.
        dx: The distance between samples, which is used if `x` is not given.
        axis: The axis along which the samples lie.

    Examples:
        >>> mg.trapezoid([0.0, 1.0, 2.0])
        tensor(2.)
    """
    heights, widths = promote(y, dx if x is None else x, floating=True)
    problem = f"trapezoid of shapes {heights.shape} and {widths.shape}"
    # The axis is counted from the end, as a negative number, so that it is the same axis in shapes that broadcast.
    from_end = one_axis("trapezoid", axis, heights.shape) - heights.ndim
    if x is not None:
        widths = widths.reshape(widths.size, *[1] * (-1 - from_end)) if widths.ndim == 1 else widths
        if widths.ndim < -from_end or widths.shape[from_end] != heights.shape[from_end]:
            raise ShapeError(f"{problem} needs one place for each sample along axis {axis}.")
        widths = diff(widths, axis=from_end)
    axis = heights.ndim + from_end
    sums = heights[along(axis, slice(1, None))] + heights[along(axis, slice(-1))]
    broadcast_shapes(problem, sums.shape, widths.shape)
    return (widths * sums).sum(from_end) / 2


def between(low: Tensor, high: Tensor, fraction: Tensor) -> Tensor:
    """Return the point that is `fraction` of the way from `low` to `high`.

    Measuring from the nearer end makes the result exact at both ends, and when the ends are equal. If the gap between
    the ends is not finite, their weighted sum is used instead. In that sum, `chain` multiplies like `*`, except that a
    weight of 0 gives 0 even at an infinite end.
    """
    gap = high - low
    from_nearer_end = where(fraction < 0.5, low + fraction * gap, high - (1 - fraction) * gap)
    return where(isfinite(gap), from_nearer_end, chain(1 - fraction, low) + chain(fraction, high))


def interp(
    x: TensorLike,
    xp: TensorLike,
    fp: TensorLike,
    left: TensorLike | None = None,
    right: TensorLike | None = None,
    period: float | None = None,
) -> Tensor:
    """Return the values at `x` of the function that joins the points `(xp, fp)` by straight lines.

    The result is differentiable in `x`, `xp` and `fp`. Exactly at one of the points, the slope for `x` is that of the
    line to the right, or for the last point that of the line to the left.

    Args:
        x: Where to evaluate the function, in any shape.
        xp: The x coordinates of the points, in ascending order.
        fp: The y coordinates of the points.
        left: The result for `x` below all of `xp`. By default it is the first of `fp`.
        right: The result for `x` above all of `xp`. By default it is the last of `fp`.
        period: If given, the function repeats with this period, as a function of an angle does. `xp` may then be in any
            order, and `left` and `right` are ignored.

    Examples:
        >>> mg.interp([0.5, 3.0], [0.0, 1.0], [10.0, 20.0])
        tensor([15., 20.])
    """
    at, places, values = promote(x, xp, fp, floating=True)
    if places.ndim != 1 or places.shape != values.shape or not places.size:
        raise ShapeError(f"interp needs xp and fp of one shape (n,) with n > 0, not {places.shape} and {values.shape}.")
    if period is not None:
        length = as_tensor(period, at.dtype, at.device).abs()
        length = check_range(length, _SHORTEST_PERIOD, math.inf, _period_error)
        # Bring everything into one period, and then repeat the nearest point beyond each end of it.
        at = at % length
        places = places % length
        order = argsort(places)
        places, values = places[order], values[order]
        left = right = None
        places = concatenate([places[-1:] - length, places, places[:1] + length])
        values = concatenate([values[-1:], values, values[:1]])
    check_range((places[1:] < places[:-1]).sum(), 0, 0, _unsorted_error)
    if len(places) == 1:
        inside = broadcast_to(values[0], at.shape)
    else:
        start = searchsorted(places[1:-1], at, "right")  # the point at which each value's line starts
        low, high = places[start], places[start + 1]
        inside = between(values[start], values[start + 1], where(low == high, 1, (at - low) / (high - low)))
        inside = where(isnan(at), math.nan, inside)
    inside = where(at < places[0], values[0] if left is None else left, inside)
    return where(at > places[-1], values[-1] if right is None else right, inside)


def _period_error(period: float) -> Exception:
    return ValueError(f"interp cannot have a period of {period}.")


def _unsorted_error(count: int) -> Exception:
    return ValueError(f"interp needs xp in rising order, but it falls at {count} of its steps. Sort xp and fp by xp.")


def convolve(a: TensorLike, v: TensorLike, mode: str = "full") -> Tensor:
    r"""Return the convolution of two vectors, whose element $n$ is $\sum_m a_m v_{n - m}$.

    For batches and channels, as in a neural network, use `F.conv1d`.

    Args:
        a: The first vector.
        v: The second vector.
        mode: Which elements to return. "full" gives one for every shift at which the vectors overlap, and "valid" only
            those at which the shorter lies wholly within the longer. "same" gives the middle of the full result, as
            long as the longer vector.

    Examples:
        >>> mg.convolve([1, 2, 3], [1, 10])
        tensor([ 1, 12, 23, 30])
    """
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"convolve's mode is 'full', 'same' or 'valid', not {mode!r}.")
    first, second = atleast_1d(*promote(a, v))
    if any(x.ndim != 1 or not x.size for x in (first, second)):
        problem = f"convolve needs two vectors that are not empty, but got shapes {first.shape} and {second.shape}."
        raise ShapeError(problem, "For batches and channels, use F.conv1d.")
    # Convolution is symmetric, so the shorter vector can serve as the filter. Its elements are called taps.
    weights, signal = sorted((first, second), key=len)
    taps, length = len(weights), len(signal)
    block = max(_LEAST_BLOCK, 4 * taps)
    total = _overlap_add(signal, weights, block) if length >= 4 * block else _convolve_rows(signal[None], weights)[0]
    skipped = {"full": 0, "same": (taps - 1) // 2, "valid": taps - 1}[mode]
    end = skipped + length if mode == "same" else len(total) - skipped
    return total[skipped:end]


def _overlap_add(signal: Tensor, weights: Tensor, block: int) -> Tensor:
    """Return the full convolution from those of the signal's blocks, whose products are few enough for the cache.

    A block's result is longer than the block, and its tail is added to the start of the next block's result.
    """
    overlap = len(weights) - 1
    left_over = len(signal) % block
    whole = len(signal) - left_over
    results = _convolve_rows(signal[:whole].reshape(-1, block), weights)
    tails = pad(results[:, block:], [(1, 0), (0, block - overlap)]).ravel()[: whole + overlap]
    total = pad(results[:, :block].ravel(), (0, overlap)) + tails
    if not left_over:
        return total
    # Padding the last block with zeros would be simpler, but an infinite weight would turn those into NaN.
    return pad(total, (0, left_over)) + pad(_convolve_rows(signal[None, whole:], weights)[0], (whole, 0))


def _convolve_rows(signals: Tensor, weights: Tensor) -> Tensor:
    """Return the full convolution of each row of `signals` with `weights`."""
    taps = len(weights)
    taps_at_once = max(PRODUCTS_AT_ONCE // (signals.size + len(signals) * taps), 1)
    total = _convolve_part(signals, weights[:taps_at_once], 0, taps)
    for start in range(taps_at_once, taps, taps_at_once):
        total = total + _convolve_part(signals, weights[start : start + taps_at_once], start, taps)
    return total


def _convolve_part(signals: Tensor, part: Tensor, start: int, taps: int) -> Tensor:
    """Return what `part` adds to the full convolutions. `part` begins at index `start` of a filter of length `taps`.

    For one signal, row i is `part[i] * signal`, padded with zeros, and has to be shifted i places to the right before
    the rows are summed. Reading the same elements back as rows that are one shorter does exactly that:

        a b 0 0    becomes    a b 0
        c d 0 0               0 c d
    """
    count, length = signals.shape
    rows = pad(part[:, None] * signals[:, None], [(0, 0), (0, 0), (start, taps - start)])
    width = length + taps - 1
    return rows.reshape(count, -1)[:, : len(part) * width].reshape(count, len(part), width).sum(1, signals.dtype)
