"""Gathers and scatters along an inner axis, as in `x[:, :, index]`, in the order of the memory.

Indexing moves that axis to the front, which would have the kernel cross the whole array for each index. With the
attribute `outer`, so many axes stay in front of the indexed ones, in the table and in its rows alike.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from minigrad.compiler.ir import Value
from minigrad.core import CPU, Primitive
from minigrad.core.kernel_registry import register
from minigrad.graph.graphs import Var
from minigrad.graph.layouts import Layout
from minigrad.ops.data_movement import GATHER, SCATTER
from minigrad.ops.views import inverse_order

MOST_GROWTH = 4  # a scatter into a larger table keeps the table's own order, which its readers expect


def _lower_in_order(
    primitive: Primitive, lowering: Any, inputs: Sequence[Value], attrs: dict[str, Any], shape: tuple[int, ...]
) -> list[Value] | None:
    """The result of a gather or a scatter as a view, unless the usual order is as good."""
    x, *indices = inputs
    table, rows = len(indices), len(indices[0].shape)  # how many leading axes each has
    before, after = (table, rows) if primitive is GATHER else (rows, table)
    steps = [abs(stride) for stride in x.layout.strides]
    if indices[0].layout.size < 2 or not (longest := max(steps[:before])):
        return None
    outer = sorted((i for i, step in enumerate(steps[before:]) if step > longest), key=lambda i: -steps[before + i])
    if not outer or (primitive is not GATHER and math.prod(shape) > MOST_GROWTH * x.layout.size):
        return None
    inner = [i for i in range(len(steps) - before) if i not in outer]
    source, result = ([*(n + i for i in outer), *range(n), *(n + i for i in inner)] for n in (before, after))
    out = Var(tuple(shape[axis] for axis in result), x.dtype, CPU)
    (made,) = lowering.emit(primitive, [_permuted(x, source), *indices], attrs | {"outer": len(outer)}, out)
    return [_permuted(made, inverse_order(tuple(result)))]


def _permuted(x: Value, axes: Sequence[int]) -> Value:
    shape, strides = (tuple(each[axis] for axis in axes) for each in x.layout[:2])
    return Value(x.buffer, Layout(shape, strides, x.layout.offset))


register(GATHER, "c", partial(_lower_in_order, GATHER))
register(SCATTER, "c", partial(_lower_in_order, SCATTER))
