"""Attention layers: `MultiheadAttention`, which transformers are built from, and `RotaryEmbedding`.

In attention, each query is compared with all the keys, and its output is a weighted mean of the values that belong to
those keys. A query's weights are the softmax of its scores, which are its dot products with the keys. A mask hides some
keys from some queries, by setting their scores to -inf. The basic computation is in `functional/attention.py`.
"""

from __future__ import annotations

import math

from minigrad.autodiff.models import Parameter
from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.core.errors import ShapeError
from minigrad.nn import functional as F
from minigrad.nn.functional.attention import as_mask, attend, causal, masked
from minigrad.nn.init import xavier_normal_, xavier_uniform_
from minigrad.nn.layers import Linear
from minigrad.nn.module import Module
from minigrad.ops.creation import zeros
from minigrad.ops.joining import concatenate, split
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.repeats import pad
from minigrad.ops.views import broadcast_to

__all__ = ["MultiheadAttention", "RotaryEmbedding"]


class MultiheadAttention(Module):
    r"""Attention with several heads, each of which compares queries with keys in a learnt subspace of its own.

    The rows of $Q$, $K$ and $V$ are the queries, keys and values of one example. Each of the $h$ heads projects them to
    `embed_dim / num_heads` features, called $d$ here, and gives each query a weighted mean of the values:

    $$
    \begin{aligned}
    Q_i &= Q W_{Q,i}^T + b_{Q,i}, \quad K_i = K W_{K,i}^T + b_{K,i}, \quad V_i = V W_{V,i}^T + b_{V,i} \\
    A_i &= \mathrm{softmax}\left(\frac{Q_i K_i^T}{\sqrt{d}} + M\right) \\
    Y &= \mathrm{concat}(A_1 V_1, \ldots, A_h V_h) \, W_O^T + b_O
    \end{aligned}
    $$

    The softmax runs over the keys, and $A_i$ holds the attention weights of head $i$. $M$ is the sum of the masks, in
    which a hidden key counts as $-\infty$. For self-attention, pass the same tensor as the query, the key and the
    value.

    As in PyTorch, True in this layer's masks means "hide". That is the opposite of `F.scaled_dot_product_attention`,
    where it means "may attend".

    Args:
        embed_dim: The number of features of a query, and of an output.
        num_heads: The number $h$ of heads, which must divide `embed_dim`.
        dropout: The probability that an attention weight is dropped in training.
        bias: Whether the four projections have biases. They start at 0.
        add_bias_kv: Whether to append one learnt key and one learnt value to the projected keys and values.
        add_zero_attn: Whether to append a key and a value of zeros to the projected keys and values.
        kdim: The number of features of a key. By default it is `embed_dim`.
        vdim: The number of features of a value. By default it is `embed_dim`.
        batch_first: Whether the inputs and the output have the batch as their first axis, instead of their second.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Query and output: `(queries, batch, embed_dim)`.
        - Key: `(keys, batch, kdim)`.
        - Value: `(keys, batch, vdim)`.
        - Attention weights: `(batch, queries, keys)`, or `(batch, num_heads, queries, keys)` if they are not averaged.
          `add_bias_kv` and `add_zero_attn` each add one key.
        - With `batch_first`, the first two axes of the query, key, value and output are swapped. For a single example,
          leave the batch axis out of them all.

    Attributes:
        in_proj_weight: $W_Q$, $W_K$ and $W_V$ of all the heads, stacked into the shape `(3 * embed_dim, embed_dim)`. If
            `kdim` or `vdim` differs from `embed_dim`, it is `None`, and the layer has `q_proj_weight`, `k_proj_weight`
            and `v_proj_weight` instead.
        in_proj_bias: $b_Q$, $b_K$ and $b_V$, joined into the shape `(3 * embed_dim,)`, or `None`.
        out_proj: The `nn.Linear` that holds $W_O$ and $b_O$.

    Examples:
        >>> attention = nn.MultiheadAttention(8, num_heads=2, batch_first=True)
        >>> x = mg.ones((1, 2, 8))  # the two steps are equal, so their scores are too
        >>> output, weights = attention(x, x, x, is_causal=True)
        >>> output.shape, weights.round(3).tolist()
        ((1, 2, 8), [[[1.0, 0.0], [0.5, 0.5]]])

    References:
        Vaswani et al. (2017), "Attention Is All You Need".
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ShapeError(
                f"MultiheadAttention cannot split embed_dim={embed_dim} among {num_heads} heads.",
                "Choose a num_heads that divides it.",
            )
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        self.kdim = kdim or embed_dim
        self.vdim = vdim or embed_dim

        def weight(rows: int, columns: int) -> Parameter:
            return Parameter(xavier_uniform_(zeros((rows, columns), dtype, device)))

        def learnt_key_or_value() -> Parameter:
            return Parameter(xavier_normal_(zeros((1, 1, embed_dim), dtype, device)))

        # As in PyTorch, the three input projections are packed into one parameter if they have the same shape.
        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = weight(3 * embed_dim, embed_dim) if is_packed else None
        if not is_packed:
            self.q_proj_weight = weight(embed_dim, embed_dim)
            self.k_proj_weight = weight(embed_dim, self.kdim)
            self.v_proj_weight = weight(embed_dim, self.vdim)
        self.in_proj_bias = Parameter(zeros(3 * embed_dim, dtype, device)) if bias else None
        self.bias_k = learnt_key_or_value() if add_bias_kv else None
        self.bias_v = learnt_key_or_value() if add_bias_kv else None
        self.add_zero_attn = add_zero_attn
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias.assign(0)

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the pair `(output, attention weights)`.

        A mask holds either bools, where True hides a key, or floats, which are added to the attention scores. A query
        from which every key is hidden gets attention weights of 0.

        Args:
            query: The queries $Q$. There is one output for each.
            key: The keys $K$, which the queries are compared with.
            value: The values $V$, one for each key.
            key_padding_mask: A mask of shape `(batch, keys)`, or `(keys,)` for a single example, that hides keys from
                all the queries. It is meant for the padding of short sequences.
            need_weights: Whether to return the attention weights, as they are after dropout. If not, `None` takes their
                place.
            attn_mask: A mask for each pair of a query and a key, of shape `(queries, keys)` or
                `(batch * num_heads, queries, keys)`.
            average_attn_weights: Whether the returned weights are averaged over the heads.
            is_causal: Whether to hide from each query the keys that come after it. This needs no `attn_mask`.
        """
        like = self.out_proj.weight
        inputs = [as_tensor(x, like.dtype, like.device) for x in (query, key, value)]
        rank = inputs[0].ndim  # 3, or 2 for a single example
        q, k, v = map(self._with_batch_first, inputs)
        sizes = [(x.ndim, x.shape[-1:]) for x in inputs]
        expected = [(rank, (size,)) for size in (self.embed_dim, self.kdim, self.vdim)]
        if rank not in (2, 3) or sizes != expected or len(q) != len(k) or k.shape[:2] != v.shape[:2]:
            layout = "batch, length" if self.batch_first else "length, batch"
            raise ShapeError(
                f"MultiheadAttention got shapes {', '.join(str(x.shape) for x in inputs)}. "
                f"It needs ({layout}, features), with {self.embed_dim}, {self.kdim} and {self.vdim} features, "
                "and as many values as keys."
            )
        q, k, v = self._project_into_heads(q, k, v)
        masks = self._masks(q, k, attn_mask, key_padding_mask, rank)

        # `attend` runs attention as a single op, but it neither returns the weights nor appends keys.
        if not need_weights and self.bias_k is None and not self.add_zero_attn:
            heads = attend(q, k, v, masks, self.dropout if self.training else 0.0, is_causal, None)
            return self._join_heads(heads, rank), None

        heads, weights = self._attend_with_weights(q, k, v, masks, is_causal)
        out = self._join_heads(heads, rank)
        if not need_weights:
            return out, None
        if average_attn_weights:
            weights = weights.mean(1)
        return out, weights[0] if rank == 2 else weights

    def _with_batch_first(self, x: Tensor) -> Tensor:
        """Return an input as `(batch, length, features)`. A single example becomes a batch of one."""
        if x.ndim < 3:
            return x[None]
        return x if self.batch_first else x.swapaxes(0, 1)

    def _project_into_heads(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Return the projected queries, keys and values, each of shape `(batch, num_heads, length, head size)`."""
        batch = len(q)
        head_size = self.embed_dim // self.num_heads
        packed = self.in_proj_weight
        weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight] if packed is None else split(packed, 3)
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        return [
            F.linear(x, weight, bias).reshape(batch, x.shape[1], self.num_heads, head_size).swapaxes(1, 2)
            for x, weight, bias in zip((q, k, v), weights, biases)
        ]

    def _attend_with_weights(
        self, q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], is_causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Run attention op by op, and return each head's output and each head's attention weights."""
        batch = len(q)
        head_size = self.embed_dim // self.num_heads
        q = q / math.sqrt(head_size)
        scores = masked(q @ k.mT, masks)
        if is_causal:
            scores = causal(scores)
        # The optional extra keys, a learnt key and then a key of zeros, come last and are never masked.
        if self.bias_k is not None and self.bias_v is not None:
            extra_key, extra_value = (x.reshape(self.num_heads, 1, head_size) for x in (self.bias_k, self.bias_v))
            scores = concatenate([scores, q @ extra_key.mT], -1)
            v = concatenate([v, broadcast_to(extra_value, (batch, *extra_value.shape))], -2)
        if self.add_zero_attn:
            scores = pad(scores, [(0, 0), (0, 0), (0, 0), (0, 1)])  # a key of zeros scores 0 with every query
            v = pad(v, [(0, 0), (0, 0), (0, 1), (0, 0)])
        weights = F.dropout(F.softmax(scores), self.dropout, self.training)
        return weights @ v, weights

    def _join_heads(self, heads: Tensor, rank: int) -> Tensor:
        """Concatenate the heads' outputs, project them, and return the result in the layout of the caller's query."""
        out = self.out_proj(heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], self.embed_dim))
        if rank == 2:
            return out[0]
        return out if self.batch_first else out.swapaxes(0, 1)

    def _masks(
        self, q: Tensor, k: Tensor, attn_mask: TensorLike | None, key_padding_mask: TensorLike | None, rank: int
    ) -> list[Tensor]:
        """Check the caller's masks, and return them as `masked` and `attend` take them.

        Each result broadcasts against the scores. A bool mask is inverted, so that True means "may attend".
        """
        batch, heads, queries = q.shape[:3]
        keys = k.shape[2]
        scores_shape = (batch, heads, queries, keys)
        # These map each shape that a mask may have to the shape in which it broadcasts against the scores.
        attn_shapes: dict[tuple[int, ...], tuple[int, ...]]
        padding_shapes: dict[tuple[int, ...], tuple[int, ...]]
        attn_shapes = {(queries, keys): (queries, keys), (batch * heads, queries, keys): scores_shape}
        padding_shapes = {(batch, keys) if rank == 3 else (keys,): (batch, 1, 1, keys)}
        masks = []
        for name, mask, shapes in (
            ("attn_mask", attn_mask, attn_shapes),
            ("key_padding_mask", key_padding_mask, padding_shapes),
        ):
            if mask is not None:
                mask = as_tensor(mask, device=q.device)
                if mask.shape not in shapes:
                    raise ShapeError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {mask.shape}.")
                mask = as_mask(mask.reshape(shapes[mask.shape]), q, scores_shape)
                masks.append(mask if mask.dtype.kind == "f" else ~mask)
        return masks


class RotaryEmbedding(Module):
    r"""Encodes positions in queries and keys, by rotating pairs of their features. It has no weights.

    The $E$ features of a vector form $E / 2$ pairs $(a_i, b_i)$. At position $p$ in the sequence, pair $i$ is rotated
    by an angle that is proportional to $p$:

    $$
    \begin{aligned}
    \theta_i &= p \cdot \mathrm{base}^{-2 i / E} \\
    a_i' &= a_i \cos \theta_i - b_i \sin \theta_i \\
    b_i' &= a_i \sin \theta_i + b_i \cos \theta_i
    \end{aligned}
    $$

    Apply it to both the queries and the keys. Their dot product then depends on their positions only through the
    difference between them.

    Args:
        base: The base of the angles. The larger it is, the more slowly the later pairs rotate.
        interleaved: Whether neighbouring features form a pair. By default feature $i$ pairs with feature $i + E / 2$,
            as in Llama.

    Shapes:
        - Input: `(..., length, E)`, where `E` is even.
        - Output: the same shape as the input.

    Examples:
        >>> x = mg.tensor([[1.0, 0.0], [1.0, 0.0]])
        >>> nn.RotaryEmbedding()(x).round(2)  # position 1 is rotated by 1 radian
        tensor([[1.  , 0.  ],
                [0.54, 0.84]])

    References:
        Su et al. (2021), "RoFormer: Enhanced Transformer with Rotary Position Embedding".
    """

    def __init__(self, *, base: float = 10_000.0, interleaved: bool = False) -> None:
        self.base, self.interleaved = base, interleaved

    def forward(self, x: TensorLike, positions: TensorLike | None = None) -> Tensor:
        """Return `x` with its pairs of features rotated.

        Args:
            x: The queries or the keys.
            positions: The position $p$ of each vector, in a shape that broadcasts to `x.shape[:-1]`. By default the
                positions count from 0 along the `length` axis.
        """
        return F.rotary_embedding(x, positions, self.base, self.interleaved)
