"""The ONNX translators for ops that only move elements: slices and other views, gathers, scatters and joins.

A *translator* adds the ONNX nodes for one minigrad op, and returns the result. `translation.py` finds it in
`TRANSLATORS`, and passes it the traced call (for the shapes), the op's inputs as `Value`s, and the op's attributes. A
*key* is what stands between the brackets of `x[1:, None, 0]`.

Sizes always go into constant inputs of the nodes, never into attributes, since `batches.py` can replace only a constant
by a formula in the batch size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from minigrad.exporters.onnx_graphs.nodes import Value, expand, ints, op, reshape, squeeze, unsqueeze, zeros
from minigrad.graph.graphs import Call
from minigrad.graph.layouts import Layout, layout_of
from minigrad.ops.axes import along
from minigrad.ops.putting import WHOLE, View

# A key is what stands between the brackets of `x[1, :, None]`.
_KeyItem: TypeAlias = int | slice | EllipsisType | None
_Key: TypeAlias = _KeyItem | tuple[_KeyItem, ...]

# The largest int64. ONNX's Slice clamps its bounds, so this and its negative stand for the two ends of any axis.
_FAR = 2**63 - 1


def _per_axis(key: _Key, ndim: int) -> list[Any]:
    """Return a key as a list with its `...` written out, so that it has one item for each axis, besides any `None`s."""
    items = list(key) if isinstance(key, tuple) else [key]
    spare = [slice(None)] * (ndim - sum(item is not None and item is not ... for item in items))
    place = items.index(...) if ... in items else len(items)
    return [*items[:place], *spare, *items[place + 1 :]]


def _added_and_dropped(items: list[_KeyItem]) -> tuple[list[int], list[int]]:
    """Return the axes of the result that a key's `None`s add, and the axes of the input that its integers drop."""
    kept = [item for item in items if item is None or type(item) is slice]
    read = [item for item in items if item is not None]
    return [i for i, item in enumerate(kept) if item is None], [i for i, x in enumerate(read) if type(x) is not slice]


def _slice_bound(given: int | None, default: int) -> int:
    """Return a slice's start or stop, clamped to fit in an int64, or `default` if the slice leaves it out."""
    return default if given is None else max(-_FAR, min(given, _FAR))


def sliced(x: Value, ndim: int, key: _Key) -> Value:
    """Return `x[key]`, for an `x` with `ndim` axes and a key of slices, integers, `None` and `...`."""
    items = _per_axis(key, ndim)
    cuts = []  # (start, stop, axis, step) for each axis that is sliced
    for axis, item in enumerate(item for item in items if item is not None):
        item = item if type(item) is slice else slice(item, item + 1 or None)
        if item != slice(None):
            step = item.step or 1
            first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
            cuts.append((_slice_bound(item.start, first), _slice_bound(item.stop, last), axis, step))
    added, dropped = _added_and_dropped(items)
    if cuts:
        x = op("Slice", x, *map(ints, zip(*cuts)))
    return unsqueeze(squeeze(x, dropped), added)


def padded(x: Value, before: Sequence[int], after: Sequence[int], *fill: float) -> Value:
    """Return `x` with so many elements added before and after it on each axis. They are `fill` if given, or else 0."""
    return op("Pad", x, ints([*before, *after]), *fill)


def _placed(part: Value, items: list[Any], shape: tuple[int, ...]) -> Value:
    """Return zeros of this shape, with `part` at the key `items`. This is the reverse of slicing, done by padding."""
    added, dropped = _added_and_dropped(items)
    part = unsqueeze(squeeze(part, added), dropped)
    spans = [range(size)[item] for size, item in zip(shape, (item for item in items if item is not None))]
    spans = [span if isinstance(span, range) else range(span, span + 1) for span in spans]
    sizes = list(map(len, spans))
    for axis, span in enumerate(spans):
        if span.step < 0:
            part = sliced(part, len(shape), along(axis, slice(None, None, -1)))  # reverses that one axis
        gap = abs(span.step) - 1
        if gap > 0:
            # Spread the elements out: put `gap` zeros after each, and then cut off the zeros after the last.
            widths = [gap if i == axis + 1 else 0 for i in range(len(shape) + 1)]
            sizes[axis] *= gap + 1
            part = reshape(padded(unsqueeze(part, [axis + 1]), [0] * len(widths), widths), sizes)
            part = sliced(part, len(shape), along(axis, slice(-gap)))
            sizes[axis] -= gap
    before = [min(span[0], span[-1]) for span in spans]
    return padded(part, before, [n - size - start for n, size, start in zip(shape, sizes, before)]) if shape else part


def _join(call: Call, *parts: Value, keys: Sequence[_Key], shape: tuple[int, ...], add: bool) -> Value:
    """Translate the op that builds an array of this shape by putting each part at its key, or adding it there."""
    expanded_keys = [_per_axis(key, len(shape)) for key in keys]
    axes = {axis for items in expanded_keys for axis, item in enumerate(items) if item != slice(None)}
    # The parts lie in order along one axis, as they do for stack and concatenate, so one Concat joins them.
    if not add and len(axes) == 1:
        (axis,) = axes
        parts = tuple(
            x if type(items[axis]) is slice else unsqueeze(x, [axis]) for x, items in zip(parts, expanded_keys)
        )
        return op("Concat", *parts, axis=axis)
    placed = [
        _placed(x, items, shape) for x, items, var in zip(parts, expanded_keys, call.inputs) if 0 not in var.shape
    ]
    return functools.reduce(Value.__add__, placed) if placed else zeros(shape, parts[0].dtype)


def gathered(x: Value, *indices: Value) -> Value:
    """Return `x[indices]`, with one array of indices for each of the leading axes."""
    if len(indices) == 1:
        return op("Gather", x, indices[0])
    return op("GatherND", x, op("Concat", *(unsqueeze(index, [-1]) for index in indices), axis=-1))


def _scattered(x: Value, shape: Sequence[int], values: Value, indices: Sequence[Value], count: int, add: bool) -> Value:
    """Return `x` with `values` written, or added, at the `count` positions that `indices` give on its leading axes.

    ScatterND would be the natural op, but it does not allow an index to repeat. So `x` is reshaped to a table with the
    indexed axes flattened into rows, and ScatterElements writes to the table. Mod wraps negative indices round.
    """
    rows = op("Mod", indices[0], shape[0])
    width = math.prod(shape[len(indices) :])
    for index, size in zip(indices[1:], shape[1:]):
        rows = rows * size + op("Mod", index, size)
    table = reshape(x, [math.prod(shape[: len(indices)]), width])
    positions = expand(reshape(rows, [-1, 1]), [1, width])
    updates = reshape(values, [count, width])
    return reshape(op("ScatterElements", table, positions, updates, reduction="add" if add else "none"), shape)


def _put(call: Call, x: Value, values: Value, *indices: Value, add: bool = False) -> Value:
    """Translate the op that returns a copy of `x` with `values` written, or added, at `x[indices]`."""
    shape = call.outputs[0].shape
    index_shape = call.inputs[-1].shape
    if 0 in index_shape:
        return x
    return _scattered(
        x, shape, expand(values, index_shape + shape[len(indices) :]), indices, math.prod(index_shape), add
    )


def _flat_indices(layout: Layout) -> Value:
    """Return the index of each element of a view in the underlying flat array, from the view's offset and strides."""
    positions = ints(layout.offset)
    for size, stride in zip(layout.shape, layout.strides):
        positions = unsqueeze(positions, [-1]) + op("Range", ints(0), size, 1) * stride
    return positions


def _overwrite(call: Call, old: Value, values: Value, *indices: Value, into: Layout) -> Value:
    """Translate a write through a view: return `old` with `values` in the view `into`, or at `indices` of that view."""
    shape = call.inputs[-1].shape + into.shape[len(indices) :] if indices else into.shape
    if 0 in shape:
        return old
    positions = gathered(_flat_indices(into), *indices) if indices else _flat_indices(into)
    flat = op("ScatterElements", *(reshape(x, [-1]) for x in (old, positions, expand(values, shape))))
    return reshape(flat, call.outputs[0].shape)


def _put_in_view(call: Call, x: Value, values: Value, *indices: Value, view: View = WHOLE, **attrs: bool) -> Value:
    if indices and view == WHOLE:
        return _put(call, x, values, *indices)
    return _overwrite(call, x, values, *indices, into=layout_of(view, call.outputs[0].shape))


def _strided(call: Call, x: Value, layout: Layout) -> Value:
    """Translate a view of `x` that is given by an offset and strides."""
    # A constant that has a name is a weight. A view of a weight is computed here and stored in the file as a weight, so
    # it needs no nodes.
    if x.data is not None and x.name:
        return Value(x.dtype, x.name, layout.view(x.data))
    return gathered(reshape(x, [-1]), _flat_indices(layout))


# The translator of each op, by the op's name in minigrad.
TRANSLATORS: dict[str, Callable[..., Value]] = {
    "slice": lambda call, x, key: sliced(x, len(call.inputs[0].shape), key),
    "reshape": lambda call, x, shape: reshape(x, shape),
    "transpose": lambda call, x, axes: op("Transpose", x, perm=[axis % len(axes) for axis in axes]) if axes else x,
    "broadcast_to": lambda call, x, shape: expand(x, shape),
    "gather": lambda call, x, *indices: gathered(x, *indices),
    "scatter": lambda call, values, *at, shape, add: _put(call, zeros(shape, values.dtype), values, *at, add=add),
    "put": _put_in_view,
    "join": _join,
    "overwrite": _overwrite,
    "strided": _strided,
}
