"""The basic layers. Each holds its settings and weights; `nn.functional` has the maths."""

from __future__ import annotations

import math

from minigrad import random
from minigrad.autodiff.models import Parameter
from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.core.errors import ShapeError
from minigrad.nn import functional as F
from minigrad.nn.init import default_parameter
from minigrad.nn.module import Module
from minigrad.ops.axes import as_shape, one_axis, takes_axis
from minigrad.ops.operands import TensorLike, as_tensor

__all__ = ["Dropout", "Embedding", "Flatten", "Identity", "Linear"]


class Linear(Module):
    """`x @ weight.T + bias`, from `(..., in_features)` to `(..., out_features)`.

    `weight` has shape `(out_features, in_features)`. Both start uniform in ±1/sqrt(in_features).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features, self.out_features = as_shape((in_features, out_features))
        self.weight = default_parameter((out_features, in_features), in_features, device, dtype)
        self.bias = default_parameter((out_features,), in_features, device, dtype) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}" + ", bias=False" * (self.bias is None)


class Flatten(Module):
    """Merges the axes from `start_axis` to `end_axis`; by default, all but the batch."""

    @takes_axis
    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        start, end = one_axis("Flatten", self.start_axis, x.shape), one_axis("Flatten", self.end_axis, x.shape)
        if start > end:
            raise ShapeError(f"Flatten's start_axis {start} comes after its end_axis {end} in shape {x.shape}.")
        return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout's p is a probability, between 0 and 1, but got {p}.")
        self.p = p

    def forward(self, x: TensorLike) -> Tensor:
        return F.dropout(x, self.p, self.training)


class Identity(Module):
    """Returns its input. It takes and ignores any settings, so it can stand in for any layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return as_tensor(x)


class Embedding(Module):
    """A table of `num_embeddings` vectors, looked up by integers. They start normal; the padding row at zero."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not one of the {num_embeddings} rows.")
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        table = random.normal((num_embeddings, embedding_dim), dtype=dtype, device=device)
        if padding_idx is not None:
            table[padding_idx] = 0
        self.weight = Parameter(table)

    def forward(self, x: TensorLike) -> Tensor:
        return F.embedding(x, self.weight, self.padding_idx)
