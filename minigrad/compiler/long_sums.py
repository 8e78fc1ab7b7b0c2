"""A pass that moves long sums of float32 into doubles, by the limits in `core/sums.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
    result: list[Op] = []

    def emit(
        primitive: Primitive, inputs: Sequence[Value], shape: tuple[int, ...], dtype: DType, /, **attrs: Any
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
            stretch = sums.DEEP_PRODUCT // 4
            count, rest = divmod(op.inputs[0].shape[-1], stretch)
            parts = emit(MATMUL, stretches(op, 0, count, stretch), (count, *shape), float32)
            last = emit(MATMUL, stretches(op, count * stretch, 1, rest), (1, *shape), float32)
            halves = [emit(SUM, [widened(x)], shape, float64, axis=(0,), keepdims=False) for x in (parts, last)]
            total = emit(ADD, halves, shape, float64)
        else:
            result.append(op)
            continue
        result.append(copy_into(total, op.output))
    return result


def _terms_in_a_row(op: Op) -> int:
    first = op.inputs[0]
    if op.primitive is SUM and first.buffer.device is CPU:  # a GPU adds up in a tree, and may be slow at doubles
        return sums.terms_in_a_row(first.shape, op.axes, first.layout.strides == Layout.dense(first.shape).strides)
    if op.primitive is CUMSUM:
        return first.shape[op.axes[0]]
    if op.primitive is SCATTER and op.attrs["add"]:
        return min(map(_most_repeats, op.inputs[1:], op.output.shape[op.attrs.get("outer", 0) :]))
    is_long_join = op.primitive is JOIN and op.attrs["add"] and len(op.inputs) > sums.SHORT_SUM
    return len(op.inputs) if is_long_join and not are_apart(destinations(op), op.output.buffer.size) else 0


def _most_repeats(index: Value, size: int) -> int:
    if index.buffer.array is None or not index.layout.size:
        return index.layout.size
    return np.bincount(index.layout.view(index.buffer.array).ravel() % size).max()


def stretches(op: Op, start: int, count: int, length: int) -> list[Value]:
    """Both sides of a product, with `count` stretches of the inner axis as a new first axis."""
    sides = []
    for (buffer, (shape, strides, offset)), axis in zip(op.inputs, (-1, -2)):
        sizes, padding = list(shape), len(op.output.shape) - len(shape)
        sizes[axis], step = length, strides[axis]
        steps = (step * length, *[0] * padding, *strides)
        sides.append(Value(buffer, Layout.of((count, *[1] * padding, *sizes), steps, offset + start * step)))
    return sides
