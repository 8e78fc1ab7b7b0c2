"""Summaries of a sample beyond the mean and the variance: quantiles, weighted means and covariances.

They are all written in other tensor ops, which supply their derivatives.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from minigrad.core import DTypeLike, Tensor, apply, as_dtype, float64, int64
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import Axes, advises_on_dim, some_axes
from minigrad.ops.checks import check_range
from minigrad.ops.families import reduced_shape
from minigrad.ops.grids import atleast_2d
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.ordering import ARGSORT
from minigrad.ops.signals import between
from minigrad.ops.taking import take_along_axis
from minigrad.ops.views import broadcast_to, inverse_order, moveaxis

__all__ = ["average", "cov", "median", "nanmean", "quantile"]


@advises_on_dim
def quantile(
    a: TensorLike, q: TensorLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """Return the value below which the fraction `q` of the values in `a` lies. If any value is NaN, the result is NaN.

    The gradient goes to the one or two elements of `a` that the result is taken from.

    Args:
        a: The values.
        q: A fraction from 0 to 1, or several. The axes of `q` come first in the result.
        axis: The axis or the tuple of axes to reduce. By default, all of them.
        method: What to return when the quantile falls between two values. Any of NumPy's methods may be named. With
            "linear", which interpolates, `q` may be a tensor and gets a gradient.
        keepdims: Whether the reduced axes stay in the result with size 1.

    Examples:
        >>> mg.quantile([4.0, 1.0, 2.0], [0.25, 1.0])
        tensor([1.5, 4. ])
    """
    return _quantile("quantile", as_tensor(a), q, axis, method, keepdims)


@advises_on_dim
def median(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the middle value over `axis`, or of all the elements. If any value is NaN, the result is NaN.

    For an even number of values it is the mean of the middle two, and each gets half of the gradient. This follows
    NumPy; PyTorch takes the lower of the two.
    """
    return _quantile("median", as_tensor(a), 0.5, axis, "linear", keepdims)


def _quantile(name: str, x: Tensor, q: TensorLike, axis: Axes, method: str, keepdims: bool) -> Tensor:
    axes = some_axes(name, axis, x.shape)
    count = math.prod(x.shape[i] for i in axes)
    shape = reduced_shape(x.shape, axes, keepdims)
    ranks = _ranks(q, max(count, 1), method, x)
    if not count:
        # A quantile of no values is NaN, which is what their mean gives.
        return broadcast_to(x.mean(axes, keepdims=keepdims), ranks.shape + shape).copy()
    if ranks.dtype.kind == "f":
        (x,) = promote(x, floating=True)
    columns = moveaxis(x, axes, range(len(axes))).reshape(count, *shape)
    first, end = _ranks_around(q, count)
    order = apply(ARGSORT, columns, axis=0, descending=False, ranks=(first, end))

    def ranked(rank: Tensor) -> Tensor:
        """Return the values that would be at the positions `rank` if each column were sorted."""
        return take_along_axis(columns, order[rank.ravel() - first], 0).reshape(rank.shape + shape)

    if ranks.dtype.kind == "f":
        # Interpolate linearly between the two sorted values on either side of each position.
        lower = ranks.astype(int64).clip(max=max(count - 2, 0))
        fraction = (ranks - lower).astype(x.dtype).reshape(ranks.shape + (1,) * len(shape))
        out = between(ranked(lower), ranked((lower + 1).clip(max=count - 1)), fraction)
    else:
        out = ranked(ranks)
    return where(isnan(columns).any(0), math.nan, out) if x.dtype.kind == "f" else out


def _ranks(q: TensorLike, count: int, method: str, like: Tensor) -> Tensor:
    """Return the position of each quantile among `count` sorted values, on the device of `like`.

    Position 1.5 is halfway between the values at 1 and 2. Methods that never interpolate give integers.
    """
    if method == "linear":
        return check_range(as_tensor(q, float64, like.device), 0, 1, _fraction_error) * (count - 1)
    fractions = np.asarray(q, float64)
    outside = fractions[~((fractions >= 0) & (fractions <= 1))]
    if outside.size:
        raise _fraction_error(outside[0])
    # A quantile of the numbers 0, 1, 2, ... is its own position, so NumPy can work out the positions for any method.
    return as_tensor(np.quantile(np.arange(count), fractions, method=method), device=like.device)  # type: ignore[call-overload]


def _ranks_around(q: TensorLike, count: int) -> tuple[int, int]:
    """Return a range that holds every rank that the quantiles `q` can need, so that the others need not be sorted."""
    if type(q) not in (float, int) or not 0 <= q <= 1:  # type: ignore[operator]
        return 0, count
    # Every method stays within one place of the linear method's position, and reads the next value too.
    position = int(q * (count - 1))  # type: ignore[operator, arg-type]
    return max(position - 2, 0), min(position + 4, count)


def _fraction_error(q: float) -> Exception:
    return ValueError(f"quantile needs q from 0 to 1, but got {q}. Divide a percentage by 100.")


@advises_on_dim
def average(
    a: TensorLike,
    axis: Axes = None,
    weights: TensorLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """Return the weighted mean `sum(a * weights) / sum(weights)`, over `axis` or over all the elements.

    Args:
        a: The values.
        axis: The axis or the tuple of axes to reduce. By default, all of them.
        weights: A tensor with the shape of `a`, or with the sizes of just the axes in `axis`. By default all the
            weights are 1. It is an error if they add up to zero.
        returned: Whether to return the pair `(mean, sum of the weights)`.
        keepdims: Whether the reduced axes stay in the result with size 1.

    Examples:
        >>> mg.average([1.0, 5.0], weights=[3.0, 1.0])
        tensor(2.)
    """
    x, w = promote(a, 1.0 if weights is None else weights, floating=True)
    axes = some_axes("average", axis, x.shape)
    if weights is not None and w.shape != x.shape:
        if axis is None or w.shape != tuple(x.shape[i] for i in axes):
            raise ShapeError(f"average needs weights in the shape {x.shape}, or that of axis={axis}, not {w.shape}.")
        # Put the axes of the weights in the order that they have in `x`, and give them size 1 along the other axes.
        w = w.transpose(inverse_order(tuple(map(sorted(axes).index, axes))))
        w = w.reshape([size if i in axes else 1 for i, size in enumerate(x.shape)])
    total = w.sum(axes, keepdims=keepdims) if w.ndim else w * math.prod(x.shape[i] for i in axes)
    if weights is not None:
        check_range((total == 0).sum(), 0, 0, _zero_weight_error)
    out = (x * w).sum(axes, keepdims=keepdims) / total
    return (out, broadcast_to(total, out.shape).copy()) if returned else out


def _zero_weight_error(count: int) -> Exception:
    return ZeroDivisionError("The weights add up to zero, so there is no average.")


@advises_on_dim
def nanmean(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean of the values that are not NaN, or NaN if they all are. A NaN gets a gradient of 0.

    The arguments are as for `mg.mean`.
    """
    (x,) = promote(as_tensor(a, None if dtype is None else as_dtype(dtype)), floating=True)
    axes = some_axes("nanmean", axis, x.shape)
    known = ~isnan(x)
    return where(known, x, 0).sum(axes, keepdims=keepdims) / known.sum(axes, keepdims=keepdims)


def cov(
    m: TensorLike,
    y: TensorLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: TensorLike | None = None,
    aweights: TensorLike | None = None,
) -> Tensor:
    """Return the covariance matrix of several variables, estimated from observations of them.

    Args:
        m: A matrix with one row for each variable and one column for each observation, or a vector for one variable.
        y: More variables, laid out like `m`.
        rowvar: If false, the variables are in the columns and the observations in the rows.
        bias: Whether to divide by the number of observations n, rather than by n - 1.
        ddof: If given, the divisor is n - `ddof`, whatever `bias` says.
        fweights: For each observation, the whole number of times that it counts.
        aweights: For each observation, a relative weight that says how reliable it is.

    Examples:
        >>> mg.cov([[0.0, 1.0, 2.0], [4.0, 2.0, 0.0]])
        tensor([[ 1., -2.],
                [-2.,  4.]])
    """
    data = promote(*(part for part in (m, y) if part is not None), floating=True)
    tables = [atleast_2d(part if rowvar else part.T) for part in data]
    if any(table.ndim > 2 or table.shape[1] != tables[0].shape[1] for table in tables):
        shapes = " and ".join(str(part.shape) for part in data)
        raise ShapeError(f"cov needs vectors or matrices with equally many observations, but got {shapes}.")
    x = concatenate(tables)
    reliability = _observation_weights("aweights", aweights, x)
    weights = _observation_weights("fweights", fweights, x) * reliability
    total = weights.sum()
    if fweights is not None or aweights is not None:
        check_range((total == 0).sum(), 0, 0, _zero_weight_error)
    deviations = x - (x * weights).sum(1, keepdims=True) / total
    if ddof is None:
        ddof = 0 if bias else 1
    # These are the degrees of freedom. If all the weights are 1, they come to n - ddof.
    freedom = (total - operator.index(ddof) * (weights * reliability).sum() / total).clip(0)
    return ((deviations * weights) @ deviations.T / freedom).squeeze()


def _observation_weights(name: str, weights: TensorLike | None, x: Tensor) -> Tensor:
    """Return the `cov` argument called `name` as a checked vector of one weight per column of `x`, 1 by default."""
    if weights is None:
        return broadcast_to(as_tensor(1, x.dtype, x.device), x.shape[1])
    w = as_tensor(weights, x.dtype, x.device)
    if w.shape != x.shape[1:]:
        raise ShapeError(f"cov needs {name} of shape {x.shape[1:]}, one for each observation, but got {w.shape}.")
    if name == "fweights":
        check_range(w % 1, 0, 0, lambda part: TypeError("cov's fweights are whole counts. For others, use aweights."))
    return check_range(w, 0, math.inf, lambda bad: ValueError(f"cov's {name} cannot be {bad}: the least is 0."))
