"""Ways to initialise weights, with PyTorch's names and defaults.

A function whose name ends in `_` overwrites a tensor in place and returns that tensor.

The Xavier and Kaiming schemes scale their draws so that signals neither grow nor fade from layer to layer. They go by a
weight's fans. The fan-in is the number of inputs that each output reads, and the fan-out is the number of outputs that
each input feeds. For a weight of shape `(outputs, inputs, *kernel)`, they are `inputs * prod(kernel)` and
`outputs * prod(kernel)`.

In an `nn.Ensemble`, each member's weight is drawn as it would be in a layer by itself.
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

# How many standard deviations the mean of `trunc_normal_` may lie outside its bounds.
_MAX_STDS_OUTSIDE_BOUNDS = 6


def default_parameter(
    shape: tuple[int, ...], fan: int, device: DeviceLike | None, dtype: DTypeLike | None
) -> Parameter:
    """Return a new parameter that is uniformly distributed between `-1 / sqrt(fan)` and `1 / sqrt(fan)`.

    This is how PyTorch starts its linear, convolutional and recurrent layers. `fan` is usually the layer's fan-in.
    """
    bound = 1 / math.sqrt(fan) if fan else 0.0
    with random.drawing_once():
        return Parameter(random.uniform(shape, low=-bound, high=bound, dtype=dtype, device=device))


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill `tensor` with one value, and return it.

    $$
    w = v
    $$

    Args:
        tensor: The tensor to overwrite, of any shape.
        val: The value $v$.

    Examples:
        >>> nn.init.constant_(mg.zeros(2), 0.5)
        tensor([0.5, 0.5])
    """
    return tensor.assign(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill `tensor` with zeros, as is usual for a bias, and return it.

    $$
    w = 0
    $$

    Args:
        tensor: The tensor to overwrite, of any shape.

    Examples:
        >>> nn.init.zeros_(nn.Linear(3, 2).bias).tolist()
        [0.0, 0.0]
    """
    return tensor.assign(0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill `tensor` with ones, and return it.

    $$
    w = 1
    $$

    Args:
        tensor: The tensor to overwrite, of any shape.

    Examples:
        >>> nn.init.ones_(mg.zeros(2))
        tensor([1., 1.])
    """
    return tensor.assign(1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    r"""Fill `tensor` with draws from a uniform distribution, and return it.

    $$
    w \sim \mathcal{U}(a, b)
    $$

    Args:
        tensor: The tensor to overwrite, of any shape.
        a: The lower bound, which is included.
        b: The upper bound, which is left out.

    Examples:
        >>> w = nn.init.uniform_(mg.zeros(100), 2, 3)
        >>> bool(2 <= w.min() < w.max() < 3)
        True
    """
    with random.drawing_once():
        return tensor.assign(random.uniform(tensor.shape, low=a, high=b, dtype=tensor.dtype, device=tensor.device))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    r"""Fill `tensor` with draws from a normal distribution, and return it.

    $$
    w \sim \mathcal{N}(\mu, \sigma^2)
    $$

    Args:
        tensor: The tensor to overwrite, of any shape.
        mean: The mean $\mu$.
        std: The standard deviation $\sigma$.

    Examples:
        >>> round(nn.init.normal_(mg.zeros(10_000), std=0.5).std().item(), 1)
        0.5
    """
    with random.drawing_once():
        return tensor.assign(random.normal(tensor.shape, mean=mean, std=std, dtype=tensor.dtype, device=tensor.device))


def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    r"""Fill `tensor` with draws from the part of a normal distribution between `a` and `b`, and return it.

    The density is 0 outside those bounds, and between them it is

    $$
    p(w) \propto \exp\left(-\frac{(w - \mu)^2}{2 \sigma^2}\right)
    $$

    Args:
        tensor: The tensor to overwrite, of any shape.
        mean: The mean $\mu$ of the whole normal distribution. It may lie at most 6 standard deviations outside the
            bounds.
        std: The standard deviation $\sigma$ of the whole normal distribution.
        a: The lower bound. It is a value, and not a multiple of `std`.
        b: The upper bound. It is a value, and not a multiple of `std`.

    Examples:
        >>> w = nn.init.trunc_normal_(mg.zeros(100), a=-0.5, b=0.5)
        >>> bool(abs(w).max() <= 0.5)
        True
    """
    if not (a < b and 0 < std < math.inf and math.isfinite(mean)):
        raise ValueError(
            f"trunc_normal_ needs a < b, a finite mean and a std above 0, but got {a}, {b}, {mean}, {std}."
        )
    # Further out in a tail, erf is so close to 1 or -1 that too few float64 values lie between `low` and `high` below.
    if max(a - mean, mean - b) > _MAX_STDS_OUTSIDE_BOUNDS * std:
        raise ValueError(
            f"trunc_normal_ needs a mean within {_MAX_STDS_OUTSIDE_BOUNDS} std of [{a}, {b}], "
            f"but got {mean} and a std of {std}."
        )
    # Inverse transform sampling: erf is the normal distribution's cumulative probability, stretched to run from -1 to
    # 1. So draw uniformly between its values at the two bounds, and map the draws back through its inverse.
    scale = std * math.sqrt(2)
    low, high = (math.erf((end - mean) / scale) for end in (a, b))
    draw = erfinv(random.uniform(tensor.shape, low=low, high=high, dtype="float64", device=tensor.device))
    return tensor.assign((mean + scale * draw).clip(a, b))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    r"""Return the gain for an activation: the factor on a weight's scale that keeps a signal's size through it.

    For a leaky ReLU with the slope $a$ it is as follows, which for a ReLU ($a = 0$) gives $\sqrt{2}$:

    $$
    g = \sqrt{\frac{2}{1 + a^2}}
    $$

    For `"tanh"` it is 5/3, for `"selu"` 3/4, and for `"sigmoid"` and the linear maps 1.

    Args:
        nonlinearity: `"relu"`, `"leaky_relu"`, `"tanh"`, `"selu"` or `"sigmoid"`; or for no activation `"linear"`,
            `"conv1d"`, `"conv2d"`, `"conv_transpose1d"` or `"conv_transpose2d"`.
        param: The slope $a$ of `"leaky_relu"`, which is 0.01 by default. The other activations ignore it.

    Examples:
        >>> round(nn.init.calculate_gain("relu"), 4)
        1.4142
    """
    gains = dict.fromkeys(("linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "sigmoid"), 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
    slope = 0.01 if param is None else param
    gains["leaky_relu"] = math.sqrt(2 / (1 + slope**2))
    if nonlinearity not in gains:
        raise ValueError(f"There is no gain for {nonlinearity!r}. The choices are {', '.join(gains)}.")
    return gains[nonlinearity]


def _member_axes(tensor: Tensor) -> int:
    """Return how many leading axes of `tensor` run over the members of an ensemble, which is 1 or 0.

    It is 1 for an ensemble's weight, and for a view of that weight which still has all its axes.
    """
    owner = owner_of(tensor)
    return int(tensor.ndim == owner.ndim and count_members(owner) > 0)


def _fans(tensor: Tensor) -> dict[str, int]:
    """Return a weight's `"fan_in"` and `"fan_out"`. For an ensemble's weight, they are those of one member."""
    shape = tensor.shape[_member_axes(tensor) :]
    if len(shape) < 2:
        raise ShapeError(f"This scheme needs a weight with two axes or more, not {shape}.", "For a bias, use zeros_.")
    kernel_size = math.prod(shape[2:])
    return {"fan_in": max(shape[1] * kernel_size, 1), "fan_out": max(shape[0] * kernel_size, 1)}


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    """Return the standard deviation that both Kaiming schemes draw with."""
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode is 'fan_in' or 'fan_out', not {mode!r}.")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode])


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    r"""Fill `tensor` with normal draws by Xavier (or Glorot) initialisation, and return it.

    It keeps the size of both the activations and the gradients roughly the same from layer to layer. With the fan-in
    $n_{in}$ and the fan-out $n_{out}$:

    $$
    w \sim \mathcal{N}(0, \sigma^2), \qquad \sigma = g \sqrt{\frac{2}{n_{in} + n_{out}}}
    $$

    For a weight of shape `(outputs, inputs, *kernel)`, the fan-in is `inputs * prod(kernel)` and the fan-out is
    `outputs * prod(kernel)`.

    Args:
        tensor: The weight to overwrite, with two axes or more.
        gain: The factor $g$, such as `nn.init.calculate_gain` gives for the activation that follows.

    Examples:
        >>> round(nn.init.xavier_normal_(mg.zeros((50, 150))).std().item(), 2)  # sqrt(2 / 200)
        0.1

    References:
        Glorot and Bengio (2010), "Understanding the Difficulty of Training Deep Feedforward Neural Networks".
    """
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans(tensor).values())))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    r"""Fill `tensor` with uniform draws by Xavier (or Glorot) initialisation, and return it.

    It keeps the size of both the activations and the gradients roughly the same from layer to layer. With the fan-in
    $n_{in}$ and the fan-out $n_{out}$:

    $$
    w \sim \mathcal{U}(-b, b), \qquad b = g \sqrt{\frac{6}{n_{in} + n_{out}}}
    $$

    The variance is that of `nn.init.xavier_normal_`. For a weight of shape `(outputs, inputs, *kernel)`, the fan-in is
    `inputs * prod(kernel)` and the fan-out is `outputs * prod(kernel)`.

    Args:
        tensor: The weight to overwrite, with two axes or more.
        gain: The factor $g$, such as `nn.init.calculate_gain` gives for the activation that follows.

    Examples:
        >>> round(nn.init.xavier_uniform_(mg.zeros((100, 500))).max().item(), 2)  # sqrt(6 / 600)
        0.1

    References:
        Glorot and Bengio (2010), "Understanding the Difficulty of Training Deep Feedforward Neural Networks".
    """
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    r"""Fill `tensor` with normal draws by Kaiming (or He) initialisation, and return it.

    It keeps the size of a signal the same from layer to layer in a network of ReLUs. With the fan $n$ that `mode`
    chooses, and the gain $g$ = `calculate_gain(nonlinearity, a)`, which is $\sqrt{2}$ by default:

    $$
    w \sim \mathcal{N}(0, \sigma^2), \qquad \sigma = \frac{g}{\sqrt{n}}
    $$

    For a weight of shape `(outputs, inputs, *kernel)`, the fan-in is `inputs * prod(kernel)` and the fan-out is
    `outputs * prod(kernel)`.

    Args:
        tensor: The weight to overwrite, with two axes or more.
        a: The negative slope of the leaky ReLU that follows. The default of 0 is for a ReLU.
        mode: `"fan_in"` to keep the size of the activations, or `"fan_out"` to keep the size of the gradients.
        nonlinearity: The activation that follows, as `nn.init.calculate_gain` names it.

    Examples:
        >>> round(nn.init.kaiming_normal_(mg.zeros((50, 200))).std().item(), 2)  # sqrt(2 / 200)
        0.1

    References:
        He, Zhang, Ren and Sun (2015), "Delving Deep into Rectifiers: Surpassing Human-Level Performance on ImageNet
        Classification".
    """
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_uniform_(tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    r"""Fill `tensor` with uniform draws by Kaiming (or He) initialisation, and return it.

    It keeps the size of a signal the same from layer to layer in a network of ReLUs. With the fan $n$ that `mode`
    chooses, and the gain $g$ = `calculate_gain(nonlinearity, a)`, which is $\sqrt{2}$ by default:

    $$
    w \sim \mathcal{U}(-b, b), \qquad b = g \sqrt{\frac{3}{n}}
    $$

    The variance is that of `nn.init.kaiming_normal_`. For a weight of shape `(outputs, inputs, *kernel)`, the fan-in is
    `inputs * prod(kernel)` and the fan-out is `outputs * prod(kernel)`.

    Args:
        tensor: The weight to overwrite, with two axes or more.
        a: The negative slope of the leaky ReLU that follows. The default of 0 is for a ReLU.
        mode: `"fan_in"` to keep the size of the activations, or `"fan_out"` to keep the size of the gradients.
        nonlinearity: The activation that follows, as `nn.init.calculate_gain` names it.

    Examples:
        >>> round(nn.init.kaiming_uniform_(mg.zeros((10, 600))).max().item(), 2)  # sqrt(6 / 600)
        0.1

    References:
        He, Zhang, Ren and Sun (2015), "Delving Deep into Rectifiers: Surpassing Human-Level Performance on ImageNet
        Classification".
    """
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    r"""Fill `tensor` with a random orthogonal matrix times `gain`, and return it.

    The first axis holds the rows, and all the later axes together hold the columns. Before the scaling, the rows are
    orthonormal, or the columns are if there are fewer columns than rows:

    $$
    W W^T = g^2 I \qquad \text{or} \qquad W^T W = g^2 I
    $$

    Args:
        tensor: The weight to overwrite, with two axes or more.
        gain: The factor $g$.

    Examples:
        >>> w = nn.init.orthogonal_(mg.zeros((2, 5)))
        >>> np.allclose(w @ w.T, np.eye(2), atol=1e-5)
        True

    References:
        Saxe, McClelland and Ganguli (2014), "Exact Solutions to the Nonlinear Dynamics of Learning in Deep Linear
        Neural Networks".
    """
    _fans(tensor)  # raises if the weight has fewer than two axes
    member_axes = _member_axes(tensor)
    rows, *other_sizes = tensor.shape[member_axes:]
    member_count = len(tensor) if member_axes else 1
    matrices = [_orthogonal(rows, math.prod(other_sizes)) for _ in range(member_count)]
    return tensor.assign(gain * np.reshape(matrices, tensor.shape))


def _orthogonal(rows: int, columns: int) -> np.ndarray:
    """Return a random matrix with orthonormal rows or columns, from the QR decomposition of normal draws."""
    q, r = np.linalg.qr(random.normal((max(rows, columns), min(rows, columns)), dtype="float64").numpy())
    # QR's convention for signs favours some orientations. Making the diagonal of `r` positive makes all equally likely.
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
