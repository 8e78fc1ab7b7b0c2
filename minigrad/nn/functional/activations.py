"""Activations. Softmax and log-softmax have derivatives of their own, which are right where scores are masked."""

from __future__ import annotations

import math

import numpy as np

from minigrad.core import Primitive, Tensor, apply, each
from minigrad.ops import families
from minigrad.ops.axes import one_axis, takes_axis
from minigrad.ops.composites import composite
from minigrad.ops.elementwise import chain
from minigrad.ops.exponentials import logaddexp
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.piecewise import maximum
from minigrad.ops.special import erf

__all__ = ["elu", "gelu", "leaky_relu", "log_softmax", "silu", "softmax", "softplus"]

GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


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


def _gelu_gate(x: Tensor) -> Tensor:
    """`(1 + tanh(u)) / 2`, as `sigmoid(2 * u)`."""
    return (x * (2 * GELU_LINEAR + 2 * GELU_CUBIC * (x * x))).sigmoid()


def _gelu_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    gate = _gelu_gate(x)
    return chain(g, gate + chain(gate * (1 - gate), x * (2 * GELU_LINEAR + 6 * GELU_CUBIC * (x * x))))


# With a derivative of its own, a compiled step keeps two arrays for the backward pass instead of five.
TANH_GELU = composite("tanh_gelu", lambda x: chain(_gelu_gate(x), x), each(_gelu_rule), batch=families.broadcasting)


def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's share below `x`; with "tanh", GPT-2's approximation of that."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}.")
    (x,) = promote(input, floating=True)
    if approximate == "none":
        return chain(0.5 + 0.5 * erf(x * math.sqrt(0.5)), x)
    return apply(TANH_GELU, x)


def silu(input: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    (x,) = promote(input, floating=True)
    return chain(x.sigmoid(), x)


def leaky_relu(input: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, else `negative_slope * x`."""
    (x,) = promote(input, floating=True)
    return where(x > 0, x, chain(negative_slope, x))


def elu(input: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    (x,) = promote(input, floating=True)
    return where(x > 0, x, alpha * x.expm1())


def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    (x,) = promote(input, floating=True)
    return where(beta * x > threshold, x, logaddexp(beta * x, 0) / beta)
