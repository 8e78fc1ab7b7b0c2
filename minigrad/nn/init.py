"""Initialising weights in place. Each function returns its tensor; names and defaults are PyTorch's.

In an ensemble, each member's weight is drawn as that of a lone layer would be.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad import random
from minigrad.autodiff.models import Parameter, count_members
from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.core.errors import ShapeError
from minigrad.core.slots import owner_of
from minigrad.ops.special import erfinv

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]


def default_parameter(
    shape: tuple[int, ...], fan: int, device: DeviceLike | None, dtype: DTypeLike | None
) -> Parameter:
    """Uniform in ±1/sqrt(fan), as PyTorch starts its dense, convolutional and recurrent layers."""
    bound = 1 / math.sqrt(fan) if fan else 0.0
    return Parameter(random.uniform(shape, low=-bound, high=bound, dtype=dtype, device=device))


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    return tensor.assign(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with 0."""
    return tensor.assign(0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with 1."""
    return tensor.assign(1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Draw from `[a, b)`."""
    return tensor.assign(random.uniform(tensor.shape, low=a, high=b, dtype=tensor.dtype, device=tensor.device))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Draw from a normal distribution."""
    return tensor.assign(random.normal(tensor.shape, mean=mean, std=std, dtype=tensor.dtype, device=tensor.device))


def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """Draw from the part of a normal distribution between `a` and `b`. These are values, not multiples of `std`."""
    if not (a < b and 0 < std < math.inf and math.isfinite(mean)):
        raise ValueError(
            f"trunc_normal_ needs a < b, a finite mean and a std above 0, but got {a}, {b}, {mean}, {std}."
        )
    if max(a - mean, mean - b) > 6 * std:  # further out, too few doubles lie between the two ends of erf
        raise ValueError(f"trunc_normal_ needs a mean within 6 std of [{a}, {b}], but got {mean} and a std of {std}.")
    scale = std * math.sqrt(2)
    low, high = (math.erf((end - mean) / scale) for end in (a, b))
    draw = erfinv(random.uniform(tensor.shape, low=low, high=high, dtype="float64", device=tensor.device))
    return tensor.assign((mean + scale * draw).clip(a, b))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a signal's size through this activation. `param` is a leaky ReLU's slope."""
    gains = dict.fromkeys(("linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "sigmoid"), 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
    gains["leaky_relu"] = math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in gains:
        raise ValueError(f"There is no gain for {nonlinearity!r}. The choices are {', '.join(gains)}.")
    return gains[nonlinearity]


def _member_axes(tensor: Tensor) -> int:
    """1 for a weight of an ensemble, or a part of one, whose first axis counts the members; and otherwise 0."""
    owner = owner_of(tensor)
    return int(tensor.ndim == owner.ndim and count_members(owner) > 0)


def _fans(tensor: Tensor) -> dict[str, int]:
    shape = tensor.shape[_member_axes(tensor) :]
    if len(shape) < 2:
        raise ShapeError(f"This scheme needs a weight with two axes or more, not {shape}.", "For a bias, use zeros_.")
    window = math.prod(shape[2:])
    return {"fan_in": max(shape[1] * window, 1), "fan_out": max(shape[0] * window, 1)}


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode is 'fan_in' or 'fan_out', not {mode!r}.")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode])


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal, with the variance `2 * gain**2 / (fan_in + fan_out)` (Glorot and Bengio, 2010)."""
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans(tensor).values())))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform, with the variance of `xavier_normal_`."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Normal, with the variance `gain**2 / fan` (He et al., 2015)."""
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_uniform_(tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Uniform, with the variance of `kaiming_normal_`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Orthonormal rows, or columns if there are fewer of those (Saxe et al., 2014). Later axes count as one."""
    _fans(tensor)
    is_stacked = _member_axes(tensor)
    rows, *others = tensor.shape[is_stacked:]
    matrices = [_orthogonal(rows, math.prod(others)) for _ in range(len(tensor) if is_stacked else 1)]
    return tensor.assign(gain * np.reshape(matrices, tensor.shape))


def _orthogonal(rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(random.normal((max(rows, columns), min(rows, columns)), dtype="float64").numpy())
    q *= np.sign(np.diag(r))  # without this, QR favours some orientations
    return q if rows >= columns else q.T
