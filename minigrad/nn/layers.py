"""The basic layers. Each holds its settings and weights; `nn.functional` has the maths."""

from __future__ import annotations

import math

from minigrad import random
from minigrad.core.device import DeviceLike
from minigrad.core.dtypes import DTypeLike
from minigrad.core.errors import ShapeError
from minigrad.core.operands import TensorLike, as_tensor
from minigrad.core.ops.axes import as_shape, one_axis, takes_axis
from minigrad.core.tensors import Tensor
from minigrad.nn import functional as F
from minigrad.nn.module import Module, Parameter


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
        bound = 1 / math.sqrt(in_features) if in_features else 0.0

        def draw(*shape: int) -> Parameter:
            return Parameter(random.uniform(shape, low=-bound, high=bound, dtype=dtype, device=device))

        self.weight = draw(out_features, in_features)
        self.bias = draw(out_features) if bias else None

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
        start, end = one_axis("Flatten", self.start_axis, x.ndim), one_axis("Flatten", self.end_axis, x.ndim)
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

    def extra_repr(self) -> str:
        return f"p={self.p}"


class ReLU(Module):
    """`max(x, 0)`. Here and in `Dropout`, `inplace` is accepted for PyTorch's sake and has no effect."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.relu(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.tanh(x)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.sigmoid(x)


class _AlongAxis(Module):
    @takes_axis
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def extra_repr(self) -> str:
        return f"axis={self.axis}"


class Softmax(_AlongAxis):
    """Scores to probabilities along `axis`. Leave it out before `cross_entropy`, which includes it."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.softmax(x, self.axis)


class LogSoftmax(_AlongAxis):
    """Scores to log-probabilities along `axis`."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.log_softmax(x, self.axis)
