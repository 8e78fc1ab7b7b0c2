"""A pass that splits a transposed read in two, where its stride would make the cache useless. `plans.py` runs it.

An address decides which **set** of the cache can hold it, and a set holds only about a dozen lines. Addresses that lie
a multiple of 4,096 bytes apart all belong to the same set. Take a float32 `x` of shape (24, 128, 128), and a loop that
reads `x.transpose(1, 2, 0)`. Its innermost loop visits 24 addresses that are 65,536 bytes apart. Each line has been
pushed out of the cache before the loop comes back for the line's next element, so every read misses.

So `x` is first copied into the order `x.transpose(1, 0, 2)`, which moves whole rows and is quick. What remains to be
transposed is a small contiguous matrix of 24 by 128 at a time.
"""

from __future__ import annotations

from dataclasses import replace

from minigrad.compiler.ir import Kind, Op, Value, copy_into
from minigrad.graph.layouts import Layout
from minigrad.ops import families

# Addresses that are a multiple of this many bytes apart share a set of the fastest cache, which has this many lines.
SET_SPACING = 4096
LINES_IN_A_SET = 12
# A row is worth copying by itself if it has at least this many elements.
MIN_ROW = 16


def avoid_cache_conflicts(ops: list[Op]) -> list[Op]:
    """Return the ops with a copy in front of each element-wise op whose reads would crowd a set of the cache."""
    result = []
    for op in ops:
        if op.family is families.ELEMENTWISE and any(map(_has_conflicts, op.inputs)):
            inputs = []
            for x in op.inputs:
                if _has_conflicts(x):
                    copy, x = _with_rows_together(x)
                    result.append(copy)
                inputs.append(x)
            op = replace(op, inputs=tuple(inputs))
        result.append(op)
    return result


def _has_conflicts(x: Value) -> bool:
    """Return whether the last axis of `x` crowds one set of the cache, and a copy of whole rows would cure that."""
    shape, strides, _ = x.layout
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(long_axes) < 3 or shape[-1] <= LINES_IN_A_SET or 1 not in strides:
        return False
    if any(strides[axis] == 0 for axis in long_axes):  # a copy of a broadcast tensor would be larger than the tensor
        return False
    row_length = shape[strides.index(1)]
    apart_now, apart_in_a_copy = strides[-1] * x.dtype.itemsize, row_length * x.dtype.itemsize
    return row_length >= MIN_ROW and apart_now % SET_SPACING == 0 and apart_in_a_copy % SET_SPACING != 0


def _with_rows_together(x: Value) -> tuple[Op, Value]:
    """Return an op that copies `x` with its contiguous axis last, and the view of that copy which equals `x`."""
    shape, strides, offset = x.layout
    order = sorted(range(len(shape)), key=lambda axis: strides[axis] == 1)
    rows = Layout(tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order), offset)
    copy = Value.new(Kind.TEMPORARY, rows.shape, x.dtype)
    view = Layout(shape, tuple(copy.layout.strides[order.index(axis)] for axis in range(len(shape))))
    return copy_into(Value(x.buffer, rows), copy), Value(copy.buffer, view)
