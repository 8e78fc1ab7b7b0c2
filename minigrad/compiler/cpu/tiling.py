"""Cutting one fused kernel into tiles, which are smaller kernels of the same kind that can run in any order.

Take `y = x @ w`, with `x` of shape (1000, 64). Row i of `y` needs only row i of `x`, so the product falls into 1000
independent **slices**. A **tile** is a run of neighbouring slices, such as `y[200:300] = x[200:300] @ w`. A `Cut`
records how the kernel is sliced: here `x` and `y` are cut along axis 0, and `w` is not cut, as each tile reads it all.

If an output is not cut, the kernel sums across the slices, as in `x.sum(0)`. Each tile then adds to a running total.

A kernel uses a buffer **in order** if slice i of the kernel touches only the i-th of that many equal blocks of the
buffer's memory. Above, `x` is used in order, but `x[::-1]` would not be. One kernel can pass a buffer to another tile
by tile only if both use it in order.

A **region** is a group of kernels that all run on one tile before the next tile begins. `regions.py` calls `find_cut`
to learn which kernels can form one, and `region_tiles.py` calls `tile_of`. To **pack** a matrix is to copy it into the
order in which a product reads it, one strip of columns after another (see `packing.py`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from minigrad.compiler.cpu import factorisations, fourier, sorting
from minigrad.compiler.cpu.handwritten_kernels import HANDWRITTEN
from minigrad.compiler.cpu.packing import CACHED_MATRIX_BYTES, PACK, PACKED_MATMUL, STRIP_COLUMNS
from minigrad.compiler.data_movement import destinations
from minigrad.compiler.fuse import FusedKernel, full_shape, is_fusible
from minigrad.compiler.ir import Buffer, Op, Value
from minigrad.graph.layouts import Layout
from minigrad.ops import families

# For each input of an op, and then for its output: the axis that is cut, or None if that operand is not cut.
CutAxes = list[int | None]

# A product is cut along its summed axis only if its result has at most this many bytes.
MAX_TOTAL_BYTES = 32 * 1024
# About this many copies of such a result exist. A region's tiles are divided into parts for the threads to take, and
# each part keeps a running total of its own.
TYPICAL_TOTAL_COPIES = 16


@dataclass
class Cut:
    """How a kernel falls into slices that can run in any order.

    Attributes:
        length: The number of slices.
        axes: For each op of the kernel, the axes along which its operands are cut.
        multiple: The number of slices in a tile must be a multiple of this.
        min_slices: A tile should have at least this many slices, or it runs inefficiently.
        shared_bytes: The size of an operand that every tile reads in full, if that is the reason for `min_slices`.
        in_order: For each buffer, whether slice i of the kernel stays within slice i of the buffer.
    """

    length: int
    axes: dict[Op, CutAxes]
    multiple: int = 1
    min_slices: int = 1
    shared_bytes: int = 0
    in_order: dict[Buffer, bool] = field(default_factory=dict)


def estimate_cycles(kernel: FusedKernel) -> int:
    """Return a rough estimate of the clock cycles that the kernel takes on one core."""
    op = kernel.ops[0]
    if kernel.is_scalarised:  # tiny ops, written out element by element with no loop
        return 20 * len(kernel.ops)
    if op.family is families.MATRIX:
        return factorisations.estimate_cycles(op)
    if op.family is families.SORT:
        return sorting.estimate_cycles(op)
    if op.family is fourier.FOURIER_KERNEL:
        return fourier.estimate_cycles(op)
    if op.family is families.CUMULATIVE:
        return op.output.layout.size * 2
    if op.family is HANDWRITTEN:
        return op.attrs["cycles"] * math.prod(op.output.shape[:-1])
    if is_fusible(op):
        # A function such as exp counts as 16 more ops, and vectors get through about 12 ops in a cycle.
        function_calls = sum(families.calls_a_function(each.primitive) for each in kernel.ops)
        ops_per_element = len(kernel.ops) + len(kernel.outputs) + 2 + 16 * function_calls
        return math.prod(full_shape(op)) * ops_per_element // 12
    if op.family is families.CONTRACTION and op.primitive is not PACK:
        # Few columns or a short summed axis waste some of the vectors' work, so both sizes are padded here.
        *rows, columns = op.output.shape
        depth = op.inputs[0].shape[-1]
        return math.prod(rows) * max(columns, 12) * (depth + 8) // 12
    return op.output.buffer.size // 2


def _leading_axis(shape: tuple[int, ...]) -> int | None:
    """Return the first axis whose size is not 1, or None if there is no such axis."""
    return next((axis for axis, size in enumerate(shape) if size != 1), None)


def _matching_axis(shape: tuple[int, ...], axis: int, value: Value) -> int | None:
    """Return the axis of `value` that becomes `axis` when it is broadcast to `shape`, or None if it repeats there."""
    own_axis = axis - len(shape) + len(value.shape)
    return own_axis if own_axis >= 0 and value.shape[own_axis] != 1 else None


def find_cut(kernel: FusedKernel, threads: int) -> Cut | None:
    """Return how to cut the kernel, usually along its leading axis, or None if it must run whole."""
    op = kernel.ops[0]
    shape = full_shape(op)
    axis = _leading_axis(shape)
    if kernel.is_scalarised or 0 in shape or axis is None:
        return None
    if op.family is families.SORT and not sorting.has_kernel(op):
        return None

    if is_fusible(op):
        cut = Cut(shape[axis], {each: _loop_axes(each) for each in kernel.ops})
    elif op.family is HANDWRITTEN and axis < len(shape) - 1:
        # The first `batched` inputs have the batch's axes. The others, such as filters, serve the whole batch.
        batched = op.attrs["batched"]
        cut = Cut(shape[axis], {op: [*[axis] * batched, *[None] * (len(op.inputs) - batched), axis]})
    elif op.family in (families.CUMULATIVE, families.SORT) and axis not in op.axes:
        cut = Cut(shape[axis], {op: [axis, axis]}, min_slices=8)
    elif op.family is fourier.FOURIER_KERNEL and (found := fourier.axes_to_cut(op)):
        input_axis, axis, min_slices = found
        cut = Cut(shape[axis], {op: [input_axis, None, axis]}, min_slices=min_slices)
    elif op.primitive is PACK:
        # The columns of a matrix run along the first axis of its packed copy.
        cut = Cut(op.inputs[0].shape[1], {op: [1, 0]}, multiple=STRIP_COLUMNS)
    elif op.family is families.CONTRACTION and op.output.dtype.kind == "f" and op.inputs[0].shape[-1]:
        cut = _product_cut(op, axis, threads)
    elif op.family in (families.GATHER, families.SCATTER) and "outer" in op.attrs:
        # As in `x[:, index]`: the data is cut along an axis that is not indexed, and each tile reads all the indices.
        # The attribute "outer" is the number of axes that come before the indexed ones.
        cut = Cut(shape[0], {op: [0, *[None] * (len(op.inputs) - 1), 0]})
    elif op.family is families.GATHER and axis < len(op.inputs[1].shape):
        # As in `table[index]`: the indices are cut, and each tile may read any row of the table.
        cut = Cut(shape[axis], {op: [None, *[axis] * len(op.inputs)]})
    elif op.family is families.JOIN and all(is_in_order(into, shape[axis], op.output) for into in destinations(op)):
        cut = Cut(shape[axis], {op: [*(_leading_axis(part.shape) for part in op.inputs), axis]})
    else:
        return None

    # A buffer that the kernel uses several times is in order only if each use is.
    for each, axes in cut.axes.items():
        for value, cut_axis in zip((*each.inputs, each.output), axes):
            in_order = (
                cut_axis is not None and cut.multiple == 1 and is_in_order(value.layout, cut.length, value, cut_axis)
            )
            cut.in_order[value.buffer] = in_order and cut.in_order.get(value.buffer, True)
    return cut


def _loop_axes(op: Op) -> CutAxes:
    """Return the axes at which an element-wise op or a reduction is cut, when its loop is cut at the leading axis."""
    shape = full_shape(op)
    axis = _leading_axis(shape)
    assert axis is not None
    if op.family is families.REDUCTION:
        return [axis, None if axis in op.axes else _leading_axis(op.output.shape)]
    return [*(_matching_axis(shape, axis, value) for value in op.inputs), axis]


def _product_cut(op: Op, axis: int, threads: int) -> Cut:
    """Choose whether to cut `a @ b` by its batch, its rows, its columns or its summed axis.

    `axis` is the leading axis of the result.
    """
    a, b = op.inputs
    shape = op.output.shape
    rows, columns = shape[-2:]
    row_axis, column_axis = len(shape) - 2, len(shape) - 1
    if axis < row_axis:  # a batch of matrices
        return Cut(shape[axis], {op: [_matching_axis(shape, axis, a), _matching_axis(shape, axis, b), axis]})

    by_rows: dict[Op, CutAxes] = {op: [len(a.shape) - 2, None, row_axis]}
    if op.primitive is PACKED_MATMUL:
        packed_bytes = b.buffer.size * b.dtype.itemsize
        if packed_bytes > CACHED_MATRIX_BYTES and rows < 48 * threads and columns > rows:
            # With few rows and a large weight, each tile takes some of the weight's columns.
            return Cut(columns, {op: [None, 0, column_axis]}, multiple=STRIP_COLUMNS, min_slices=64)
        return Cut(rows, by_rows, min_slices=48, shared_bytes=packed_bytes)
    if _is_small_gradient_over_long_batch(op):
        return Cut(a.shape[-1], {op: [1, 0, None]}, min_slices=32)

    # Each tile has to pack the operand that is not cut. So the tiles are few, and that operand is the smaller one.
    is_row_major = a.layout.strides[-1] == 1
    if columns > rows and (is_row_major or rows < 24 * threads):
        by_columns: dict[Op, CutAxes] = {op: [None, len(b.shape) - 1, column_axis]}
        return Cut(columns, by_columns, multiple=STRIP_COLUMNS, min_slices=64 if is_row_major else columns)
    return Cut(rows, by_rows, min_slices=64 if a.shape[-1] <= 256 else 128)


def _is_small_gradient_over_long_batch(product: Op) -> bool:
    """Return whether the product looks like `x.T @ grad`, the gradient of a small weight, summed over a long batch.

    Such a product is cut along the batch, so that it can join the region that computes `x` and `grad`.
    """
    a, b = product.inputs
    out = product.output
    if len(out.shape) != 2 or out.layout.size * out.dtype.itemsize > MAX_TOTAL_BYTES:
        return False
    rows, depth = a.shape
    columns = b.shape[1]
    sums_over_a_batch = (a.layout.strides[1], b.layout.strides[0]) == (rows, columns)
    totals_fit_in_inputs = TYPICAL_TOTAL_COPIES * rows * columns <= depth * (rows + columns)
    return sums_over_a_batch and depth >= 64 and totals_fit_in_inputs


def is_in_order(layout: Layout, length: int, whole: Value, axis: int | None = None) -> bool:
    """Return whether slice i of `layout` lies within the i-th of `length` equal blocks of the buffer of `whole`.

    The slices are taken along `axis`, which by default is the leading axis.
    """
    return _is_in_order(layout, length, whole.buffer.size, axis)


@functools.lru_cache(1024)
def _is_in_order(layout: Layout, length: int, buffer_size: int, axis: int | None) -> bool:
    axis = _leading_axis(layout.shape) if axis is None else axis
    if axis is None or layout.shape[axis] != length or layout.strides[axis] * length != buffer_size:
        return False
    # The slices are one block apart, so it is enough to check that the first slice lies in the first block.
    spans = [(size - 1) * stride for i, (size, stride) in enumerate(zip(layout.shape, layout.strides)) if i != axis]
    lowest = layout.offset + sum(min(0, span) for span in spans)
    highest = layout.offset + sum(max(0, span) for span in spans)
    return lowest >= 0 and highest < layout.strides[axis]


@functools.lru_cache(1024)
def shortened(layout: Layout, axis: int, length: int) -> Layout:
    """Return the layout of the first `length` slices along `axis`."""
    return Layout.of((*layout.shape[:axis], length, *layout.shape[axis + 1 :]), layout.strides, layout.offset)


def shortened_destinations(join: Op, length: int) -> list[Layout]:
    """Return where the inputs of a join go in its output, if the join covers only `length` slices."""
    return [shortened(into, _leading_axis(into.shape) or 0, length) for into in destinations(join)]


def tile_of(
    kernel: FusedKernel, cut: Cut, spacing: int, length: int, tile_buffer: Callable[[Buffer, int, int], Buffer]
) -> FusedKernel:
    """Return the kernel that computes one tile of `kernel`.

    Args:
        kernel: The whole kernel.
        cut: How it is sliced.
        spacing: The number of slices from the start of one tile to the start of the next.
        length: The number of slices in this tile. It equals `spacing`, except in a shorter last tile.
        tile_buffer: `tile_buffer(buffer, stride, size)` gives the buffer that the tile uses in place of `buffer`, whose
            tiles lie `stride` elements apart and hold `size` elements. Both are 0 for a buffer that is not cut.
    """
    ops, outputs = [], []
    for op, axes in cut.axes.items():
        operands = []
        for (buffer, layout), axis in zip((*op.inputs, op.output), axes):
            stride = 0
            if axis is not None:
                stride = layout.strides[axis]
                layout = shortened(layout, axis, length)
            operands.append(Value(tile_buffer(buffer, stride * spacing, stride * length), layout))
        *inputs, output = operands
        # An op that depends on an element's position, as a random draw does, needs to know where its tile starts.
        attrs = op.attrs | {"per_tile": op.output.buffer.size // cut.length * spacing}
        if op.family is families.CONTRACTION:
            attrs["add"] = axes[-1] is None
        if op.family is families.JOIN:
            attrs["into"] = shortened_destinations(op, length)
        ops.append(Op(op.primitive, tuple(inputs), attrs, output))
        if op.output.buffer in kernel.outputs:
            outputs.append(output.buffer)
    accumulates = any(axes[-1] is None for axes in cut.axes.values())
    return replace(kernel, ops=ops, outputs=outputs, accumulates=accumulates)
