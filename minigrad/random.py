"""Random tensors, from one counter-based generator (SplitMix64) whose state is itself a tensor.

A draw is made of ops that round the same everywhere, so it gives the same bits with and without `mg.jit`.
"""

from __future__ import annotations

import hashlib
import math
import operator
import os
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from minigrad.core import Array, Device, DeviceLike, Tensor, apply, current, define, mode, no_grad
from minigrad.core.dtypes import DType, DTypeLike, as_dtype, float32, float64, int64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.slots import set_name
from minigrad.ops import families, logic, reductions, views
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.axes import ShapeLike, as_shape, one_axis, takes_axis
from minigrad.ops.checks import check_range
from minigrad.ops.composites import composite
from minigrad.ops.elementwise import elementwise
from minigrad.ops.exponentials import log
from minigrad.ops.operands import TensorLike, as_tensor, device_of
from minigrad.ops.ordering import argsort

__all__ = ["bernoulli", "categorical", "integers", "normal", "permutation", "seed", "uniform"]

GAMMA = 0x9E3779B97F4A7C15
_LARGEST = sys.float_info.max
generator = set_name(Tensor(int.from_bytes(os.urandom(8)), "uint64"), "random_state")
_lock = threading.Lock()


def _mix(xp: Any, state: Array, position: Array) -> Array:
    z = xp.add(xp.multiply(position, np.uint64(GAMMA)), state)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z ^= z >> np.uint64(shift)
        z *= np.uint64(factor)
    z ^= z >> np.uint64(31)
    return (z >> np.uint64(11)).astype(int64)


# The top 53 bits of the generator's output, `position` steps after `state`.
RANDOM_BITS = elementwise("random_bits", "mg_random_bits({0}, {1})", forward=_mix)
# 1, 2, 3, ... in `shape`. Its input only says on which device.
POSITIONS = define(
    "positions",
    families.ELEMENTWISE,
    forward=lambda xp, like: xp.arange(1, like.size + 1, dtype="uint64").reshape(like.shape),
    kernel="{position} + 1",
    batch=lambda batch, op, like: batch.stacked(apply(op, batch.stacked(like)[0])),
)


def _series(x: Any, coefficients: list[float]) -> Any:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def box_muller(u: Any, v: Any, sqrt: Callable[[Any], Any]) -> Any:
    """sqrt(-2 log(1 - u)) sin(pi (v - 1/2)) to 13 digits, on arrays or tensors.

    Libraries round log and sin differently, so both are series in + - * / and sqrt.
    """
    root = 1 - u
    for _ in range(7):
        root = sqrt(root)
    s = (1 - root) / (1 + root)  # -log(root) = 2 atanh(s)
    radius = sqrt(s * _series(s * s, [512 / (2 * k + 1) for k in range(8)]))
    angle = (v - 0.5) * math.pi
    return radius * angle * _series(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)])


GAUSSIAN = composite("gaussian", lambda u, v: box_muller(u, v, sqrt))


def seed(n: int) -> None:
    """Seed all of minigrad: initial weights, dropout, shuffling and draws. `np.random` is left alone.

    >>> mg.seed(0); first = mg.random.normal(3)
    >>> mg.seed(0); first.tolist() == mg.random.normal(3).tolist()
    True
    """
    # Hashed, so that neighbouring seeds start far apart in the generator's one long cycle.
    generator.assign(int.from_bytes(hashlib.sha256(str(operator.index(n)).encode()).digest()[:8]))


def bits_after(state: Tensor, shape: tuple[int, ...]) -> Tensor:
    return apply(RANDOM_BITS, state, apply(POSITIONS, views.broadcast_to(state, shape)))


def _bits(shape: tuple[int, ...], device: Device) -> Tensor:
    state = generator if mode.stream is None else mode.stream

    def draw(batch: tuple[int, ...]) -> Tensor:
        with _lock if state is generator else nullcontext():
            bits = bits_after(state.to(device), (*batch, *shape))
            state.assign(state + math.prod((*batch, *shape)) * GAMMA % 2**64)
        return bits

    return current().per_example(draw)


def shuffled(n: int, key: int) -> np.ndarray:
    """The permutation that belongs to `key`. It takes nothing from the generator, so it can be made again."""
    bits = bits_after(Tensor(key, "uint64"), (n,)).numpy()
    order = np.argsort(bits)  # ten times as fast as a stable sort, and the same unless two are equal
    return order if np.diff(bits[order]).all() else np.argsort(bits, kind="stable")


def _unit(shape: tuple[int, ...], device: Device) -> Tensor:
    """Uniform doubles in [0, 1)."""
    return _bits(shape, device).astype(float64) * 2.0**-53


def _float_dtype(dtype: DTypeLike | None) -> DType:
    dtype = float32 if dtype is None else as_dtype(dtype)
    if dtype.kind != "f":
        raise DTypeError(f"This draw gives floats, not {dtype}.", "For whole numbers, use mg.random.integers.")
    return dtype


def _setting(
    name: str, value: TensorLike, shape: tuple[int, ...], device: Device, low: float, high: float, rule: str
) -> Tensor:
    """A distribution's parameter, checked and in doubles."""
    tensor = as_tensor(value, float64, device)
    if not views.broadcasts_to(tensor.shape, shape):
        raise ShapeError(f"{name} has shape {tensor.shape}, which does not broadcast to {shape}.")
    return check_range(tensor, low, high, lambda bad: ValueError(f"{name} must be {rule}, but got {bad}."))


def _finish(draw: Tensor, dtype: DType, requires_grad: bool) -> Tensor:
    """A leaf, unless the distribution's parameters need gradients: then the draw passes them on."""
    return draw.astype(dtype) if draw.requires_grad else Tensor(draw, dtype, requires_grad=requires_grad)


def normal(
    shape: ShapeLike = (),
    *,
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draws from a normal distribution."""
    shape, dtype, device = as_shape(shape), _float_dtype(dtype), Device(device or device_of([mean, std]))
    mean = _setting("mean", mean, shape, device, -_LARGEST, _LARGEST, "finite")
    std = _setting("std", std, shape, device, 0, _LARGEST, "finite and not negative")
    return _finish(apply(GAUSSIAN, _unit(shape, device), _unit(shape, device)) * std + mean, dtype, requires_grad)


def uniform(
    shape: ShapeLike = (),
    *,
    low: TensorLike = 0.0,
    high: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draws from `[low, high)`."""
    shape, dtype, device = as_shape(shape), _float_dtype(dtype), Device(device or device_of([low, high]))
    low = _setting("low", low, shape, device, -_LARGEST, _LARGEST, "finite")
    width = as_tensor(high, float64, device) - low
    draw = _setting("high - low", width, shape, device, 0, _LARGEST, "finite and not negative") * _unit(shape, device)
    draw = draw + low
    reached_high = draw.astype(dtype) >= as_tensor(high, dtype, device)  # by rounding alone
    return _finish(logic.where(reached_high, low, draw), dtype, requires_grad)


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
    return _finish(_bits(as_shape(shape), Device(device or "cpu")) % (high - low) + low, dtype, requires_grad)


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
    p = _setting("p", p, shape, device, 0, 1, "between 0 and 1")
    return _finish(_unit(shape, device) < p, dtype, requires_grad)


@takes_axis
def categorical(
    *,
    logits: TensorLike | None = None,
    probs: TensorLike | None = None,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """One class index along `axis`, from `logits` or from `probs` (which need not sum to 1)."""
    given = logits if probs is None else probs
    if given is None or (logits is not None and probs is not None):
        raise TypeError("categorical takes either logits= or probs=.")
    device, dtype = Device(device or device_of([given])), int64 if dtype is None else as_dtype(dtype)
    with no_grad():
        scores = as_tensor(given, float64).to(device)
        axis = one_axis("categorical", axis, scores.shape)
        if probs is not None:
            scores = _setting("probs", scores, scores.shape, device, 0, _LARGEST, "finite and not negative").log()
        check_range(
            scores.max(axis),
            -_LARGEST,
            _LARGEST,
            lambda bad: ValueError(f"categorical needs a possible class in every row, but a top logit is {bad}."),
        )
        gumbel = -log(-log(_unit(scores.shape, device)))
        return _finish(reductions.argmax(scores + gumbel, axis), dtype, requires_grad)


def permutation(
    n: int, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """The numbers from 0 to `n - 1` in random order."""
    dtype = int64 if dtype is None else as_dtype(dtype)
    order = argsort(_bits(as_shape(operator.index(n)), Device(device or "cpu")))
    return _finish(order, dtype, requires_grad)
