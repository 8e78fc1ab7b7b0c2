"""Activations. Softmax and log-softmax are primitives for stability, and to keep the tape short."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.autodiff.shortcuts import shortcut
from minigrad.core.primitive import Family, Primitive, apply, define, each
from minigrad.core.tensors import Tensor
from minigrad.nn.numpy_forms import rows
from minigrad.ops import functions
from minigrad.ops.arithmetic import chain
from minigrad.ops.axes import one_axis, takes_axis
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.special import erf, logaddexp


def _shifted(lib: Any, x: Any, axis: int) -> tuple[Any, Any, Any]:
    """`x` less its maximum, the exponentials of that, and their sum; on arrays or on tensors.

    The two floors matter only in a row that is all -inf, whose probabilities then come out as 0.
    """
    shifted = x - lib.maximum(x.max(axis=axis, keepdims=True), np.finfo(x.dtype).min)
    weights = lib.exp(shifted)
    return shifted, weights, lib.maximum(weights.sum(axis=axis, keepdims=True), 1)


def _softmax(lib: Any, x: Any, axis: int) -> Any:
    _, weights, total = _shifted(lib, x, axis)
    return weights / total


def _log_softmax(lib: Any, x: Any, axis: int) -> Any:
    shifted, _, total = _shifted(lib, x, axis)
    return shifted - lib.log(total)


def _softmax_rule(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    weighted = chain(out, g)  # an impossible class takes no part, whatever its gradient
    return weighted - chain(weighted.sum(axis, keepdims=True), out)


def _log_softmax_rule(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    alive = out.max(axis, keepdims=True) != -np.inf
    return chain(alive, g) - chain(g.sum(axis, keepdims=True), out.exp())


def _define(name: str, formula: Callable[..., Any], rule: Callable[..., Tensor]) -> Primitive:
    return define(
        name,
        Family.FUSED,
        formula,
        vjp=each(rule),
        reads_inputs=False,
        expand=lambda x, axis: formula(functions, x, axis),
    )


SOFTMAX = _define("softmax", _softmax, _softmax_rule)
LOG_SOFTMAX = _define("log_softmax", _log_softmax, _log_softmax_rule)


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


def _gelu_gate(x: Any) -> Any:
    """`(1 + tanh(u)) / 2`, as `sigmoid(2 * u)`."""
    return (x * (2 * rows.GELU_LINEAR + 2 * rows.GELU_CUBIC * (x * x))).sigmoid()


def _gelu_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    gate = _gelu_gate(x)
    return chain(g, gate + chain(gate * (1 - gate), x * (2 * rows.GELU_LINEAR + 6 * rows.GELU_CUBIC * (x * x))))


def _gelu(xp: Any, x: Any) -> Any:
    gate = 1 / (1 + xp.exp(-x * (2 * rows.GELU_LINEAR + 2 * rows.GELU_CUBIC * (x * x))))
    return xp.where(gate == 0, gate, gate * x)


# With a derivative of its own, a compiled step keeps two arrays for the backward pass instead of five.
GELU = define("gelu", Family.FUSED, _gelu, vjp=each(_gelu_rule), expand=lambda x: chain(_gelu_gate(x), x))
_tanh_gelu = shortcut("tanh_gelu", lambda x: apply(GELU, x), rows.gelu, rows.gelu_vjp)


def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's share below `x`; with "tanh", GPT-2's approximation of that."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}.")
    (x,) = promote(input, floating=True)
    if approximate == "none":
        return chain(0.5 + 0.5 * erf(x * math.sqrt(0.5)), x)
    return _tanh_gelu(x)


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
