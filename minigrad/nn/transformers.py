"""The transformer and its parts (Vaswani et al., 2017). Shapes and masks are those of `MultiheadAttention`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.nn import functional as F
from minigrad.nn.attention import MultiheadAttention
from minigrad.nn.containers import ModuleList
from minigrad.nn.functional.attention import causal
from minigrad.nn.init import xavier_uniform_
from minigrad.nn.layers import Dropout, Linear
from minigrad.nn.module import Module
from minigrad.nn.normalization import LayerNorm
from minigrad.ops.creation import zeros
from minigrad.ops.operands import TensorLike, as_tensor

__all__ = ["Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder"]
__all__ += ["TransformerEncoderLayer"]


class _Layer(Module):
    _reads_memory = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if isinstance(activation, str) and activation not in ("relu", "gelu"):
            raise ValueError(f"activation is 'relu', 'gelu' or a function, not {activation!r}.")
        settings: Any = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **settings)
        if self._reads_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **settings)
        self.linear1 = Linear(d_model, dim_feedforward, **settings)
        self.linear2 = Linear(dim_feedforward, d_model, **settings)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **settings) for _ in range(2))
        self.dropout, self.dropout1, self.dropout2 = (Dropout(dropout) for _ in range(3))
        if self._reads_memory:
            self.norm3, self.dropout3 = LayerNorm(d_model, layer_norm_eps, **settings), Dropout(dropout)
        self.activation = getattr(F, activation) if isinstance(activation, str) else activation
        self.norm_first = norm_first

    def _think(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _residual(self, x: TensorLike, block: Callable[[Tensor], Tensor], dropout: Module, norm: Module) -> Tensor:
        x = as_tensor(x, self.linear1.weight.dtype, self.linear1.weight.device)
        return x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a two-layer network, each with a residual connection and a layer norm."""

    def forward(
        self,
        src: TensorLike,
        src_mask: TensorLike | None = None,
        src_key_padding_mask: TensorLike | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0]

        x = self._residual(src, attend, self.dropout1, self.norm1)
        return self._residual(x, self._think, self.dropout2, self.norm2)


class TransformerDecoderLayer(_Layer):
    """As `TransformerEncoderLayer`, with a third block in the middle that attends to `memory`, an encoder's output."""

    _reads_memory = True

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: TensorLike | None = None,
        memory_mask: TensorLike | None = None,
        tgt_key_padding_mask: TensorLike | None = None,
        memory_key_padding_mask: TensorLike | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, x, x, tgt_key_padding_mask, False, tgt_mask, is_causal=tgt_is_causal)[0]

        def recall(x: Tensor) -> Tensor:
            padding = memory_key_padding_mask
            return self.multihead_attn(x, memory, memory, padding, False, memory_mask, is_causal=memory_is_causal)[0]

        x = self._residual(tgt, attend, self.dropout1, self.norm1)
        x = self._residual(x, recall, self.dropout2, self.norm2)
        return self._residual(x, self._think, self.dropout3, self.norm3)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if not isinstance(layer, Module):
            raise TypeError(
                f"{type(self).__name__} copies a layer, such as {type(self).__name__}Layer(64, 4), not {layer!r}."
            )
        if num_layers < 1:
            raise ValueError(f"{type(self).__name__} needs a num_layers of at least 1, not {num_layers}.")
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through(self, x: Any, *memory: TensorLike, **masks: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *memory, **masks)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of `encoder_layer`, which all start with its weights, and then `norm`.

    `enable_nested_tensor` and `mask_check` are accepted and have no effect.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: TensorLike,
        mask: TensorLike | None = None,
        src_key_padding_mask: TensorLike | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._through(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))


class TransformerDecoder(_Stack):
    """`num_layers` copies of `decoder_layer`, which all start with its weights, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: TensorLike | None = None,
        memory_mask: TensorLike | None = None,
        tgt_key_padding_mask: TensorLike | None = None,
        memory_key_padding_mask: TensorLike | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = {"tgt_mask": tgt_mask, "tgt_key_padding_mask": tgt_key_padding_mask}
        masks |= {"memory_mask": memory_mask, "memory_key_padding_mask": memory_key_padding_mask}
        return self._through(tgt, memory, **masks, tgt_is_causal=bool(tgt_is_causal), memory_is_causal=memory_is_causal)


class Transformer(Module):
    """An `encoder` and a `decoder`. It has no embeddings, and knows no positions: add those to its inputs.

    >>> model = nn.Transformer(16, 4, 2, 2, dim_feedforward=32, batch_first=True)
    >>> model(mg.ones((8, 10, 16)), mg.ones((8, 7, 16)), tgt_is_causal=True).shape
    (8, 7, 16)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        def stack(custom: Module | None, kind: type[_Stack], layer: type[_Layer], count: int) -> Module:
            if custom is not None:
                return custom
            settings = (dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias)
            norm = LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            return kind(layer(d_model, nhead, *settings, device, dtype), count, norm)

        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self.encoder = stack(custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        self.decoder = stack(custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        for param in self.parameters():  # a custom part's too, as in PyTorch
            if param.ndim > 1:
                xavier_uniform_(param)

    def forward(
        self,
        src: TensorLike,
        tgt: TensorLike,
        src_mask: TensorLike | None = None,
        tgt_mask: TensorLike | None = None,
        memory_mask: TensorLike | None = None,
        src_key_padding_mask: TensorLike | None = None,
        tgt_key_padding_mask: TensorLike | None = None,
        memory_key_padding_mask: TensorLike | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """The decoder's output. To hide the source's padding from it, pass `memory_key_padding_mask` too."""
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        masks = {"tgt_mask": tgt_mask, "tgt_key_padding_mask": tgt_key_padding_mask}
        masks |= {"memory_mask": memory_mask, "memory_key_padding_mask": memory_key_padding_mask}
        return self.decoder(tgt, memory, **masks, tgt_is_causal=tgt_is_causal, memory_is_causal=memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """A `(sz, sz)` mask that hides later steps: -inf above the diagonal, and 0 elsewhere."""
        return causal(zeros((sz, sz), dtype, device))
