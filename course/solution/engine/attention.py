"""Lab 9: attention, and a language model with one transformer block."""

import math

import numpy as np

from engine.convolution import take
from engine.nn import Linear, Module, Parameter, Sequential, cross_entropy, log_softmax
from engine.tensors import Tensor


def layer_norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    """Shift and scale each vector along the last axis to a mean of 0 and a variance of 1."""
    # BEGIN TASK 9.1
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred / (variance + eps) ** 0.5
    # END TASK


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Let each position attend to itself and to earlier positions. The last two axes are (time, features)."""
    # BEGIN TASK 9.2
    time, features = query.shape[-2:]
    scores = query @ key.mT / math.sqrt(features)
    mask = np.triu(np.full((time, time), -np.inf), k=1)
    return log_softmax(scores + mask).exp() @ value
    # END TASK


class SelfAttention(Module):
    def __init__(self, width: int, heads: int, rng: np.random.Generator) -> None:
        self.heads = heads
        self.query, self.key, self.value, self.output = (Linear(width, width, rng) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        """Apply causal attention with several heads. The input and the result are (batch, time, width)."""
        # BEGIN TASK 9.3
        batch, time, width = x.shape

        def split(features: Tensor) -> Tensor:
            return features.reshape((batch, time, self.heads, width // self.heads)).transpose((0, 2, 1, 3))

        attended = causal_attention(split(self.query(x)), split(self.key(x)), split(self.value(x)))
        return self.output(attended.transpose((0, 2, 1, 3)).reshape(x.shape))
        # END TASK


class LanguageModel(Module):
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, rng: np.random.Generator) -> None:
        self.token_embedding = Parameter(rng.normal(size=(vocabulary, width)))
        self.position_embedding = Parameter(rng.normal(size=(context, width)))
        self.attention = SelfAttention(width, heads, rng)
        self.mlp = Sequential(Linear(width, 2 * width, rng), Tensor.relu, Linear(2 * width, width, rng))
        self.readout = Linear(width, vocabulary, rng)

    def forward(self, tokens: np.ndarray) -> Tensor:
        """Given integers of shape (batch, time), return the next token's logits, as (batch, time, vocabulary)."""
        # BEGIN TASK 9.4
        x = take(self.token_embedding, tokens) + take(self.position_embedding, np.arange(tokens.shape[1]))
        x = x + self.attention(layer_norm(x))
        x = x + self.mlp(layer_norm(x))
        return self.readout(layer_norm(x))
        # END TASK


def next_token_loss(model: Module, tokens: np.ndarray) -> Tensor:
    """Return the cross-entropy of predicting each token of a (batch, time) array from the tokens before it."""
    # BEGIN TASK 9.5
    logits = model(tokens[:, :-1])
    return cross_entropy(logits.reshape((-1, logits.shape[-1])), tokens[:, 1:].reshape(-1))
    # END TASK
