"""Linear, GELU, layer norm, attention and cross-entropy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core.arrays import blocks, filled, has_nan, unless_nan
from minigrad.core.device import Array
from minigrad.core.dtypes import DType

GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def linear_vjp(needs: Sequence[bool], g: Array, out: Array, saved: None, x: Array, weight: Array, *bias: Array) -> Any:
    grads = [g.dot(weight) if needs[0] else None, g.T.dot(x) if needs[1] else None]
    if bias:
        grads.append(filled(len(g), 1.0, g.dtype).dot(g) if needs[2] else None)
    return grads


def gelu(x: Array) -> Any:
    out, gate = np.empty(x.shape, x.dtype), np.empty(x.shape, x.dtype)
    for y, s, part, _ in blocks(np, out, gate, x):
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
    for slope, g_part, y, s, part, rest in blocks(np, grad, g, out, gate, x):
        np.multiply(part, part, out=slope)
        slope *= 6 * GELU_CUBIC
        slope += 2 * GELU_LINEAR
        slope *= np.subtract(1, s, out=rest)
        slope *= y
        slope += s
        slope *= g_part
    return unless_nan(grad)


def _row_sums(x: Array, scale: float = 1.0) -> Array:
    size = x.shape[-1]
    return (x.reshape(-1, size) @ filled(size, scale, x.dtype)).reshape(*x.shape[:-1], 1)


def _row_dots(a: Array, b: Array) -> Array:
    return np.einsum("...i,...i->...", a, b)[..., None]


def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Any:
    size = weight.size
    rows = x.reshape(-1, size)
    unit = rows - _row_sums(rows, 1 / size)
    unit -= _row_sums(unit, 1 / size)
    scale = 1 / np.sqrt(_row_dots(unit, unit) / size + eps)
    unit *= scale
    out = np.multiply(unit, weight.reshape(-1), order="C")
    out += bias.reshape(-1)
    return None if has_nan(scale) else (out.reshape(x.shape), (unit, scale))


def layer_norm_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, bias: Array, eps: float
) -> Any:
    (unit, scale), gain = saved, weight.reshape(-1)
    g, ones = g.reshape(unit.shape), filled(len(unit), 1.0, x.dtype)
    along = g * unit
    for_weight, for_bias = ones @ along, ones @ g
    np.multiply(unit, (along @ gain / gain.size)[:, None], out=along)
    grad = np.multiply(g, gain, order="C")
    grad -= along
    grad -= (g @ gain / gain.size)[:, None]
    grad *= scale
    return unless_nan(grad.reshape(x.shape), for_weight.reshape(weight.shape), for_bias.reshape(bias.shape))


@functools.lru_cache(4)
def _future(keys: int, queries: int, dtype: DType) -> Array:
    return np.tril(np.full((keys, queries), -np.inf, dtype), -1)


def attention(q: Array, k: Array, v: Array, scale: float, is_causal: bool) -> Any:
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return None
    # Keys by queries, so that the softmax runs down the columns, which NumPy does a whole row at a time.
    scaled = q * scale
    weights = k @ scaled.mT
    if is_causal:
        weights += _future(k.shape[-2], q.shape[-2], q.dtype)
    weights -= weights.max(-2, keepdims=True)
    np.exp(weights, out=weights)
    weights *= 1 / (filled(k.shape[-2], 1.0, q.dtype) @ weights)[..., None, :]
    out = np.matmul(weights.mT, v, order="C")
    return None if has_nan(out) else (out, (weights, scaled))


def attention_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, q: Array, k: Array, v: Array, scale: float, is_causal: bool
) -> Any:
    weights, scaled = saved
    scores = v @ g.mT
    scores -= _row_dots(g, out).mT
    scores *= weights
    for_q = scores.mT @ k
    for_q *= scale
    return unless_nan(for_q, scores @ scaled, weights @ g)


def cross_entropy(logits: Array, labels: Array) -> Any:
    """The mean over rows. An ignored or bad label is the definition's business."""
    rows, classes = logits.shape
    unsigned, starts = labels.view("uint64"), _row_starts(rows, classes)
    if unsigned[unsigned.argmax()] >= classes:
        return None
    places = starts + labels
    shifted = np.subtract(logits, logits.take(starts + logits.argmax(1))[:, None], order="C")
    picked = shifted.take(places)
    weights = np.exp(shifted, shifted)
    totals = weights.dot(filled(classes, 1.0, logits.dtype))
    loss = np.add.reduce(np.log(totals) - picked) / rows
    return (np.asarray(loss), (weights, totals, places)) if math.isfinite(loss) else None


@functools.lru_cache(8)
def _row_starts(rows: int, classes: int) -> Array:
    return np.arange(0, rows * classes, classes)


def cross_entropy_vjp(needs: Sequence[bool], g: Array, out: Array, saved: Any, logits: Array, labels: Array) -> Any:
    (weights, totals, places), share = saved, float(g) / len(labels)
    grad = weights * (share / totals)[:, None]
    grad.reshape(-1)[places] -= share
    return [grad, None] if math.isfinite(share) else None
