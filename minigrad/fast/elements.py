"""Activations and normal draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import PRIMITIVES, Array
from minigrad.core.arrays import has_nan
from minigrad.core.fast_forms import register
from minigrad.fast.scratch import blocks, unless_nan
from minigrad.nn.functional.activations import GELU_CUBIC, GELU_LINEAR, TANH_GELU
from minigrad.random import GAUSSIAN, box_muller


def gelu(xp: Any, x: Array) -> Any:
    out, gate = np.empty(x.shape, x.dtype), np.empty(x.shape, x.dtype)
    for y, s, part, _ in blocks(out, gate, x):
        np.multiply(part, part, out=s)
        s *= -2 * GELU_CUBIC
        s -= 2 * GELU_LINEAR
        s *= part
        np.exp(s, out=s)
        s += 1
        np.divide(1, s, out=s)
        np.multiply(s, part, out=y)
    return None if has_nan(out) else (out, gate)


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


register(TANH_GELU, "numpy", gelu, gelu_vjp)
register(GAUSSIAN, "numpy", gaussian)
register(PRIMITIVES["relu"], "numpy", backward=relu_vjp)
register(PRIMITIVES["tanh"], "numpy", backward=lambda needs, g, out, saved, x: unless_nan((1.0 - out * out) * g))
