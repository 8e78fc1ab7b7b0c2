"""Activations as modules. Where PyTorch takes `inplace`, it is accepted and has no effect."""

from __future__ import annotations

from minigrad.core import Tensor
from minigrad.nn import functional as F
from minigrad.nn.module import Module
from minigrad.ops.axes import takes_axis
from minigrad.ops.operands import TensorLike

__all__ = ["ELU", "GELU", "LeakyReLU", "LogSoftmax", "ReLU", "SiLU", "Sigmoid", "Softmax", "Softplus", "Tanh"]


class ReLU(Module):
    """`max(x, 0)`."""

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


class Softmax(_AlongAxis):
    """Scores to probabilities along `axis`. Leave it out before `cross_entropy`, which includes it."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.softmax(x, self.axis)


class LogSoftmax(_AlongAxis):
    """Scores to log-probabilities along `axis`."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.log_softmax(x, self.axis)


class GELU(Module):
    """`x` times the normal distribution's share below `x`. See `F.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: TensorLike) -> Tensor:
        return F.gelu(x, approximate=self.approximate)


class SiLU(Module):
    """`x * sigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.silu(x)


class LeakyReLU(Module):
    """`x` where it is positive, else `negative_slope * x`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: TensorLike) -> Tensor:
        return F.leaky_relu(x, negative_slope=self.negative_slope)


class ELU(Module):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: TensorLike) -> Tensor:
        return F.elu(x, alpha=self.alpha)


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: TensorLike) -> Tensor:
        return F.softplus(x, beta=self.beta, threshold=self.threshold)
