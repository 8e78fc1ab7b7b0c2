"""The transformer (Vaswani et al., 2017) and its parts.

An encoder reads a source sequence (`src`), and its output is called the memory. A decoder reads a target sequence
(`tgt`) and attends to that memory. Each is a stack of layers, and each layer is a series of blocks with residual
connections: attention, and then a small feed-forward network. Shapes and masks are those of `MultiheadAttention`, so
True in a mask means "hide".
"""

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
    """The weights and blocks that an encoder layer and a decoder layer share. They have PyTorch's names."""

    _reads_memory = False  # whether there is a second attention block, for an encoder's output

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
        settings: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **settings)
        if self._reads_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **settings)
        self.linear1 = Linear(d_model, dim_feedforward, **settings)
        self.linear2 = Linear(dim_feedforward, d_model, **settings)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **settings) for _ in range(2))
        self.dropout, self.dropout1, self.dropout2 = (Dropout(dropout) for _ in range(3))
        if self._reads_memory:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, **settings)
            self.dropout3 = Dropout(dropout)
        self.activation = getattr(F, activation) if isinstance(activation, str) else activation
        self.norm_first = norm_first

    def _feed_forward(self, x: Tensor) -> Tensor:
        """Apply the two-layer network to each position by itself."""
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _residual(self, x: TensorLike, block: Callable[[Tensor], Tensor], dropout: Module, norm: Module) -> Tensor:
        """Return `x` plus the output of `block`, with `norm` applied to the block's input or to the sum."""
        x = as_tensor(x, self.linear1.weight.dtype, self.linear1.weight.device)
        if self.norm_first:
            return x + dropout(block(norm(x)))
        return norm(x + dropout(block(x)))


class TransformerEncoderLayer(_Layer):
    r"""One layer of a transformer's encoder: self-attention, and then a feed-forward network.

    Each of the two blocks has a residual connection and an `nn.LayerNorm`. Attention is an `nn.MultiheadAttention`,
    written here with its query, key and value. Leaving out dropout:

    $$
    \begin{aligned}
    h &= \mathrm{LayerNorm}_1(x + \mathrm{Attention}(x, x, x)) \\
    y &= \mathrm{LayerNorm}_2(h + \mathrm{FeedForward}(h)) \\
    \mathrm{FeedForward}(h) &= \phi(h W_1^T + b_1) \, W_2^T + b_2
    \end{aligned}
    $$

    With `norm_first`, each block $f$ gives $x + f(\mathrm{LayerNorm}(x))$ instead of $\mathrm{LayerNorm}(x + f(x))$.

    Args:
        d_model: The number of features at each position.
        nhead: The number of attention heads, which must divide `d_model`.
        dim_feedforward: The number of hidden features in the feed-forward network.
        dropout: The probability of dropout in training. It applies to the attention weights, to the feed-forward
            network's hidden features, and to each block's output before it is added.
        activation: The feed-forward network's activation $\phi$: `"relu"`, `"gelu"` or a function.
        layer_norm_eps: The `eps` of each `nn.LayerNorm`.
        batch_first: Whether the inputs and the output have the batch as their first axis, instead of their second.
        norm_first: Whether to normalise the input of each block (pre-norm), instead of the sum after it.
        bias: Whether the linear layers, the attention layers and the normalisations have biases.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input and output: `(length, batch, d_model)`.
        - With `batch_first`, the first two axes are swapped. For a single example, leave the batch axis out.

    Examples:
        >>> layer = nn.TransformerEncoderLayer(16, nhead=4, dim_feedforward=32, batch_first=True)
        >>> layer(mg.ones((8, 10, 16))).shape
        (8, 10, 16)

    References:
        Vaswani et al. (2017), "Attention Is All You Need".

        For `norm_first`: Xiong et al. (2020), "On Layer Normalization in the Transformer Architecture".
    """

    def forward(
        self,
        src: TensorLike,
        src_mask: TensorLike | None = None,
        src_key_padding_mask: TensorLike | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Return the new features of each position of `src`.

        A mask holds either bools, where True hides a position, or floats, which are added to the attention scores.
        `nn.MultiheadAttention` lists the other shapes that a mask may have.

        Args:
            src: The source sequence.
            src_mask: A mask for the self-attention, of shape `(length, length)`.
            src_key_padding_mask: A mask of shape `(batch, length)` that hides the source's padding.
            is_causal: Whether to hide from each position the positions after it. This needs no mask.
        """

        def attend_to_self(x: Tensor) -> Tensor:
            need_weights = False
            return self.self_attn(x, x, x, src_key_padding_mask, need_weights, src_mask, is_causal=is_causal)[0]

        x = self._residual(src, attend_to_self, self.dropout1, self.norm1)
        return self._residual(x, self._feed_forward, self.dropout2, self.norm2)


class TransformerDecoderLayer(_Layer):
    r"""One layer of a transformer's decoder: self-attention, attention to an encoder's output, and a network.

    The target sequence is $x$, and the encoder's output $m$ is called the memory. Each of the three blocks has a
    residual connection and an `nn.LayerNorm`. Attention is an `nn.MultiheadAttention`, written here with its query, key
    and value. Leaving out dropout:

    $$
    \begin{aligned}
    g &= \mathrm{LayerNorm}_1(x + \mathrm{Attention}_1(x, x, x)) \\
    h &= \mathrm{LayerNorm}_2(g + \mathrm{Attention}_2(g, m, m)) \\
    y &= \mathrm{LayerNorm}_3(h + \mathrm{FeedForward}(h)) \\
    \mathrm{FeedForward}(h) &= \phi(h W_1^T + b_1) \, W_2^T + b_2
    \end{aligned}
    $$

    With `norm_first`, each block $f$ gives $x + f(\mathrm{LayerNorm}(x))$ instead of $\mathrm{LayerNorm}(x + f(x))$.
    The layer does not normalise the memory.

    Args:
        d_model: The number of features at each position.
        nhead: The number of attention heads, which must divide `d_model`.
        dim_feedforward: The number of hidden features in the feed-forward network.
        dropout: The probability of dropout in training. It applies to the attention weights, to the feed-forward
            network's hidden features, and to each block's output before it is added.
        activation: The feed-forward network's activation $\phi$: `"relu"`, `"gelu"` or a function.
        layer_norm_eps: The `eps` of each `nn.LayerNorm`.
        batch_first: Whether the inputs and the output have the batch as their first axis, instead of their second.
        norm_first: Whether to normalise the input of each block (pre-norm), instead of the sum after it.
        bias: Whether the linear layers, the attention layers and the normalisations have biases.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Target and output: `(target length, batch, d_model)`.
        - Memory: `(source length, batch, d_model)`.
        - With `batch_first`, the first two axes are swapped. For a single example, leave the batch axis out.

    Examples:
        >>> layer = nn.TransformerDecoderLayer(16, nhead=4, dim_feedforward=32, batch_first=True)
        >>> target, memory = mg.ones((8, 7, 16)), mg.ones((8, 10, 16))
        >>> layer(target, memory, tgt_is_causal=True).shape
        (8, 7, 16)

    References:
        Vaswani et al. (2017), "Attention Is All You Need".

        For `norm_first`: Xiong et al. (2020), "On Layer Normalization in the Transformer Architecture".
    """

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
        """Return the new features of each position of `tgt`.

        A mask holds either bools, where True hides a position, or floats, which are added to the attention scores.
        `nn.MultiheadAttention` lists the other shapes that a mask may have.

        Args:
            tgt: The target sequence.
            memory: The encoder's output.
            tgt_mask: A mask for the target's self-attention, of shape `(target length, target length)`.
            memory_mask: A mask for the attention to the memory, of shape `(target length, source length)`.
            tgt_key_padding_mask: A mask of shape `(batch, target length)` that hides the target's padding.
            memory_key_padding_mask: A mask of shape `(batch, source length)` that hides the source's padding from the
                decoder.
            tgt_is_causal: Whether to hide from each target position the target positions after it, as predicting the
                next token requires. This needs no mask.
            memory_is_causal: Whether to hide from target position `i` the positions of the memory after `i`.
        """
        need_weights = False

        def attend_to_self(x: Tensor) -> Tensor:
            return self.self_attn(x, x, x, tgt_key_padding_mask, need_weights, tgt_mask, is_causal=tgt_is_causal)[0]

        def attend_to_memory(x: Tensor) -> Tensor:
            return self.multihead_attn(
                x, memory, memory, memory_key_padding_mask, need_weights, memory_mask, is_causal=memory_is_causal
            )[0]

        x = self._residual(tgt, attend_to_self, self.dropout1, self.norm1)
        x = self._residual(x, attend_to_memory, self.dropout2, self.norm2)
        return self._residual(x, self._feed_forward, self.dropout3, self.norm3)


class _Stack(Module):
    """The base of the encoder and the decoder: copies of one layer, followed by an optional normalisation."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if not isinstance(layer, Module):
            raise TypeError(
                f"{type(self).__name__} copies a layer, such as {type(self).__name__}Layer(64, 4), not {layer!r}."
            )
        if num_layers < 1:
            raise ValueError(f"{type(self).__name__} needs a num_layers of at least 1, not {num_layers}.")
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers = num_layers
        self.norm = norm

    def _run_layers(self, x: Any, *memory: TensorLike, **masks: TensorLike | None) -> Tensor:
        """Pass `x` through the layers and then `norm`. Each layer gets the masks, and a decoder's gets `memory`."""
        for layer in self.layers:
            x = layer(x, *memory, **masks)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    r"""A stack of encoder layers that run one after another, followed by an optional normalisation.

    $$
    h_0 = x, \qquad h_i = \mathrm{Layer}_i(h_{i-1}), \qquad y = \mathrm{Norm}(h_N)
    $$

    Each layer is a copy of `encoder_layer`. The copies all start with its weights, and are then trained separately.

    Args:
        encoder_layer: The layer to copy, usually an `nn.TransformerEncoderLayer`.
        num_layers: The number $N$ of copies.
        norm: A module to apply to the last layer's output, such as an `nn.LayerNorm`, or `None`.
        enable_nested_tensor: Accepted so that PyTorch code runs unchanged. It has no effect.
        mask_check: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input and output: `(length, batch, d_model)`.
        - If the layer has `batch_first` set, the first two axes are swapped. For a single example, leave the batch axis
          out.

    Examples:
        >>> layer = nn.TransformerEncoderLayer(16, nhead=4, dim_feedforward=32, batch_first=True)
        >>> nn.TransformerEncoder(layer, num_layers=2)(mg.ones((8, 10, 16))).shape
        (8, 10, 16)

    References:
        Vaswani et al. (2017), "Attention Is All You Need".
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
        """Return the encoding of `src`. Every layer gets the same masks.

        A mask holds either bools, where True hides a position, or floats, which are added to the attention scores.
        `nn.MultiheadAttention` lists the other shapes that a mask may have.

        Args:
            src: The source sequence.
            mask: A mask for the self-attention, of shape `(length, length)`.
            src_key_padding_mask: A mask of shape `(batch, length)` that hides the source's padding.
            is_causal: Whether to hide from each position the positions after it. This needs no mask.
        """
        return self._run_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    r"""A stack of decoder layers that run one after another, followed by an optional normalisation.

    Every layer attends to the same memory $m$, which is an encoder's output. For a target sequence $x$:

    $$
    h_0 = x, \qquad h_i = \mathrm{Layer}_i(h_{i-1}, m), \qquad y = \mathrm{Norm}(h_N)
    $$

    Each layer is a copy of `decoder_layer`. The copies all start with its weights, and are then trained separately.

    Args:
        decoder_layer: The layer to copy, usually an `nn.TransformerDecoderLayer`.
        num_layers: The number $N$ of copies.
        norm: A module to apply to the last layer's output, such as an `nn.LayerNorm`, or `None`.

    Shapes:
        - Target and output: `(target length, batch, d_model)`.
        - Memory: `(source length, batch, d_model)`.
        - If the layer has `batch_first` set, the first two axes are swapped. For a single example, leave the batch axis
          out.

    Examples:
        >>> layer = nn.TransformerDecoderLayer(16, nhead=4, dim_feedforward=32, batch_first=True)
        >>> nn.TransformerDecoder(layer, num_layers=2)(mg.ones((8, 7, 16)), mg.ones((8, 10, 16))).shape
        (8, 7, 16)

    References:
        Vaswani et al. (2017), "Attention Is All You Need".
    """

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
        """Return the output for each position of `tgt`. Every layer gets the same memory and masks.

        A mask holds either bools, where True hides a position, or floats, which are added to the attention scores.
        `nn.MultiheadAttention` lists the other shapes that a mask may have.

        Args:
            tgt: The target sequence.
            memory: The encoder's output.
            tgt_mask: A mask for the target's self-attention, of shape `(target length, target length)`.
            memory_mask: A mask for the attention to the memory, of shape `(target length, source length)`.
            tgt_key_padding_mask: A mask of shape `(batch, target length)` that hides the target's padding.
            memory_key_padding_mask: A mask of shape `(batch, source length)` that hides the source's padding from the
                decoder.
            tgt_is_causal: Whether to hide from each target position the target positions after it, as predicting the
                next token requires. This needs no mask.
            memory_is_causal: Whether to hide from target position `i` the positions of the memory after `i`.
        """
        return self._run_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_mask=memory_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    r"""A whole transformer: an encoder that reads a source sequence, and a decoder that attends to its output.

    For a source $s$ and a target $t$, with the encoder's output $m$ called the memory:

    $$
    m = \mathrm{Encoder}(s), \qquad y = \mathrm{Decoder}(t, m)
    $$

    Each of the two is a stack of layers that ends in an `nn.LayerNorm`. `nn.TransformerEncoderLayer` and
    `nn.TransformerDecoderLayer` give the equations of a layer. The model has no embeddings and does not encode
    positions, so add both to its inputs. Every weight matrix starts from `nn.init.xavier_uniform_`, including those of
    a custom encoder or decoder.

    Args:
        d_model: The number of features at each position.
        nhead: The number of attention heads, which must divide `d_model`.
        num_encoder_layers: The number of layers in the encoder.
        num_decoder_layers: The number of layers in the decoder.
        dim_feedforward: The number of hidden features in the feed-forward network.
        dropout: The probability of dropout in training. It applies to the attention weights, to the feed-forward
            network's hidden features, and to each block's output before it is added.
        activation: The feed-forward network's activation: `"relu"`, `"gelu"` or a function.
        custom_encoder: A module to use in place of the usual encoder. It is called as an `nn.TransformerEncoder` is.
        custom_decoder: A module to use in place of the usual decoder. It is called as an `nn.TransformerDecoder` is.
        layer_norm_eps: The `eps` of each `nn.LayerNorm`.
        batch_first: Whether the inputs and the output have the batch as their first axis, instead of their second.
        norm_first: Whether to normalise the input of each block (pre-norm), instead of the sum after it.
        bias: Whether the linear layers, the attention layers and the normalisations have biases.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Source: `(source length, batch, d_model)`.
        - Target and output: `(target length, batch, d_model)`.
        - With `batch_first`, the first two axes are swapped. For a single example, leave the batch axis out.

    Attributes:
        encoder: The `nn.TransformerEncoder`, or `custom_encoder`.
        decoder: The `nn.TransformerDecoder`, or `custom_decoder`.

    Examples:
        >>> model = nn.Transformer(16, 4, 2, 2, dim_feedforward=32, batch_first=True)
        >>> model(mg.ones((8, 10, 16)), mg.ones((8, 7, 16)), tgt_is_causal=True).shape
        (8, 7, 16)

    References:
        Vaswani et al. (2017), "Attention Is All You Need".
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
        def make_stack(
            custom: Module | None, stack_class: type[_Stack], layer_class: type[_Layer], count: int
        ) -> Module:
            if custom is not None:
                return custom
            settings = (dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias)
            norm = LayerNorm(d_model, layer_norm_eps, elementwise_affine=True, bias=bias, device=device, dtype=dtype)
            return stack_class(layer_class(d_model, nhead, *settings, device, dtype), count, norm)

        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self.encoder = make_stack(custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        self.decoder = make_stack(custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        # The layers of a stack start as equal copies, and drawing every matrix anew makes them differ.
        # As in PyTorch, this includes the matrices of a custom encoder or decoder.
        for param in self.parameters():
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
        """Return the decoder's output for each position of `tgt`.

        A mask holds either bools, where True hides a position, or floats, which are added to the attention scores.
        `nn.MultiheadAttention` lists the other shapes that a mask may have.

        Args:
            src: The source sequence, which the encoder reads.
            tgt: The target sequence, which the decoder reads.
            src_mask: A mask for the source's self-attention, of shape `(source length, source length)`.
            tgt_mask: A mask for the target's self-attention, of shape `(target length, target length)`.
            memory_mask: A mask for the attention to the memory, of shape `(target length, source length)`.
            src_key_padding_mask: A mask of shape `(batch, source length)` that hides the source's padding from the
                encoder. To hide it from the decoder too, also pass it as `memory_key_padding_mask`.
            tgt_key_padding_mask: A mask of shape `(batch, target length)` that hides the target's padding.
            memory_key_padding_mask: A mask of shape `(batch, source length)` that hides the source's padding from the
                decoder.
            src_is_causal: Whether to hide from each source position the source positions after it.
            tgt_is_causal: Whether to hide from each target position the target positions after it, as predicting the
                next token requires. This needs no mask.
            memory_is_causal: Whether to hide from target position `i` the positions of the memory after `i`.
        """
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_mask=memory_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """Return a float mask of shape `(sz, sz)` that hides from each position the positions after it.

        Examples:
            >>> nn.Transformer.generate_square_subsequent_mask(2).tolist()
            [[0.0, -inf], [0.0, 0.0]]
        """
        return causal(zeros((sz, sz), dtype, device))
