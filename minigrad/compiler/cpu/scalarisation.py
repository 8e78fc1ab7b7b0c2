"""Merging a loop's kernels on small tensors into one scalar kernel, in which every element is a C variable.

An ODE solver may spend its time in a loop over tensors of two or three elements. A function call and a trip through
memory for each op would cost far more than the arithmetic. So `y + 0.1 * f`, with two elements, is written out much as

    const float v0 = in0[0], v1 = in0[1];  /* f */
    const float v2 = 0.1f * v0, v3 = 0.1f * v1;
    const float v4 = in1[0], v5 = in1[1];  /* y */
    const float v6 = v4 + v2, v7 = v5 + v3;

and likewise for reductions, products, joins and gathers. The C compiler can then keep a whole iteration in registers.

`plans.py` calls `merge_small_kernels` on each loop's body, and `kernels.py` calls `scalar_kernel` to write the C.

That loop is one such as `mg.scan`, and its *carries* are the values that each iteration hands to the next. A *fused
loop*, which `is_fusible` tests for, is something else: a kernel's own C loop over the elements of its tensors.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce

import numpy as np

from minigrad.compiler.c_text import KernelSource, literal, local_type
from minigrad.compiler.data_movement import destinations
from minigrad.compiler.fuse import FusedKernel, full_shape, is_fusible
from minigrad.compiler.fused_loop_body import c_expression, identity
from minigrad.compiler.ir import Buffer, Op, Value
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.basics import MATMUL
from minigrad.ops.data_movement import GATHER

# A fused loop over at most this many elements is always written out, since vectors would do no better.
TINY_LOOP_ELEMENTS = 4
# A fused loop over up to this many elements is written out if it is short, and calls no function such as exp.
SMALL_LOOP_ELEMENTS = 16
# Except for a tiny loop, a kernel is written out only if that takes at most this many statements.
SMALL_KERNEL_STATEMENTS = 64
# A scalar kernel stops growing beyond this many statements, since the C compiler's time grows faster than their number.
MAX_MERGED_STATEMENTS = 500


def count_statements(op: Op) -> int:
    """Return about how many C statements it takes to write the op out element by element."""
    if op.family is families.CONTRACTION:
        return op.output.buffer.size * max(1, op.inputs[0].shape[-1])
    elements_read = 0 if is_fusible(op) or op.primitive is GATHER else sum(x.layout.size for x in op.inputs)
    return max(math.prod(full_shape(op)), op.output.buffer.size, elements_read)


def _is_small(kernel: FusedKernel, written: set[Buffer]) -> bool:
    """Return whether the kernel should be written out element by element. The loop's body writes the `written`."""
    op = kernel.ops[0]
    if op.primitive is GATHER and not op.attrs:
        # C cannot index variables, so the table must be one that stays in memory.
        table = op.inputs[0]
        return 0 < op.output.buffer.size <= TINY_LOOP_ELEMENTS and table.layout.size > 0 and table.buffer not in written
    if is_fusible(op):
        sizes = list(map(count_statements, kernel.ops))
        if max(sizes) <= TINY_LOOP_ELEMENTS:
            return True
        has_calls = any(families.calls_a_function(each.primitive) for each in kernel.ops)
        return max(sizes) <= SMALL_LOOP_ELEMENTS and sum(sizes) <= SMALL_KERNEL_STATEMENTS and not has_calls
    is_product = op.primitive is MATMUL and op.output.dtype.kind == "f"
    return (is_product or op.family is families.JOIN) and count_statements(op) <= SMALL_KERNEL_STATEMENTS


def merge_small_kernels(kernels: list[FusedKernel]) -> list[FusedKernel]:
    """Return the kernels with the small ones merged into scalar kernels.

    Two small kernels cannot merge if a large kernel has to run between them. So, as in `fuse`, every kernel is given
    the latest stage at which it can run, and only the small kernels of one stage are merged. The result may be out of
    order. Each kernel's `successors` says what must follow it, and `find_regions` sorts the kernels by that.
    """
    written = {op.output.buffer for kernel in kernels for op in kernel.ops}
    small = {kernel for kernel in kernels if _is_small(kernel, written)}
    # The last stage is 0, and earlier stages are negative. A small kernel may share the stage of a small successor.
    stage: dict[FusedKernel, int] = {}
    for kernel in reversed(kernels):
        limits = [
            stage[later] if kernel in small and later in small else stage[later] - 1 for later in kernel.successors
        ]
        stage[kernel] = min(limits, default=0)

    replacement = {kernel: replace(kernel, successors=set()) for kernel in kernels}
    open_group: dict[int, FusedKernel] = {}  # for each stage, the scalar kernel that is being filled
    group_statements = defaultdict[FusedKernel, int](int)
    for kernel in kernels:
        if kernel not in small:
            continue
        group = open_group.get(stage[kernel])
        if group is None or group_statements[group] > MAX_MERGED_STATEMENTS:
            group = open_group[stage[kernel]] = FusedKernel([], is_scalarised=True)
        group.ops += kernel.ops
        group.outputs += kernel.outputs
        group_statements[group] += sum(map(count_statements, kernel.ops))
        replacement[kernel] = group
    for kernel in kernels:
        replacement[kernel].successors |= {replacement[later] for later in kernel.successors} - {replacement[kernel]}

    # Each group takes the place of its last member.
    result = list(dict.fromkeys(replacement[kernel] for kernel in reversed(kernels)))
    result.reverse()
    # A value has to reach memory only if another kernel reads it, or if its buffer lies inside another, its `whole`.
    # That other buffer holds a carry or a loop's output.
    read = {buffer for kernel in result for buffer in kernel.inputs}
    for group in group_statements:
        group.outputs = [buffer for buffer in group.outputs if buffer in read or buffer.parent is not None]
    return result


def _element_offsets(layout: Layout) -> np.ndarray:
    """Return an array of the layout's shape that holds the offset of each element in its buffer."""
    return sum((i * stride for i, stride in zip(np.indices(layout.shape), layout.strides)), np.array(layout.offset))


class _ScalarWriter:
    """Writes the statements of a scalar kernel.

    It represents a tensor as a NumPy array of the names of C variables, so that NumPy does all the broadcasting.

    Attributes:
        source: The C function that is being written.
        elements: For each buffer that the kernel has computed so far, the variables that hold its elements.
    """

    def __init__(self, fused: FusedKernel) -> None:
        op_names = ", ".join(dict.fromkeys(op.primitive.name for op in fused.ops))
        self.source = KernelSource("scalars", f"{op_names} on small tensors", fused.outputs)
        self.elements: dict[Buffer, list[str]] = {}
        self._variables: dict[tuple[str, str], str] = {}

    def variable(self, buffer: Buffer, expression: str) -> str:
        """Return a variable of the buffer's type that holds the expression. Equal expressions share a variable."""
        type_name = local_type(buffer.dtype)
        if buffer.dtype.kind == "b":
            expression = f"({expression}) != 0"
        if (type_name, expression) not in self._variables:
            name = f"v{len(self._variables)}"
            self._variables[type_name, expression] = name
            self.source.body.append(f"const {type_name} {name} = {expression};")
        return self._variables[type_name, expression]

    def read(self, value: Value) -> np.ndarray:
        """Return the variables that hold the value's elements, loading them from memory if need be."""
        buffer = value.buffer
        offsets = _element_offsets(value.layout)
        if buffer in self.elements:
            names = [self.elements[buffer][i] for i in offsets.flat]
        else:
            buffer_start = Value(buffer, Layout.dense(()))
            names = [self.variable(buffer, self.source.read(buffer_start, str(i))) for i in offsets.flat]
        return np.array(names, object).reshape(value.shape)

    def gather(self, table: Value, *indices: Value) -> list[str]:
        """Load the elements of `table[*indices]`, and return their variables."""
        shape, strides, offset = table.layout
        within_a_row = _element_offsets(Layout(shape[len(indices) :], strides[len(indices) :], offset))
        table_start = Value(table.buffer, Layout.dense(()))
        names = []
        for position in zip(*(self.read(index).flat for index in indices)):
            row = " + ".join(f"mg_wrap({i}, {size}) * {stride}" for i, size, stride in zip(position, shape, strides))
            loads = [self.source.read(table_start, f"{row} + {element}") for element in within_a_row.flat]
            names += [self.variable(table.buffer, load) for load in loads]
        return names

    def compute(self, op: Op) -> list[str]:
        """Write the op's arithmetic, and return a variable or a literal for each element of its output."""
        if op.primitive is GATHER:
            return self.gather(*op.inputs)
        out = op.output
        inputs = list(map(self.read, op.inputs))
        zero = literal(0, out.dtype)

        def named(expression: str) -> str:
            return self.variable(out.buffer, expression)

        if op.family is families.ELEMENTWISE:
            per_element = zip(*(np.broadcast_to(x, out.shape).flat for x in inputs))
            return [named(c_expression(op, *operands, position=str(i))) for i, operands in enumerate(per_element)]

        if op.family is families.REDUCTION:
            reduced_axes_last = np.moveaxis(inputs[0], op.axes, range(-len(op.axes), 0))
            rows = reduced_axes_last.reshape(out.buffer.size, math.prod(inputs[0].shape[axis] for axis in op.axes))
            return [reduce(lambda a, b: named(c_expression(op, a, b)), list(terms) or [identity(op)]) for terms in rows]

        totals = [zero] * out.buffer.size
        if op.family is families.CONTRACTION:
            # Both operands are broadcast to the shape (..., rows, columns, depth), and summed over the last axis.
            a, b = np.broadcast_arrays(inputs[0][..., None, :], inputs[1].swapaxes(-1, -2)[..., None, :, :])
            for k in range(a.shape[-1]):
                terms = zip(a[..., k].flat, b[..., k].flat, totals)
                totals = [named(f"MG_FMA({x}, {y}, {total})" if k else f"{x} * {y}") for x, y, total in terms]
            return totals

        # What remains is a join, which copies or adds each input to its place in the output.
        for part, into in zip(inputs, destinations(op)):
            for i, name in zip(_element_offsets(into).flat, np.broadcast_to(part, into.shape).flat):
                if op.attrs["add"] and totals[i] != zero:
                    totals[i] = named(f"{totals[i]} + {name}")
                else:
                    totals[i] = name
        return totals


def scalar_kernel(fused: FusedKernel) -> KernelSource:
    """Return the C function for a kernel that `merge_small_kernels` has made."""
    writer = _ScalarWriter(fused)
    carry_stores = []
    for op in fused.ops:
        out = op.output.buffer
        names = writer.compute(op)
        if not op.is_store:  # a store is an op that overwrites a carry
            # The name of every variable starts with "v". Anything else is a literal, which gets a variable here.
            names = [name if name[0] == "v" else writer.variable(out, name) for name in names]
            writer.elements[out] = names
        if out in fused.outputs:
            stores = [f"{writer.source.pointer(out)}[{i}] = {name};" for i, name in enumerate(names)]
            if op.is_store:
                carry_stores += stores
            else:
                writer.source.body += stores
    # The carries are overwritten last, when no statement needs their old values any more.
    writer.source.body += carry_stores
    return writer.source
