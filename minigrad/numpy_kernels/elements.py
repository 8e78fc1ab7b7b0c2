"""Activations and normal draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.core import PRIMITIVES, Array
from minigrad.core.arrays import has_nan
from minigrad.core.kernel_registry import register
from minigrad.nn.functional.activations import GELU, GELU_CUBIC, GELU_LINEAR, TANH_GELU
from minigrad.numpy_kernels.scratch import blocks, unless_nan
from minigrad.random import GAUSSIAN, box_muller

# Each GELU is x * sigmoid(x * p(x * x)). For the exact one, p is a minimax fit that is good to 7e-8.
_TANH_SERIES = (2 * GELU_CUBIC, 2 * GELU_LINEAR)
_ERF_SERIES = (3.61873124e-9, -2.67293942e-7, 7.94622967e-6, -1.10555906e-4, -6.59094492e-5, 0.0726678226, 1.59576899)


def _gated(series: Sequence[float], xp: Any, x: Array) -> Any:
    out, gate = np.empty(x.shape, x.dtype), np.empty(x.shape, x.dtype)
    for y, s, part, square in blocks(out, gate, x):
        np.multiply(np.multiply(part, part, out=square), -series[0], out=s)
        for coefficient in series[1:-1]:
            s -= coefficient
            s *= square
        s -= series[-1]
        s *= part
        np.exp(s, out=s)
        s += 1
        np.divide(1, s, out=s)
        np.multiply(s, part, out=y)
    return None if has_nan(out) else (out, gate)


def exact_gelu(xp: Any, x: Array) -> Any:
    if x.dtype.itemsize == 4:
        return _gated(_ERF_SERIES, xp, x)
    gate = 0.5 + 0.5 * PRIMITIVES["erf"].forward(xp, x * math.sqrt(0.5))
    return None if has_nan(out := np.asarray(np.multiply(gate, x, order="C"))) else (out, np.asarray(gate))


def exact_gelu_vjp(needs: Sequence[bool], g: Array, out: Array, gate: Array, x: Array) -> Any:
    grad = np.empty(x.shape, x.dtype)
    for slope, g_part, s, part, _ in blocks(grad, g, gate, x):
        np.multiply(part, part, out=slope)
        slope *= -0.5
        slope -= 0.5 * math.log(math.tau)
        np.exp(slope, out=slope)
        slope *= part
        slope += s
        slope *= g_part
    return unless_nan(grad)


def gelu_vjp(needs: Sequence[bool], g: Array, out: Array, gate: Array, x: Array) -> Any:
    grad = np.empty(x.shape, x.dtype)
    for slope, g_part, y, s, part, rest in blocks(grad, g, out, gate, x):
        np.multiply(part, part, out=slope)
        slope *= 6 * GELU_CUBIC
        slope += 2 * GELU_LINEAR
        slope *= np.subtract(1, s, out=rest)
        slope *= y
        slope += s
        slope *= g_part
    return unless_nan(grad)


def relu_vjp(needs: Sequence[bool], g: Array, out: Array, saved: None, x: Array) -> Any:
    return None if has_nan(out) else unless_nan(g * (out > 0))


def gaussian(xp: Any, u: Array, v: Array) -> Any:
    out = np.empty(u.shape)
    for start in range(0, out.size, 8192):  # fifty passes, so keep each block in the cache
        block = slice(start, start + 8192)
        out.reshape(-1)[block] = box_muller(u.reshape(-1)[block], v.reshape(-1)[block], np.sqrt)
    return out, ()


register(GELU, "numpy", exact_gelu, exact_gelu_vjp)
register(TANH_GELU, "numpy", partial(_gated, _TANH_SERIES), gelu_vjp)
register(GAUSSIAN, "numpy", gaussian)
register(PRIMITIVES["relu"], "numpy", backward=relu_vjp)
register(PRIMITIVES["tanh"], "numpy", backward=lambda needs, g, out, saved, x: unless_nan((1.0 - out * out) * g))
