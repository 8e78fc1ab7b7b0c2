"""Views, gathers, scatters and joins. Every size goes into a constant, where a free batch can replace it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.exporters.onnx_graphs.nodes import Value, expand, ints, op, reshape, squeeze, unsqueeze, zeros
from minigrad.graph.graphs import Call
from minigrad.graph.layouts import Layout
from minigrad.ops.axes import along

_FAR = 2**63 - 1  # past either end


def _per_axis(key: Any, ndim: int) -> list[Any]:
    """A key with its `...` written out, and as many entries as axes, besides its `None`s."""
    items = list(key) if isinstance(key, tuple) else [key]
    spare = [slice(None)] * (ndim - sum(item is not None and item is not ... for item in items))
    place = items.index(...) if ... in items else len(items)
    return [*items[:place], *spare, *items[place + 1 :]]


def _added_and_dropped(items: list[Any]) -> tuple[list[int], list[int]]:
    """The axes of the result that a key's `None`s add, and those of the input that its integers drop."""
    kept = [item for item in items if item is None or type(item) is slice]
    read = [item for item in items if item is not None]
    return [i for i, item in enumerate(kept) if item is None], [i for i, x in enumerate(read) if type(x) is not slice]


def sliced(x: Value, ndim: int, key: Any) -> Value:
    items, cuts = _per_axis(key, ndim), []
    for axis, item in enumerate(item for item in items if item is not None):
        item = item if type(item) is slice else slice(item, item + 1 or None)
        if item != slice(None):
            step = item.step or 1
            first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
            ends = [
                end if n is None else max(-_FAR, min(n, _FAR)) for n, end in ((item.start, first), (item.stop, last))
            ]
            cuts.append((*ends, axis, step))
    added, dropped = _added_and_dropped(items)
    return unsqueeze(squeeze(op("Slice", x, *map(ints, zip(*cuts))) if cuts else x, dropped), added)


def padded(x: Value, before: Sequence[int], after: Sequence[int], *fill: float) -> Value:
    return op("Pad", x, ints([*before, *after]), *fill)


def _placed(part: Value, items: list[Any], shape: tuple[int, ...]) -> Value:
    """Zeros, with `part` at a key."""
    added, dropped = _added_and_dropped(items)
    part = unsqueeze(squeeze(part, added), dropped)
    spans = [range(size)[item] for size, item in zip(shape, (item for item in items if item is not None))]
    spans = [span if isinstance(span, range) else range(span, span + 1) for span in spans]
    sizes = list(map(len, spans))
    for axis, span in enumerate(spans):
        if span.step < 0:
            part = sliced(part, len(shape), along(axis, slice(None, None, -1)))
        if (gap := abs(span.step) - 1) > 0:  # zeros after each element, less those after the last
            widths = [gap * (i == axis + 1) for i in range(len(shape) + 1)]
            sizes[axis] *= gap + 1
            part = reshape(padded(unsqueeze(part, [axis + 1]), [0] * len(widths), widths), sizes)
            part = sliced(part, len(shape), along(axis, slice(-gap)))
            sizes[axis] -= gap
    before = [min(span[0], span[-1]) for span in spans]
    return padded(part, before, [n - size - start for n, size, start in zip(shape, sizes, before)]) if shape else part


def _join(call: Call, *parts: Value, keys: Sequence[Any], shape: tuple[int, ...], add: bool) -> Value:
    every = [_per_axis(key, len(shape)) for key in keys]
    axes = {axis for items in every for axis, item in enumerate(items) if item != slice(None)}
    if not add and len(axes) == 1:  # in order along one axis, as stack and concatenate give them
        (axis,) = axes
        parts = tuple(unsqueeze(x, [axis] * (type(items[axis]) is not slice)) for x, items in zip(parts, every))
        return op("Concat", *parts, axis=axis)
    placed = [_placed(x, items, shape) for x, items, var in zip(parts, every, call.inputs) if 0 not in var.shape]
    return functools.reduce(Value.__add__, placed) if placed else zeros(shape, parts[0].dtype)


def gathered(x: Value, *indices: Value) -> Value:
    if len(indices) == 1:
        return op("Gather", x, indices[0])
    return op("GatherND", x, op("Concat", *(unsqueeze(index, [-1]) for index in indices), axis=-1))


def _scattered(x: Value, shape: Sequence[int], values: Value, indices: Sequence[Value], count: int, add: bool) -> Value:
    """By ScatterElements, since ScatterND does not allow an index to repeat."""
    rows, width = op("Mod", indices[0], shape[0]), math.prod(shape[len(indices) :])
    for index, size in zip(indices[1:], shape[1:]):
        rows = rows * size + op("Mod", index, size)
    table, places = reshape(x, [math.prod(shape[: len(indices)]), width]), expand(reshape(rows, [-1, 1]), [1, width])
    updates = reshape(values, [count, width])
    return reshape(op("ScatterElements", table, places, updates, reduction="add" if add else "none"), shape)


def _put(call: Call, x: Value, values: Value, *indices: Value, add: bool = False) -> Value:
    shape, places = call.outputs[0].shape, call.inputs[-1].shape
    if 0 in places:
        return x
    return _scattered(x, shape, expand(values, places + shape[len(indices) :]), indices, math.prod(places), add)


def _places(layout: Layout) -> Value:
    places = ints(layout.offset)
    for size, stride in zip(layout.shape, layout.strides):
        places = unsqueeze(places, [-1]) + op("Range", ints(0), size, 1) * stride
    return places


def _overwrite(call: Call, old: Value, values: Value, *indices: Value, into: Layout) -> Value:
    shape = call.inputs[-1].shape + into.shape[len(indices) :] if indices else into.shape
    if 0 in shape:
        return old
    places = gathered(_places(into), *indices) if indices else _places(into)
    flat = op("ScatterElements", *(reshape(x, [-1]) for x in (old, places, expand(values, shape))))
    return reshape(flat, call.outputs[0].shape)


def _strided(call: Call, x: Value, layout: Layout) -> Value:
    if x.data is not None and x.name:  # a view of a weight is stored as one
        return Value(x.dtype, x.name, layout.view(x.data))
    return gathered(reshape(x, [-1]), _places(layout))


RULES: dict[str, Callable[..., Value]] = {
    "slice": lambda call, x, key: sliced(x, len(call.inputs[0].shape), key),
    "reshape": lambda call, x, shape: reshape(x, shape),
    "transpose": lambda call, x, axes: op("Transpose", x, perm=[axis % len(axes) for axis in axes]) if axes else x,
    "broadcast_to": lambda call, x, shape: expand(x, shape),
    "gather": lambda call, x, *indices: gathered(x, *indices),
    "scatter": lambda call, values, *at, shape, add: _put(call, zeros(shape, values.dtype), values, *at, add=add),
    "put": _put,
    "join": _join,
    "overwrite": _overwrite,
    "strided": _strided,
}
