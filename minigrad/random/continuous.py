"""Draws of real numbers: normal, uniform, gamma and beta.

Each draw is a differentiable function of its parameters and of noise that does not depend on them, such as
`mean + std * noise`. So gradients pass through a draw to its parameters, which is known as the reparameterisation
trick. Draws are computed in float64, and converted to their dtype at the end.
"""

from __future__ import annotations

import numpy as np

from minigrad.core import Device, DeviceLike, DType, DTypeLike, Tensor, float64
from minigrad.ops import logic, views
from minigrad.ops.axes import ShapeLike, as_shape
from minigrad.ops.joining import stack
from minigrad.ops.operands import TensorLike, as_tensor, device_of
from minigrad.random.gammas import dirichlet_draws, standard_gamma
from minigrad.random.sampling import Noise, sample
from minigrad.random.settings import LARGEST, SMALLEST_POSITIVE, as_result, checked_parameter, float_dtype, shape_for


def _normal_sampler(noise: Noise, mean: Tensor, std: Tensor, dtype: DType) -> list[Tensor]:
    return [(noise.normal() * std + mean).astype(dtype)]


def _uniform_sampler(noise: Noise, low: Tensor, width: Tensor, high: Tensor) -> list[Tensor]:
    """Draw in the dtype of `high`."""
    draw = width * noise.uniform() + low
    # A draw just below `high` can round up to `high`, which is outside the interval. Such a draw becomes `low`.
    reached_high = draw.astype(high.dtype) >= high
    return [logic.where(reached_high, low, draw).astype(high.dtype)]


def normal(
    shape: ShapeLike = (),
    *,
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw from a normal distribution, by the Box-Muller transform of two uniform numbers.

    Gradients pass through the draw to `mean` and `std`.

    Args:
        shape: The shape of the result. The parameters must broadcast to it.
        mean: The mean.
        std: The standard deviation, which must not be negative.
        dtype: A floating-point dtype. The default is `mg.get_default_dtype()`.
        device: The device of the result. The default is that of the parameters, or the CPU if they are not tensors.
        requires_grad: Whether the result is a leaf that needs a gradient.

    Examples:
        >>> x = mg.random.normal(10_000, mean=5.0, std=2.0)
        >>> round(x.mean().item()), round(x.std().item())
        (5, 2)

    References:
        Box and Muller (1958), "A Note on the Generation of Random Normal Deviates".
    """
    shape = as_shape(shape)
    dtype = float_dtype(dtype)
    device = Device(device or device_of([mean, std]))
    mean = checked_parameter("mean", mean, shape, device, -LARGEST, LARGEST, "finite")
    std = checked_parameter("std", std, shape, device, 0, LARGEST, "finite and not negative")
    (draw,) = sample(_normal_sampler, shape, device, mean, std, dtype=dtype)
    return as_result(draw, dtype, requires_grad)


def uniform(
    shape: ShapeLike = (),
    *,
    low: TensorLike = 0.0,
    high: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw uniformly from the interval `[low, high)`, by scaling 53 random bits.

    Gradients pass through the draw to `low` and `high`.

    Args:
        shape: The shape of the result. The parameters must broadcast to it.
        low: The lower end, which can be drawn.
        high: The upper end, at least `low`. It is never drawn, unless it equals `low`.
        dtype: A floating-point dtype. The default is `mg.get_default_dtype()`.
        device: The device of the result. The default is that of the parameters, or the CPU if they are not tensors.
        requires_grad: Whether the result is a leaf that needs a gradient.

    Examples:
        >>> set(mg.random.uniform(100, low=2.0, high=3.0).floor().tolist())
        {2.0}
    """
    shape = as_shape(shape)
    dtype = float_dtype(dtype)
    device = Device(device or device_of([low, high]))
    low = checked_parameter("low", low, shape, device, -LARGEST, LARGEST, "finite")
    width = as_tensor(high, float64, device) - low
    width = checked_parameter("high - low", width, shape, device, 0, LARGEST, "finite and not negative")
    (draw,) = sample(_uniform_sampler, shape, device, low, width, as_tensor(high, dtype, device))
    return as_result(draw, dtype, requires_grad)


def gamma(
    a: TensorLike,
    shape: ShapeLike | None = None,
    *,
    scale: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    r"""Draw from a gamma distribution, by Marsaglia and Tsang's rejection method.

    $$
    p(x) = \frac{x^{a - 1} e^{-x / \theta}}{\Gamma(a) \, \theta^a}
    $$

    The mean is $a \theta$. No draw is 0: a value that would underflow becomes the dtype's smallest normal number.
    Gradients pass through the draw to `a` and `scale`.

    Args:
        a: The concentration $a$, above 0, which is also known as the shape parameter.
        shape: The shape of the result. The default is the shape that the parameters broadcast to.
        scale: The scale $\theta$, above 0.
        dtype: A floating-point dtype. The default is `mg.get_default_dtype()`.
        device: The device of the result. The default is that of the parameters, or the CPU if they are not tensors.
        requires_grad: Whether the result is a leaf that needs a gradient.

    Examples:
        >>> round(mg.random.gamma(3.0, 10_000, scale=2.0).mean().item())
        6

    References:
        Marsaglia and Tsang (2000), "A Simple Method for Generating Gamma Variables".
    """
    shape = shape_for("gamma", shape, a, scale)
    dtype = float_dtype(dtype)
    device = Device(device or device_of([a, scale]))
    a = checked_parameter("a", a, shape, device, SMALLEST_POSITIVE, LARGEST, "finite and positive")
    scale = checked_parameter("scale", scale, shape, device, SMALLEST_POSITIVE, LARGEST, "finite and positive")
    return as_result((standard_gamma(a, shape) * scale).clip(np.finfo(dtype).tiny), dtype, requires_grad)


def beta(
    a: TensorLike,
    b: TensorLike,
    shape: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    r"""Draw from a beta distribution, as $X / (X + Y)$ for gamma draws $X$ and $Y$ with the concentrations $a$ and $b$.

    $$
    p(x) = \frac{\Gamma(a + b)}{\Gamma(a) \, \Gamma(b)} \, x^{a - 1} (1 - x)^{b - 1}
    $$

    The mean is $a / (a + b)$. Every draw is strictly between 0 and 1. Gradients pass through the draw to `a` and `b`.

    Args:
        a: The concentration $a$, above 0, which pulls the draws towards 1.
        b: The concentration $b$, above 0, which pulls the draws towards 0.
        shape: The shape of the result. The default is the shape that the parameters broadcast to.
        dtype: A floating-point dtype. The default is `mg.get_default_dtype()`.
        device: The device of the result. The default is that of the parameters, or the CPU if they are not tensors.
        requires_grad: Whether the result is a leaf that needs a gradient.

    Examples:
        >>> round(mg.random.beta(1.0, 4.0, 10_000).mean().item(), 1)
        0.2
    """
    shape = shape_for("beta", shape, a, b)
    dtype = float_dtype(dtype)
    device = Device(device or device_of([a, b]))
    a = checked_parameter("a", a, shape, device, SMALLEST_POSITIVE, LARGEST, "finite and positive")
    b = checked_parameter("b", b, shape, device, SMALLEST_POSITIVE, LARGEST, "finite and positive")
    pair = stack([views.broadcast_to(a, shape), views.broadcast_to(b, shape)], -1)
    return as_result(dirichlet_draws(pair, pair.shape, dtype)[..., 0], dtype, requires_grad)
