"""Lowering gathers and scatters along an inner axis, as in `x[:, :, index]`, so that they follow the order of memory.

A gather indexes the first axes of its *table*, the array that it reads. So `x[:, :, index]` is traced as a transpose
that brings the last axis to the front, and then a gather. Done literally, that would cross the whole array once for
each index:

    for k: for i: for j: out[k, i, j] = x[i, j, index[k]]

This file puts the loops over i and j back outside, and returns a transposed view of the result:

    for i: for j: for k: out[i, j, k] = x[i, j, index[k]]

The new op's attribute "outer" says how many axes come before the indexed ones, in its input and its output alike.
The file also lowers `x.at[...].max` and `.min` to a single pass. Importing it registers all this with
`compiler/lowering.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from minigrad.compiler.data_movement import COMBINING_SCATTER
from minigrad.compiler.ir import Value
from minigrad.compiler.lowering import Lowering
from minigrad.core import CPU, Attrs, Primitive
from minigrad.core.kernel_registry import register
from minigrad.graph.graphs import Var
from minigrad.graph.layouts import Layout
from minigrad.ops.at import SCATTER_EXTREME
from minigrad.ops.data_movement import GATHER, SCATTER
from minigrad.ops.piecewise import MAXIMUM, MINIMUM
from minigrad.ops.views import inverse_order

# If a scatter's result is more than this many times the size of its input, it keeps the order that its readers expect.
MAX_SCATTER_GROWTH = 4


def _lower_in_memory_order(
    primitive: Primitive, lowering: Lowering, inputs: Sequence[Value], attrs: Attrs, shape: tuple[int, ...]
) -> list[Value] | None:
    """Emit a reordered gather or scatter whose result has this shape, or return None if the usual order is as good."""
    x, *indices = inputs
    # A gather turns the indexed axes of a table into the axes of the index arrays, and a scatter does the opposite.
    # Either way, it replaces the first `leading_in` axes of its input by the first `leading_out` axes of its result.
    # The axes after those pass through unchanged, and are counted from 0 below.
    indexed_axis_count, index_ndim = len(indices), len(indices[0].shape)
    if primitive is GATHER:
        leading_in, leading_out = indexed_axis_count, index_ndim
    else:
        leading_in, leading_out = index_ndim, indexed_axis_count
    if indices[0].layout.size < 2:
        return None
    strides = [abs(stride) for stride in x.layout.strides]
    longest_leading_stride = max(strides[:leading_in])
    if not longest_leading_stride:
        return None

    # An axis belongs outside if it takes longer strides through memory than all the leading axes do.
    other_strides = strides[leading_in:]
    outer = [i for i, stride in enumerate(other_strides) if stride > longest_leading_stride]
    outer.sort(key=lambda i: -other_strides[i])
    if not outer or (primitive is not GATHER and math.prod(shape) > MAX_SCATTER_GROWTH * x.layout.size):
        return None
    inner = [i for i in range(len(other_strides)) if i not in outer]

    def axis_order(leading: int) -> tuple[int, ...]:
        return (*(leading + i for i in outer), *range(leading), *(leading + i for i in inner))

    input_order, output_order = axis_order(leading_in), axis_order(leading_out)
    out = Var(tuple(shape[axis] for axis in output_order), x.dtype, CPU)
    (result,) = lowering.emit(primitive, [_permuted(x, input_order), *indices], attrs | {"outer": len(outer)}, out)
    return [_permuted(result, inverse_order(output_order))]


def _permuted(x: Value, axes: Sequence[int]) -> Value:
    """Return a view of `x.transpose(axes)`."""
    shape = tuple(x.layout.shape[axis] for axis in axes)
    strides = tuple(x.layout.strides[axis] for axis in axes)
    return Value(x.buffer, Layout(shape, strides, x.layout.offset))


def _lower_scatter_extreme(lowering: Lowering, x: Value, values: Value, places: Value, largest: bool) -> list[Value]:
    attrs = {"combine": (MAXIMUM if largest else MINIMUM).kernel}
    return lowering.emit(COMBINING_SCATTER, [x, values, places], attrs, Var(x.shape, x.dtype, CPU))


register(SCATTER_EXTREME, "c", _lower_scatter_extreme)
register(GATHER, "c", partial(_lower_in_memory_order, GATHER))
register(SCATTER, "c", partial(_lower_in_memory_order, SCATTER))
