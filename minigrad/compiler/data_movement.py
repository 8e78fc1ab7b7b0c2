"""Kernels that only move elements: joins, gathers and scatters. `kind` decides between C and CUDA."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minigrad.compiler.c_text import KernelSource, merge_axes, subscript
from minigrad.compiler.ir import Buffer, Op, Value
from minigrad.graph.layouts import OVERWRITE, Layout, view_layout
from minigrad.ops.data_movement import SLICE


def zero(kind: type[KernelSource], out: Buffer) -> KernelSource:
    kernel = kind("zero", f"{out.size} zeros", [out])
    if out.size:
        kernel.body = kernel.each([out.size], [f"{kernel.pointer(out)}[i0] = 0;"])
    return kernel


def move(kind: type[KernelSource], source: Value, out: Buffer, into: Layout, operator: str) -> KernelSource:
    kernel = kind("move", f"slice {operator} values over {into.shape}", [out])
    if into.size:
        strides = source.layout.strides_over(into.shape)
        shape, merged = merge_axes(into.shape, [into.strides, strides])
        target = f"{kernel.pointer(out, into.offset)}[{subscript(merged[into.strides])}]"
        kernel.body = kernel.each(shape, [f"{target} {operator} {kernel.read(source, subscript(merged[strides]))};"])
    return kernel


def destinations(op: Op) -> list[Layout]:
    """Where in its output each input of a join goes."""
    if "into" in op.attrs:
        return op.attrs["into"]
    return [layout for key in op.attrs["keys"] if (layout := view_layout(SLICE, op.output.layout, {"key": key}))]


def join(kind: type[KernelSource], op: Op) -> list[KernelSource]:
    out, places = op.output.buffer, destinations(op)
    overlaps = op.attrs["add"] and not are_apart(places, out.size)
    has_gaps = overlaps or sum(into.size for into in places) < out.size
    moves = [move(kind, part, out, into, "+=" if overlaps else "=") for part, into in zip(op.inputs, places)]
    return [zero(kind, out), *moves] if has_gaps else moves


def are_apart(places: list[Layout], size: int) -> bool:
    """Whether no two slices share an element. Then they are copied, not added to zeros."""
    if len(places) == 1 or sum(into.size for into in places) > size:
        return len(places) == 1
    covered = np.zeros(size, bool)
    for into in places:
        into.view(covered)[...] = True
    return np.count_nonzero(covered) == sum(into.size for into in places)


def indexed(
    kernel: KernelSource, table: Value, indices: Sequence[Value], rows: Value, outer: int = 0
) -> tuple[str, str]:
    """One element of `table[*indices]` and the matching one of `rows`, in a loop over the shape of `rows`."""
    count, depth, strides = outer + len(indices), outer + len(indices[0].shape), table.layout.strides
    places = [
        f"mg_wrap({kernel.read(index, subscript(index.layout.strides, outer))}, {size}) * {stride}"
        for index, size, stride in zip(indices, table.shape[outer:], strides[outer:])
    ]
    element = kernel.read(
        table, " + ".join([*places, subscript((*strides[:outer], *[0] * (depth - outer), *strides[count:]))])
    )
    return element, kernel.read(rows, subscript(rows.layout.strides))


def gather(kind: type[KernelSource], op: Op) -> list[KernelSource]:
    table, *indices = op.inputs
    kernel = kind("gather", f"gather of {op.output.shape} in {table.shape}", [op.output.buffer])
    if op.output.buffer.size and table.layout.size:
        element, row = indexed(kernel, table, indices, op.output, op.attrs.get("outer", 0))
        kernel.body = kernel.each(op.output.shape, [f"{row} = {element};"])
    return [kernel]


def scatter(kind: type[KernelSource], op: Op) -> list[KernelSource]:
    out = op.output.buffer
    if op.primitive is OVERWRITE:
        (old, values, *indices), table, add = op.inputs, Value(out, op.attrs["into"]), "add" in op.attrs
        start = [] if op.attrs.get("in_place") else [move(kind, old, out, op.output.layout, "=")]
    else:
        (values, *indices), table, add, start = op.inputs, op.output, op.attrs["add"], [zero(kind, out)]
    if not indices:
        return [*start, move(kind, values, out, table.layout, "=")]
    kernel = kind("scatter", f"scatter of {values.shape} in {table.shape}", [out])
    if values.layout.size and table.layout.size:
        element, row = indexed(kernel, table, indices, values, op.attrs.get("outer", 0))
        kernel.body = kernel.scatter(values, len(indices[0].shape), element, row, add)
    return [*start, kernel]
