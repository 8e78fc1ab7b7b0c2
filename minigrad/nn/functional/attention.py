"""Scaled dot-product attention, and the rotary position embedding that is applied to its queries and keys.

Attention compares each *query* `q` with every *key* `k`, which gives a matrix of *scores*. A softmax turns each row of
scores into weights, and the result is the weighted mean of the *values* `v`. A *mask* changes the scores before the
softmax, usually to hide some keys. `_attention` holds this maths. The layers in `nn/attention.py` and
`nn/transformers.py` use the helpers here too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Attrs, Tensor, apply, float64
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
    """Return `mask` as bools, or as floats of the dtype of `q`, after checking that it broadcasts to `shape`."""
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
    """Return the scores with each float mask added, and with -inf wherever a bool mask is False."""
    for mask in masks:
        scores = scores + mask if mask.dtype.kind == "f" else where(mask, scores, -math.inf)
    return scores


def causal(scores: Tensor) -> Tensor:
    """Return the scores with -inf for each key that comes after its query, so that no query sees the future."""
    queries, keys = (as_tensor(np.arange(size), device=scores.device) for size in scores.shape[-2:])
    return where(keys <= queries[:, None], scores, -math.inf)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, scale: float, is_causal: bool, drops: bool = False
) -> Tensor:
    """Compute attention in simple ops. If `drops` is true, the last of `masks` is no mask but dropout's factors."""
    score_masks = masks[:-1] if drops else masks
    scores = masked((q * scale) @ k.mT, score_masks)
    if is_causal:
        scores = causal(scores)
    weights = softmax(scores)
    if drops:
        weights = chain(masks[-1], weights)  # their product, but 0 for a dropped weight even if that is NaN
    return weights @ v


# One definition makes two ops, of which the first takes no masks and no dropout. A back end may then treat that simple
# case specially, as the ONNX exporter does.
ATTENTION = inlined_composite("attention", _attention)
MASKED_ATTENTION = inlined_composite("masked_attention", _attention)


def attend(
    q: Tensor, k: Tensor, v: Tensor, masks: Sequence[TensorLike], p: float, is_causal: bool, scale: TensorLike | None
) -> Tensor:
    """Return attention under any number of masks. The caller has checked the shapes of `q`, `k` and `v`.

    `p` is the probability of dropout, and a `scale` of None stands for 1 / sqrt(the number of features of a query).
    """
    shape = (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
    inputs = [q, k, v, *(as_mask(mask, q, shape) for mask in masks)]
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    attrs: Attrs = {"scale": scale, "is_causal": bool(is_causal)}
    factors = dropout_factors(shape, p, q)
    if factors is not None:
        inputs = [*inputs, factors]
        attrs["drops"] = True
    if type(scale) is not float:
        # The op takes its scale as a fixed float. Any other scale, such as a tensor, goes through the simple ops.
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
    r"""Return, for each query, a mean of the values that is weighted by how well their keys match the query.

    $$
    Y = \text{softmax}\left(s \, Q K^T + M\right) V
    $$

    The softmax runs over the keys. A query that may attend to no key gets zeros.

    Args:
        query: The queries $Q$, one in each row.
        key: The keys $K$, one in each row.
        value: The values $V$, one for each key.
        attn_mask: Either floats $M$, or bools in which True means "may attend". For bools, $M$ is 0 where the mask is
            True and $-\infty$ elsewhere.
        dropout_p: The probability of dropout on the weights, after the softmax. Pass 0 outside training.
        is_causal: Whether query $i$ may attend only to keys 0 to $i$. This applies on top of `attn_mask`.
        scale: The factor $s$. The default is $1 / \sqrt{E}$, for queries with $E$ features.
        enable_gqa: Whether to use grouped-query attention, in which the keys and values have fewer heads (axis -3) than
            the queries. Each of their heads then serves a group of consecutive query heads.

    Shapes:
        - Query: `(..., L, E)`, for `L` queries. The leading axes of the query, key and value broadcast.
        - Key: `(..., S, E)`, for `S` keys.
        - Value: `(..., S, V)`.
        - Mask: any shape that broadcasts to `(..., L, S)`.
        - Output: `(..., L, V)`.

    Examples:
        >>> q = k = mg.zeros((2, 4))  # equal scores, so each query averages the values that it may see
        >>> F.scaled_dot_product_attention(q, k, mg.tensor([[2.0], [4.0]]), is_causal=True).tolist()
        [[2.0], [3.0]]

    References:
        Vaswani et al. (2017), "Attention Is All You Need".
    """
    q, k, v = promote(query, key, value, floating=True)
    shapes = f"scaled_dot_product_attention of query {q.shape}, key {k.shape} and value {v.shape}"
    min_ndim = 3 if enable_gqa else 2
    if min(q.ndim, k.ndim, v.ndim) < min_ndim or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(f"{shapes}: it needs (..., L, E), (..., S, E) and (..., S, V).")
    if enable_gqa:
        k, v = (repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    broadcast_shapes(shapes, q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return attend(q, k, v, [] if attn_mask is None else [attn_mask], dropout_p, is_causal, scale)


def rotary_embedding(
    input: TensorLike, positions: TensorLike | None = None, base: float = 10_000.0, interleaved: bool = False
) -> Tensor:
    r"""Encode positions by rotating pairs of features through angles that grow with the position.

    At position $m$, pair number $i$ of the $E$ features, $(a, b)$, becomes

    $$
    (a \cos\theta - b \sin\theta, \; a \sin\theta + b \cos\theta), \quad \theta = m \cdot \text{base}^{-2i / E}
    $$

    If queries and keys are both rotated, their dot product depends on their positions only through the difference.

    Args:
        input: The queries or the keys.
        positions: The position $m$ of each row. By default the rows count from 0.
        base: Sets the range of frequencies, which fall from 1 to about `1 / base` radians per position.
        interleaved: Whether pair $i$ is the features $2i$ and $2i + 1$. Otherwise it is $i$ and $i + E/2$, as in Llama.

    Shapes:
        - Input: `(..., length, E)`, with an even `E`.
        - Positions: any shape that broadcasts to `(..., length)`.
        - Output: the shape of the input.

    Examples:
        >>> rotated = F.rotary_embedding(mg.tensor([[1.0, 0.0], [1.0, 0.0]]))
        >>> [round(value, 4) for value in rotated[1].tolist()]  # cos(1) and sin(1)
        [0.5403, 0.8415]

    References:
        Su et al. (2021), "RoFormer: Enhanced Transformer with Rotary Position Embedding".
    """
    (x,) = promote(input, floating=True)
    if x.ndim < 2 or x.shape[-1] % 2:
        raise ShapeError(f"rotary_embedding needs (..., length, an even number of features), but got shape {x.shape}.")
    float_positions = as_tensor(np.arange(x.shape[-2]) if positions is None else positions, float64, x.device)
    if not broadcasts_to(float_positions.shape, x.shape[:-1]):
        raise ShapeError(
            f"rotary_embedding got positions of shape {float_positions.shape} for an input of shape {x.shape}."
        )
    angles = float_positions[..., None] * base ** (-np.arange(0, x.shape[-1], 2) / x.shape[-1])
    cos, sin = angles.cos().astype(x.dtype), angles.sin().astype(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else split(x, 2, -1)
    rotated = [a * cos - b * sin, a * sin + b * cos]
    return stack(rotated, -1).reshape(x.shape) if interleaved else concatenate(rotated, -1)
