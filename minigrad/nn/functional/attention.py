"""Attention, and rotary positions for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply, float64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.nn.functional.activations import softmax
from minigrad.nn.functional.dense import dropout_factors
from minigrad.ops.elementwise import broadcast_shapes, chain
from minigrad.ops.joining import concatenate, split, stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.repeats import repeat
from minigrad.ops.views import broadcasts_to

__all__ = ["rotary_embedding", "scaled_dot_product_attention"]


def as_mask(mask: TensorLike, q: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Bools, or floats of the queries' dtype, that fit scores of this shape."""
    is_float = as_tensor(mask).dtype.kind == "f"
    mask = as_tensor(mask, q.dtype if is_float else None, q.device)
    if mask.dtype.kind in "iu":
        raise DTypeError(
            "An attention mask is bools, or floats to add to the scores.", "For 0s and 1s, use .astype(bool)."
        )
    if not broadcasts_to(mask.shape, shape):
        raise ShapeError(f"An attention mask of shape {mask.shape} does not broadcast to the scores, {shape}.")
    return mask


def masked(scores: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """Add each float mask to the scores, and set those that a bool mask rules out to -inf."""
    for mask in masks:
        scores = scores + mask if mask.dtype.kind == "f" else where(mask, scores, -math.inf)
    return scores


def causal(scores: Tensor) -> Tensor:
    """Hide from each query the keys that come after it."""
    queries, keys = (as_tensor(np.arange(size), device=scores.device) for size in scores.shape[-2:])
    return where(keys <= queries[:, None], scores, -math.inf)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, scale: float, is_causal: bool, drops: bool = False
) -> Tensor:
    """With `drops`, the last mask holds dropout's factors."""
    scores = masked((q * scale) @ k.mT, masks[: len(masks) - drops])
    weights = softmax(causal(scores) if is_causal else scores)
    return (chain(masks[-1], weights) if drops else weights) @ v


# Two ops, so that a back end can have a form for the first alone.
ATTENTION, MASKED_ATTENTION = (
    inlined_composite("attention", _attention),
    inlined_composite("masked_attention", _attention),
)


def attend(
    q: Tensor, k: Tensor, v: Tensor, masks: Sequence[TensorLike], p: float, is_causal: bool, scale: Any
) -> Tensor:
    """Attention under any number of masks, for queries, keys and values that are known to fit."""
    shape = (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
    inputs = [q, k, v, *(as_mask(mask, q, shape) for mask in masks)]
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    attrs: dict[str, Any] = {"scale": scale, "is_causal": bool(is_causal)}
    if (factors := dropout_factors(shape, p, q)) is not None:
        inputs, attrs["drops"] = [*inputs, factors], True
    if type(scale) is not float:
        return _attention(*inputs, **attrs)
    return apply(ATTENTION if len(inputs) == 3 else MASKED_ATTENTION, *inputs, **attrs)


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`, on shapes `(..., L, E)`, `(..., S, E)` and `(..., S, V)`.

    In a bool mask, True means "may attend". A query that may attend to nothing gets zeros.
    """
    q, k, v = promote(query, key, value, floating=True)
    shapes = f"scaled_dot_product_attention of query {q.shape}, key {k.shape} and value {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(f"{shapes}: it needs (..., L, E), (..., S, E) and (..., S, V).")
    if enable_gqa:
        k, v = (repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    broadcast_shapes(shapes, q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return attend(q, k, v, [] if attn_mask is None else [attn_mask], dropout_p, is_causal, scale)


def rotary_embedding(
    input: TensorLike, positions: TensorLike | None = None, base: float = 10_000.0, interleaved: bool = False
) -> Tensor:
    """Turn pair `i` of the features of `(..., length, E)` by `position * base ** (-2i / E)` (Su et al., 2021).

    Feature `i` pairs with `i + E/2`, as in Llama, or with `interleaved` its neighbour. `positions`
    count from 0 unless given, and broadcast against all axes but the last.
    """
    (x,) = promote(input, floating=True)
    if x.ndim < 2 or x.shape[-1] % 2:
        raise ShapeError(f"rotary_embedding needs (..., length, an even number of features), but got shape {x.shape}.")
    places = as_tensor(np.arange(x.shape[-2]) if positions is None else positions, float64, x.device)
    if not broadcasts_to(places.shape, x.shape[:-1]):
        raise ShapeError(f"rotary_embedding got positions of shape {places.shape} for an input of shape {x.shape}.")
    angles = places[..., None] * base ** (-np.arange(0, x.shape[-1], 2) / x.shape[-1])
    cos, sin = angles.cos().astype(x.dtype), angles.sin().astype(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else split(x, 2, -1)
    turned = [a * cos - b * sin, a * sin + b * cos]
    return stack(turned, -1).reshape(x.shape) if interleaved else concatenate(turned, -1)
