"""Discrete draws: integers, coin flips, classes, permutations, Poisson counts, and items chosen from a tensor.

No gradient passes through these draws to their probabilities. No Python loop or branch here depends on the
random numbers, so the draws can be compiled and batched like any other tensor code.

Two of them use the *Gumbel-max trick*: if independent Gumbel noise is added to each log-probability, the position of
the largest sum is a draw with exactly those probabilities.
"""

from __future__ import annotations

import math
import operator

import numpy as np

from minigrad.core import Device, DeviceLike, Tensor, no_grad
from minigrad.core.dtypes import DType, DTypeLike, as_dtype, float64, get_default_dtype, int64
from minigrad.core.errors import ShapeError
from minigrad.ops import reductions, views
from minigrad.ops.axes import ShapeLike, advises_on_dim, as_shape, one_axis
from minigrad.ops.checks import check_range
from minigrad.ops.exponentials import log
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, device_of
from minigrad.ops.ordering import argsort
from minigrad.ops.piecewise import ceil
from minigrad.ops.taking import take
from minigrad.random.poisson_counts import TRIES, poisson_counts
from minigrad.random.sampling import Noise, sample
from minigrad.random.settings import (
    LARGEST,
    SMALLEST_POSITIVE,
    as_result,
    checked_parameter,
    nan_only_in,
    shape_for,
    with_failures_of,
)
from minigrad.random.stream import next_bits, unit_uniform


def _gumbel_sampler(noise: Noise) -> list[Tensor]:
    return [-log(-log(noise.uniform()))]


def _gumbel(shape: tuple[int, ...], device: Device) -> Tensor:
    """Draw standard Gumbel noise, by inverting its cumulative distribution function `exp(-exp(-x))`."""
    return sample(_gumbel_sampler, shape, device)[0]


def _integer_sampler(noise: Noise, low: Tensor, span: Tensor) -> list[Tensor]:
    return [noise.bits() % span + low]


def _bernoulli_sampler(noise: Noise, p: Tensor, dtype: DType) -> list[Tensor]:
    # A uniform number is `bits / 2**53`. Scaling `p` up instead makes the same test, and turns no draw into a float.
    threshold = ceil(p * 2.0**53).astype(int64)
    return [(noise.bits() < threshold).astype(dtype)]


def integers(
    low: int,
    high: int,
    shape: ShapeLike = (),
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw integers uniformly from `low` up to, but not including, `high`.

    A draw is `low` plus the remainder of 53 random bits divided by `high - low`. The range may span at most $2^{40}$
    values, which keeps the bias of that remainder small.

    Args:
        low: The smallest value that can be drawn.
        high: One more than the largest value that can be drawn.
        shape: The shape of the result.
        dtype: The dtype of the result. The default is int64.
        device: The device of the result. The default is the CPU.
        requires_grad: Whether the result is a leaf that needs a gradient, for which `dtype` must be a float.

    Examples:
        >>> sorted(set(mg.random.integers(1, 7, 1000).tolist()))  # a die
        [1, 2, 3, 4, 5, 6]
    """
    if isinstance(high, (tuple, list)):
        raise TypeError("integers needs both ends before the shape: integers(0, 10, (2, 3)).")
    low, high = operator.index(low), operator.index(high)
    dtype = int64 if dtype is None else as_dtype(dtype)
    if not 0 < high - low <= 2**40:
        raise ValueError(f"integers needs low < high <= low + 2**40, but got {low} and {high}.")
    for end in (low, high - 1):
        as_tensor(end, dtype)  # raises if the dtype cannot hold it
    device = Device(device or "cpu")
    start, span = as_tensor(low, int64, device), as_tensor(high - low, int64, device)
    (draw,) = sample(_integer_sampler, as_shape(shape), device, start, span)
    return as_result(draw, dtype, requires_grad)


def bernoulli(
    p: TensorLike,
    shape: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw 1 with the probability `p`, and otherwise 0, by testing whether a uniform number is below `p`.

    Args:
        p: The probability of a 1, from 0 to 1.
        shape: The shape of the result, to which `p` must broadcast. The default is the shape of `p`.
        dtype: The dtype of the result. The default is `mg.get_default_dtype()`.
        device: The device of the result. The default is that of the parameters, or the CPU if they are not tensors.
        requires_grad: Whether the result is a leaf that needs a gradient, for which `dtype` must be a float.

    Examples:
        >>> mg.random.bernoulli([0.0, 1.0, 1.0])
        tensor([0., 1., 1.])
    """
    device = Device(device or device_of([p]))
    dtype = get_default_dtype() if dtype is None else as_dtype(dtype)
    shape = as_tensor(p).shape if shape is None else as_shape(shape)
    with nan_only_in(dtype):
        p = checked_parameter("p", p, shape, device, 0, 1, "between 0 and 1")
    (draw,) = sample(_bernoulli_sampler, shape, device, p.detach(), dtype=dtype)
    return as_result(with_failures_of(p, draw), dtype, requires_grad)


@advises_on_dim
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
    r"""Draw the index of a class from each row of logits or probabilities, by the Gumbel-max trick.

    $$
    y = \text{argmax}_i \left(\log p_i - \log(-\log U_i)\right)
    $$

    The $U_i$ are uniform on $[0, 1)$. Class $i$ is then drawn with a probability proportional to $p_i$.

    Args:
        logits: The log-probabilities $\log p$, up to a constant. `-inf` rules a class out. Give either this or `probs`.
        probs: The probabilities $p$, which need not sum to 1.
        axis: The axis of the classes.
        dtype: The dtype of the result. The default is int64.
        device: The device of the result. The default is that of the parameters, or the CPU if they are not tensors.
        requires_grad: Whether the result is a leaf that needs a gradient, for which `dtype` must be a float.
        shape: The shape of the result. The default is the shape of the axes other than `axis`, which must broadcast to
            it.

    Examples:
        >>> mg.random.categorical(probs=[[0, 1, 0], [0, 0, 5]])
        tensor([1, 2])
    """
    given = logits if probs is None else probs
    if given is None or (logits is not None and probs is not None):
        raise TypeError("categorical takes either logits= or probs=.")
    device = Device(device or device_of([given]))
    dtype = int64 if dtype is None else as_dtype(dtype)
    with no_grad(), nan_only_in(int64):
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
            scores = checked_parameter(
                "probs", scores, scores.shape, device, 0, LARGEST, "finite and not negative"
            ).log()
        check_range(
            scores.max(axis),
            -LARGEST,
            LARGEST,
            lambda bad: ValueError(f"categorical needs a possible class in every row, but a top logit is {bad}."),
        )
        # `shape` may add axes in front, which moves the axis of the classes to the right.
        class_axis = axis + len(shape) - len(rows)
        gumbel = _gumbel((*shape[:class_axis], scores.shape[axis], *shape[class_axis:]), device)
        return as_result(reductions.argmax(scores + gumbel, class_axis), dtype, requires_grad)


def permutation(
    n: int, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return the numbers from 0 to `n - 1` in random order, which is the order that sorts `n` random integers.

    Args:
        n: The length of the result.
        dtype: The dtype of the result. The default is int64.
        device: The device of the result. The default is the CPU.
        requires_grad: Whether the result is a leaf that needs a gradient, for which `dtype` must be a float.

    Examples:
        >>> sorted(mg.random.permutation(4).tolist())
        [0, 1, 2, 3]
    """
    dtype = int64 if dtype is None else as_dtype(dtype)
    order = argsort(next_bits(as_shape(operator.index(n)), Device(device or "cpu")))
    return as_result(order, dtype, requires_grad)


def poisson(
    lam: TensorLike,
    shape: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    r"""Draw counts from a Poisson distribution.

    $$
    P(k) = \frac{\lambda^k e^{-\lambda}}{k!}
    $$

    A rate below 32 is sampled by inverting the cumulative distribution function, and any other rate by Hörmann's
    transformed rejection.

    Args:
        lam: The rate $\lambda$, from 0 to 1e15, which is the mean count.
        shape: The shape of the result, to which `lam` must broadcast. The default is the shape of `lam`.
        dtype: The dtype of the result. The default is int64.
        device: The device of the result. The default is that of the parameters, or the CPU if they are not tensors.
        requires_grad: Whether the result is a leaf that needs a gradient, for which `dtype` must be a float.

    Examples:
        >>> round(mg.random.poisson(4.0, 1000).mean().item())
        4

    References:
        Hörmann (1993), "The Transformed Rejection Method for Generating Poisson Random Variables".
    """
    device = Device(device or device_of([lam]))
    dtype = int64 if dtype is None else as_dtype(dtype)
    shape = shape_for("poisson", shape, lam)
    with no_grad(), nan_only_in(dtype):
        lam = checked_parameter("lam", lam, shape, device, 0, 1e15, "between 0 and 1e15")
        (counts,) = sample(poisson_counts, shape, device, lam.detach(), tries=TRIES)
        if dtype.kind in "iu" and dtype.itemsize < 8:
            check_range(counts, 0, np.iinfo(dtype).max, lambda bad: ValueError(f"{dtype} cannot hold {bad:.0f}."))
        return as_result(with_failures_of(lam, counts), dtype, requires_grad)


def _weighted_indices(p: Tensor, count: int, replace: bool) -> Tensor:
    """Draw `count` indices into the vector `p`, with probabilities proportional to its values."""
    if not replace:
        problem = f"choice cannot take {count} different items, since p is positive for only"
        check_range((p > 0).sum(), count, len(p), lambda bad: ValueError(f"{problem} {bad}."))
        # The Gumbel-max trick extends to several draws: the largest sums, in order, are draws without replacement.
        return argsort(-(log(p) + _gumbel(p.shape, p.device)))[:count]
    cumulative = p.cumsum()
    total = check_range(
        cumulative[-1], SMALLEST_POSITIVE, LARGEST, lambda bad: ValueError(f"choice's p adds up to {bad}.")
    )
    target = unit_uniform((count,), p.device) * total
    # A binary search finds the first index whose cumulative weight is above the target, one bit at a time.
    index = as_tensor(np.zeros(count, int64), device=p.device)
    for bit in reversed(range((len(p) - 1).bit_length())):
        further = (index + 2**bit).clip(max=len(p) - 1)
        index = where(cumulative[further - 1] <= target, further, index)
    return index


@advises_on_dim
def choice(
    a: TensorLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: TensorLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Draw items from a tensor, or integers from a range.

    Weighted draws use a binary search of the cumulative weights, or without replacement the Gumbel top-k trick.
    Gradients pass to the chosen items of `a`, but not to `p`.

    Args:
        a: A tensor with the items along `axis`, or an int that stands for the integers from 0 to `a - 1`.
        shape: The shape of the draws. In the result, it takes the place of `axis`.
        replace: Whether an item can be drawn more than once.
        p: A weight for each item. The weights need not sum to 1, and by default they are equal.
        axis: The axis of `a` along which the items lie.
        device: The device of the result. The default is that of `a` or `p`, or the CPU if they are not tensors.

    Examples:
        >>> mg.random.choice([10, 20, 30], 3, p=[0, 1, 0])
        tensor([20, 20, 20])
    """
    shape = as_shape(shape)
    device = Device(device or device_of([a] if p is None else [a, p]))
    if isinstance(a, (int, np.integer)):
        items, size = None, int(a)
    else:
        items = as_tensor(a).to(device)
        if not items.ndim:
            raise ShapeError("choice needs an int, or a tensor of items, but got one with shape ().")
        size = items.shape[one_axis("choice", axis, items.shape)]
    count = math.prod(shape)
    items_needed = min(count, 1) if replace else count
    if size < items_needed:
        remedy = "Take fewer, or pass replace=True." if size > 0 else ""
        raise ShapeError(f"choice cannot take {count} items from {size}.", remedy)
    if p is not None and as_tensor(p).shape != (size,):
        raise ShapeError(f"choice needs one weight for each of {size} items, but p has shape {as_tensor(p).shape}.")
    if p is not None and size:
        with no_grad(), nan_only_in(int64):
            p = checked_parameter("p", p, (size,), device, 0, LARGEST, "finite and not negative")
            indices = _weighted_indices(p, count, replace)
    elif replace:
        indices = integers(0, max(size, 1), count, device=device)
    else:
        indices = permutation(size, device=device)[:count]
    return indices.reshape(shape).copy() if items is None else take(items, indices.reshape(shape), axis)
