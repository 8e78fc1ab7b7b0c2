"""Softmax and log-softmax. They are primitives for stability, and to keep the tape short."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core.operands import TensorLike, promote
from minigrad.core.ops import functions
from minigrad.core.ops.arithmetic import chain
from minigrad.core.ops.axes import one_axis, takes_axis
from minigrad.core.primitive import Family, Primitive, apply, define, each
from minigrad.core.tensors import Tensor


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
    axis = one_axis(primitive.name, axis, x.ndim)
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
