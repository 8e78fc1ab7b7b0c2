"""NumPy kernels for element-wise ops: GELU, the derivatives of ReLU and tanh, and normal random numbers.

A function whose name ends in `_vjp` (vector-Jacobian product) is a backward pass: it turns the gradient `g` of the op's
result into the gradients of the op's inputs. A forward function returns the result, and what to save for the backward
pass. Either may return `None`, and the op's definition then runs instead. `needs` says which inputs need a gradient.

The kernels of the activations return `None` if they meet a NaN. It may have come from `0 * inf` in their own formula,
where the op's definition or derivative rule gives a number.

`blocks` cuts arrays into pieces that fit in the processor's cache. It gives one piece of each array at a time, followed
by one scratch array of the same size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from minigrad.core import PRIMITIVES, Array, ArrayModule
from minigrad.core.arrays import has_nan
from minigrad.core.kernel_registry import GradArrays, register
from minigrad.nn.functional.activations import GELU, GELU_CUBIC, GELU_LINEAR, TANH_GELU
from minigrad.numpy_kernels.scratch import blocks, unless_nan
from minigrad.random import GAUSSIAN, box_muller

# Both kinds of GELU are computed as x * sigmoid(x * p(x * x)), for a polynomial p. These are the coefficients of p,
# from the highest power down. The tanh approximation has this form because (1 + tanh(u)) / 2 = sigmoid(2 * u). For the
# exact GELU, p is a minimax fit that is good to 7e-8, which is enough for float32.
_TANH_SERIES = (2 * GELU_CUBIC, 2 * GELU_LINEAR)
_ERF_SERIES = (3.61873124e-9, -2.67293942e-7, 7.94622967e-6, -1.10555906e-4, -6.59094492e-5, 0.0726678226, 1.59576899)


def _gated(series: Sequence[float], xp: ArrayModule, x: Array) -> tuple[Array, Array] | None:
    """Return `x * gate`, and save `gate = sigmoid(x * p(x * x))`. `series` has the coefficients of `p`."""
    out, gate = np.empty(x.shape, x.dtype), np.empty(x.shape, x.dtype)
    for out_block, gate_block, x_block, square in blocks(out, gate, x):
        # Horner's method leaves -x * p(x * x) in `gate_block`.
        np.multiply(x_block, x_block, out=square)
        np.multiply(square, -series[0], out=gate_block)
        for coefficient in series[1:-1]:
            gate_block -= coefficient
            gate_block *= square
        gate_block -= series[-1]
        gate_block *= x_block
        # sigmoid(z) = 1 / (1 + exp(-z))
        np.exp(gate_block, out=gate_block)
        gate_block += 1
        np.divide(1, gate_block, out=gate_block)
        np.multiply(gate_block, x_block, out=out_block)
    return None if has_nan(out) else (out, gate)


def exact_gelu(xp: ArrayModule, x: Array) -> tuple[Array, Array] | None:
    """Return `x * gate`, and save `gate`, which is the standard normal distribution function at `x`."""
    if x.dtype.itemsize == 4:
        return _gated(_ERF_SERIES, xp, x)
    gate = 0.5 + 0.5 * PRIMITIVES["erf"].forward(xp, x * math.sqrt(0.5))
    out = np.asarray(np.multiply(gate, x, order="C"))
    return None if has_nan(out) else (out, np.asarray(gate))


def exact_gelu_vjp(needs: Sequence[bool], g: Array, out: Array, gate: Array, x: Array) -> GradArrays | None:
    """By the product rule, the slope is `gate + x * exp(-x**2 / 2) / sqrt(2 * pi)`."""
    grad = np.empty(x.shape, x.dtype)
    for slope, g_block, gate_block, x_block, _ in blocks(grad, g, gate, x):
        np.multiply(x_block, x_block, out=slope)
        slope *= -0.5
        slope -= 0.5 * math.log(math.tau)
        np.exp(slope, out=slope)
        slope *= x_block
        slope += gate_block
        slope *= g_block
    return unless_nan(grad)


def tanh_gelu_vjp(needs: Sequence[bool], g: Array, out: Array, gate: Array, x: Array) -> GradArrays | None:
    """With `gate = sigmoid(z)`, the slope is `gate + out * (1 - gate) * dz/dx`.

    Here `z = 2 * GELU_LINEAR * x + 2 * GELU_CUBIC * x**3`, so `dz/dx = 2 * GELU_LINEAR + 6 * GELU_CUBIC * x**2`.
    """
    grad = np.empty(x.shape, x.dtype)
    for slope, g_block, out_block, gate_block, x_block, scratch in blocks(grad, g, out, gate, x):
        np.multiply(x_block, x_block, out=slope)
        slope *= 6 * GELU_CUBIC
        slope += 2 * GELU_LINEAR
        slope *= np.subtract(1, gate_block, out=scratch)
        slope *= out_block
        slope += gate_block
        slope *= g_block
    return unless_nan(grad)


def relu_vjp(needs: Sequence[bool], g: Array, out: Array, saved: None, x: Array) -> GradArrays | None:
    """The slope is 1 where the result is positive, and 0 elsewhere."""
    return None if has_nan(out) else unless_nan(g * (out > 0))


def tanh_vjp(needs: Sequence[bool], g: Array, out: Array, saved: None, x: Array) -> GradArrays | None:
    """The slope is `1 - tanh(x)**2`."""
    return unless_nan((1.0 - out * out) * g)


def gaussian(xp: ArrayModule, u: Array, v: Array) -> tuple[Array, tuple[()]]:
    """Return normal random numbers, made from the uniform numbers `u` and `v` by the Box-Muller transform."""
    out = np.empty(u.shape)
    length = 8192  # `box_muller` makes about fifty passes, so it gets blocks that stay in the processor's cache
    for start in range(0, out.size, length):
        block = slice(start, start + length)
        out.reshape(-1)[block] = box_muller(u.reshape(-1)[block], v.reshape(-1)[block], np.sqrt)
    return out, ()


register(GELU, "numpy", exact_gelu, exact_gelu_vjp)
register(TANH_GELU, "numpy", partial(_gated, _TANH_SERIES), tanh_gelu_vjp)
register(GAUSSIAN, "numpy", gaussian)
register(PRIMITIVES["relu"], "numpy", backward=relu_vjp)
register(PRIMITIVES["tanh"], "numpy", backward=tanh_vjp)
