"""Linear, layer norm, softmax, attention and cross-entropy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array, DType, sums
from minigrad.core.arrays import has_nan
from minigrad.core.fast_forms import register
from minigrad.fast.scratch import dot, filled, keep_freed_memory, unless_nan
from minigrad.nn.functional.activations import LOG_SOFTMAX, SOFTMAX
from minigrad.nn.functional.attention import ATTENTION
from minigrad.nn.functional.classification import CROSS_ENTROPY
from minigrad.nn.functional.dense import LINEAR
from minigrad.nn.functional.normalization import LAYER_NORM


def linear(xp: Any, x: Array, weight: Array, *bias: Array) -> Any:
    out = dot(x, weight.T)
    if out.size > 8192:
        keep_freed_memory()
    if bias:
        out += bias[0]
    return out, ()


def linear_vjp(needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, *bias: Array) -> Any:
    grads = [dot(g, weight) if needs[0] else None, dot(g.T, x) if needs[1] else None]
    if bias:
        grads.append(dot(filled(len(g), 1.0, g.dtype), g) if needs[2] else None)
    return grads


def _row_sums(x: Array, scale: float = 1.0) -> Array:
    size = x.shape[-1]
    return dot(x.reshape(-1, size), filled(size, scale, x.dtype)).reshape(*x.shape[:-1], 1)


def _row_dots(a: Array, b: Array) -> Array:
    is_short = a.shape[-1] <= sums.SHORT_PRODUCT
    return np.einsum("...i,...i->...", a, b)[..., None] if is_short else _row_sums(a * b)


def layer_norm(xp: Any, x: Array, weight: Array, bias: Array, eps: float) -> Any:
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
    for_weight, for_bias = dot(ones, along), dot(ones, g)
    np.multiply(unit, (dot(along, gain) / gain.size)[:, None], out=along)
    grad = np.multiply(g, gain, order="C")
    grad -= along
    grad -= (dot(g, gain) / gain.size)[:, None]
    grad *= scale
    return unless_nan(grad.reshape(x.shape), for_weight.reshape(weight.shape), for_bias.reshape(bias.shape))


def softmax(xp: Any, x: Array, axis: int, log: bool = False) -> Any:
    shifted = np.subtract(x, np.maximum(x.max(axis, keepdims=True), np.finfo(x.dtype).min), order="C")
    weights = np.exp(shifted)
    total = np.maximum(sums.total(np, weights, (axis,), True), 1)
    return np.subtract(shifted, np.log(total), shifted) if log else np.divide(weights, total, weights), ()


@functools.lru_cache(4)
def _future(keys: int, queries: int, dtype: DType) -> Array:
    return np.tril(np.full((keys, queries), -np.inf, dtype), -1)


def attention(xp: Any, q: Array, k: Array, v: Array, scale: float, is_causal: bool) -> Any:
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2] or max(*q.shape[-2:], *v.shape[-2:]) > 4 * sums.SHORT_PRODUCT:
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


def cross_entropy(xp: Any, logits: Array, labels: Array, *smoothing: Array, ignore_index: int, reduction: str) -> Any:
    """A bad label, or a bad smoothing, is the definition's business."""
    (rows, classes), spread, counted = logits.shape, float(smoothing[0]) if smoothing else 0.0, None
    unsigned, starts = labels.view("uint64"), _row_starts(rows, classes)
    if unsigned[unsigned.argmax()] >= classes or 0 <= ignore_index < classes:
        labels = labels * (counted := labels != ignore_index)
        if labels.view("uint64").max() >= classes:
            return None
    places = starts + labels
    shifted = np.subtract(logits, logits.take(starts + logits.argmax(1))[:, None], order="C")
    picked = shifted.take(places)
    if spread:
        picked = (1 - spread) * picked + dot(shifted, filled(classes, 1.0, logits.dtype)) * (spread / classes)
    weights = np.exp(shifted, shifted)
    totals = dot(weights, filled(classes, 1.0, logits.dtype))
    losses = np.log(totals) - picked
    losses = losses if counted is None else losses * counted
    count = 1 if reduction != "mean" else rows if counted is None else max(1, int(np.count_nonzero(counted)))
    loss = np.add.reduce(losses) / count
    if not (math.isfinite(loss) and 0 <= spread <= 1):
        return None
    return losses if reduction == "none" else np.asarray(loss), (weights, totals, places, counted, count, spread)


@functools.lru_cache(8)
def _row_starts(rows: int, classes: int) -> Array:
    return np.arange(0, rows * classes, classes)


def cross_entropy_vjp(needs: Sequence[bool], g: Array, out: Array, saved: Any, *inputs: Array, **attrs: Any) -> Any:
    weights, totals, places, counted, count, spread = saved
    share = g if g.ndim else float(g) / count
    grad = weights * (share / totals)[:, None]
    grad.reshape(-1)[places] -= share * (1 - spread)
    if spread:
        grad -= np.reshape(share * spread / grad.shape[1], (-1, 1)).astype(grad.dtype)
    if counted is not None:
        grad *= counted[:, None]
    return [grad, None, None][: len(inputs)] if math.isfinite(share.sum() if g.ndim else share) else None


register(LINEAR, "numpy", linear, linear_vjp)
register(LAYER_NORM, "numpy", layer_norm, layer_norm_vjp)
register(SOFTMAX, "numpy", softmax)
register(LOG_SOFTMAX, "numpy", functools.partial(softmax, log=True))
register(ATTENTION, "numpy", attention, attention_vjp)
register(CROSS_ENTROPY, "numpy", cross_entropy, cross_entropy_vjp)
