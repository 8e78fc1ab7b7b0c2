"""Draws of whole numbers, and from among given things."""

from __future__ import annotations

import math
import operator

import numpy as np

from minigrad.core import Device, DeviceLike, Tensor, no_grad
from minigrad.core.dtypes import DTypeLike, as_dtype, float32, float64, int64
from minigrad.core.errors import ShapeError
from minigrad.ops import reductions, views
from minigrad.ops.axes import ShapeLike, as_shape, one_axis, takes_axis
from minigrad.ops.checks import check_range
from minigrad.ops.exponentials import log
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, device_of
from minigrad.ops.ordering import argsort
from minigrad.ops.piecewise import ceil
from minigrad.ops.taking import take
from minigrad.random.settings import LARGEST, SMALLEST, finish, setting, shape_for
from minigrad.random.stream import first_accepted, next_bits, unit

_SMALL_RATE, _COUNTS = 32, 88  # below that rate, a larger count has a chance under 1e-15
_TRIES = 14  # for a larger rate. Each is accepted 4 times in 5, or more.


def _gumbel(shape: tuple[int, ...], device: Device) -> Tensor:
    return -log(-log(unit(shape, device)))


def integers(
    low: int,
    high: int,
    shape: ShapeLike = (),
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Whole numbers from `low` up to, but without, `high`. The range can span at most 2**40 values."""
    if isinstance(high, (tuple, list)):
        raise TypeError("integers needs both ends before the shape: integers(0, 10, (2, 3)).")
    low, high, dtype = operator.index(low), operator.index(high), int64 if dtype is None else as_dtype(dtype)
    if not 0 < high - low <= 2**40:
        raise ValueError(f"integers needs low < high <= low + 2**40, but got {low} and {high}.")
    for end in (low, high - 1):
        as_tensor(end, dtype)  # raises if the dtype cannot hold it
    return finish(next_bits(as_shape(shape), Device(device or "cpu")) % (high - low) + low, dtype, requires_grad)


def bernoulli(
    p: TensorLike,
    shape: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """1 with probability `p`, else 0, in float32 by default. The shape defaults to that of `p`."""
    device, dtype = Device(device or device_of([p])), float32 if dtype is None else as_dtype(dtype)
    shape = as_tensor(p).shape if shape is None else as_shape(shape)
    p = setting("p", p, shape, device, 0, 1, "between 0 and 1")
    below = ceil(p * 2.0**53).astype(int64)  # as `unit(shape, device) < p`, with no draw turned into a float
    return finish(next_bits(shape, device) < below, dtype, requires_grad)


@takes_axis
def categorical(
    *,
    logits: TensorLike | None = None,
    probs: TensorLike | None = None,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    shape: ShapeLike | None = None,
) -> Tensor:
    """One class index along `axis`, from `logits` or from `probs` (which need not sum to 1).

    `shape` is that of the result. It defaults to that of the other axes, which must broadcast to it.
    """
    given = logits if probs is None else probs
    if given is None or (logits is not None and probs is not None):
        raise TypeError("categorical takes either logits= or probs=.")
    device, dtype = Device(device or device_of([given])), int64 if dtype is None else as_dtype(dtype)
    with no_grad():
        scores = as_tensor(given, float64).to(device)
        axis = one_axis("categorical", axis, scores.shape)
        rows = scores.shape[:axis] + scores.shape[axis + 1 :]
        shape = rows if shape is None else as_shape(shape)
        if not views.broadcasts_to(rows, shape):
            raise ShapeError(
                f"categorical has distributions in the shape {rows}, which does not broadcast to {shape}.",
                f"For n draws from each, pass shape=(n, {', '.join(map(str, rows))}).",
            )
        if probs is not None:
            scores = setting("probs", scores, scores.shape, device, 0, LARGEST, "finite and not negative").log()
        check_range(
            scores.max(axis),
            -LARGEST,
            LARGEST,
            lambda bad: ValueError(f"categorical needs a possible class in every row, but a top logit is {bad}."),
        )
        place = axis + len(shape) - len(rows)
        gumbel = _gumbel((*shape[:place], scores.shape[axis], *shape[place:]), device)
        return finish(reductions.argmax(scores + gumbel, place), dtype, requires_grad)


def permutation(
    n: int, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """The numbers from 0 to `n - 1` in random order."""
    dtype = int64 if dtype is None else as_dtype(dtype)
    order = argsort(next_bits(as_shape(operator.index(n)), Device(device or "cpu")))
    return finish(order, dtype, requires_grad)


def _poisson_by_search(lam: Tensor, shape: tuple[int, ...]) -> Tensor:
    counts, lam = np.arange(_COUNTS), lam[..., None]
    below = where(counts == 0, (-lam).exp(), lam / np.maximum(counts, 1)).cumprod(-1).cumsum(-1)
    return (below <= unit((*shape, 1), lam.device)).sum(-1)


def _poisson_by_rejection(lam: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Hörmann's transformed rejection (1993)."""
    u, v = unit((_TRIES, *shape), lam.device) - 0.5, unit((_TRIES, *shape), lam.device)
    b, margin = 0.931 + 2.53 * lam.sqrt(), 0.5 - abs(u)
    a = 0.02483 * b - 0.059
    proposal = ((2 * a / margin + b) * u + lam + 0.43).floor()
    k = proposal.clip(1)  # `detect_anomaly` would report a NaN, even in a try that is rejected
    hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
    # With Stirling's series, the large terms of k log(lam) - lam - log(k!) cancel before they are rounded.
    log_mass = (k - lam) - k * ((k - lam) / lam).log1p() - log(2 * math.pi * k) / 2 - (1 - 1 / (30 * k * k)) / (12 * k)
    return first_accepted(k, (proposal >= 1) & (log(v * hat) <= log_mass), lam.floor())


def poisson(
    lam: TensorLike,
    shape: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Counts with the mean `lam`, in int64 by default. The shape defaults to that of `lam`."""
    device, dtype = Device(device or device_of([lam])), int64 if dtype is None else as_dtype(dtype)
    shape = shape_for("poisson", shape, lam)
    with no_grad():
        lam = setting("lam", lam, shape, device, 0, 1e15, "between 0 and 1e15")
        small = _poisson_by_search(lam.clip(max=_SMALL_RATE), shape)
        counts = where(lam < _SMALL_RATE, small, _poisson_by_rejection(lam.clip(_SMALL_RATE), shape))
        if dtype.kind in "iu" and dtype.itemsize < 8:
            check_range(counts, 0, np.iinfo(dtype).max, lambda bad: ValueError(f"{dtype} cannot hold {bad:.0f}."))
        return finish(counts, dtype, requires_grad)


def _weighted_places(p: Tensor, count: int, replace: bool) -> Tensor:
    if not replace:
        problem = f"choice cannot take {count} different items, since p is positive for only"
        check_range((p > 0).sum(), count, len(p), lambda bad: ValueError(f"{problem} {bad}."))
        return argsort(-(log(p) + _gumbel(p.shape, p.device)))[:count]
    below = p.cumsum()
    total = check_range(below[-1], SMALLEST, LARGEST, lambda bad: ValueError(f"choice's p adds up to {bad}."))
    target, place = unit((count,), p.device) * total, as_tensor(np.zeros(count, int64), device=p.device)
    for bit in reversed(range((len(p) - 1).bit_length())):  # a binary search
        further = (place + 2**bit).clip(max=len(p) - 1)
        place = where(below[further - 1] <= target, further, place)
    return place


@takes_axis
def choice(
    a: TensorLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: TensorLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Items of `a` along `axis`, or numbers below `a` if it is an int. The weights `p` need not sum to 1.

    >>> mg.random.choice([10, 20, 30], 3, p=[0, 1, 0])
    tensor([20, 20, 20])
    """
    shape, device = as_shape(shape), Device(device or device_of([a] if p is None else [a, p]))
    if isinstance(a, (int, np.integer)):
        items, size = None, int(a)
    elif (items := as_tensor(a).to(device)).ndim:
        size = items.shape[one_axis("choice", axis, items.shape)]
    else:
        raise ShapeError("choice needs an int, or a tensor of items, but got one with shape ().")
    count = math.prod(shape)
    if size < (min(count, 1) if replace else count):
        cure = "Take fewer, or pass replace=True." * (size > 0)
        raise ShapeError(f"choice cannot take {count} items from {size}.", cure)
    if p is not None and as_tensor(p).shape != (size,):
        raise ShapeError(f"choice needs one weight for each of {size} items, but p has shape {as_tensor(p).shape}.")
    if p is not None and size:
        with no_grad():
            p = setting("p", p, (size,), device, 0, LARGEST, "finite and not negative")
            places = _weighted_places(p, count, replace)
    else:
        places = (
            integers(0, max(size, 1), count, device=device) if replace else permutation(size, device=device)[:count]
        )
    return places.reshape(shape).copy() if items is None else take(items, places.reshape(shape), axis)
