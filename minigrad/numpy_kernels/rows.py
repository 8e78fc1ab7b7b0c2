"""NumPy kernels for the linear layer, softmax and attention, which all work on the rows of matrices.

A function whose name ends in `_vjp` (vector-Jacobian product) is a backward pass: it turns the gradient `g` of the op's
result into the gradients of the op's inputs. `needs` says which of those gradients are wanted. A forward function
returns the result, and what to save for the backward pass. Either may return `None` to decline a call. The op then
falls back on its code in `nn/functional/`, which is written in tensor ops.

Some sums are taken as a product with a vector of ones, which is what `filled(n, 1.0, dtype)` returns.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array, ArrayModule, DType, sums
from minigrad.core.arrays import MANY_ELEMENTS, has_nan
from minigrad.core.kernel_registry import GradArrays, ResultAndSaved, register
from minigrad.nn.functional.activations import LOG_SOFTMAX, SOFTMAX
from minigrad.nn.functional.attention import ATTENTION, MASKED_ATTENTION
from minigrad.nn.functional.dense import LINEAR
from minigrad.numpy_kernels.scratch import dot, filled, keep_freed_memory, matrix_product, row_dots, unless_nan


def linear(xp: ArrayModule, x: Array, weight: Array, *bias: Array) -> ResultAndSaved:
    """Return `x @ weight.T + bias`, for a matrix `x`."""
    out = matrix_product(x, weight.T)
    if out.size > 8192:  # only large arrays suffer from the page faults that this call prevents
        keep_freed_memory()
    if bias:
        out += bias[0]
    return out, ()


def linear_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: tuple[()], x: Array, weight: Array, *bias: Array
) -> GradArrays:
    """The gradients are `g @ weight` for `x`, `g.T @ x` for the weight, and the sum of `g`'s rows for the bias."""
    grads = [matrix_product(g, weight) if needs[0] else None, matrix_product(g.T, x) if needs[1] else None]
    if bias:
        grads.append(dot(filled(len(g), 1.0, g.dtype), g) if needs[2] else None)
    return grads


def softmax(xp: ArrayModule, x: Array, axis: int, log: bool = False) -> ResultAndSaved | None:
    """Return the softmax along `axis`, or with `log` its logarithm. The op's derivative rule does the backward pass."""
    if x.size >= MANY_ELEMENTS:  # the ops of the definition have kernels that use several threads
        return None
    # Subtracting the maximum keeps `exp` from overflowing. The two calls of `np.maximum` matter only for a row that is
    # all -inf, which then gets the probability 0 everywhere instead of NaN.
    shifted = np.subtract(x, np.maximum(x.max(axis, keepdims=True), np.finfo(x.dtype).min), order="C")
    weights = np.exp(shifted)
    total = np.maximum(sums.total(np, weights, (axis,), True), 1)
    if log:
        return np.subtract(shifted, np.log(total), shifted), ()
    return np.divide(weights, total, weights), ()


@functools.lru_cache(4)
def _causal_mask(keys: int, queries: int, dtype: DType) -> Array:
    """Return a matrix of keys by queries that is -inf where the key comes after the query, and 0 elsewhere."""
    return np.tril(np.full((keys, queries), -np.inf, dtype), -1)


def attention(
    xp: ArrayModule, q: Array, k: Array, v: Array, *masks: Array, scale: float, is_causal: bool, drops: bool = False
) -> ResultAndSaved | None:
    """Return `softmax(scale * q @ k.T + masks) @ v`.

    A mask of bools is true where a query may see a key, and a mask of floats is added. If `drops` is true, the last
    item of `masks` is not a mask, but holds the factors by which dropout multiplies the attention weights.
    """
    # This kernel declines batch shapes that differ, and axes so long that a plain product would lose accuracy to
    # rounding (see `core/sums.py`).
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2] or max(*q.shape[-2:], *v.shape[-2:]) > 4 * sums.SHORT_PRODUCT:
        return None
    # The weights are kept transposed, as keys by queries. The softmax then reduces down the columns, which NumPy does
    # quickly, by combining whole rows.
    scaled = q * scale
    weights = k @ scaled.mT
    if is_causal:
        weights += _causal_mask(k.shape[-2], q.shape[-2], q.dtype)
    for mask in masks[:-1] if drops else masks:
        mask = np.atleast_2d(mask).mT.copy()
        weights += np.where(mask, q.dtype.type(0), q.dtype.type(-np.inf)) if mask.dtype == bool else mask
    # `initial` keeps the maximum finite for a query whose keys are all masked. Such a query gets weights of 0.
    weights -= weights.max(-2, keepdims=True, initial=np.finfo(q.dtype).min)
    np.exp(weights, out=weights)
    weights *= 1 / np.maximum(filled(k.shape[-2], 1.0, q.dtype) @ weights, 1)[..., None, :]
    dropout_factors = masks[-1].mT.copy() if drops else None
    kept = weights * dropout_factors if drops else weights
    out = np.matmul(kept.mT, v, order="C")
    return None if has_nan(out) else (out, (weights, dropout_factors, kept, scaled))


def attention_vjp(
    needs: Sequence[bool],
    g: Array,
    out: Array,
    saved: tuple[Array, ...],
    q: Array,
    k: Array,
    v: Array,
    *masks: Array,
    **attrs: Any,
) -> GradArrays | None:
    """Return the gradients of `q`, `k`, `v` and the masks.

    Let `S` be the scores and `P = softmax(S)`, so that `out = P @ v`. Writing `dX` for the gradient of `X`:

        dP = g @ v.T
        dS = P * (dP - sum(dP * P)), where the sum over the keys equals the dot product of `g` and `out`
        dq = scale * dS @ k
        dk = scale * dS.T @ q
        dv = P.T @ g

    A mask of floats is added to `S`, so its gradient is `dS`. The code holds `P`, `dP` and `dS` transposed.
    """
    weights, dropout_factors, kept, scaled = saved
    if dropout_factors is not None and needs[-1]:
        return None
    score_grads = v @ g.mT
    if dropout_factors is not None:
        score_grads *= dropout_factors
    score_grads -= row_dots(g, out).mT
    score_grads *= weights
    q_grad = score_grads.mT @ k
    q_grad *= attrs["scale"]
    mask_grads = (score_grads.mT if needed else None for needed in needs[3:])
    return unless_nan(q_grad, score_grads @ scaled, kept @ g, *mask_grads)


register(LINEAR, "numpy", linear, linear_vjp)
register(SOFTMAX, "numpy", softmax)
register(LOG_SOFTMAX, "numpy", functools.partial(softmax, log=True))
register(ATTENTION, "numpy", attention, attention_vjp)
register(MASKED_ATTENTION, "numpy", attention, attention_vjp)
