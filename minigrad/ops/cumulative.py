"""Running sums and products, and `prod`. No derivative divides, so all are right at zeros."""

from __future__ import annotations

import math

from minigrad.core import DTypeLike, Primitive, Tensor, apply, define, each, sums
from minigrad.core.errors import ShapeError
from minigrad.ops import families
from minigrad.ops.axes import Axes, one_axis, some_axes, takes_axis
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import chain
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.ordering import flip
from minigrad.ops.reductions import reduction, widened
from minigrad.ops.repeats import pad
from minigrad.ops.views import moveaxis, ravel, with_axes_kept

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "prod"]


def _shifted(x: Tensor, places: int, fill: float) -> Tensor:
    """`x` moved along its last axis, to the right if `places` is positive."""
    size = x.shape[-1]
    padded = pad(x, [(0, 0)] * (x.ndim - 1) + [(max(places, 0), max(-places, 0))], constant_values=fill)
    return padded[..., :size] if places > 0 else padded[..., -places:]


def _product_before(x: Tensor) -> Tensor:
    return _shifted(cumprod(x, -1), 1, 1)


def _cumprod_rule(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    # The gradient is (the product before i) * s[i], where s[i] = g[i] + x[i + 1] * s[i + 1].
    # Each round of the loop doubles how far ahead s has looked.
    total, x = moveaxis(g, axis, -1), moveaxis(x, axis, -1)
    factor, reach = _shifted(x, -1, 0), 1
    while reach < x.shape[-1]:
        total = total + chain(_shifted(total, -reach, 0), factor)
        factor, reach = chain(factor, _shifted(factor, -reach, 0)), 2 * reach
    return moveaxis(chain(total, _product_before(x)), -1, axis)


def _prod_rule(g: Tensor, out: Tensor, x: Tensor, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    last = range(x.ndim - len(axis), x.ndim)
    moved = moveaxis(x, axis, last)
    rows = moved.reshape(*moved.shape[: last.start], math.prod(moved.shape[last.start :]))
    others = _product_before(rows) * flip(_product_before(flip(rows, -1)), -1)
    return chain(with_axes_kept(g, x, axis), moveaxis(others.reshape(moved.shape), last, axis))


CUMSUM = define(
    "cumsum",
    families.CUMULATIVE,
    forward=lambda xp, x, axis: x.cumsum(axis, sums.running_type(x.dtype, x.shape[axis])).astype(x.dtype, copy=False),
    vjp=each(lambda g, out, x, axis: flip(cumsum(flip(g, axis), axis), axis)),
    reads_inputs=False,
    axes=("axis",),
    kernel="{0} + {1}",
)
CUMPROD = define(
    "cumprod",
    families.CUMULATIVE,
    lambda xp, x, axis: x.cumprod(axis),
    vjp=each(_cumprod_rule),
    axes=("axis",),
    kernel="{0} * {1}",
)
PROD = reduction("prod", lambda xp, x, **attrs: x.prod(**attrs), _prod_rule, "{0} * {1}", 1)


def _running(primitive: Primitive, a: TensorLike, axis: int | None, dtype: DTypeLike | None) -> Tensor:
    a, dtype = widened(a, dtype)
    a = ravel(a) if axis is None or not a.ndim else a
    return cast(apply(primitive, a, axis=one_axis(primitive.name, axis or 0, a.shape)), dtype)


@takes_axis
def cumsum(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """The running sum along `axis`, or through all the elements."""
    return _running(CUMSUM, a, axis, dtype)


@takes_axis
def cumprod(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """The running product along `axis`, or through all the elements."""
    return _running(CUMPROD, a, axis, dtype)


def _from_start(name: str, totals: Tensor, x: TensorLike, axis: int | None, start: int, include_start: bool) -> Tensor:
    if axis is None and len(shape := as_tensor(x).shape) > 1:
        raise ShapeError(f"{name} needs an axis for shape {shape}.")
    widths = [(int(i == (axis or 0) % totals.ndim), 0) for i in range(totals.ndim)]
    return pad(totals, widths, constant_values=start) if include_start else totals


@takes_axis
def cumulative_sum(
    x: TensorLike, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """`cumsum`, which with `include_initial` starts from 0. Only a vector needs no `axis`."""
    return _from_start("cumulative_sum", cumsum(x, axis, dtype), x, axis, 0, include_initial)


@takes_axis
def cumulative_prod(
    x: TensorLike, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """`cumprod`, which with `include_initial` starts from 1. Only a vector needs no `axis`."""
    return _from_start("cumulative_prod", cumprod(x, axis, dtype), x, axis, 1, include_initial)


@takes_axis
def prod(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """The product over `axis`, or of everything."""
    a, dtype = widened(a, dtype)
    return cast(apply(PROD, a, axis=some_axes("prod", axis, a.shape), keepdims=bool(keepdims)), dtype)
