"""The basic layers. Each holds its settings and weights; `nn.functional` has the maths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from minigrad import random
from minigrad.autodiff.models import Parameter
from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.core.errors import ShapeError
from minigrad.nn import functional as F
from minigrad.nn.init import default_parameter
from minigrad.nn.module import Module
from minigrad.ops.axes import as_shape, integers, one_axis, takes_axis
from minigrad.ops.operands import TensorLike, as_tensor, promote

__all__ = ["Dropout", "Dropout2d", "Embedding", "Flatten", "Identity", "Linear", "Unflatten"]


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


class Unflatten(Module):
    """Splits `axis` into axes of `unflattened_size`, of which one may be -1.

    >>> nn.Unflatten(1, (2, -1))(mg.ones((5, 6))).shape
    (5, 2, 3)
    """

    @takes_axis
    def __init__(self, axis: int, unflattened_size: Sequence[int]) -> None:
        sizes = integers(unflattened_size, "unflattened_size")
        if not sizes or min(sizes) < -1 or sizes.count(-1) > 1:
            raise ShapeError(f"Unflatten needs one or more sizes, of which only one may be -1, but got {sizes}.")
        self.axis, self.unflattened_size = axis, sizes

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        axis, known = one_axis("Unflatten", self.axis, x.shape), abs(math.prod(self.unflattened_size))
        sizes = [x.shape[axis] // max(known, 1) if size == -1 else size for size in self.unflattened_size]
        if math.prod(sizes) != x.shape[axis]:
            raise ShapeError(f"Unflatten cannot split axis {axis} of shape {x.shape} into {self.unflattened_size}.")
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"{type(self).__name__}'s p is a probability, between 0 and 1, but got {p}.")
        self.p = p

    def forward(self, x: TensorLike) -> Tensor:
        return F.dropout(x, self.p, self.training)


class Dropout2d(Dropout):
    """`Dropout` of whole channels of `(batch, channels, height, width)` (Tompson et al., 2015)."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.dropout2d(x, self.p, self.training)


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

    @classmethod
    def from_pretrained(cls, embeddings: TensorLike, freeze: bool = True, padding_idx: int | None = None) -> Self:
        """A layer with a copy of these vectors, the padding row's too. They are trained only with `freeze=False`."""
        (table,) = promote(embeddings, floating=True)
        if table.ndim != 2:
            raise ShapeError(f"from_pretrained needs (num_embeddings, embedding_dim), but got shape {table.shape}.")
        layer = cls(len(table), 0, padding_idx)  # with no columns, it draws no numbers
        layer.embedding_dim, layer.weight = table.shape[1], Parameter(table, requires_grad=not freeze)
        return layer

    def forward(self, x: TensorLike) -> Tensor:
        return F.embedding(x, self.weight, self.padding_idx)
