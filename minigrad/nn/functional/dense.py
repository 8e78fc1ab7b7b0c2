"""Fully connected layers, dropout and embeddings."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minigrad import random
from minigrad.core import Device, Tensor, apply, each, int64
from minigrad.core.errors import CHECK_THE_LAYER_BEFORE, DTypeError, LabelError, ShapeError
from minigrad.core.slots import are_alike
from minigrad.ops.checks import check_range
from minigrad.ops.composites import composite
from minigrad.ops.data_movement import GATHER
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import RESHAPE

__all__ = ["dropout", "dropout2d", "embedding", "linear", "one_hot"]

# One node instead of three, and a weight gradient that comes out in the weight's own layout.
LINEAR = composite(
    "linear",
    lambda x, weight, *bias: sum(bias, x @ weight.T),
    vjp=each(
        lambda g, out, x, weight, *bias: g @ weight,
        lambda g, out, x, weight, *bias: g.T @ x,
        lambda g, out, x, weight, bias: g,
    ),
    is_optional=True,
)


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`input @ weight.T + bias` over the last axis, in the dtype of `weight`."""
    operands: Any = (input, weight) if bias is None else (input, weight, bias)
    if not are_alike(operands):
        (like,) = promote(weight, floating=True)
        operands = [as_tensor(x, like.dtype, like.device) for x in operands]
    x, matrix, *biases = operands
    shape, sizes = x.shape, matrix.shape
    if len(sizes) != 2:
        raise ShapeError(f"linear needs a weight of shape (out_features, in_features), not {matrix.shape}.")
    outputs, inputs = sizes
    if shape[-1:] != (inputs,):
        flatten = x.ndim > 2 and math.prod(x.shape[1:]) == inputs
        cure = f"Flatten it first: nn.Flatten() or x.reshape({len(x)}, -1)." if flatten else CHECK_THE_LAYER_BEFORE
        context = f"Linear({inputs}, {outputs}) got an input of shape {x.shape}."
        raise ShapeError(f"Its last axis must be {inputs}.", cure, context)
    if biases and biases[0].shape != (outputs,):
        raise ShapeError(f"Linear({inputs}, {outputs}) needs a bias of shape {(outputs,)}, not {biases[0].shape}.")
    if len(shape) == 2:
        return apply(LINEAR, x, matrix, *biases)
    flat = apply(RESHAPE, x, shape=(math.prod(shape[:-1]), inputs))
    return apply(RESHAPE, apply(LINEAR, flat, matrix, *biases), shape=(*shape[:-1], outputs))


def dropout(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the rest so that the mean stays the same."""
    (x,) = promote(input, floating=True)
    return _drop(x, x.shape, p, training)


def dropout2d(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of `(batch, channels, height, width)`, or of `(batch, channels, length)`."""
    (x,) = promote(input, floating=True)
    if x.ndim not in (3, 4):
        raise ShapeError(
            f"dropout2d needs (batch, channels, height, width), but got shape {x.shape}.", "For rows, use dropout."
        )
    return _drop(x, (*x.shape[:2], *[1] * (x.ndim - 2)), p, training)


def _drop(x: Tensor, draws: tuple[int, ...], p: float, training: bool) -> Tensor:
    factors = dropout_factors(draws, p, x) if training else None
    return x if factors is None else chain(factors, x)


def dropout_factors(shape: tuple[int, ...], p: float, like: Tensor) -> Tensor | None:
    """A new draw of what dropout multiplies by, unless it drops nothing."""
    if isinstance(p, (int, float)) and p == 0:
        return None
    dropped = random.bernoulli(p, shape, dtype=bool, device=like.device)
    scale = 1 / (1 - p + (p == 1))  # finite for p = 1 too, with no branch on a compiled step's argument
    return (~dropped).astype(like.dtype) * scale


def _checked_ids(name: str, input: TensorLike, count: int, device: Device | None) -> Tensor:
    ids = as_tensor(input, device=device)
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"{name} needs integers, but got {ids.dtype}.", "Use .astype('int64').")
    return check_range(
        as_tensor(ids, int64), 0, count - 1, lambda bad: LabelError(f"{name} got {bad}, but takes 0 to {count - 1}.")
    )


def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. The row at `padding_idx` gets no gradient."""
    weight = as_tensor(weight)
    if weight.ndim != 2:
        raise ShapeError(f"embedding needs a weight of shape (num_embeddings, embedding_dim), not {weight.shape}.")
    ids = _checked_ids("embedding", input, len(weight), weight.device)
    found = apply(GATHER, weight, ids)
    if padding_idx is None:
        return found
    return where((ids == range(len(weight))[padding_idx])[..., None], found.detach(), found)


def one_hot(tensor: TensorLike, num_classes: int = -1) -> Tensor:
    """int64 rows of zeros with a 1 at each label. By default, the largest label sets their length."""
    count = int(as_tensor(tensor).max()) + 1 if num_classes == -1 else num_classes
    return (_checked_ids("one_hot", tensor, count, None)[..., None] == np.arange(count)).astype(int64)
