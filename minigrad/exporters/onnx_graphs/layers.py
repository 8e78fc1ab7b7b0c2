"""The ONNX translators for reductions, matrix products and layers such as convolution and attention.

A *translator* adds the ONNX nodes for one minigrad op, and returns the result. `translation.py` finds it in
`TRANSLATORS`, and passes it the traced call (for the shapes), the op's inputs as `Value`s, and the op's attributes. A
translator returns None if ONNX's own op does not fit the call. The op's definition in simpler ops is then translated
instead. Much of the code here makes NaN, -inf and large integers come out as they do in minigrad.

`terms` is not an attribute of ONNX's. It records how many terms a sum has, so that `onnx_files.py` can find long sums.
For each spatial axis, `widths` holds the padding as a pair `(before, after)`, `crops` holds such a pair of amounts to
cut from the output, and `extra` holds the output padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.core import Primitive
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
Pairs = Sequence[tuple[int, int]]
# Masks often use the lowest float32. ONNX Runtime's Attention treats that number as -inf, and a row of it as fully
# masked, where minigrad does not. So such masks are nudged up to the next float.
_LOWEST = np.finfo(float32).min


def _sum_or_product(
    kind: str, running: Callable[..., Value], call: Call, x: Value, axis: Axes, keepdims: bool
) -> Value:
    """Translate a sum or a product. `running` is the translator of the cumulative version of the same op."""
    shape = call.inputs[0].shape
    if x.dtype.kind == "f" or 0 in shape:
        return reduce(kind, x, axis, keepdims, terms=math.prod(shape[i] for i in axis))
    # ONNX Runtime's reductions round large integers, but its running totals are exact. So take the last running total.
    for i in axis:
        x = sliced(running(call, x, i), len(shape), along(i, slice(-1, None)))
    return x if keepdims else squeeze(x, axis)


def _cumsum(call: Call, x: Value, axis: int) -> Value:
    return op("CumSum", x, ints(axis), terms=call.inputs[0].shape[axis])


def _max_or_min(kind: str, call: Call, x: Value, axis: Axes, keepdims: bool) -> Value:
    """Translate max or min, so that a NaN among the values gives NaN, as in NumPy."""
    best = reduce(kind, x, axis, keepdims)
    return where(any_of(isnan(x), axis, keepdims), np.nan, best) if x.dtype.kind == "f" else best


def _argmax_or_argmin(kind: str, call: Call, x: Value, axis: Axes) -> Value:
    """Translate argmax or argmin. If there is a NaN, the result is the position of the first NaN, as in NumPy."""
    shape, first = call.inputs[0].shape, axis[0]
    if len(axis) > 1:
        x = reshape(x, [*shape[:first], math.prod(shape[i] for i in axis), *shape[axis[-1] + 1 :]])
    found = op(kind, x, dtype=int64, axis=first, keepdims=0)
    if x.dtype.kind != "f":
        return found
    nans = isnan(x)
    return where(any_of(nans, [first], False), op("ArgMax", nans, dtype=int64, axis=first, keepdims=0), found)


def _argsort(call: Call, x: Value, axis: int, descending: bool, ranks: tuple[int, int]) -> Value:
    shape = call.inputs[0].shape
    order = _whole_order(call, x, axis, descending)
    return order if ranks == (0, shape[axis]) else sliced(order, len(shape), along(axis % len(shape), slice(*ranks)))


def _whole_order(call: Call, x: Value, axis: int, descending: bool) -> Value:
    """Translate a whole sort as TopK, which is stable. A second sort moves any NaNs beyond the largest values."""
    order = partial(op, "TopK", dtype=int64, axis=axis, largest=int(descending))
    count = ints([call.inputs[0].shape[axis]])
    if x.dtype.kind != "f":
        return order(x, count)
    nans = isnan(x)
    first = order(where(nans, np.inf, x), count)
    return op("GatherElements", first, order(op("GatherElements", nans, first, axis=axis), count), axis=axis)


def _cumprod(call: Call, x: Value, axis: int) -> Value:
    """Translate a cumulative product, which ONNX lacks, in about log2(n) rounds.

    Each round multiplies `x` by itself shifted by 1, 2, 4, ... places, which doubles the factors in each element.
    """
    shape = call.inputs[0].shape
    axis %= len(shape)
    for shift in (1 << i for i in range((shape[axis] - 1).bit_length())):
        earlier = sliced(x, len(shape), along(axis, slice(-shift)))
        x = x * padded(earlier, [shift if i == axis else 0 for i in range(len(shape))], [0] * len(shape), 1)
    return x


def _softmax(kind: str, if_all_masked: float, call: Call, x: Value, axis: int) -> Value:
    """Translate softmax or log-softmax. A row that is all -inf gives `if_all_masked` instead of NaN."""
    return where(reduce("Max", x, [axis], True).equals(-np.inf), if_all_masked, op(kind, x, axis=axis))


def _sliding_op(
    kind: str, call: Call, x: Value, weight: Value, bias: Sequence[Value], window: Window, **attrs: Any
) -> Value:
    """Add a Conv or ConvTranspose node. ONNX needs a batch axis, so an input without one gets one for this op."""
    added_axes = [0] if len(call.inputs[0].shape) == len(window.kernel) + 1 else []
    attrs |= {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}
    flat = [reshape(each, [-1]) for each in bias]
    return squeeze(op(kind, unsqueeze(x, added_axes), weight, *flat, **attrs), added_axes)


def _pads(widths: Pairs) -> list[int]:
    """Return a (before, after) pair for each axis in ONNX's order: all the befores, and then all the afters."""
    return [width[side] for side in (0, 1) for width in widths]


def _convolution(
    call: Call, x: Value, weight: Value, *bias: Value, window: Window, widths: Pairs, groups: int
) -> Value:
    return _sliding_op("Conv", call, x, weight, bias, window, pads=_pads(widths), group=groups)


def _transposed_convolution(
    call: Call, x: Value, weight: Value, *bias: Value, window: Window, crops: Pairs, extra: Axes, groups: int
) -> Value | None:
    # ONNX Runtime refuses an output padding as large as the stride, whatever the dilation.
    if any(n >= stride for n, stride in zip(extra, window.stride)):
        return None
    return _sliding_op(
        "ConvTranspose", call, x, weight, bias, window, pads=_pads(crops), output_padding=extra, group=groups
    )


def _max_pool(call: Call, x: Value, window: Window, widths: Pairs) -> Value:
    ndim = len(call.inputs[0].shape)
    # Pad here, since ONNX Runtime would pad with the lowest finite number rather than with -inf.
    if any(map(any, widths)):
        before, after = zip(*[(0, 0)] * (ndim - len(widths)), *widths)
        x = padded(x, before, after, -np.inf)
    added_axes = [0] if ndim == len(widths) + 1 else []  # ONNX needs a batch axis
    attrs = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}

    def pooled(values: Value) -> Value:
        return squeeze(
            add_node("MaxPool", [unsqueeze(values, added_axes)], [values.dtype], **attrs).outputs[0], added_axes
        )

    if x.dtype.kind != "f":
        return pooled(x)
    # ONNX Runtime ignores a NaN, and gives the lowest finite number for a window that is all -inf. A second pool finds
    # both cases, by ranking NaN as 2, -inf as 0 and any other number as 1.
    rank = pooled(where(isnan(x), 2, (x > -np.inf).astype(float32)))
    return where(rank.equals(2), np.nan, where(rank.equals(0), -np.inf, pooled(x)))


def _attention(call: Call, q: Value, k: Value, v: Value, scale: float, is_causal: bool) -> Value | None:
    if not _have_heads([var.shape for var in call.inputs]) or not scale > 0:
        return None
    return _attend(len(call.inputs[0].shape), q, k, v, scale=scale, is_causal=int(is_causal))


def _have_heads(shapes: Sequence[Axes]) -> bool:
    """Return whether the shapes suit ONNX's Attention, which takes (batch, heads, length, features).

    That op does not broadcast, so the leading axes must agree. Empty inputs are ruled out too.
    """
    return len({shape[:-2] for shape in shapes}) == 1 and 2 <= len(shapes[0]) <= 4 and all(map(all, shapes))


def _attend(ndim: int, *inputs: Value, **attrs: Any) -> Value:
    """Add an Attention node for queries, keys and values of `ndim` axes, and perhaps a mask. ONNX wants four axes."""
    missing = list(range(4 - ndim))
    return squeeze(op("Attention", *(unsqueeze(x, missing) for x in inputs[:3]), *inputs[3:], **attrs), missing)


def spelt_out_attention(call: Call, producers: Mapping[Var, Call], values: Mapping[Var, Value]) -> Value | None:
    """Return one Attention op if the matmul `call` ends the pattern `softmax(q @ k.mT) @ v`, and otherwise None.

    The scores may be masked before the softmax, by `where` or by an addition. Attention layers with masks are traced as
    this pattern, and so is attention that a user writes by hand. `producers` gives the call that made each variable,
    and `values` gives the ONNX values of the variables that have been translated so far.
    """

    def made_by(var: Var, primitive: Primitive) -> Call | None:
        found = producers.get(var)
        return found if found and found.primitive is primitive else None

    def is_minus_infinity(var: Var) -> bool:
        data = values[var].data
        is_weight = bool(values[var].name)  # a constant has a name only if it is one of the model's weights
        return data is not None and not is_weight and bool((data == -np.inf).all())

    weights, v = call.inputs
    softmax = made_by(weights, SOFTMAX)
    if not softmax or softmax.attrs["axis"] != len(v.shape) - 1 or v.dtype != float32:
        return None
    # Walk back from the softmax to the product of the queries and keys. Each op on the way becomes a mask to be added.
    scores = softmax.inputs[0]
    masks: list[Value] = []
    while not (product := made_by(scores, MATMUL)):
        masking = made_by(scores, WHERE)
        if masking and is_minus_infinity(masking.inputs[1]):  # where(is_masked, -inf, scores)
            scores = masking.inputs[2]
            masks.append(where(values[masking.inputs[0]], -np.inf, constant(0, float32)))
        elif masking and is_minus_infinity(masking.inputs[2]):  # where(is_allowed, scores, -inf)
            scores = masking.inputs[1]
            masks.append(where(values[masking.inputs[0]], constant(0, float32), -np.inf))
        elif addition := made_by(scores, ADD):
            scores = addition.inputs[0]
            added = values[addition.inputs[1]]
            masks.append(where(added.equals(_LOWEST), np.nextafter(_LOWEST, 0), added))
        else:
            return None
    q, keys = product.inputs
    if scores.shape != weights.shape or not _have_heads([q.shape, keys.shape, v.shape]):
        return None
    ndim = len(q.shape)
    mask = [expand(sum(masks[1:], masks[0]), [1, 1, *scores.shape[-2:]])] if masks else []
    k = op("Transpose", values[keys], perm=[*range(ndim - 2), ndim - 1, ndim - 2])
    out = _attend(ndim, values[q], k, values[v], *mask, scale=1.0)
    if not mask:
        return out
    # A query for which every key is masked gives 0, as it does in minigrad.
    return where(squeeze(reduce("Max", mask[0], [-1], True), list(range(4 - ndim))).equals(-np.inf), 0, out)


def _only_in_float32(translator: Callable[..., Value | None]) -> Callable[..., Value | None]:
    """Return a translator that declines every dtype but float32.

    ONNX Runtime lacks these ops for float64, or would round one of their settings to float32.
    """
    return lambda call, x, *others, **attrs: translator(call, x, *others, **attrs) if x.dtype == float32 else None


# The translator of each op, by the op's name in minigrad.
TRANSLATORS: dict[str, Callable[..., Value | None]] = {
    "sum": partial(_sum_or_product, "Sum", _cumsum),
    "prod": partial(_sum_or_product, "Prod", _cumprod),
    "max": partial(_max_or_min, "Max"),
    "min": partial(_max_or_min, "Min"),
    "argmax": partial(_argmax_or_argmin, "ArgMax"),
    "argmin": partial(_argmax_or_argmin, "ArgMin"),
    "argsort": _argsort,
    "cumsum": _cumsum,
    "cumprod": _cumprod,
    "matmul": lambda call, a, b: op("MatMul", a, b),
    "linear": lambda call, *inputs: op("Gemm", *inputs, transB=1),
    "softmax": partial(_softmax, "Softmax", 0),
    "log_softmax": partial(_softmax, "LogSoftmax", -np.inf),
    "max_pool": _max_pool,
    "convolution": _only_in_float32(_convolution),
    "transposed_convolution": _only_in_float32(_transposed_convolution),
    "attention": _only_in_float32(_attention),
    "det": _only_in_float32(lambda call, x: op("Det", x)),
    "gelu": _only_in_float32(lambda call, x: op("Gelu", x)),
    "tanh_gelu": _only_in_float32(lambda call, x: op("Gelu", x, approximate="tanh")),
    "layer_norm": _only_in_float32(
        lambda call, *inputs, eps: op("LayerNormalization", *inputs, axis=-len(call.inputs[1].shape), epsilon=eps)
    ),
}
