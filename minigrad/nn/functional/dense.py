"""Fully connected layers, dropout and embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import random
from minigrad.core.device import Device
from minigrad.core.dtypes import int64
from minigrad.core.errors import DTypeError, LabelError, ShapeError
from minigrad.core.operands import TensorLike, as_tensor, promote
from minigrad.core.ops.arithmetic import chain
from minigrad.core.ops.checks import check_range
from minigrad.core.ops.indexing import GATHER
from minigrad.core.ops.logic import where
from minigrad.core.primitive import Family, apply, define
from minigrad.core.tensors import Tensor


def _affine(x: Any, weight: Any, *bias: Any) -> Any:
    out = x @ weight.T
    if bias:
        out += bias[0]  # in place on an array; on a tensor that is a result, a new one
    return out


def _affine_vjp(needs: Sequence[bool], g: Any, out: Any, saved: None, x: Any, weight: Any, *bias: Any) -> list[Any]:
    grads = [g @ weight if needs[0] else None, g.T @ x if needs[1] else None]
    return [*grads, g.sum(0) if needs[2] else None] if bias else grads


# One node instead of three, and a weight gradient that comes out in the weight's own layout.
LINEAR = define(
    "linear",
    Family.FUSED,
    forward=lambda xp, *arrays: _affine(*arrays),
    vjp=lambda needs, g, out, *inputs: _affine_vjp(needs, g, out, None, *inputs),
    array_vjp=_affine_vjp,
    expand=_affine,
)


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`input @ weight.T + bias` over the last axis, in the dtype of `weight`."""
    (weight,) = promote(weight, floating=True)
    x = as_tensor(input, weight.dtype, weight.device)
    if weight.ndim != 2:
        raise ShapeError(f"linear needs a weight of shape (out_features, in_features), not {weight.shape}.")
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        flatten = x.ndim > 2 and math.prod(x.shape[1:]) == inputs
        cure = f"Flatten it first: nn.Flatten() or x.reshape({len(x)}, -1)." if flatten else "Check the layer before."
        raise ShapeError(
            f"Linear({inputs}, {outputs}) got an input of shape {x.shape}. Its last axis must be {inputs}. {cure}"
        )
    biases = [] if bias is None else [as_tensor(bias, weight.dtype, weight.device)]
    if biases and biases[0].shape != (outputs,):
        raise ShapeError(f"Linear({inputs}, {outputs}) needs a bias of shape {(outputs,)}, not {biases[0].shape}.")
    if x.ndim == 2:
        return apply(LINEAR, x, weight, *biases)
    rows = x.reshape(math.prod(x.shape[:-1]), inputs)
    return apply(LINEAR, rows, weight, *biases).reshape(*x.shape[:-1], outputs)


def dropout(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the rest so that the mean stays the same."""
    (x,) = promote(input, floating=True)
    if not training or (isinstance(p, (int, float)) and p == 0):
        return x
    dropped = random.bernoulli(p, x.shape, dtype=bool, device=x.device)
    scale = 1 / (1 - p + (p == 1))  # finite for p = 1 too, with no branch on a compiled step's argument
    return chain((~dropped).astype(x.dtype) * scale, x)


def _checked_ids(name: str, input: TensorLike, count: int, device: Device | None) -> Tensor:
    ids = as_tensor(input, device=device)
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"{name} needs integers, but got {ids.dtype}. Use .astype('int64').")
    return check_range(
        as_tensor(ids, int64), 0, count - 1, lambda bad: LabelError(f"{name} got {bad}, but takes 0 to {count - 1}.")
    )


def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. The row at `padding_idx` gets no gradient."""
    weight = as_tensor(weight)
    if weight.ndim != 2:
        raise ShapeError(f"embedding needs a weight of shape (num_embeddings, embedding_dim), not {weight.shape}.")
    ids = _checked_ids("embedding", input, len(weight), weight.device)
    rows = apply(GATHER, weight, ids)
    if padding_idx is None:
        return rows
    return where((ids == range(len(weight))[padding_idx])[..., None], rows.detach(), rows)


def one_hot(tensor: TensorLike, num_classes: int = -1) -> Tensor:
    """int64 rows of zeros with a 1 at each label. By default, the largest label sets their length."""
    count = int(as_tensor(tensor).max()) + 1 if num_classes == -1 else num_classes
    return (_checked_ids("one_hot", tensor, count, None)[..., None] == np.arange(count)).astype(int64)
