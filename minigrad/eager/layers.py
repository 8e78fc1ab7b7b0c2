"""The ops whose kernels are traced from their own definitions, and what counts as a row for each.

Each public function here is the `forward` or the `backward` of a `KernelForm`, with the op as its first argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.core import Primitive, apply
from minigrad.eager import cache
from minigrad.eager.kernels import gradients_on_rows, run_on_rows
from minigrad.eager.tiles import FLAT_TILE, best_tile, rows_in_a_tile
from minigrad.graph.outlines import frozen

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


def _with_derivative(backward: Callable[..., Any]) -> Callable[[Callable[..., Array | None]], Callable[..., Any]]:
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


@_with_derivative(elementwise_vjp)
def elementwise(op: Primitive, x: Array) -> Array | None:
    out = _forward(op, [_flat(x)], FLAT_TILE, {})
    return None if out is None else out.reshape(x.shape)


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


@_with_derivative(on_last_axes_vjp)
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


@_with_derivative(weighted_vjp)
def weighted(op: Primitive, x: Array, *weights: Array, **attrs: Any) -> Array | None:
    return _forward(op, [x, *weights], _tile_for(x), attrs)
