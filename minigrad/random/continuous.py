"""Draws of real numbers. Each passes gradients on to its parameters."""

from __future__ import annotations

import numpy as np

from minigrad.core import Device, DeviceLike, DTypeLike, Tensor, apply, float64
from minigrad.ops import logic, views
from minigrad.ops.axes import ShapeLike, as_shape
from minigrad.ops.joining import stack
from minigrad.ops.operands import TensorLike, as_tensor, device_of
from minigrad.random.gammas import gamma_shares, standard_gamma
from minigrad.random.portable_maths import GAUSSIAN
from minigrad.random.settings import LARGEST, SMALLEST, finish, float_dtype, setting, shape_for
from minigrad.random.stream import unit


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
    shape, dtype, device = as_shape(shape), float_dtype(dtype), Device(device or device_of([mean, std]))
    mean = setting("mean", mean, shape, device, -LARGEST, LARGEST, "finite")
    std = setting("std", std, shape, device, 0, LARGEST, "finite and not negative")
    return finish(apply(GAUSSIAN, unit(shape, device), unit(shape, device)) * std + mean, dtype, requires_grad)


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
    shape, dtype, device = as_shape(shape), float_dtype(dtype), Device(device or device_of([low, high]))
    low = setting("low", low, shape, device, -LARGEST, LARGEST, "finite")
    width = as_tensor(high, float64, device) - low
    draw = setting("high - low", width, shape, device, 0, LARGEST, "finite and not negative") * unit(shape, device)
    draw = draw + low
    reached_high = draw.astype(dtype) >= as_tensor(high, dtype, device)  # by rounding alone
    return finish(logic.where(reached_high, low, draw), dtype, requires_grad)


def gamma(
    a: TensorLike,
    shape: ShapeLike | None = None,
    *,
    scale: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draws from a gamma distribution with the mean `a * scale`. None is 0. The shape defaults to the parameters'."""
    shape, dtype = shape_for("gamma", shape, a, scale), float_dtype(dtype)
    device = Device(device or device_of([a, scale]))
    a = setting("a", a, shape, device, SMALLEST, LARGEST, "finite and positive")
    scale = setting("scale", scale, shape, device, SMALLEST, LARGEST, "finite and positive")
    return finish((standard_gamma(a, shape) * scale).clip(np.finfo(dtype).tiny), dtype, requires_grad)


def beta(
    a: TensorLike,
    b: TensorLike,
    shape: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draws from a beta distribution, strictly between 0 and 1. The shape defaults to the parameters'."""
    shape, dtype, device = shape_for("beta", shape, a, b), float_dtype(dtype), Device(device or device_of([a, b]))
    a = setting("a", a, shape, device, SMALLEST, LARGEST, "finite and positive")
    b = setting("b", b, shape, device, SMALLEST, LARGEST, "finite and positive")
    pair = stack([views.broadcast_to(a, shape), views.broadcast_to(b, shape)], -1)
    return finish(gamma_shares(pair, pair.shape, dtype)[..., 0], dtype, requires_grad)
