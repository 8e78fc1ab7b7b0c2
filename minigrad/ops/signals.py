"""Functions that are known by their samples: differences, integrals, interpolation and convolution."""

from __future__ import annotations

import math
import operator

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import along, one_axis, takes_axis
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.grids import atleast_1d
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.ordering import argsort
from minigrad.ops.repeats import pad
from minigrad.ops.searching import searchsorted
from minigrad.ops.views import broadcast_to, moveaxis

__all__ = ["convolve", "diff", "interp", "trapezoid"]

PRODUCTS_AT_ONCE = 1 << 22  # `convolve` takes a long kernel in parts, so as to hold no more than this


@takes_axis
def diff(
    a: TensorLike, n: int = 1, axis: int = -1, prepend: TensorLike | None = None, append: TensorLike | None = None
) -> Tensor:
    """Each element less the one before it, `n` times over. `prepend` and `append` are first joined on."""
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


@takes_axis
def trapezoid(y: TensorLike, x: TensorLike | None = None, dx: TensorLike = 1.0, axis: int = -1) -> Tensor:
    """The integral of `y` by the trapezoidal rule, for samples at the places `x`, or else `dx` apart."""
    heights, widths = promote(y, dx if x is None else x, floating=True)
    problem = f"trapezoid of shapes {heights.shape} and {widths.shape}"
    last = one_axis("trapezoid", axis, heights.shape) - heights.ndim
    if x is not None:
        widths = widths.reshape(widths.size, *[1] * (-1 - last)) if widths.ndim == 1 else widths
        if widths.ndim < -last or widths.shape[last] != heights.shape[last]:
            raise ShapeError(f"{problem} needs one place for each sample along axis {axis}.")
        widths = diff(widths, axis=last)
    heights = moveaxis(heights, last, 0)
    sums = moveaxis(heights[1:] + heights[:-1], 0, last)
    broadcast_shapes(problem, sums.shape, widths.shape)
    return (widths * sums).sum(last) / 2


def between(low: Tensor, high: Tensor, share: Tensor) -> Tensor:
    """The point at `share` of the way from `low` to `high`. It is exact at both ends, and if they are equal."""
    gap = high - low
    from_nearer_end = where(share < 0.5, low + share * gap, high - (1 - share) * gap)
    return where(isfinite(gap), from_nearer_end, chain(1 - share, low) + chain(share, high))


def interp(
    x: TensorLike,
    xp: TensorLike,
    fp: TensorLike,
    left: TensorLike | None = None,
    right: TensorLike | None = None,
    period: float | None = None,
) -> Tensor:
    """At `x`, the straight lines through the points `(xp, fp)`. It is differentiable in all three.

    `xp` must not fall. Outside it the result is `left` or `right`, by default the nearest of `fp`. With a `period`,
    the places lie on a circle, in any order.

    >>> mg.interp([0.5, 3.0], [0.0, 1.0], [10.0, 20.0])
    tensor([15., 20.])
    """
    at, places, values = promote(x, xp, fp, floating=True)
    if places.ndim != 1 or places.shape != values.shape or not places.size:
        raise ShapeError(f"interp needs xp and fp of one shape (n,) with n > 0, not {places.shape} and {values.shape}.")
    if period is not None:
        length = check_range(as_tensor(period, at.dtype, at.device).abs(), 1e-37, math.inf, _no_period)
        at, order = at % length, argsort(places := places % length)
        places, values, left, right = places[order], values[order], None, None
        places = concatenate([places[-1:] - length, places, places[:1] + length])
        values = concatenate([values[-1:], values, values[:1]])
    check_range((places[1:] < places[:-1]).sum(), 0, 0, _falling)
    if len(places) == 1:
        inside = broadcast_to(values[0], at.shape)
    else:
        start = searchsorted(places[1:-1], at, "right")
        low, high = places[start], places[start + 1]
        inside = between(values[start], values[start + 1], where(low == high, 1, (at - low) / (high - low)))
        inside = where(isnan(at), math.nan, inside)
    inside = where(at < places[0], values[0] if left is None else left, inside)
    return where(at > places[-1], values[-1] if right is None else right, inside)


def _no_period(period: float) -> Exception:
    return ValueError(f"interp cannot have a period of {period}.")


def _falling(count: int) -> Exception:
    return ValueError(f"interp needs xp in rising order, but it falls at {count} of its steps. Sort xp and fp by xp.")


def convolve(a: TensorLike, v: TensorLike, mode: str = "full") -> Tensor:
    """The convolution of two vectors: wherever they overlap, as long as the longer ("same"), or only "valid" places.

    >>> mg.convolve([1, 2, 3], [1, 10])
    tensor([ 1, 12, 23, 30])
    """
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"convolve's mode is 'full', 'same' or 'valid', not {mode!r}.")
    kernel, signal = vectors = atleast_1d(*promote(a, v))
    if any(x.ndim != 1 or not x.size for x in vectors):
        problem = f"convolve needs two vectors that are not empty, but got shapes {kernel.shape} and {signal.shape}."
        raise ShapeError(problem, "For batches and channels, use F.conv1d.")
    kernel, signal = sorted(vectors, key=len)
    taps, length = len(kernel), len(signal)
    step = max(PRODUCTS_AT_ONCE // (length + taps), 1)
    total = _overlaps(signal, kernel[:step], 0, taps)
    for start in range(step, taps, step):
        total = total + _overlaps(signal, kernel[start : start + step], start, taps)
    skipped = {"full": 0, "same": (taps - 1) // 2, "valid": taps - 1}[mode]
    return total[skipped : skipped + length if mode == "same" else len(total) - skipped]


def _overlaps(signal: Tensor, part: Tensor, start: int, taps: int) -> Tensor:
    """What one part of a kernel adds. Read as rows that are one shorter, each row starts one place later."""
    rows, width = pad(part[:, None] * signal, [(0, 0), (start, taps - start)]), len(signal) + taps - 1
    return rows.ravel()[: len(part) * width].reshape(len(part), width).sum(0, signal.dtype)
