"""Reductions, products and the composites that ONNX has an op for. A rule that returns None leaves it to the body."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.core.dtypes import float32, int64
from minigrad.exporters.onnx_graphs.moves import padded, sliced
from minigrad.exporters.onnx_graphs.nodes import (
    Value,
    add_node,
    any_of,
    constant,
    expand,
    ints,
    isnan,
    op,
    reduce,
    reshape,
    squeeze,
    unsqueeze,
    where,
)
from minigrad.graph.graphs import Call, Var
from minigrad.nn.functional.activations import SOFTMAX
from minigrad.nn.functional.windows import Window
from minigrad.ops.axes import along
from minigrad.ops.basics import ADD, MATMUL
from minigrad.ops.logic import WHERE

Axes = tuple[int, ...]
_LOWEST = np.finfo(float32).min  # a usual mask. ONNX Runtime's Attention takes it for -inf, and a row of it for empty.


def _total(kind: str, running: Callable[..., Value], call: Call, x: Value, axis: Axes, keepdims: bool) -> Value:
    shape = call.inputs[0].shape
    if x.dtype.kind == "f" or 0 in shape:
        return reduce(kind, x, axis, keepdims, terms=math.prod(shape[i] for i in axis))
    for i in axis:  # ONNX Runtime's reductions would round large integers, and its running totals do not
        x = sliced(running(call, x, i), len(shape), along(i, slice(-1, None)))
    return x if keepdims else squeeze(x, axis)


def _cumsum(call: Call, x: Value, axis: int) -> Value:
    return op("CumSum", x, ints(axis), terms=call.inputs[0].shape[axis])


def _extreme(kind: str, call: Call, x: Value, axis: Axes, keepdims: bool) -> Value:
    best = reduce(kind, x, axis, keepdims)
    return where(any_of(isnan(x), axis, keepdims), np.nan, best) if x.dtype.kind == "f" else best


def _position(kind: str, call: Call, x: Value, axis: Axes) -> Value:
    """The first NaN wins, as in NumPy."""
    shape, first = call.inputs[0].shape, axis[0]
    if len(axis) > 1:
        x = reshape(x, [*shape[:first], math.prod(shape[i] for i in axis), *shape[axis[-1] + 1 :]])
    found = op(kind, x, dtype=int64, axis=first, keepdims=0)
    if x.dtype.kind != "f":
        return found
    nans = isnan(x)
    return where(any_of(nans, [first], False), op("ArgMax", nans, dtype=int64, axis=first, keepdims=0), found)


def _argsort(call: Call, x: Value, axis: int) -> Value:
    """TopK is stable. NaN goes last by a second sort."""
    order = partial(op, "TopK", dtype=int64, axis=axis, largest=0)
    count = ints([call.inputs[0].shape[axis]])
    if x.dtype.kind != "f":
        return order(x, count)
    first = order(where(nans := isnan(x), np.inf, x), count)
    return op("GatherElements", first, order(op("GatherElements", nans, first, axis=axis), count), axis=axis)


def _cumprod(call: Call, x: Value, axis: int) -> Value:
    """Each round doubles the number of factors."""
    shape = call.inputs[0].shape
    axis %= len(shape)
    for shift in (1 << i for i in range((shape[axis] - 1).bit_length())):
        earlier = sliced(x, len(shape), along(axis, slice(-shift)))
        x = x * padded(earlier, [shift * (i == axis) for i in range(len(shape))], [0] * len(shape), 1)
    return x


def _softmax(kind: str, if_all_masked: float, call: Call, x: Value, axis: int) -> Value:
    return where(reduce("Max", x, [axis], True).equals(-np.inf), if_all_masked, op(kind, x, axis=axis))


def _slid(kind: str, call: Call, x: Value, weight: Value, bias: Sequence[Value], window: Window, **attrs: Any) -> Value:
    no_batch = [0] * (len(call.inputs[0].shape) == len(window.kernel) + 1)
    attrs |= {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}
    flat = [reshape(each, [-1]) for each in bias]
    return squeeze(op(kind, unsqueeze(x, no_batch), weight, *flat, **attrs), no_batch)


def _pads(widths: Sequence[Sequence[int]]) -> list[int]:
    return [width[side] for side in (0, 1) for width in widths]


def _convolution(call: Call, x: Value, weight: Value, *bias: Value, window: Window, widths: Any, groups: int) -> Value:
    return _slid("Conv", call, x, weight, bias, window, pads=_pads(widths), group=groups)


def _transposed_convolution(
    call: Call, x: Value, weight: Value, *bias: Value, window: Window, crops: Any, extra: Axes, groups: int
) -> Value | None:
    if any(n >= step for n, step in zip(extra, window.stride)):  # ONNX Runtime refuses that, whatever the dilation
        return None
    return _slid("ConvTranspose", call, x, weight, bias, window, pads=_pads(crops), output_padding=extra, group=groups)


def _max_pool(call: Call, x: Value, window: Window, widths: Any) -> Value:
    ndim = len(call.inputs[0].shape)
    if any(map(any, widths)):  # ONNX Runtime's own padding is the lowest number, rather than -inf
        before, after = zip(*[(0, 0)] * (ndim - len(widths)), *widths)
        x = padded(x, before, after, -np.inf)
    no_batch = [0] * (ndim == len(widths) + 1)
    attrs = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}

    def pooled(values: Value) -> Value:
        return squeeze(add_node("MaxPool", [unsqueeze(values, no_batch)], [values.dtype], **attrs).outputs[0], no_batch)

    if x.dtype.kind != "f":
        return pooled(x)
    # ONNX Runtime passes over a NaN, and gives the lowest number for a window of -inf. A second pool finds both.
    rank = pooled(where(isnan(x), 2, (x > -np.inf).astype(float32)))
    return where(rank.equals(2), np.nan, where(rank.equals(0), -np.inf, pooled(x)))


def _attention(call: Call, q: Value, k: Value, v: Value, scale: float, is_causal: bool) -> Value | None:
    if not _have_heads([var.shape for var in call.inputs]) or not scale > 0:
        return None
    return _attend(len(call.inputs[0].shape), q, k, v, scale=scale, is_causal=int(is_causal))


def _have_heads(shapes: Sequence[Axes]) -> bool:
    """Attention takes (batch, heads, length, features), and does not broadcast."""
    return len({shape[:-2] for shape in shapes}) == 1 and 2 <= len(shapes[0]) <= 4 and all(map(all, shapes))


def _attend(ndim: int, *inputs: Value, **attrs: Any) -> Value:
    missing = list(range(4 - ndim))
    return squeeze(op("Attention", *(unsqueeze(x, missing) for x in inputs[:3]), *inputs[3:], **attrs), missing)


def spelt_out_attention(call: Call, producers: Mapping[Var, Call], values: Mapping[Var, Value]) -> Value | None:
    """`softmax(q @ k.mT, with any masks) @ v` as one op. Layers with masks come so, as does a user's own."""

    def made_by(var: Var, primitive: Any) -> Call | None:
        return found if (found := producers.get(var)) and found.primitive is primitive else None

    def is_hidden(var: Var) -> bool:
        return (data := values[var].data) is not None and not values[var].name and bool((data == -np.inf).all())

    weights, v = call.inputs
    if not (softmax := made_by(weights, SOFTMAX)) or softmax.attrs["axis"] != len(v.shape) - 1 or v.dtype != float32:
        return None
    scores, masks = softmax.inputs[0], list[Value]()
    while not (product := made_by(scores, MATMUL)):
        if (step := made_by(scores, WHERE)) and any(hidden := list(map(is_hidden, step.inputs[1:]))):
            scores, sides = step.inputs[1 + hidden[0]], [constant(0, float32), -np.inf][:: -1 if hidden[0] else 1]
            masks.append(where(values[step.inputs[0]], *sides))
        elif step := made_by(scores, ADD):
            scores, added = step.inputs[0], values[step.inputs[1]]
            masks.append(where(added.equals(_LOWEST), np.nextafter(_LOWEST, 0), added))
        else:
            return None
    q, keys = product.inputs
    if scores.shape != weights.shape or not _have_heads([q.shape, keys.shape, v.shape]):
        return None
    ndim, mask = len(q.shape), [expand(sum(masks[1:], masks[0]), [1, 1, *scores.shape[-2:]])] if masks else []
    k = op("Transpose", values[keys], perm=[*range(ndim - 2), ndim - 1, ndim - 2])
    out = _attend(ndim, values[q], k, values[v], *mask, scale=1.0)
    if not mask:
        return out
    return where(squeeze(reduce("Max", mask[0], [-1], True), list(range(4 - ndim))).equals(-np.inf), 0, out)


def _in_float32(rule: Callable[..., Value | None]) -> Callable[..., Value | None]:
    """ONNX Runtime has no such op for doubles, or would round a setting."""
    return lambda call, x, *others, **attrs: rule(call, x, *others, **attrs) if x.dtype == float32 else None


RULES: dict[str, Callable[..., Value | None]] = {
    "sum": partial(_total, "Sum", _cumsum),
    "prod": partial(_total, "Prod", _cumprod),
    "max": partial(_extreme, "Max"),
    "min": partial(_extreme, "Min"),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "argsort": _argsort,
    "cumsum": _cumsum,
    "cumprod": _cumprod,
    "matmul": lambda call, a, b: op("MatMul", a, b),
    "linear": lambda call, *inputs: op("Gemm", *inputs, transB=1),
    "softmax": partial(_softmax, "Softmax", 0),
    "log_softmax": partial(_softmax, "LogSoftmax", -np.inf),
    "max_pool": _max_pool,
    "convolution": _in_float32(_convolution),
    "transposed_convolution": _in_float32(_transposed_convolution),
    "attention": _in_float32(_attention),
    "det": _in_float32(lambda call, x: op("Det", x)),
    "gelu": _in_float32(lambda call, x: op("Gelu", x)),
    "tanh_gelu": _in_float32(lambda call, x: op("Gelu", x, approximate="tanh")),
    "layer_norm": _in_float32(
        lambda call, *inputs, eps: op("LayerNormalization", *inputs, axis=-len(call.inputs[1].shape), epsilon=eps)
    ),
}
