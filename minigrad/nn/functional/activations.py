"""Activations. Softmax and log-softmax have derivatives of their own, which are right where scores are masked."""

from __future__ import annotations

import math

import numpy as np

from minigrad import random
from minigrad.core import Primitive, Tensor, apply, each, float64
from minigrad.core.errors import ShapeError
from minigrad.nn.functional.fusing import fused
from minigrad.ops import families
from minigrad.ops.axes import one_axis, takes_axis
from minigrad.ops.checks import check_range
from minigrad.ops.composites import composite
from minigrad.ops.elementwise import chain
from minigrad.ops.exponentials import logaddexp
from minigrad.ops.joining import split
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.piecewise import maximum
from minigrad.ops.special import erf

__all__ = ["elu", "gelu", "glu", "gumbel_softmax", "hardswish", "leaky_relu", "log_softmax", "logsigmoid", "prelu"]
__all__ += ["relu6", "selu", "silu", "softmax", "softplus"]

GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _shifted(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its maximum, the exponentials of that, and their sum.

    The two floors matter only in a row that is all -inf, whose probabilities then come out as 0.
    """
    shifted = x - maximum(x.max(axis, keepdims=True), np.finfo(x.dtype).min)
    weights = shifted.exp()
    return shifted, weights, maximum(weights.sum(axis, keepdims=True), 1)


def _softmax(x: Tensor, axis: int) -> Tensor:
    _, weights, total = _shifted(x, axis)
    return weights / total


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted, _, total = _shifted(x, axis)
    return shifted - total.log()


def _softmax_rule(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    weighted = chain(out, g)  # an impossible class takes no part, whatever its gradient
    return weighted - chain(weighted.sum(axis, keepdims=True), out)


def _log_softmax_rule(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    alive = out.max(axis, keepdims=True) != -np.inf
    return chain(alive, g) - chain(g.sum(axis, keepdims=True), out.exp())


SOFTMAX = composite("softmax", _softmax, each(_softmax_rule), reads_inputs=False, axes=("axis",))
LOG_SOFTMAX = composite("log_softmax", _log_softmax, each(_log_softmax_rule), reads_inputs=False, axes=("axis",))


def _along(primitive: Primitive, input: TensorLike, axis: int) -> Tensor:
    (x,) = promote(input, floating=True)
    axis = one_axis(primitive.name, axis, x.shape)
    return apply(primitive, x, axis=axis) if x.shape[axis] else x.copy()


@takes_axis
def softmax(input: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`. A fully masked row (all -inf) gives zeros.

    >>> F.softmax(mg.tensor([0.0, 0.0, -float("inf")]))
    tensor([0.5, 0.5, 0. ])
    """
    return _along(SOFTMAX, input, axis)


@takes_axis
def log_softmax(input: TensorLike, axis: int = -1) -> Tensor:
    """`log(softmax(x))` along `axis`, without the underflow."""
    return _along(LOG_SOFTMAX, input, axis)


@takes_axis
def gumbel_softmax(logits: TensorLike, tau: TensorLike = 1.0, hard: bool = False, *, axis: int = -1) -> Tensor:
    """A differentiable draw of a class along `axis`, the nearer to one-hot the lower `tau` is (Jang et al., 2017).

    With `hard` it is one-hot, and has the gradient of the soft draw.
    """
    (x,) = promote(logits, floating=True)
    axis = one_axis("gumbel_softmax", axis, x.shape)
    temperature = check_range(
        as_tensor(tau, x.dtype, x.device),
        float(np.finfo(x.dtype).tiny),
        math.inf,
        lambda bad: ValueError(f"gumbel_softmax needs a tau above 0, but got {bad}."),
    )
    scores = x - (-random.uniform(x.shape, dtype=float64, device=x.device).log()).log().astype(x.dtype)
    soft = softmax(scores / temperature, axis)
    if not hard or not x.size:
        return soft
    classes = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return (scores.argmax(axis, keepdims=True) == classes).astype(x.dtype) + (soft - soft.detach())


def _gelu_gate(x: Tensor) -> Tensor:
    """`(1 + tanh(u)) / 2`, as `sigmoid(2 * u)`."""
    return (x * (2 * GELU_LINEAR + 2 * GELU_CUBIC * x * x)).sigmoid()


def _gelu_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    gate = _gelu_gate(x)
    return chain(g, gate + chain(gate * (1 - gate), x * (2 * GELU_LINEAR + 6 * GELU_CUBIC * (x * x))))


def _share_below(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _exact_gelu_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return chain(g, _share_below(x) + chain((-0.5 * (x * x)).exp(), x / math.sqrt(math.tau)))


# With a derivative of its own, a compiled step keeps two arrays for the backward pass instead of five.
TANH_GELU = composite("tanh_gelu", lambda x: chain(_gelu_gate(x), x), each(_gelu_rule), batch=families.broadcasting)
GELU = composite("gelu", lambda x: chain(_share_below(x), x), each(_exact_gelu_rule), batch=families.broadcasting)


def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's share below `x`; with "tanh", GPT-2's approximation of that."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}.")
    (x,) = promote(input, floating=True)
    return apply(GELU if approximate == "none" else TANH_GELU, x)


def _silu(x: Tensor) -> Tensor:
    return chain(x.sigmoid(), x)


def silu(input: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    (x,) = promote(input, floating=True)
    return fused(_silu, x)


def _leaky_relu(x: Tensor, negative_slope: float) -> Tensor:
    return where(x > 0, x, chain(negative_slope, x))


def leaky_relu(input: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, else `negative_slope * x`."""
    (x,) = promote(input, floating=True)
    if type(negative_slope) in (int, float) and negative_slope == 0:
        # This is `relu`. The sweep lets its zero slope cancel an infinite one only if it sees the single ops.
        return _leaky_relu(x, negative_slope)
    return fused(_leaky_relu, x, numbers=(negative_slope,))


def _elu(x: Tensor, alpha: float) -> Tensor:
    return where(x > 0, x, alpha * x.expm1())


def elu(input: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    (x,) = promote(input, floating=True)
    return fused(_elu, x, numbers=(alpha,))


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return where(beta * x > threshold, x, logaddexp(beta * x, 0) / beta)


def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    (x,) = promote(input, floating=True)
    return fused(_softplus, x, numbers=(beta, threshold))


def selu(input: TensorLike) -> Tensor:
    """An `elu` that is scaled to keep a mean of 0 and a variance of 1 (Klambauer et al., 2017)."""
    return SELU_SCALE * elu(input, SELU_ALPHA)


def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """`x` where it is positive, else `weight * x`. There is one slope, or one for each channel in axis 1."""
    (slopes,) = promote(weight, floating=True)
    x = as_tensor(input, slopes.dtype, slopes.device)
    if slopes.shape not in ((), (1,), x.shape[1:2]):
        raise ShapeError(
            f"prelu has slopes of shape {slopes.shape} for an input of shape {x.shape}.",
            "Give it one slope, or one for each channel in axis 1.",
        )
    return where(x > 0, x, chain(slopes.reshape(() if slopes.size == 1 else (slopes.size, *[1] * (x.ndim - 2))), x))


def relu6(input: TensorLike) -> Tensor:
    """`x` kept between 0 and 6. The gradient at both ends is 0."""
    (x,) = promote(input, floating=True)
    return where(x >= 6, 6, x.relu())


def hardswish(input: TensorLike) -> Tensor:
    """`x * relu6(x + 3) / 6`, which is close to `silu` (Howard et al., 2019)."""
    (x,) = promote(input, floating=True)
    return where(x >= 3, x, where(x <= -3, 0, x * (x + 3) / 6))


def logsigmoid(input: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, without the underflow."""
    (x,) = promote(input, floating=True)
    return -logaddexp(0, -x)


@takes_axis
def glu(input: TensorLike, axis: int = -1) -> Tensor:
    """The first half of `axis` times the sigmoid of the second (Dauphin et al., 2017)."""
    (x,) = promote(input, floating=True)
    if x.shape[one_axis("glu", axis, x.shape)] % 2:
        raise ShapeError(f"glu cannot halve axis {axis} of shape {x.shape}.", "Give that axis an even size.")
    values, gates = split(x, 2, axis)
    return chain(gates.sigmoid(), values)
