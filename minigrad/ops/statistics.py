"""Summaries of a sample beyond the mean and the variance: quantiles, weighted means and covariances."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from minigrad.core import DTypeLike, Tensor, as_dtype, float64, int64
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import Axes, some_axes, takes_axis
from minigrad.ops.checks import check_range
from minigrad.ops.families import reduced_shape
from minigrad.ops.grids import atleast_2d
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isnan, where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.ordering import argsort
from minigrad.ops.signals import between
from minigrad.ops.taking import take_along_axis
from minigrad.ops.views import broadcast_to, inverse_order, moveaxis

__all__ = ["average", "cov", "median", "nanmean", "quantile"]


@takes_axis
def quantile(
    a: TensorLike, q: TensorLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """The value below which the share `q` of `a` lies, or NaN if there is one. The axes of `q` come first.

    `method` is any of NumPy's. With "linear", `q` may be a tensor, and has a gradient.

    >>> mg.quantile([4.0, 1.0, 2.0], [0.25, 1.0])
    tensor([1.5, 4. ])
    """
    return _quantile("quantile", as_tensor(a), q, axis, method, keepdims)


@takes_axis
def median(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle value, or NaN if there is one. Of an even count it is the mean of two; PyTorch takes the lower."""
    return _quantile("median", as_tensor(a), 0.5, axis, "linear", keepdims)


def _quantile(name: str, x: Tensor, q: TensorLike, axis: Axes, method: str, keepdims: bool) -> Tensor:
    axes = some_axes(name, axis, x.shape)
    count, shape = math.prod(x.shape[i] for i in axes), reduced_shape(x.shape, axes, keepdims)
    ranks = _ranks(q, max(count, 1), method, x)
    if not count:
        return broadcast_to(x.mean(axes, keepdims=keepdims), ranks.shape + shape).copy()  # NaN, as the mean is
    if ranks.dtype.kind == "f":
        (x,) = promote(x, floating=True)
    columns = moveaxis(x, axes, range(len(axes))).reshape(count, *shape)
    order = argsort(columns, 0)

    def ranked(rank: Tensor) -> Tensor:
        return take_along_axis(columns, order[rank.ravel()], 0).reshape(rank.shape + shape)

    if ranks.dtype.kind == "f":
        lower = ranks.astype(int64).clip(max=max(count - 2, 0))
        share = (ranks - lower).astype(x.dtype).reshape(ranks.shape + (1,) * len(shape))
        out = between(ranked(lower), ranked((lower + 1).clip(max=count - 1)), share)
    else:
        out = ranked(ranks)
    return where(isnan(columns).any(0), math.nan, out) if x.dtype.kind == "f" else out


def _ranks(q: TensorLike, count: int, method: str, like: Tensor) -> Tensor:
    """Where each quantile lies among `count` sorted values. Methods that never go between two give integers."""
    if method == "linear":
        return check_range(as_tensor(q, float64, like.device), 0, 1, _not_a_share) * (count - 1)
    shares = np.asarray(q, float64)
    if (outside := shares[~((shares >= 0) & (shares <= 1))]).size:
        raise _not_a_share(outside[0])
    return as_tensor(np.quantile(np.arange(count), shares, method=method), device=like.device)  # type: ignore[call-overload]


def _not_a_share(q: float) -> Exception:
    return ValueError(f"quantile needs q from 0 to 1, but got {q}. Divide a percentage by 100.")


@takes_axis
def average(
    a: TensorLike,
    axis: Axes = None,
    weights: TensorLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The mean with `weights`, which have the shape of `a` or of its `axis`. `returned` adds the weights' sum."""
    x, w = promote(a, 1.0 if weights is None else weights, floating=True)
    axes = some_axes("average", axis, x.shape)
    if weights is not None and w.shape != x.shape:
        if axis is None or w.shape != tuple(x.shape[i] for i in axes):
            raise ShapeError(f"average needs weights in the shape {x.shape}, or that of axis={axis}, not {w.shape}.")
        w = w.transpose(inverse_order(tuple(map(sorted(axes).index, axes))))
        w = w.reshape([size if i in axes else 1 for i, size in enumerate(x.shape)])
    total = broadcast_to(w, x.shape).sum(axes, keepdims=keepdims)
    if weights is not None:
        check_range((total == 0).sum(), 0, 0, _no_weight)
    out = (x * w).sum(axes, keepdims=keepdims) / total
    return (out, total) if returned else out


def _no_weight(count: int) -> Exception:
    return ZeroDivisionError("The weights add up to zero, so there is no average.")


@takes_axis
def nanmean(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """The mean of the values that are not NaN, or NaN if all are. A NaN gets no gradient."""
    (x,) = promote(as_tensor(a, None if dtype is None else as_dtype(dtype)), floating=True)
    axes, known = some_axes("nanmean", axis, x.shape), ~isnan(x)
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
    """The covariances of the variables in the rows of `m` and `y`, or without `rowvar` in their columns.

    It divides by the count less `ddof`, which is 1, or 0 with `bias`. An observation counts `fweights` times, and
    `aweights` says how reliable it is.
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
        check_range((total == 0).sum(), 0, 0, _no_weight)
    deviations = x - (x * weights).sum(1, keepdims=True) / total
    lost = (0 if bias else 1) if ddof is None else operator.index(ddof)
    freedom = (total - lost * (weights * reliability).sum() / total).clip(0)
    return ((deviations * weights) @ deviations.T / freedom).squeeze()


def _observation_weights(name: str, weights: TensorLike | None, x: Tensor) -> Tensor:
    if weights is None:
        return broadcast_to(as_tensor(1, x.dtype, x.device), x.shape[1])
    if (w := as_tensor(weights, x.dtype, x.device)).shape != x.shape[1:]:
        raise ShapeError(f"cov needs {name} of shape {x.shape[1:]}, one for each observation, but got {w.shape}.")
    if name == "fweights":
        check_range(w % 1, 0, 0, lambda part: TypeError("cov's fweights are whole counts. For others, use aweights."))
    return check_range(w, 0, math.inf, lambda bad: ValueError(f"cov's {name} cannot be {bad}: the least is 0."))
