"""Reductions, which combine the elements along some axes into one value: sums, extremes, and what is built from them.

`axis` is one axis, a tuple of axes, or None for all of them. The reduced axes are dropped from the result, unless
`keepdims` keeps them with size 1. The primitive SUM is in `basics.py`, and `prod` is in `cumulative.py`.

This file defines `sum`, `max`, `min`, `any` and `all`, so it reaches Python's own functions through `builtins`.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable

import numpy as np

from minigrad.core import Array, DType, DTypeLike, Primitive, Tensor, apply, as_dtype, bool_, define, int64, per_input
from minigrad.core.errors import ShapeError
from minigrad.ops import families, views
from minigrad.ops.axes import Axes, advises_on_dim, along, one_axis, some_axes
from minigrad.ops.basics import SUM
from minigrad.ops.composites import composite
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import isfinite, isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.piecewise import minimum
from minigrad.ops.views import with_axes_kept

__all__ = ["all", "any", "argmax", "argmin", "logsumexp", "max", "mean", "min", "std", "sum", "var"]

# argmax and argmin number the elements along each axis with an `arange` of offsets (see `_first_match`). To save
# memory, the longest axis is split into rows of this length if it is any longer.
_MOST_OFFSETS = 4096


def _extreme_rule(g: Tensor, out: Tensor, x: Tensor, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    """The derivative rule of `max` and `min`: elements that equal the result `out` share its gradient `g` equally."""
    winners = cast(x == with_axes_kept(out, x, axis), x.dtype)
    # `chain(a, b)` is `a * b`, except that a zero `a` gives zero even if `b` is infinite or NaN.
    return chain(winners, chain(with_axes_kept(g, x, axis), 1 / sum(winners, axis, keepdims=True)))


def reduction(
    name: str,
    forward: Callable[..., Array],
    rule: Callable[..., Tensor],
    kernel: str | None,
    identity: float,
    axis: str = "axis",
) -> Primitive:
    """Define a reduction, and return its primitive.

    Args:
        name: The op's name.
        forward: The function `forward(xp, x, **attrs)` that reduces an array, where `xp` is NumPy or CuPy.
        rule: The derivative rule, `rule(g, out, x, **attrs)`, which turns the result's gradient `g` into that of `x`.
        kernel: The C expression that combines the total so far, `{0}`, with one more element, `{1}`.
        identity: The value that the total starts from, such as 1 for a product.
        axis: The name of the attribute that holds the axes to reduce.
    """
    return define(
        name, families.REDUCTION, forward, vjp=per_input(rule), kernel=kernel, identity=identity, axes=(axis,)
    )


# Each C expression is the processor's own instruction for a maximum or a minimum, and then a test for a NaN. That test
# looks only at the new element, so it need not wait for the total.
_LARGER, _SMALLER = ("{1} != {1} ? {1} : ({1} " + order + " {0} ? {1} : {0})" for order in "><")
MAX = reduction("max", lambda xp, x, **attrs: x.max(**attrs), _extreme_rule, _LARGER, -math.inf)
MIN = reduction("min", lambda xp, x, **attrs: x.min(**attrs), _extreme_rule, _SMALLER, math.inf)


def _first_position_of(extreme: Callable[..., Tensor], x: Tensor, axis: tuple[int, ...]) -> Tensor:
    """Define argmax or argmin in simpler ops: return the first position at which `x` equals its `extreme`.

    `extreme` is `max` or `min`. The axes in `axis` must be adjacent, and positions count through them as if flattened.
    """
    best = extreme(x, axis, keepdims=True)
    sizes = [x.shape[i] for i in axis]
    # A stride is how far one step along an axis moves the position.
    strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    count = math.prod(sizes)
    if builtins.max(sizes) <= _MOST_OFFSETS:
        return _first_match(x, best, axis, strides, 0, count)

    # Split the longest axis into whole rows of _MOST_OFFSETS elements and a remainder, and search each part.
    longest = sizes.index(builtins.max(sizes))
    long_axis, length, stride = axis[longest], sizes[longest], strides[longest]
    in_rows = length - length % _MOST_OFFSETS
    rows_shape = (*x.shape[:long_axis], in_rows // _MOST_OFFSETS, _MOST_OFFSETS, *x.shape[long_axis + 1 :])
    rows = x[along(long_axis, slice(in_rows))].reshape(*rows_shape)
    row_strides = [*strides[:longest], _MOST_OFFSETS * stride, *strides[longest:]]
    found = _first_match(rows, views.expand_dims(best, long_axis), (*axis, axis[-1] + 1), row_strides, 0, count)
    if in_rows == length:
        return found
    remainder = x[along(long_axis, slice(in_rows, None))]
    return minimum(found, _first_match(remainder, best, axis, strides, in_rows * stride, count))


def _first_match(
    x: Tensor, best: Tensor, axes: tuple[int, ...], strides: list[int], start: int, not_found: int
) -> Tensor:
    """Return the lowest position along `axes` at which `x` equals `best` or is NaN, or else `not_found`.

    An element's position is `start` plus one offset for each axis: its index there times that axis's stride. Compiled
    code adds the offsets up inside its loop, so it never stores an array of positions as large as `x`.
    """
    offsets = [np.arange(x.shape[i]).reshape(-1, *[1] * (x.ndim - i - 1)) * stride for i, stride in zip(axes, strides)]
    first_offsets = views.broadcast_to(as_tensor(offsets[0] + start, int64, x.device), x.shape)
    matches = (x == best) | isnan(x)
    positions = builtins.sum(offsets[1:], first_offsets)
    return min(where(matches, positions, not_found), axes)


ARGMAX = composite("argmax", lambda x, axis: _first_position_of(max, x, axis), axes=("axis",))
ARGMIN = composite("argmin", lambda x, axis: _first_position_of(min, x, axis), axes=("axis",))


@advises_on_dim
def sum(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the sum over `axis`, or of all the elements.

    Args:
        a: The tensor to add up.
        axis: The axis or the tuple of axes to sum over. By default, all of them.
        dtype: The dtype of the result, to which `a` is converted first. By default floats keep their dtype, while bools
            and small integers are added up in 64 bits.
        keepdims: Whether the summed axes stay in the result with size 1, so that it broadcasts against `a`.

    Examples:
        >>> mg.sum([[1, 2], [3, 4]], axis=0)
        tensor([4, 6])
        >>> mg.sum([[1, 2], [3, 4]], axis=1, keepdims=True)
        tensor([[3],
                [7]])
    """
    a, dtype = widened(a, dtype)
    return cast(apply(SUM, a, axis=some_axes("sum", axis, a.shape), keepdims=bool(keepdims)), dtype)


def widened(a: TensorLike, dtype: DTypeLike | None) -> tuple[Tensor, DType]:
    """Return `a` in the dtype in which its sums or products are computed, and the dtype that the result should have.

    Floats stay as they are, and bools and integers are widened to 64 bits. `dtype` is the user's argument.
    """
    a = as_tensor(a, None if dtype is None else as_dtype(dtype))
    own = a.dtype
    if own.kind == "f":
        return a, own
    wide = cast(a, as_dtype("uint64") if own.kind == "u" else int64)
    return wide, wide.dtype if dtype is None else own


def _count(name: str, a: Tensor, axis: Axes) -> int:
    """Return how many elements of `a` go into each result of a reduction over `axis`."""
    return math.prod(a.shape[i] for i in some_axes(name, axis, a.shape))


@advises_on_dim
def mean(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean over `axis`, or of all the elements. The arguments are as for `mg.sum`.

    Bools and integers give the default float dtype, so the mean of a mask is the fraction of it that is true.
    """
    a = as_tensor(a)
    count = _count("mean", a, axis)
    return sum(a, axis, dtype, keepdims=keepdims) / count


@advises_on_dim
def var(
    a: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False, correction: float | None = None
) -> Tensor:
    r"""Return the variance over `axis`, or of all the elements. For $n$ values whose mean is $\bar{a}$, it is

    $$
    \frac{1}{n - \mathrm{ddof}} \sum_i (a_i - \bar{a})^2
    $$

    Args:
        a: The values.
        axis: The axis or the tuple of axes to reduce. By default, all of them.
        ddof: What to subtract from $n$. The default is 0, as in NumPy. Use 1 for the unbiased estimate from a sample,
            which is PyTorch's default.
        keepdims: Whether the reduced axes stay in the result with size 1.
        correction: Another name for `ddof`.

    Examples:
        >>> mg.var([1.0, 3.0]), mg.var([1.0, 3.0], ddof=1)
        (tensor(1.), tensor(2.))
    """
    if ddof and correction is not None:
        raise ValueError("ddof and correction are the same thing. Give only one.")
    (a,) = promote(a, floating=True)
    count = _count("var", a, axis)
    deviation = a - mean(a, axis, keepdims=True)
    return sum(deviation * deviation, axis, keepdims=keepdims) / builtins.max(count - (correction or ddof), 0)


@advises_on_dim
def std(
    a: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False, correction: float | None = None
) -> Tensor:
    """Return the standard deviation, which is the square root of `mg.var` with the same arguments.

    Where all the values are equal it has no derivative, and the gradient is taken to be 0.
    """
    variance = var(a, axis, ddof=ddof, keepdims=keepdims, correction=correction)
    # `abs` changes no value. But it passes no gradient at 0, where the slope of the square root is infinite.
    return variance.sqrt().abs()


@advises_on_dim
def logsumexp(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(a)))` over `axis`, or over all the elements, computed so that large values do not overflow.

    The gradient is the softmax of `a`. Where all the values are -inf, the result is -inf and the gradient is 0.

    Examples:
        >>> mg.logsumexp([1000.0, -mg.inf])
        tensor(1000.)
    """
    (a,) = promote(a, floating=True)
    axes = some_axes("logsumexp", axis, a.shape)
    # For any constant c, logsumexp(a) = logsumexp(a - c) + c. With the largest value as c, no exponential exceeds 1.
    peak = max(a.detach(), axes, keepdims=True) if _count("logsumexp", a, axes) else as_tensor(0, a.dtype, a.device)
    shift = where(isfinite(peak), peak, 0)
    total = sum((a - shift).exp(), axes, keepdims=True)
    out = where(total == 0, -math.inf, total.log()) + shift
    return out if keepdims else views.squeeze(out, axes)


def _refuse_empty(name: str, a: Tensor, axis: Axes) -> None:
    if _count(name, a, axis) == 0:
        raise ShapeError(f"{name} of nothing is undefined: shape {a.shape} is empty along axis={axis}.")


def _extreme(primitive: Primitive, a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Apply MAX or MIN to the arguments that the user gave."""
    _refuse_empty(primitive.name, a, axis)
    return apply(primitive, a, axis=some_axes(primitive.name, axis, a.shape), keepdims=bool(keepdims))


@advises_on_dim
def max(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the largest value over `axis`, or of all the elements. If any of the values is NaN, the result is NaN.

    The gradient goes to the largest element. If several tie, they share it equally. `axis` and `keepdims` are as for
    `mg.sum`. For the position of the largest value, use `mg.argmax`.

    Examples:
        >>> mg.grad(mg.max)(mg.tensor([1.0, 3.0, 3.0]))
        tensor([0. , 0.5, 0.5])
    """
    return _extreme(MAX, as_tensor(a), axis, keepdims)


@advises_on_dim
def min(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the smallest value over `axis`, or of all the elements. If any of the values is NaN, the result is NaN.

    The gradient goes to the smallest element. If several tie, they share it equally. `axis` and `keepdims` are as for
    `mg.sum`. For the position of the smallest value, use `mg.argmin`.
    """
    return _extreme(MIN, as_tensor(a), axis, keepdims)


def _position(primitive: Primitive, a: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    """Apply ARGMAX or ARGMIN to the arguments that the user gave."""
    _refuse_empty(primitive.name, a, axis)
    axes = tuple(range(a.ndim)) if axis is None else (one_axis(primitive.name, axis, a.shape),)
    out = apply(primitive, a, axis=axes) if axes else apply(primitive, views.ravel(a), axis=(0,))
    return with_axes_kept(out, a, axes) if keepdims else out


@advises_on_dim
def argmax(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the largest value along `axis`. With no axis, it is an index into the flattened tensor.

    If several values tie, the first wins. NaN counts as the largest value.

    Examples:
        >>> mg.argmax([[1, 5, 5], [7, 2, 3]], axis=1)
        tensor([1, 0])
    """
    return _position(ARGMAX, as_tensor(a), axis, keepdims)


@advises_on_dim
def argmin(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the smallest value along `axis`. With no axis, it is an index into the flattened tensor.

    If several values tie, the first wins. NaN counts as the smallest value.
    """
    return _position(ARGMIN, as_tensor(a), axis, keepdims)


@advises_on_dim
def any(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether any element is non-zero, along `axis` or in the whole tensor, as a tensor of bools."""
    return sum(as_tensor(a, bool_), axis, keepdims=keepdims) > 0


@advises_on_dim
def all(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every element is non-zero, along `axis` or in the whole tensor, as a tensor of bools."""
    return sum(~as_tensor(a, bool_), axis, keepdims=keepdims) == 0
