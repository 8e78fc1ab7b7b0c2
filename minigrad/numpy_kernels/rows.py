"""Linear, softmax and attention."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array, DType, sums
from minigrad.core.arrays import has_nan
from minigrad.core.kernel_registry import register
from minigrad.nn.functional.activations import LOG_SOFTMAX, SOFTMAX
from minigrad.nn.functional.attention import ATTENTION, MASKED_ATTENTION
from minigrad.nn.functional.dense import LINEAR
from minigrad.numpy_kernels.scratch import dot, filled, keep_freed_memory, matrix_product, row_dots, unless_nan


def linear(xp: Any, x: Array, weight: Array, *bias: Array) -> Any:
    out = matrix_product(x, weight.T)
    if out.size > 8192:
        keep_freed_memory()
    if bias:
        out += bias[0]
    return out, ()


def linear_vjp(needs: Sequence[bool], g: Array, out: Array, saved: Any, x: Array, weight: Array, *bias: Array) -> Any:
    grads = [matrix_product(g, weight) if needs[0] else None, matrix_product(g.T, x) if needs[1] else None]
    if bias:
        grads.append(dot(filled(len(g), 1.0, g.dtype), g) if needs[2] else None)
    return grads


def softmax(xp: Any, x: Array, axis: int, log: bool = False) -> Any:
    shifted = np.subtract(x, np.maximum(x.max(axis, keepdims=True), np.finfo(x.dtype).min), order="C")
    weights = np.exp(shifted)
    total = np.maximum(sums.total(np, weights, (axis,), True), 1)
    return np.subtract(shifted, np.log(total), shifted) if log else np.divide(weights, total, weights), ()


@functools.lru_cache(4)
def _future(keys: int, queries: int, dtype: DType) -> Array:
    return np.tril(np.full((keys, queries), -np.inf, dtype), -1)


def attention(
    xp: Any, q: Array, k: Array, v: Array, *masks: Array, scale: float, is_causal: bool, drops: bool = False
) -> Any:
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2] or max(*q.shape[-2:], *v.shape[-2:]) > 4 * sums.SHORT_PRODUCT:
        return None
    # Keys by queries, so that the softmax runs down the columns, which NumPy does a whole row at a time.
    scaled = q * scale
    weights = k @ scaled.mT
    if is_causal:
        weights += _future(k.shape[-2], q.shape[-2], q.dtype)
    for mask in masks[: len(masks) - drops]:
        mask = np.atleast_2d(mask).mT.copy()
        weights += np.where(mask, q.dtype.type(0), q.dtype.type(-np.inf)) if mask.dtype == bool else mask
    weights -= weights.max(-2, keepdims=True, initial=np.finfo(q.dtype).min)  # finite even if all is hidden
    np.exp(weights, out=weights)
    weights *= 1 / np.maximum(filled(k.shape[-2], 1.0, q.dtype) @ weights, 1)[..., None, :]
    factors = masks[-1].mT.copy() if drops else None
    kept = weights * factors if drops else weights
    out = np.matmul(kept.mT, v, order="C")
    return None if has_nan(out) else (out, (weights, factors, kept, scaled))


def attention_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: Any, q: Array, k: Array, v: Array, *masks: Array, **attrs: Any
) -> Any:
    weights, factors, kept, scaled = saved
    if factors is not None and needs[-1]:
        return None
    scores = v @ g.mT
    if factors is not None:
        scores *= factors
    scores -= row_dots(g, out).mT
    scores *= weights
    for_q = scores.mT @ k
    for_q *= attrs["scale"]
    return unless_nan(for_q, scores @ scaled, kept @ g, *(scores.mT if needed else None for needed in needs[3:]))


register(LINEAR, "numpy", linear, linear_vjp)
register(SOFTMAX, "numpy", softmax)
register(LOG_SOFTMAX, "numpy", functools.partial(softmax, log=True))
register(ATTENTION, "numpy", attention, attention_vjp)
register(MASKED_ATTENTION, "numpy", attention, attention_vjp)
