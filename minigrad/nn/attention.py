"""Attention layers."""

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
    """Attention in `num_heads` subspaces (Vaswani et al., 2017), on `(length, batch, embed_dim)` unless `batch_first`.

    As in PyTorch, True in this layer's masks means "hide": the opposite of `F.scaled_dot_product_attention`.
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
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim

        def weight(rows: int, columns: int) -> Parameter:
            return Parameter(xavier_uniform_(zeros((rows, columns), dtype, device)))

        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = weight(3 * embed_dim, embed_dim) if is_packed else None
        if not is_packed:
            self.q_proj_weight = weight(embed_dim, embed_dim)
            self.k_proj_weight, self.v_proj_weight = weight(embed_dim, self.kdim), weight(embed_dim, self.vdim)
        self.in_proj_bias = Parameter(zeros(3 * embed_dim, dtype, device)) if bias else None
        self.bias_k, self.bias_v = (
            Parameter(xavier_normal_(zeros((1, 1, embed_dim), dtype, device))) if add_bias_kv else None for _ in "kv"
        )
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
        """The output, and the attention weights if they are needed. `is_causal` works with no mask too."""
        like = self.out_proj.weight
        given = [as_tensor(x, like.dtype, like.device) for x in (query, key, value)]
        rank = given[0].ndim
        q, k, v = (x[None] if x.ndim < 3 else x if self.batch_first else x.swapaxes(0, 1) for x in given)
        sizes = [(x.ndim, x.shape[-1:]) for x in given]
        expected = [(rank, (size,)) for size in (self.embed_dim, self.kdim, self.vdim)]
        if rank not in (2, 3) or sizes != expected or len(q) != len(k) or k.shape[:2] != v.shape[:2]:
            layout = "batch, length" if self.batch_first else "length, batch"
            raise ShapeError(
                f"MultiheadAttention got shapes {', '.join(str(x.shape) for x in given)}. "
                f"It needs ({layout}, features), with {self.embed_dim}, {self.kdim} and {self.vdim} features, "
                "and as many values as keys."
            )
        batch, size = len(q), self.embed_dim // self.num_heads
        packed = self.in_proj_weight
        weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight] if packed is None else split(packed, 3)
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        q, k, v = (
            F.linear(x, weight, bias).reshape(batch, x.shape[1], self.num_heads, size).swapaxes(1, 2)
            for x, weight, bias in zip((q, k, v), weights, biases)
        )

        masks = self._masks(q, k, attn_mask, key_padding_mask, rank)
        if not need_weights and self.bias_k is None and not self.add_zero_attn:
            mixed = attend(q, k, v, masks, self.dropout if self.training else 0.0, is_causal, None)
            return self._joined(mixed, rank), None

        q = q / math.sqrt(size)
        scores = masked(q @ k.mT, masks)
        scores = causal(scores) if is_causal else scores
        # The optional extra keys, a learnt one and one of zeros, come last and are never masked.
        if self.bias_k is not None and self.bias_v is not None:
            extra_key, extra_value = (x.reshape(self.num_heads, 1, size) for x in (self.bias_k, self.bias_v))
            scores = concatenate([scores, q @ extra_key.mT], -1)
            v = concatenate([v, broadcast_to(extra_value, (batch, *extra_value.shape))], -2)
        if self.add_zero_attn:
            scores, v = pad(scores, [(0, 0)] * 3 + [(0, 1)]), pad(v, [(0, 0), (0, 0), (0, 1), (0, 0)])
        attention = F.dropout(F.softmax(scores), self.dropout, self.training)
        out = self._joined(attention @ v, rank)
        if not need_weights:
            return out, None
        attention = attention.mean(1) if average_attn_weights else attention
        return out, attention[0] if rank == 2 else attention

    def _joined(self, heads: Tensor, rank: int) -> Tensor:
        out = self.out_proj(heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], self.embed_dim))
        return out[0] if rank == 2 else out if self.batch_first else out.swapaxes(0, 1)

    def _masks(
        self, q: Tensor, k: Tensor, attn_mask: TensorLike | None, padding: TensorLike | None, rank: int
    ) -> list[Tensor]:
        """As `masked` takes them: True means "may attend"."""
        batch, heads, length, keys = full = (*q.shape[:3], k.shape[2])
        masks = []
        for name, mask, shapes in (
            ("attn_mask", attn_mask, {(length, keys): (length, keys), (batch * heads, length, keys): full}),
            ("key_padding_mask", padding, {(batch, keys)[3 - rank :]: (batch, 1, 1, keys)}),
        ):
            if mask is not None:
                mask = as_tensor(mask, device=q.device)
                if mask.shape not in shapes:
                    raise ShapeError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {mask.shape}.")
                mask = as_mask(mask.reshape(shapes[mask.shape]), q, full)
                masks.append(mask if mask.dtype.kind == "f" else ~mask)
        return masks


class RotaryEmbedding(Module):
    """Gives queries and keys their positions by turning pairs of features. See `F.rotary_embedding`."""

    def __init__(self, *, base: float = 10_000.0, interleaved: bool = False) -> None:
        self.base, self.interleaved = base, interleaved

    def forward(self, x: TensorLike, positions: TensorLike | None = None) -> Tensor:
        return F.rotary_embedding(x, positions, self.base, self.interleaved)
