"""Writing the C function for a fused kernel. `emit.py` and `portable/emit.py` call `sources_for`.

Each op belongs to a family, such as the element-wise ops or the gathers, and one writer serves a whole family. The
table at the end of this file registers the writers. The one for matrix products is defined here.
"""

from __future__ import annotations

from functools import partial

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource, c_type, nest, subscript
from minigrad.compiler.cpu import factorisations, sorting
from minigrad.compiler.cpu.fused_loops import loop_kernel
from minigrad.compiler.cpu.handwritten_kernels import headers_for
from minigrad.compiler.cpu.packing import PACK, PACKED_MATMUL, product_function
from minigrad.compiler.cpu.range_checks import range_check
from minigrad.compiler.cpu.running_totals import running_total
from minigrad.compiler.cpu.scalarisation import scalar_kernel
from minigrad.compiler.fuse import FusedKernel, is_fusible
from minigrad.compiler.in_place_writes import PATCH, patch_kernels
from minigrad.compiler.ir import Op, Value
from minigrad.ops import families

# The largest values that MG_BLOCK_ROWS, MG_TILE_ROWS and MG_DEPTH have in matmul.h, on any processor.
_BLOCK_ROWS = 192
_TILE_ROWS = 8
_DEPTH = 256


def has_kernel(op: Op) -> bool:
    """Return whether the op can run in C. If it cannot, the compiled code pauses, and NumPy runs the op."""
    if op.family is families.CONTRACTION:
        return op.output.dtype.kind == "f"
    if op.family is families.MATRIX:
        return factorisations.has_kernel(op)
    if op.family is families.SORT:
        return sorting.has_kernel(op)
    return "c" in op.family.kernels


def sources_for(fused: FusedKernel) -> list[KernelSource]:
    """Return the C functions that compute a fused kernel, in order. An op with no elements may need none."""
    op = fused.ops[0]
    write = op.family.kernels["c"]
    if fused.is_scalarised:
        sources = [scalar_kernel(fused)]  # tiny ops, which are written out element by element with no loop
    elif is_fusible(op):
        sources = [write(fused)]
    else:
        sources = write(op)
    return [source for source in sources if source.body]


def _pack(op: Op) -> KernelSource:
    """Write a call of `mg_pack`, which copies a matrix into the order in which products read it (see packing.py)."""
    (b,) = op.inputs
    out = op.output
    source = KernelSource("pack", f"{b.shape} in strips", [out.buffer], headers=headers_for(op))
    strides = ", ".join(map(str, b.layout.strides))
    matrix = source.pointer(b.buffer, b.layout.offset)
    packed = source.pointer(out.buffer)
    source.body = [f"mg_pack_{c_type(out.dtype)}({b.shape[0]}, {b.shape[1]}, {matrix}, {strides}, {packed});"]
    return source


def _product(op: Op) -> list[KernelSource]:
    """Write `a @ b` as a call of a function in matmul.h for each matrix of the batch."""
    if op.primitive is PACK:
        return [_pack(op)]
    a, b = op.inputs
    out = op.output
    *batch, rows, columns = out.shape
    depth = a.shape[-1]
    if not depth or not out.buffer.size:
        return [data_movement.zero(KernelSource, out.buffer)]
    source = KernelSource("matmul", f"{a.shape} @ {(*b.shape[:-2], depth, columns)}", [out.buffer])
    source.declaration = "MG_PRODUCT_KERNEL void"
    source.headers = headers_for(op)
    source.inlined_lines = 100  # roughly what the inlined function from matmul.h adds to the C compiler's work

    def current_matrix(value: Value) -> str:
        """Return a pointer to the operand's matrix at the current index of the batch."""
        offset = subscript(value.layout.strides_over(out.shape)[:-2])
        return source.pointer(value.buffer, value.layout.offset) + ("" if offset == "0" else f" + {offset}")

    # As in matmul.h, `a_row` is the stride from one row of `a` to the next, and so on.
    left, right, result = current_matrix(a), current_matrix(b), current_matrix(out)
    a_row, a_column = a.layout.strides[-2:]
    b_row, b_column = b.layout.strides[-2:]
    out_row = out.layout.strides[-2]
    adds = int(op.attrs.get("add", False))  # whether the product is added to what the output already holds

    function = product_function(op)
    if function == "inner":  # dot products of the rows of `a` with the columns of `b`
        operands = [left, a_row, right, b_column, result, out_row]
    elif function == "narrow":  # `a` is transposed, and `b` has very few columns
        operands = [left, a_column, right, b_row, b_column, result, out_row, adds]
    else:
        is_packed = int(op.primitive is PACKED_MATMUL)
        panels = "0"
        if a_row == 1:  # `a` is transposed, so the product may need scratch memory for a copy of one block of it
            panels = source.request_scratch((min(rows, _BLOCK_ROWS) + _TILE_ROWS) * min(depth, _DEPTH), out.dtype)
        operands = [left, a_row, a_column, right, b_row, b_column, is_packed, result, out_row, adds, panels]
    arguments = ", ".join(map(str, [rows, columns, depth, *operands]))
    source.body = nest(batch, [f"mg_{function}_{c_type(out.dtype)}({arguments});"])
    return [source]


# `loop_kernel` takes a whole fused kernel and returns one function. The other writers take one op and return a list.
families.ELEMENTWISE.kernels["c"] = families.REDUCTION.kernels["c"] = loop_kernel
families.CONTRACTION.kernels["c"] = _product
families.JOIN.kernels["c"] = partial(data_movement.join, KernelSource)
families.GATHER.kernels["c"] = partial(data_movement.gather, KernelSource)
families.SCATTER.kernels["c"] = partial(data_movement.scatter, KernelSource)
PATCH.family.kernels["c"] = partial(patch_kernels, KernelSource)
families.CUMULATIVE.kernels["c"] = running_total
families.CHECK.kernels["c"] = range_check
families.MATRIX.kernels["c"] = factorisations.factorisation
families.SORT.kernels["c"] = sorting.argsort
