"""The ops whose kernels are traced from their own definitions, and what counts as a row for each.

Each public function here is the `forward` or the `backward` of a `CompiledKernel`, with the op as its first argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.core import Primitive, Tensor, apply
from minigrad.core.arrays import is_all_finite
from minigrad.eager import cache
from minigrad.eager.kernels import gradients_on_rows, run_on_rows
from minigrad.eager.tiles import FLAT_TILE, best_tile, rows_in_a_tile
from minigrad.graph.cache_key import frozen
from minigrad.nn.functional.activations import LOG_SOFTMAX
from minigrad.ops.logic import where

Array = np.ndarray
Needs = Sequence[bool]

IMAGES_IN_A_TILE = (1, 2, 4, 8, 16)
VECTORS_IN_A_TILE = (32, 48, 64, 96)


def _forward(op: Primitive, arrays: Sequence[Array], tile_rows: int, attrs: dict[str, Any]) -> Array | None:
    """For an op whose first input has rows, and whose others are weights."""
    has_rows = [True, *[False] * (len(arrays) - 1)]
    found = run_on_rows((op.name, frozen(attrs)), partial(apply, op, **attrs), arrays, has_rows, tile_rows)
    return None if found is None else found[0]


def _backward(
    op: Primitive, needs: Needs, arrays: Sequence[Array], tile_rows: int, attrs: dict[str, Any], most_parts: float
) -> list[Any] | None:
    has_rows = [True, True, True, *[False] * (len(arrays) - 3)]
    key, vjp = (op.name, frozen(attrs)), partial(op.vjp, **attrs)
    return gradients_on_rows(key, vjp, needs, arrays, has_rows, tile_rows, most_parts)


def with_derivative(backward: Callable[..., Any]) -> Callable[[Callable[..., Array | None]], Callable[..., Any]]:
    """Make a kernel's `forward` from a function that gives the op's result.

    When that has had to compile, the derivative is compiled in the background, beside the net's later layers.
    """

    def decorate(function: Callable[..., Array | None]) -> Callable[..., Any]:
        def forward(op: Primitive, needs: Needs, *arrays: Array, **attrs: Any) -> Any:
            made_before = cache.count_made()
            if (out := function(op, *arrays, **attrs)) is None:
                return None
            if cache.count_made() != made_before and any(needs):
                cache.ahead_of_time(partial(backward, op, needs, out, out, None, *arrays, **attrs))
            return out, None

        return forward

    return decorate


# Element-wise ops. Each element is a row, so one kernel serves every shape.


def _flat(x: Array) -> Array:
    return x.reshape(-1) if x.ndim else x


def elementwise_vjp(
    op: Primitive, needs: Needs, g: Array, out: Array, saved: None, *inputs: Array, **attrs: Any
) -> Any:
    """An input may be a single number. Any other broadcast is left to NumPy."""
    if any(x.shape not in (g.shape, ()) for x in inputs):
        return None
    arrays = [_flat(x) for x in (g, out, *inputs)]
    has_rows, key = [x.ndim == 1 for x in arrays], (op.name, frozen(attrs))
    grads = gradients_on_rows(key, partial(op.vjp, **attrs), needs, arrays, has_rows, FLAT_TILE, math.inf)
    return grads and [None if grad is None else grad.reshape(x.shape) for grad, x in zip(grads, inputs)]


@with_derivative(elementwise_vjp)
def elementwise(op: Primitive, *inputs: Array, **attrs: Any) -> Array | None:
    arrays = [_flat(x) for x in inputs]
    has_rows, key = [x.ndim == 1 for x in arrays], (op.name, frozen(attrs))
    found = run_on_rows(key, partial(apply, op, **attrs), arrays, has_rows, FLAT_TILE)
    return None if found is None else found[0].reshape(max((x.shape for x in inputs), key=len))


def fused(op: Primitive, needs: Needs, *inputs: Array, **attrs: Any) -> Any:
    """With an infinity in an input, the single ops go on the tape, where the sweep can follow what becomes of it."""
    return elementwise(op, needs, *inputs, **attrs) if all(map(is_all_finite, inputs)) else None


fused_vjp = elementwise_vjp


# Softmax and log-softmax over the last axis. A kernel serves all the lengths that round up to its width.


def _width_for(length: int) -> int:
    """A power of two. For long rows, where the padding costs more, it may also be three quarters of one."""
    width = max(16, 1 << (length - 1).bit_length())
    return width // 4 * 3 if width > 128 and length <= width // 4 * 3 else width


def _on_padded_rows(key: str, function: Callable[..., Tensor], *arrays: Array) -> Array | None:
    """`function(*rows, is_real)`, where the rows are filled up with zeros, and `is_real` says how far they go."""
    length = arrays[0].shape[-1]
    width, rows = _width_for(length), [x.reshape(-1, length) for x in arrays]
    inputs, has_rows = [*rows, np.arange(width) < length], [*[True] * len(rows), False]
    found = run_on_rows((key,), function, inputs, has_rows, rows_in_a_tile(width), width)
    return None if found is None else found[0].reshape(arrays[0].shape)


def softmax_vjp(op: Primitive, needs: Needs, g: Array, out: Array, saved: None, x: Array, axis: int) -> Any:
    def rule(g: Tensor, out: Tensor, is_real: Tensor) -> Tensor:
        out = where(is_real, out, -math.inf) if op is LOG_SOFTMAX else out
        return op.vjp([True], g, out, out, axis=1)[0]  # neither rule reads the op's input

    grad = _on_padded_rows(f"the derivative of {op.name}", rule, g, out)
    return None if grad is None else [grad]


@with_derivative(softmax_vjp)
def softmax(op: Primitive, x: Array, axis: int) -> Array | None:
    return _on_padded_rows(op.name, lambda x, is_real: apply(op, where(is_real, x, -math.inf), axis=1), x)


# Norms of the last axes, and pools. A row is what is normalised together, or one channel of one image.


def _as_rows(x: Array, weights: Sequence[Array], attrs: dict[str, Any]) -> Array:
    axes = weights[0].ndim if weights else len(attrs["widths"])
    return x.reshape(-1, *x.shape[-axes:])


def on_last_axes_vjp(
    op: Primitive, needs: Needs, g: Array, out: Array, saved: None, x: Array, *weights: Array, **attrs: Any
) -> Any:
    rows = [_as_rows(each, weights, attrs) for each in (g, out, x)]
    grads = _backward(op, needs, [*rows, *weights], rows_in_a_tile(rows[2][0].size), attrs, most_parts=8)
    if grads and needs[0]:
        grads[0] = grads[0].reshape(x.shape)
    return grads


@with_derivative(on_last_axes_vjp)
def on_last_axes(op: Primitive, x: Array, *weights: Array, **attrs: Any) -> Array | None:
    rows = _as_rows(x, weights, attrs)
    out = _forward(op, [rows, *weights], rows_in_a_tile(rows[0].size), attrs)
    return None if out is None else out.reshape(*x.shape[: 1 - rows.ndim], *out.shape[1:])


# Layers with weights. A row is a vector for a linear layer, and an image for a convolution.


def _tile_for(x: Array) -> int:
    """Preparing the weights takes about as long as the work for 8 vectors, or for 100 pixels."""
    if x.ndim == 2:
        return best_tile(len(x), VECTORS_IN_A_TILE, set_up=8)
    return best_tile(len(x), IMAGES_IN_A_TILE, set_up=100 / math.prod(x.shape[2:]))


def weighted_vjp(
    op: Primitive, needs: Needs, g: Array, out: Array, saved: None, x: Array, *weights: Array, **attrs: Any
) -> Any:
    most_parts = max(2, max(x.size, g.size) / weights[0].size / 4)  # each part adds up a gradient of its own
    return _backward(op, needs, [g, out, x, *weights], _tile_for(x), attrs, most_parts)


@with_derivative(weighted_vjp)
def weighted(op: Primitive, x: Array, *weights: Array, **attrs: Any) -> Array | None:
    return _forward(op, [x, *weights], _tile_for(x), attrs)
