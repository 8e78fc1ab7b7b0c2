"""A pass that keeps long float32 sums accurate, by adding them up in float64.

Each addition to a running total rounds by a fraction of that total, so the error grows with the number of terms that
are added one after another. `core/sums.py` says how many terms are too many, and eager mode follows the same limits.
An op that exceeds them is computed in float64, and its result is rounded once:

    before                                    after
                                              t0: float64[1000, 8] = copy(x[1000, 8])
                                              t1: float64[8] = sum(t0[1000, 8], axis=0)
    y: float32[8] = sum(x[1000, 8], axis=0)   y: float32[8] = copy(t1[8])

A matrix product with a very long inner axis stays in float32, but that axis is cut into segments, and only the results
of the segments are added up in float64.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minigrad.compiler.data_movement import are_apart, destinations
from minigrad.compiler.ir import Kind, Op, Value, copy_into
from minigrad.core import CPU, DType, Primitive, float32, float64, sums
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL, SUM
from minigrad.ops.copies import COPY
from minigrad.ops.cumulative import CUMSUM
from minigrad.ops.data_movement import JOIN, SCATTER


def widen_long_sums(ops: list[Op]) -> list[Op]:
    """Rewrite each float32 op that adds up too many terms in a row, so that it adds them up in float64."""
    result: list[Op] = []

    def emit(
        primitive: Primitive, inputs: Sequence[Value], shape: tuple[int, ...], dtype: DType, /, **attrs: object
    ) -> Value:
        out = Value.new(Kind.TEMPORARY, shape, dtype, device=inputs[0].buffer.device)
        result.append(Op(primitive, tuple(inputs), attrs, out))
        return out

    def widened(value: Value) -> Value:
        return emit(COPY, [value], value.shape, float64, dtype=float64) if value.dtype == float32 else value

    for op in ops:
        shape = op.output.shape
        if op.output.dtype == float32 and _terms_in_a_row(op) > sums.SHORT_SUM:
            total = emit(op.primitive, list(map(widened, op.inputs)), shape, float64, **op.attrs)
        elif op.output.dtype == float32 and op.primitive is MATMUL and op.inputs[0].shape[-1] > sums.DEEP_PRODUCT:
            length = sums.DEEP_PRODUCT // 4
            count, rest = divmod(op.inputs[0].shape[-1], length)
            full = emit(MATMUL, _segments(op, 0, count, length), (count, *shape), float32)
            last = emit(MATMUL, _segments(op, count * length, 1, rest), (1, *shape), float32)
            subtotals = [emit(SUM, [widened(x)], shape, float64, axis=(0,), keepdims=False) for x in (full, last)]
            total = emit(ADD, subtotals, shape, float64)
        else:
            result.append(op)
            continue
        result.append(copy_into(total, op.output))
    return result


def _terms_in_a_row(op: Op) -> int:
    """Return the most terms that the op may add to one running total, or 0 if this pass should leave the op alone."""
    first = op.inputs[0]
    # A GPU's sums are left alone: it adds in a tree, which is accurate already, and it may be slow at float64.
    if op.primitive is SUM and first.buffer.device is CPU:
        is_dense = first.layout.strides == Layout.dense(first.shape).strides
        return sums.terms_in_a_row(first.shape, op.axes, is_dense)
    if op.primitive is CUMSUM and first.buffer.device is not CPU:  # the CPU's kernel keeps its total in a double
        return first.shape[op.axes[0]]
    if op.primitive is SCATTER and op.attrs["add"]:
        # Two terms land on the same element only if every index array repeats. The attribute "outer" is the number of
        # axes that come before the indexed ones.
        indexed_sizes = op.output.shape[op.attrs.get("outer", 0) :]
        return min(map(_most_repeats, op.inputs[1:], indexed_sizes))
    # A join writes each input to a slice of the output. With "add", the slices may overlap, and there they add up.
    is_long_join = op.primitive is JOIN and op.attrs["add"] and len(op.inputs) > sums.SHORT_SUM
    if is_long_join and not are_apart(destinations(op), op.output.buffer.size):
        return len(op.inputs)
    return 0


def _most_repeats(index: Value, size: int) -> int:
    """Return how often an index array can name one position on an axis of that size. Unknown indices may all agree."""
    if index.buffer.array is None or not index.layout.size:
        return index.layout.size
    return np.bincount(index.layout.view(index.buffer.array).ravel() % size).max()


def _segments(product: Op, start: int, count: int, length: int) -> list[Value]:
    """Return views of both operands of a product, with their inner axis cut into `count` segments of `length`.

    The first segment begins at position `start` of the inner axis. The segments lie along a new first axis, so one
    batched product multiplies all the pairs.
    """
    operands = []
    for (buffer, (shape, strides, offset)), inner_axis in zip(product.inputs, (-1, -2)):
        stride = strides[inner_axis]
        segment_shape = list(shape)
        segment_shape[inner_axis] = length
        missing_axes = len(product.output.shape) - len(shape)  # batch axes along which this operand is broadcast
        new_shape = (count, *[1] * missing_axes, *segment_shape)
        new_strides = (stride * length, *[0] * missing_axes, *strides)
        operands.append(Value(buffer, Layout.of(new_shape, new_strides, offset + start * stride)))
    return operands
