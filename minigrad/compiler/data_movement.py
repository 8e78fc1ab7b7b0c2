"""Source code for the kernels that only move elements: joins, gathers and scatters.

- A **join** writes each of its inputs into a slice of its output, as `concatenate` does.
- A **gather** reads at index arrays: `out = table[indices]`.
- A **scatter** writes or adds at index arrays: `table[indices] = values`. An **overwrite** is a scatter into a copy
  of an existing tensor. It is how a graph records an in-place write.

All targets use these functions. Their argument `source_type` is `KernelSource` for C or `CudaKernelSource` for CUDA,
and it decides whether the elements are visited by nested loops or by threads.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minigrad.compiler.c_text import KernelSource, merge_axes, subscript
from minigrad.compiler.ir import Buffer, Op, Value
from minigrad.core import Primitive
from minigrad.graph.layouts import OVERWRITE, Layout, view_layout
from minigrad.ops import families
from minigrad.ops.data_movement import SLICE

# A copy of the first input, in which each element at the indices is combined with its value by the C expression in the
# attribute "combine". Only the CPU has it, since a GPU's threads would race each other at a repeated index.
COMBINING_SCATTER = Primitive("combining scatter", families.SCATTER, None)


def zero(source_type: type[KernelSource], out: Buffer) -> KernelSource:
    """Return a kernel that fills `out` with zeros."""
    kernel = source_type("zero", f"{out.size} zeros", [out])
    if out.size:
        kernel.body = kernel.each([out.size], [f"{kernel.pointer(out)}[i0] = 0;"])
    return kernel


def move(source_type: type[KernelSource], values: Value, out: Buffer, into: Layout, operator: str) -> KernelSource:
    """Return a kernel that broadcasts `values` into the slice `into` of `out`. `operator` is "=" or "+="."""
    kernel = source_type("move", f"slice {operator} values over {into.shape}", [out])
    if into.size:
        strides = values.layout.strides_over(into.shape)
        shape, merged = merge_axes(into.shape, [into.strides, strides])
        target = f"{kernel.pointer(out, into.offset)}[{subscript(merged[into.strides])}]"
        kernel.body = kernel.each(shape, [f"{target} {operator} {kernel.read(values, subscript(merged[strides]))};"])
    return kernel


def destinations(op: Op) -> list[Layout]:
    """Return, for each input of a join, the slice of the output that it goes to."""
    if "into" in op.attrs:
        return op.attrs["into"]
    layouts = [view_layout(SLICE, op.output.layout, {"key": key}) for key in op.attrs["keys"]]
    return [layout for layout in layouts if layout]


def join(source_type: type[KernelSource], op: Op) -> list[KernelSource]:
    """Return the kernels for a join. The output is zeroed first if the slices overlap or leave gaps."""
    out, slices = op.output.buffer, destinations(op)
    overlaps = op.attrs["add"] and not are_apart(slices, out.size)
    needs_zeros = overlaps or sum(into.size for into in slices) < out.size
    moves = [move(source_type, part, out, into, "+=" if overlaps else "=") for part, into in zip(op.inputs, slices)]
    return [zero(source_type, out), *moves] if needs_zeros else moves


def are_apart(slices: list[Layout], size: int) -> bool:
    """Return whether no two of these slices, in a buffer of `size` elements, share an element.

    A join can then copy each of its inputs, instead of adding it to zeros.
    """
    if len(slices) == 1:
        return True
    total = sum(into.size for into in slices)
    if total > size:
        return False
    covered = np.zeros(size, bool)
    for into in slices:
        into.view(covered)[...] = True
    return np.count_nonzero(covered) == total


def indexed(
    kernel: KernelSource, table: Value, indices: Sequence[Value], rows: Value, outer: int = 0
) -> tuple[str, str]:
    """Return C expressions for one element of `table[*indices]`, and for the matching element of `rows`.

    Both are for use in loops over the shape of `rows`. The indices apply after the first `outer` axes of the table, so
    `outer=1` means `table[:, *indices]`. The axes of `rows` are those outer axes, then the axes of the index arrays,
    and then the remaining axes of the table.
    """
    strides = table.layout.strides
    terms = []
    for index, size, stride in zip(indices, table.shape[outer:], strides[outer:]):
        position = kernel.read(index, subscript(index.layout.strides, outer))
        terms.append(f"mg_wrap({position}, {size}) * {stride}")  # `mg_wrap` adds the size to a negative index
    # The loop counters move through the table directly only along the axes that are not indexed.
    along_indices = [0] * len(indices[0].shape)
    terms.append(subscript((*strides[:outer], *along_indices, *strides[outer + len(indices) :])))
    return kernel.read(table, " + ".join(terms)), kernel.read(rows, subscript(rows.layout.strides))


def gather(source_type: type[KernelSource], op: Op) -> list[KernelSource]:
    """Return the kernel for `output = table[*indices]`, in a list."""
    table, *indices = op.inputs
    kernel = source_type("gather", f"gather of {op.output.shape} in {table.shape}", [op.output.buffer])
    if op.output.buffer.size and table.layout.size:
        in_table, in_output = indexed(kernel, table, indices, op.output, op.attrs.get("outer", 0))
        kernel.body = kernel.each(op.output.shape, [f"{in_output} = {in_table};"])
    return [kernel]


def scatter(source_type: type[KernelSource], op: Op) -> list[KernelSource]:
    """Return the kernels that prepare the output, and then write or add `values` into it at the indices.

    An overwrite starts from a copy of its first input, unless it works in place. Any other scatter starts from zeros.
    """
    out = op.output.buffer
    if op.primitive in (OVERWRITE, COMBINING_SCATTER):
        old, values, *indices = op.inputs
        table = Value(out, op.attrs.get("into", op.output.layout))
        add = "add" in op.attrs
        prepare = [] if op.attrs.get("in_place") else [move(source_type, old, out, op.output.layout, "=")]
    else:
        values, *indices = op.inputs
        table = op.output
        add = op.attrs["add"]
        prepare = [zero(source_type, out)]
    if not indices:
        return [*prepare, move(source_type, values, out, table.layout, "=")]
    kernel = source_type("scatter", f"scatter of {values.shape} in {table.shape}", [out])
    if values.layout.size and table.layout.size:
        in_table, in_values = indexed(kernel, table, indices, values, op.attrs.get("outer", 0))
        if op.primitive is COMBINING_SCATTER:
            in_values = op.attrs["combine"].format(in_table, in_values)
        kernel.body = kernel.scatter(values, len(indices[0].shape), in_table, in_values, add)
    return [*prepare, kernel]
