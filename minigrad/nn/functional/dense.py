"""The fully connected layer, dropout, embeddings and one-hot vectors, as functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minigrad import random
from minigrad.core import Device, Tensor, apply, int64, per_input
from minigrad.core.errors import CHECK_THE_LAYER_BEFORE, DTypeError, LabelError, ShapeError
from minigrad.core.slots import share_float_dtype
from minigrad.ops.checks import check_range
from minigrad.ops.composites import composite
from minigrad.ops.data_movement import GATHER
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import RESHAPE

__all__ = ["dropout", "dropout2d", "embedding", "linear", "one_hot"]

# `x @ weight.T + bias` for a matrix `x`, as a single op. It puts one node on the tape instead of three, and the
# weight's gradient comes out in the weight's own memory layout. `bias` holds one tensor or none.
# The vjp (vector-Jacobian product) has a derivative rule for each input, which takes the gradient `g` of the result.
# The backward pass sums the bias's gradient over the rows, as it does for any input that was broadcast.
LINEAR = composite(
    "linear",
    lambda x, weight, *bias: sum(bias, x @ weight.T),
    vjp=per_input(
        lambda g, out, x, weight, *bias: g @ weight,
        lambda g, out, x, weight, *bias: g.T @ x,
        lambda g, out, x, weight, bias: g,
    ),
    is_optional=True,  # the vjp only saves time: differentiating the three ops would give the same gradients
)


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """Multiply the last axis of the input by a matrix, and add a bias.

    $$
    y = x W^T + b
    $$

    Args:
        input: The input $x$, which is converted to the dtype of `weight`.
        weight: The matrix $W$.
        bias: The bias $b$, if there is one.

    Shapes:
        - Input: `(..., in_features)`.
        - Weight: `(out_features, in_features)`.
        - Bias: `(out_features,)`.
        - Output: `(..., out_features)`.

    Examples:
        >>> F.linear([1.0, 2.0], weight=[[3.0, 4.0]], bias=[100.0]).tolist()
        [111.0]
    """
    operands: Any = (input, weight) if bias is None else (input, weight, bias)
    if not share_float_dtype(operands):
        (like,) = promote(weight, floating=True)
        operands = [as_tensor(x, like.dtype, like.device) for x in operands]
    x, matrix, *biases = operands
    shape, weight_shape = x.shape, matrix.shape
    if len(weight_shape) != 2:
        raise ShapeError(f"linear needs a weight of shape (out_features, in_features), not {matrix.shape}.")
    out_features, in_features = weight_shape
    if shape[-1:] != (in_features,):
        fits_if_flattened = x.ndim > 2 and math.prod(x.shape[1:]) == in_features
        if fits_if_flattened:
            remedy = f"Flatten it first: nn.Flatten() or x.reshape({len(x)}, -1)."
        else:
            remedy = CHECK_THE_LAYER_BEFORE
        context = f"Linear({in_features}, {out_features}) got an input of shape {x.shape}."
        raise ShapeError(f"Its last axis must be {in_features}.", remedy, context)
    if biases and biases[0].shape != (out_features,):
        raise ShapeError(
            f"Linear({in_features}, {out_features}) needs a bias of shape {(out_features,)}, not {biases[0].shape}."
        )
    if len(shape) == 2:
        return apply(LINEAR, x, matrix, *biases)
    # The op takes a matrix, so the leading axes are merged into one, and restored afterwards.
    flat = apply(RESHAPE, x, shape=(math.prod(shape[:-1]), in_features))
    return apply(RESHAPE, apply(LINEAR, flat, matrix, *biases), shape=(*shape[:-1], out_features))


def dropout(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    r"""Set elements to zero at random, and scale up the rest so that each element keeps its expected value.

    $$
    y = \begin{cases} 0 & \text{with probability } p \\ x / (1 - p) & \text{otherwise} \end{cases}
    $$

    Args:
        input: The values $x$.
        p: The probability $p$ of dropping each element, from 0 to 1.
        training: Whether to drop anything. If it is False, the input is returned unchanged.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> sorted(set(F.dropout(mg.ones(100), p=0.5).tolist()))
        [0.0, 2.0]

    References:
        Srivastava et al. (2014), "Dropout: A Simple Way to Prevent Neural Networks from Overfitting".
    """
    (x,) = promote(input, floating=True)
    return _drop(x, x.shape, p, training)


def dropout2d(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    r"""Apply dropout to whole channels: each channel $c$ of each example $n$ is kept or dropped as a unit.

    $$
    y_{n, c} = \begin{cases} 0 & \text{with probability } p \\ x_{n, c} / (1 - p) & \text{otherwise} \end{cases}
    $$

    Args:
        input: The feature maps $x$.
        p: The probability $p$ of dropping each channel, from 0 to 1.
        training: Whether to drop anything. If it is False, the input is returned unchanged.

    Shapes:
        - Input: `(batch, channels, height, width)` or `(batch, channels, length)`.
        - Output: the shape of the input.

    Examples:
        >>> channel_sums = F.dropout2d(mg.ones((1, 100, 2, 2)), p=0.5).sum((0, 2, 3))
        >>> sorted(set(channel_sums.tolist()))
        [0.0, 8.0]

    References:
        Tompson et al. (2015), "Efficient Object Localization Using Convolutional Networks".
    """
    (x,) = promote(input, floating=True)
    if x.ndim not in (3, 4):
        raise ShapeError(
            f"dropout2d needs (batch, channels, height, width), but got shape {x.shape}.", "For rows, use dropout."
        )
    return _drop(x, (*x.shape[:2], *[1] * (x.ndim - 2)), p, training)


def _drop(x: Tensor, mask_shape: tuple[int, ...], p: float, training: bool) -> Tensor:
    """Apply dropout with a random mask of the shape `mask_shape`, which broadcasts against `x`."""
    factors = dropout_factors(mask_shape, p, x) if training else None
    # `chain` is a product in which a zero factor gives zero, even where `x` is infinite or NaN.
    return x if factors is None else chain(factors, x)


def dropout_factors(shape: tuple[int, ...], p: float, like: Tensor) -> Tensor | None:
    """Draw the factors that dropout multiplies by, each 0 or `1 / (1 - p)`, in the dtype and on the device of `like`.

    Return None if `p` is the number 0, since nothing is dropped then.
    """
    if isinstance(p, (int, float)) and p == 0:
        return None
    dropped = random.bernoulli(p, shape, dtype=bool, device=like.device)
    # Adding `p == 1` avoids a division by zero. It is not an `if`, because `p` may be an argument of a compiled
    # function, whose code should not depend on the value.
    scale = 1 / (1 - p + (p == 1))
    return (~dropped).astype(like.dtype) * scale


def _checked_ids(name: str, input: TensorLike, count: int, device: Device | None) -> Tensor:
    """Return `input` as int64, after checking that it holds integers from 0 to `count - 1`."""
    ids = as_tensor(input, device=device)
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"{name} needs integers, but got {ids.dtype}.", "Use .astype('int64').")
    return check_range(
        as_tensor(ids, int64), 0, count - 1, lambda bad: LabelError(f"{name} got {bad}, but takes 0 to {count - 1}.")
    )


def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """Look up a row of a table for each integer in the input.

    $$
    y_i = W_{x_i}
    $$

    Args:
        input: The row numbers $x$, such as token ids, from 0 to `num_embeddings - 1`.
        weight: The table $W$.
        padding_idx: The number of a row that gets no gradient, so that it is not learned. It may be negative.

    Shapes:
        - Input: any shape `(...)`.
        - Weight: `(num_embeddings, embedding_dim)`.
        - Output: `(..., embedding_dim)`.

    Examples:
        >>> F.embedding([1, 1, 0], mg.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist()
        [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    """
    weight = as_tensor(weight)
    if weight.ndim != 2:
        raise ShapeError(f"embedding needs a weight of shape (num_embeddings, embedding_dim), not {weight.shape}.")
    ids = _checked_ids("embedding", input, len(weight), weight.device)
    rows = apply(GATHER, weight, ids)
    if padding_idx is None:
        return rows
    # Indexing a range resolves a negative index, and raises for an index that is out of range.
    is_padding = ids == range(len(weight))[padding_idx]
    return where(is_padding[..., None], rows.detach(), rows)


def one_hot(tensor: TensorLike, num_classes: int = -1) -> Tensor:
    r"""Turn each label into a row of int64 zeros with a 1 at the label's position.

    $$
    y_{i, c} = \begin{cases} 1 & \text{if } x_i = c \\ 0 & \text{otherwise} \end{cases}
    $$

    Args:
        tensor: The integer labels $x$, which count from 0.
        num_classes: The length of each row. The default, -1, means the largest label plus 1.

    Shapes:
        - Input: any shape `(...)`.
        - Output: `(..., num_classes)`.

    Examples:
        >>> F.one_hot([2, 0]).tolist()
        [[0, 0, 1], [1, 0, 0]]
    """
    count = int(as_tensor(tensor).max()) + 1 if num_classes == -1 else num_classes
    return (_checked_ids("one_hot", tensor, count, None)[..., None] == np.arange(count)).astype(int64)
