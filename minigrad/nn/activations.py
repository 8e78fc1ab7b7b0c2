"""Activations as modules. Where PyTorch takes `inplace`, it is accepted and has no effect."""

from __future__ import annotations

from minigrad.autodiff.models import Parameter
from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.nn import functional as F
from minigrad.nn.module import Module
from minigrad.ops.axes import takes_axis
from minigrad.ops.creation import ones
from minigrad.ops.operands import TensorLike

__all__ = ["ELU", "GELU", "GLU", "SELU", "Hardswish", "LeakyReLU", "LogSoftmax", "PReLU", "ReLU", "ReLU6", "SiLU"]
__all__ += ["Sigmoid", "Softmax", "Softplus", "Tanh"]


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


class ReLU6(Module):
    """`x` kept between 0 and 6."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.relu6(x)


class SELU(Module):
    """An `ELU` that keeps a mean of 0 and a variance of 1. See `F.selu`."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.selu(x)


class Hardswish(Module):
    """`x * relu6(x + 3) / 6`."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.hardswish(x)


class GLU(_AlongAxis):
    """The first half of `axis` times the sigmoid of the second."""

    def forward(self, x: TensorLike) -> Tensor:
        return F.glu(x, self.axis)


class PReLU(Module):
    """A `LeakyReLU` that learns its slope: one for all, or one for each channel in axis 1 (He et al., 2015)."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_parameters = num_parameters
        self.weight = Parameter(init * ones(num_parameters, dtype, device))

    def forward(self, x: TensorLike) -> Tensor:
        return F.prelu(x, self.weight)
