"""Ops that fold axes away: sums, extremes, and what is built from them."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core import DType, DTypeLike, Primitive, Tensor, apply, as_dtype, bool_, define, each, int64
from minigrad.core.errors import ShapeError
from minigrad.ops import families, views
from minigrad.ops.axes import Axes, along, one_axis, some_axes, takes_axis
from minigrad.ops.basics import SUM
from minigrad.ops.composites import composite
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import isfinite, isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.piecewise import MAXIMUM, MINIMUM, minimum
from minigrad.ops.views import with_axes_kept

__all__ = ["all", "any", "argmax", "argmin", "logsumexp", "max", "mean", "min", "std", "sum", "var"]

_ROW = 4096  # the most positions along one axis that argmax and argmin write out


def _extreme_rule(g: Tensor, out: Tensor, x: Tensor, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    winners = cast(x == with_axes_kept(out, x, axis), x.dtype)
    return chain(winners, chain(with_axes_kept(g, x, axis), 1 / sum(winners, axis, keepdims=True)))


def reduction(name: str, forward: Any, rule: Any, kernel: Any, identity: float, axis: str = "axis") -> Primitive:
    """Define a reduction from its forward, its derivative, one step of it in C, and the value that it starts from."""
    return define(name, families.REDUCTION, forward, vjp=each(rule), kernel=kernel, identity=identity, axes=(axis,))


MAX = reduction("max", lambda xp, x, **attrs: x.max(**attrs), _extreme_rule, MAXIMUM.kernel, -math.inf)
MIN = reduction("min", lambda xp, x, **attrs: x.min(**attrs), _extreme_rule, MINIMUM.kernel, math.inf)


def _first_position_of(extreme: Callable[..., Tensor], x: Tensor, axis: tuple[int, ...]) -> Tensor:
    """The position counts through all of `axis`, which are neighbours. A long one is read as rows and a rest."""
    best, sizes = extreme(x, axis, keepdims=True), [x.shape[i] for i in axis]
    steps, count = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))], math.prod(sizes)
    if builtins.max(sizes) <= _ROW:
        return _first_match(x, best, axis, steps, 0, count)
    longest = sizes.index(builtins.max(sizes))
    place, length, step = axis[longest], sizes[longest], steps[longest]
    whole = length - length % _ROW
    rows = x[along(place, slice(whole))].reshape(*x.shape[:place], whole // _ROW, _ROW, *x.shape[place + 1 :])
    row_steps = [*steps[:longest], _ROW * step, *steps[longest:]]
    found = _first_match(rows, views.expand_dims(best, place), (*axis, axis[-1] + 1), row_steps, 0, count)
    if whole == length:
        return found
    return minimum(found, _first_match(x[along(place, slice(whole, None))], best, axis, steps, whole * step, count))


def _first_match(x: Tensor, best: Tensor, axes: tuple[int, ...], steps: list[int], start: int, none: int) -> Tensor:
    """Positions are sums of one offset for each axis. Compiled, the loop adds those up, and stores none."""
    offsets = [np.arange(x.shape[i]).reshape(-1, *[1] * (x.ndim - i - 1)) * step for i, step in zip(axes, steps)]
    positions = views.broadcast_to(as_tensor(offsets[0] + start, int64, x.device), x.shape)
    return min(where((x == best) | isnan(x), builtins.sum(offsets[1:], positions), none), axes)


ARGMAX = composite("argmax", lambda x, axis: _first_position_of(max, x, axis), axes=("axis",))
ARGMIN = composite("argmin", lambda x, axis: _first_position_of(min, x, axis), axes=("axis",))


@takes_axis
def sum(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, or of everything. Bools and small integers add up in 64 bits."""
    a, dtype = widened(a, dtype)
    return cast(apply(SUM, a, axis=some_axes("sum", axis, a.shape), keepdims=bool(keepdims)), dtype)


def widened(a: TensorLike, dtype: DTypeLike | None) -> tuple[Tensor, DType]:
    """`a` in the dtype that totals are kept in, and the dtype of the result."""
    a = as_tensor(a, None if dtype is None else as_dtype(dtype))
    if (own := a.dtype).kind == "f":
        return a, own
    wide = cast(a, as_dtype("uint64") if own.kind == "u" else int64)
    return wide, wide.dtype if dtype is None else own


def _count(name: str, a: Tensor, axis: Axes) -> int:
    return math.prod(a.shape[i] for i in some_axes(name, axis, a.shape))


@takes_axis
def mean(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or of everything. Bools and integers give float32."""
    a = as_tensor(a)
    count = _count("mean", a, axis)
    return sum(a, axis, dtype, keepdims=keepdims) / count


@takes_axis
def var(
    a: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False, correction: float | None = None
) -> Tensor:
    """The variance, dividing by the count less `ddof`, which NumPy also spells `correction`."""
    if ddof and correction is not None:
        raise ValueError("ddof and correction are the same thing. Give only one.")
    (a,) = promote(a, floating=True)
    count = _count("var", a, axis)
    deviation = a - mean(a, axis, keepdims=True)
    return sum(deviation * deviation, axis, keepdims=keepdims) / builtins.max(count - (correction or ddof), 0)


@takes_axis
def std(
    a: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False, correction: float | None = None
) -> Tensor:
    """The standard deviation. Where all values are equal, its gradient is zero."""
    variance = var(a, axis, ddof=ddof, keepdims=keepdims, correction=correction)
    return variance.sqrt().abs()  # abs passes no gradient at 0


@takes_axis
def logsumexp(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(a)))` with no overflow. Where all is -inf, so is the result, and the gradient is zero."""
    (a,) = promote(a, floating=True)
    axes = some_axes("logsumexp", axis, a.shape)
    peak = max(a.detach(), axes, keepdims=True) if _count("logsumexp", a, axes) else as_tensor(0, a.dtype, a.device)
    shift = where(isfinite(peak), peak, 0)
    total = sum((a - shift).exp(), axes, keepdims=True)
    out = where(total == 0, -math.inf, total.log()) + shift
    return out if keepdims else views.squeeze(out, axes)


def _refuse_empty(name: str, a: Tensor, axis: Axes) -> None:
    if _count(name, a, axis) == 0:
        raise ShapeError(f"{name} of nothing is undefined: shape {a.shape} is empty along axis={axis}.")


def _extreme(primitive: Primitive, a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    _refuse_empty(primitive.name, a, axis)
    return apply(primitive, a, axis=some_axes(primitive.name, axis, a.shape), keepdims=bool(keepdims))


@takes_axis
def max(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value, or NaN if there is one. Ties share the gradient."""
    return _extreme(MAX, as_tensor(a), axis, keepdims)


@takes_axis
def min(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value, or NaN if there is one. Ties share the gradient."""
    return _extreme(MIN, as_tensor(a), axis, keepdims)


def _position(primitive: Primitive, a: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    _refuse_empty(primitive.name, a, axis)
    axes = tuple(range(a.ndim)) if axis is None else (one_axis(primitive.name, axis, a.shape),)
    out = apply(primitive, a, axis=axes) if axes else apply(primitive, views.ravel(a), axis=(0,))
    return with_axes_kept(out, a, axes) if keepdims else out


@takes_axis
def argmax(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest value."""
    return _position(ARGMAX, as_tensor(a), axis, keepdims)


@takes_axis
def argmin(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest value."""
    return _position(ARGMIN, as_tensor(a), axis, keepdims)


@takes_axis
def any(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some value is non-zero."""
    return sum(as_tensor(a, bool_), axis, keepdims=keepdims) > 0


@takes_axis
def all(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every value is non-zero."""
    return sum(~as_tensor(a, bool_), axis, keepdims=keepdims) == 0
