"""The ops whose kernels are traced from their own definitions and derivative rules.

A kernel is compiled for a *tile*, which is a fixed number of independent *rows* of the input (see `tiles.py`). So the
job of this file is to reshape each op's inputs until axis 0 counts rows, and to choose the size of a tile.

`routes.py` registers the functions here in pairs, as the two fields of a `CompiledKernel`. `softmax`, for example, is
a forward pass, and `softmax_vjp` is its backward pass (vector-Jacobian product). Each takes the op as its first
argument, and returns `None` to leave the call to NumPy. `needs` says which inputs need a gradient, `g` is the gradient
of the op's result `out`, and `attrs` are the op's arguments that are not tensors. A backward pass shares the rows among
threads in at most `most_parts` parts, each of which needs its own copy of the weights' gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from minigrad.core import Attrs, Primitive, Tensor, apply
from minigrad.eager import cache
from minigrad.eager.kernels import gradients_on_rows, run_on_rows
from minigrad.eager.tiles import best_tile, rows_in_a_tile
from minigrad.graph.cache_key import frozen
from minigrad.nn.functional.activations import LOG_SOFTMAX
from minigrad.ops.logic import where

Array = np.ndarray
Needs = Sequence[bool]

# The tile sizes among which a convolution and a linear layer choose. Each size that is used costs one more compile.
IMAGES_IN_A_TILE = (1, 2, 4, 8, 16)
VECTORS_IN_A_TILE = (32, 48, 64, 96)

# What the two kernels of a `CompiledKernel` return. Either one returns `None` to decline, and NumPy then does the work.
_Forward: TypeAlias = tuple[Array, None] | None  # the result, and nothing to save
_Gradients: TypeAlias = list[Array | None] | None  # one for each input, with `None` where none is needed


def _forward(op: Primitive, arrays: Sequence[Array], tile_rows: int, attrs: Attrs) -> Array | None:
    """Return the result of an op whose first input has rows, and whose other inputs are weights."""
    has_rows = [True, *[False] * (len(arrays) - 1)]
    found = run_on_rows((op.name, frozen(attrs)), partial(apply, op, **attrs), arrays, has_rows, tile_rows)
    return None if found is None else found[0]


def _backward(
    op: Primitive, needs: Needs, arrays: Sequence[Array], tile_rows: int, attrs: Attrs, most_parts: float
) -> list[Any] | None:
    """Return the gradients for an op as in `_forward`. `arrays` are `g`, `out`, the first input and the weights."""
    has_rows = [True, True, True, *[False] * (len(arrays) - 3)]
    key = (op.name, frozen(attrs))
    vjp = partial(op.vjp, **attrs)
    return gradients_on_rows(key, vjp, needs, arrays, has_rows, tile_rows, most_parts)


def with_derivative(
    backward: Callable[..., _Gradients],
) -> Callable[[Callable[..., Array | None]], Callable[..., _Forward]]:
    """Return a decorator that turns `function(op, *arrays, **attrs)` into the `forward` of a `CompiledKernel`.

    The decorated function also takes `needs`, and returns the pair `(result, None)`, since it saves nothing. If its
    kernel was new and a gradient is needed, the kernel of `backward` starts to compile in the background, while the
    network's later layers run.
    """

    def decorate(function: Callable[..., Array | None]) -> Callable[..., _Forward]:
        def forward(op: Primitive, needs: Needs, *arrays: Array, **attrs: object) -> _Forward:
            made_before = cache.count_made()
            out = function(op, *arrays, **attrs)
            if out is None:
                return None
            if cache.count_made() != made_before and any(needs):
                # `out` is passed for `g` too, since only the shape and the dtype of `g` matter for compiling.
                cache.ahead_of_time(partial(backward, op, needs, out, out, None, *arrays, **attrs))
            return out, None

        return forward

    return decorate


# Softmax and log-softmax over the last axis. Each vector is padded to one of a few widths, so one kernel serves all the
# lengths that round up to its width. The padding is set to -inf, whose exponential is 0, so it changes no sum.


def _width_for(length: int) -> int:
    """Return the width to which a row of this length is padded: 16, 32, 64, 128, 192, 256, 384, 512 and so on.

    The width is a power of two. For long rows, where padding costs more, it may also be three quarters of that.
    """
    width = max(16, 1 << (length - 1).bit_length())
    return width // 4 * 3 if width > 128 and length <= width // 4 * 3 else width


def _on_padded_rows(key: str, function: Callable[..., Tensor], *arrays: Array) -> Array | None:
    """Return `function(*arrays, is_real)`, computed on rows that are padded with zeros.

    `is_real` is a vector of bools that is false in the padding. `key` names the function in the cache.
    """
    length = arrays[0].shape[-1]
    width = _width_for(length)
    rows = [x.reshape(-1, length) for x in arrays]
    inputs = [*rows, np.arange(width) < length]
    has_rows = [*[True] * len(rows), False]
    found = run_on_rows((key,), function, inputs, has_rows, rows_in_a_tile(width), width)
    return None if found is None else found[0].reshape(arrays[0].shape)


def softmax_vjp(op: Primitive, needs: Needs, g: Array, out: Array, saved: None, x: Array, axis: int) -> _Gradients:
    def derivative(g: Tensor, out: Tensor, is_real: Tensor) -> Tensor:
        # The padding is zeros, which is right for probabilities, but a log-probability there must be -inf.
        out = where(is_real, out, -math.inf) if op is LOG_SOFTMAX else out
        # Neither op's derivative rule reads the op's input, so `out` is passed in its place.
        return op.vjp([True], g, out, out, axis=1)[0]

    grad = _on_padded_rows(f"the derivative of {op.name}", derivative, g, out)
    return None if grad is None else [grad]


@with_derivative(softmax_vjp)
def softmax(op: Primitive, x: Array, axis: int) -> Array | None:
    return _on_padded_rows(op.name, lambda x, is_real: apply(op, where(is_real, x, -math.inf), axis=1), x)


# Layer norm, RMS norm and pooling, which all work on the last axes. For a norm, a row is the values that are normalised
# together. For pooling, a row is one channel of one image.


def _as_rows(x: Array, weights: Sequence[Array], attrs: Attrs) -> Array:
    """Merge the leading axes of `x` into one, and keep the axes on which the op works.

    A norm works on as many axes as its weight has. Pooling has no weight, so its padding widths count the axes.
    """
    axes = weights[0].ndim if weights else len(attrs["widths"])
    return x.reshape(-1, *x.shape[-axes:])


def on_last_axes_vjp(
    op: Primitive, needs: Needs, g: Array, out: Array, saved: None, x: Array, *weights: Array, **attrs: object
) -> _Gradients:
    rows = [_as_rows(each, weights, attrs) for each in (g, out, x)]
    grads = _backward(op, needs, [*rows, *weights], rows_in_a_tile(rows[2][0].size), attrs, most_parts=8)
    if grads and needs[0]:
        grads[0] = grads[0].reshape(x.shape)
    return grads


@with_derivative(on_last_axes_vjp)
def on_last_axes(op: Primitive, x: Array, *weights: Array, **attrs: object) -> Array | None:
    rows = _as_rows(x, weights, attrs)
    out = _forward(op, [rows, *weights], rows_in_a_tile(rows[0].size), attrs)
    return None if out is None else out.reshape(*x.shape[: 1 - rows.ndim], *out.shape[1:])


# Layers with weights. A row is a vector for a linear layer, and an image for a convolution.


def _tile_rows_for(x: Array) -> int:
    """Return the best number of rows in a tile, for a batch `x` of vectors or of images.

    Each tile first rearranges the weights, which takes about as long as the work for 8 vectors, or for 100 pixels.
    """
    if x.ndim == 2:
        return best_tile(len(x), VECTORS_IN_A_TILE, set_up_cost=8)
    return best_tile(len(x), IMAGES_IN_A_TILE, set_up_cost=100 / math.prod(x.shape[2:]))


def weighted_vjp(
    op: Primitive, needs: Needs, g: Array, out: Array, saved: None, x: Array, *weights: Array, **attrs: object
) -> _Gradients:
    # Each thread's part of the batch needs its own copy of the weight's gradient, so a large weight allows few parts.
    most_parts = max(2, max(x.size, g.size) / weights[0].size / 4)
    return _backward(op, needs, [g, out, x, *weights], _tile_rows_for(x), attrs, most_parts)


@with_derivative(weighted_vjp)
def weighted(op: Primitive, x: Array, *weights: Array, **attrs: object) -> Array | None:
    """Return the result of a linear layer, a convolution or a transposed convolution."""
    return _forward(op, [x, *weights], _tile_rows_for(x), attrs)
