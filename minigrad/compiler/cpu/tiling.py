"""Cutting one step into tiles along its leading axis. A tile is a smaller step of the same kind."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from minigrad.compiler.cpu.handwritten_kernels import DIRECT
from minigrad.compiler.cpu.packing import LARGEST, PACK, PACKED_MATMUL, STRIP
from minigrad.compiler.data_movement import destinations
from minigrad.compiler.fuse import FusedKernel, full_shape, is_loop
from minigrad.compiler.ir import Buffer, Op, Value
from minigrad.graph.layouts import Layout
from minigrad.ops import families

Axes = list[int | None]  # for each input of an op and then its output: the axis that is cut, if any

LARGEST_TOTAL, MOST_TOTALS = 32 * 1024, 16  # bytes, and about how many parts of a region each keep one


@dataclass
class Cut:
    """How a step falls into `length` slices that can run in any order."""

    length: int
    axes: dict[Op, Axes]
    multiple: int = 1  # a tile's length must be a multiple of this
    least: int = 1  # and should be at least this
    shared_bytes: int = 0  # what every tile reads again, if that is the reason for `least`
    # For each buffer: whether slice i of the step stays within slice i of the buffer.
    in_order: dict[Buffer, bool] = field(default_factory=dict)


def cycles(step: FusedKernel) -> int:
    """Roughly how long the step takes on one core."""
    op = step.ops[0]
    if step.is_scalar:
        return 20 * len(step.ops)
    if op.family in (families.MATRIX, families.SORT):
        return op.inputs[0].layout.size * 50
    if op.family is DIRECT:
        return op.attrs["cycles"] * math.prod(op.output.shape[:-1])
    if is_loop(op):
        calls = sum(families.calls_a_function(each.primitive) for each in step.ops)
        return math.prod(full_shape(op)) * (len(step.ops) + len(step.outputs) + 2 + 16 * calls) // 12
    if op.family is families.CONTRACTION and op.primitive is not PACK:
        *rows, columns = op.output.shape  # a narrow or a shallow product wastes part of each tile
        return math.prod(rows) * max(columns, 12) * (op.inputs[0].shape[-1] + 8) // 12
    return op.output.buffer.size // 2


def _leading(shape: tuple[int, ...]) -> int | None:
    return next((axis for axis, size in enumerate(shape) if size != 1), None)


def _along(shape: tuple[int, ...], axis: int, value: Value) -> int | None:
    """The axis of `value` that runs along `axis` of the shape that it is broadcast to."""
    own = axis - len(shape) + len(value.shape)
    return own if own >= 0 and value.shape[own] != 1 else None


def find_cut(step: FusedKernel, threads: int) -> Cut | None:
    op = step.ops[0]
    shape = full_shape(op)
    if step.is_scalar or 0 in shape or (axis := _leading(shape)) is None:
        return None
    if is_loop(op):
        cut = Cut(shape[axis], {each: _loop_axes(each) for each in step.ops})
    elif op.family is DIRECT and axis < len(shape) - 1:
        batched = op.attrs["batched"]
        cut = Cut(shape[axis], {op: [*[axis] * batched, *[None] * (len(op.inputs) - batched), axis]})
    elif op.primitive is PACK:
        cut = Cut(op.inputs[0].shape[1], {op: [1, 0]}, multiple=STRIP)
    elif op.family is families.CONTRACTION and op.output.dtype.kind == "f" and op.inputs[0].shape[-1]:
        cut = _product_cut(op, axis, threads)
    elif op.family in (families.GATHER, families.SCATTER) and "outer" in op.attrs:
        cut = Cut(shape[0], {op: [0, *[None] * (len(op.inputs) - 1), 0]})
    elif op.family is families.GATHER and axis < len(op.inputs[1].shape):
        cut = Cut(shape[axis], {op: [None, *[axis] * len(op.inputs)]})
    elif op.family is families.JOIN and all(is_in_order(into, shape[axis], op.output) for into in destinations(op)):
        cut = Cut(shape[axis], {op: [*(_leading(part.shape) for part in op.inputs), axis]})
    else:
        return None
    for each, axes in cut.axes.items():
        for value, own in zip((*each.inputs, each.output), axes):
            in_order = own is not None and cut.multiple == 1 and is_in_order(value.layout, cut.length, value, own)
            cut.in_order[value.buffer] = in_order and cut.in_order.get(value.buffer, True)
    return cut


def _loop_axes(op: Op) -> Axes:
    shape = full_shape(op)
    axis = _leading(shape)
    assert axis is not None
    if op.family is families.REDUCTION:
        return [axis, None if axis in op.axes else _leading(op.output.shape)]
    return [*(_along(shape, axis, value) for value in op.inputs), axis]


def _product_cut(op: Op, axis: int, threads: int) -> Cut:
    (a, b), shape = op.inputs, op.output.shape
    (rows, columns), last = shape[-2:], len(shape) - 1
    if axis < last - 1:
        return Cut(shape[axis], {op: [_along(shape, axis, a), _along(shape, axis, b), axis]})
    by_rows: dict[Op, Axes] = {op: [len(a.shape) - 2, None, last - 1]}
    if op.primitive is PACKED_MATMUL:
        if (size := b.buffer.size * b.dtype.itemsize) > LARGEST and rows < 48 * threads and columns > rows:
            return Cut(columns, {op: [None, 0, last]}, multiple=STRIP, least=64)
        return Cut(rows, by_rows, least=48, shared_bytes=size)
    if _is_deep(op):
        return Cut(a.shape[-1], {op: [1, 0, None]}, least=32)
    # Each tile packs for itself what they all read, so the tiles are few and the smaller side is shared.
    is_row_major = a.layout.strides[-1] == 1
    if columns > rows and (is_row_major or rows < 24 * threads):
        return Cut(columns, {op: [None, len(b.shape) - 1, last]}, multiple=STRIP, least=64 if is_row_major else columns)
    return Cut(rows, by_rows, least=64 if a.shape[-1] <= 256 else 128)


def _is_deep(product: Op) -> bool:
    """Whether it is a small weight's gradient over a long batch. Cut along that, it joins the region of the rows."""
    (a, b), out = product.inputs, product.output
    if len(out.shape) != 2 or out.layout.size * out.dtype.itemsize > LARGEST_TOTAL:
        return False
    (rows, depth), columns = a.shape, b.shape[1]
    is_over_a_batch = (a.layout.strides[1], b.layout.strides[0]) == (rows, columns)
    return is_over_a_batch and depth >= 64 and MOST_TOTALS * rows * columns <= depth * (rows + columns)


def is_in_order(layout: Layout, length: int, whole: Value, axis: int | None = None) -> bool:
    return _is_in_order(layout, length, whole.buffer.size, axis)


@functools.lru_cache(1024)
def _is_in_order(layout: Layout, length: int, total: int, axis: int | None) -> bool:
    axis = _leading(layout.shape) if axis is None else axis
    if axis is None or layout.shape[axis] != length or layout.strides[axis] * length != total:
        return False
    reaches = [(size - 1) * stride for i, (size, stride) in enumerate(zip(*layout[:2])) if i != axis]
    lowest, highest = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
    return layout.offset + lowest >= 0 and layout.offset + highest < layout.strides[axis]


@functools.lru_cache(1024)
def shortened(layout: Layout, axis: int, length: int) -> Layout:
    return Layout.of((*layout.shape[:axis], length, *layout.shape[axis + 1 :]), layout.strides, layout.offset)


def shortened_places(join: Op, length: int) -> list[Layout]:
    """Where the parts of a join go, if it has only `length` slices."""
    return [shortened(into, _leading(into.shape) or 0, length) for into in destinations(join)]


def tile_of(
    step: FusedKernel, cut: Cut, pitch: int, length: int, stand_in: Callable[[Buffer, int, int], Buffer]
) -> FusedKernel:
    """The step on `length` slices, where tiles start `pitch` slices apart.

    `stand_in(buffer, stride, size)` gives the buffer that takes the place of one whose tiles lie `stride` apart.
    """
    ops, outputs = [], []
    for op, axes in cut.axes.items():
        values = []
        for (buffer, layout), axis in zip((*op.inputs, op.output), axes):
            stride = 0 if axis is None else layout.strides[axis]
            layout = layout if axis is None else shortened(layout, axis, length)
            values.append(Value(stand_in(buffer, stride * pitch, stride * length), layout))
        *inputs, output = values
        attrs = op.attrs | {"per_tile": op.output.buffer.size // cut.length * pitch}
        if op.family is families.CONTRACTION:
            attrs["add"] = axes[-1] is None
        if op.family is families.JOIN:
            attrs["into"] = shortened_places(op, length)
        ops.append(Op(op.primitive, tuple(inputs), attrs, output))
        if op.output.buffer in step.outputs:
            outputs.append(output.buffer)
    accumulates = any(axes[-1] is None for axes in cut.axes.values())
    return replace(step, ops=ops, outputs=outputs, accumulates=accumulates)
