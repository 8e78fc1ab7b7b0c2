"""Running sums and products along an axis, and `prod`.

The slope of a product for one factor is the product of the other factors. The derivative rules here compute that by
multiplying, and never as `product / factor`, so they are right even if a factor is zero. As in all derivative rules,
`g` is the gradient of the result `out`. `chain(a, b)` is `a * b`, except that it is 0 wherever `a` is 0, even if `b` is
infinite or NaN.
"""

from __future__ import annotations

import math

from minigrad.core import DTypeLike, Primitive, Tensor, apply, define, per_input, sums
from minigrad.core.errors import ShapeError
from minigrad.ops import families
from minigrad.ops.axes import Axes, advises_on_dim, one_axis, some_axes
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import chain
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.ordering import flip
from minigrad.ops.reductions import reduction, widened
from minigrad.ops.repeats import pad
from minigrad.ops.views import moveaxis, ravel, with_axes_kept

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "prod"]


def _shifted(x: Tensor, distance: int, fill: float) -> Tensor:
    """Return `x` moved `distance` places to the right along its last axis, or to the left if `distance` is negative.

    The places that are left empty get `fill`.
    """
    size = x.shape[-1]
    padded = pad(x, [(0, 0)] * (x.ndim - 1) + [(max(distance, 0), max(-distance, 0))], constant_values=fill)
    return padded[..., :size] if distance > 0 else padded[..., -distance:]


def _product_before(x: Tensor) -> Tensor:
    """Return the product of the elements before each element along the last axis: `[a, b, c]` gives `[1, a, a * b]`."""
    return _shifted(cumprod(x, -1), 1, 1)


def _cumprod_rule(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    """The derivative rule of `cumprod`. The element x[i] is a factor of every result from i onwards, so

        gradient[i] = (the product of x before i) * total[i]
        total[i] = g[i] + x[i + 1] * g[i + 1] + x[i + 1] * x[i + 2] * g[i + 2] + ...

    The loop builds `total` in about log2(n) rounds, each of which doubles the number of terms.
    """
    total, x = moveaxis(g, axis, -1), moveaxis(x, axis, -1)
    # total[i] holds its first `span` terms, and factor[i] is the product of the `span` elements after x[i].
    factor = _shifted(x, -1, 0)
    span = 1
    while span < x.shape[-1]:
        total = total + chain(_shifted(total, -span, 0), factor)
        factor = chain(factor, _shifted(factor, -span, 0))
        span *= 2
    return moveaxis(chain(total, _product_before(x)), -1, axis)


def _prod_rule(g: Tensor, out: Tensor, x: Tensor, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    """The derivative rule of `prod`: an element's slope is the product of those before it times that of those after."""
    # Move the reduced axes to the end and merge them, so that each product is over one row.
    last = range(x.ndim - len(axis), x.ndim)
    moved = moveaxis(x, axis, last)
    rows = moved.reshape(*moved.shape[: last.start], math.prod(moved.shape[last.start :]))
    others = _product_before(rows) * flip(_product_before(flip(rows, -1)), -1)
    return chain(with_axes_kept(g, x, axis), moveaxis(others.reshape(moved.shape), last, axis))


CUMSUM = define(
    "cumsum",
    families.CUMULATIVE,
    # A long float32 sum runs in float64, to limit rounding.
    forward=lambda xp, x, axis: x.cumsum(axis, sums.accumulator_dtype(x.dtype, x.shape[axis])).astype(
        x.dtype, copy=False
    ),
    # The element x[i] is a term of every sum from i onwards, so its gradient is a running sum of `g` from the far end.
    vjp=per_input(lambda g, out, x, axis: flip(cumsum(flip(g, axis), axis), axis)),
    reads_inputs=False,
    is_linear=True,
    axes=("axis",),
    kernel="{0} + {1}",
)
CUMPROD = define(
    "cumprod",
    families.CUMULATIVE,
    lambda xp, x, axis: x.cumprod(axis),
    vjp=per_input(_cumprod_rule),
    axes=("axis",),
    kernel="{0} * {1}",
)
PROD = reduction("prod", lambda xp, x, **attrs: x.prod(**attrs), _prod_rule, "{0} * {1}", 1)


def _running_total(primitive: Primitive, a: TensorLike, axis: int | None, dtype: DTypeLike | None) -> Tensor:
    """Apply CUMSUM or CUMPROD to the arguments that the user gave."""
    a, dtype = widened(a, dtype)
    a = ravel(a) if axis is None or not a.ndim else a
    return cast(apply(primitive, a, axis=one_axis(primitive.name, axis or 0, a.shape)), dtype)


@advises_on_dim
def cumsum(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Return the running sum along `axis`. With no axis, the tensor is flattened first.

    Bools and small integers are added up in 64 bits, unless `dtype` is given.

    Examples:
        >>> mg.cumsum([1, 2, 3])
        tensor([1, 3, 6])
    """
    return _running_total(CUMSUM, a, axis, dtype)


@advises_on_dim
def cumprod(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Return the running product along `axis`. With no axis, the tensor is flattened first.

    The gradient is exact even if some elements are zero.

    Examples:
        >>> mg.cumprod([2, 3, 4])
        tensor([ 2,  6, 24])
    """
    return _running_total(CUMPROD, a, axis, dtype)


def _with_initial(
    name: str, totals: Tensor, x: TensorLike, axis: int | None, initial: int, include_initial: bool
) -> Tensor:
    """Return the running `totals` of `x`, with `initial` put before them if that is asked for. Check the axis too."""
    if axis is None:
        shape = as_tensor(x).shape
        if len(shape) > 1:
            raise ShapeError(f"{name} needs an axis for shape {shape}.")
    if not include_initial:
        return totals
    widths = [(1, 0) if i == (axis or 0) % totals.ndim else (0, 0) for i in range(totals.ndim)]
    return pad(totals, widths, constant_values=initial)


@advises_on_dim
def cumulative_sum(
    x: TensorLike, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Return the running sum along `axis`. This is the array API standard's version of `mg.cumsum`.

    `axis` may be left out only for a vector. With `include_initial`, the result starts with an extra 0.
    """
    return _with_initial("cumulative_sum", cumsum(x, axis, dtype), x, axis, 0, include_initial)


@advises_on_dim
def cumulative_prod(
    x: TensorLike, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Return the running product along `axis`. This is the array API standard's version of `mg.cumprod`.

    `axis` may be left out only for a vector. With `include_initial`, the result starts with an extra 1.
    """
    return _with_initial("cumulative_prod", cumprod(x, axis, dtype), x, axis, 1, include_initial)


@advises_on_dim
def prod(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the product over `axis`, or of all the elements. The arguments are as for `mg.sum`.

    The slope for each element is the product of the other elements, and is exact even if some of them are zero.

    Examples:
        >>> mg.grad(mg.prod)(mg.tensor([2.0, 0.0, 3.0]))
        tensor([0., 6., 0.])
    """
    a, dtype = widened(a, dtype)
    return cast(apply(PROD, a, axis=some_axes("prod", axis, a.shape), keepdims=bool(keepdims)), dtype)
