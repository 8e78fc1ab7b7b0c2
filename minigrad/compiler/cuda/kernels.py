"""Chooses the function that writes the CUDA for each family of ops. The table is at the end of this file.

Such a function returns *parts*: CUDA functions that `emit.py` later packs into kernels. The parts for running totals
and for checks are written here, and the others in the files that this one imports.

A part is a `CudaKernelSource`. Its `effort` is roughly how long one of its blocks takes, where a simple element-wise
block takes 1. It `cooperates` if its threads exchange values, and `before` lists any parts that must run first.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import cast

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource, block, c_type, literal, subscript
from minigrad.compiler.cuda import matrices
from minigrad.compiler.cuda.fused_loops import loop_kernel
from minigrad.compiler.cuda.products import is_large_product, product_kernels
from minigrad.compiler.cuda.thread_mapping import BLOCK, CudaKernelSource, counters
from minigrad.compiler.fuse import FusedKernel, is_fusible
from minigrad.compiler.fused_loop_body import c_expression
from minigrad.compiler.in_place_writes import PATCH, patch_kernels
from minigrad.compiler.ir import Op
from minigrad.ops import families
from minigrad.ops.cumulative import CUMSUM

# A running sum of more terms than this may be shared by the threads of a whole block.
LONG_RUNNING_SUM = 2 * BLOCK


def has_kernel(op: Op) -> bool:
    """Return whether CUDA can be generated for the op. If it cannot, the op runs through cuBLAS or CuPy."""
    if op.family is families.MATRIX:
        return matrices.is_small_enough(op)
    return "cuda" in op.family.kernels and not is_large_product(op)


def kernels_for(fused: FusedKernel) -> list[CudaKernelSource]:
    """Return the parts that compute a fused kernel, in the order in which they must run. Empty parts are left out."""
    op = fused.ops[0]
    write_code = op.family.kernels["cuda"]
    sources = cast(list[CudaKernelSource], [write_code(fused)] if is_fusible(op) else write_code(op))
    parts = [part for source in sources for part in (*source.before, source)]
    return [replace(part, ops=fused.ops) for part in parts if part.body]


def _running_total(op: Op) -> list[KernelSource]:
    """Return the part for `cumsum` or `cumprod`. A *line* is the elements along the axis, for one index of the rest."""
    (x,), out, (axis,) = op.inputs, op.output, op.axes
    kernel = CudaKernelSource("scan", f"{op.primitive.name} along axis {axis} of {x.shape}", [out.buffer])
    if not out.buffer.size:
        return [kernel]
    element = c_type(x.dtype)
    length = x.shape[axis]
    i = f"i{axis}"
    other_axes = [other for other in range(len(x.shape)) if other != axis]
    other_sizes = [x.shape[other] for other in other_axes]
    line_count = math.prod(other_sizes)
    term = kernel.read(x, subscript(x.layout.strides))
    iteration = [
        f"const {element} x = {term};",
        f"total = {i} ? {c_expression(op, 'total', 'x')} : x;",
        f"{kernel.pointer(out.buffer)}[{subscript(out.layout.strides)}] = total;",
    ]

    # Usually one thread takes each line. A running product always does: a segment of it could overflow by itself, even
    # though a zero earlier in the line keeps the true result finite.
    if op.primitive is not CUMSUM or length <= LONG_RUNNING_SUM or line_count >= length:
        along_line = block(f"for (int64_t {i} = 0; {i} < {length}; {i}++)", iteration)
        kernel.body = kernel.across(other_axes, other_sizes, [f"{element} total = 0;", *along_line])
        kernel.effort = -(-length // 16)
        return [kernel]

    # For a few long lines, one block takes each line, and each thread takes a segment of it. A thread first sums its
    # segment. It then goes through the segment again, starting from the sum of all the earlier segments.
    segment_length = -(-length // BLOCK)
    along_segment = f"for (int64_t {i} = start; {i} < mg_min(start + {segment_length}, {length}); {i}++)"
    kernel.blocks = line_count
    kernel.effort = 4 + segment_length // 8
    kernel.cooperates = True
    kernel.body = [
        *counters("block", other_axes, other_sizes),
        f"const int64_t start = (int64_t)threadIdx.x * {segment_length};",
        f"{element} *totals = ({element} *)mg_shared, total = 0;",
        f"{along_segment} total += {term};",
        "totals[threadIdx.x] = total, total = 0;",
        "__syncthreads();",
        "for (int k = 0; k < threadIdx.x; k++) total += totals[k];",
        *block(along_segment, iteration),
    ]
    return [kernel]


def _check(op: Op) -> list[KernelSource]:
    """Return the part for a range check, which copies its input to its output.

    A value outside the range is reported, and sets the flag that the host reads later. Kernels go on running until
    then, so the output gets a value that is safe to use as an index instead.
    """
    (x,), out = op.inputs, op.output
    kernel = CudaKernelSource("check", f"range check over {x.shape}", [out.buffer], can_fail=True)
    if out.buffer.size:
        low, high = (literal(op.attrs[end], x.dtype) for end in ("low", "high"))
        body = [
            f"const {c_type(x.dtype)} x = {kernel.read(x, subscript(x.layout.strides))};",
            f"const bool is_inside = x >= {low} && x <= {high};",
            "if (!is_inside) mg_report(flag, report, MG_THREAD, x);",
            f"{kernel.pointer(out.buffer)}[MG_THREAD] = is_inside ? x : {low};",
        ]
        kernel.body = kernel.each(x.shape, body)
    return [kernel]


# `loop_kernel` takes a whole fused kernel and returns one part. The others take one op and return a list of parts.
families.ELEMENTWISE.kernels["cuda"] = families.REDUCTION.kernels["cuda"] = loop_kernel
families.CONTRACTION.kernels["cuda"] = product_kernels
families.JOIN.kernels["cuda"] = partial(data_movement.join, CudaKernelSource)
families.GATHER.kernels["cuda"] = partial(data_movement.gather, CudaKernelSource)
families.SCATTER.kernels["cuda"] = partial(data_movement.scatter, CudaKernelSource)
PATCH.family.kernels["cuda"] = partial(patch_kernels, CudaKernelSource)
families.CUMULATIVE.kernels["cuda"] = _running_total
families.CHECK.kernels["cuda"] = _check
families.MATRIX.kernels["cuda"] = matrices.factorisation
