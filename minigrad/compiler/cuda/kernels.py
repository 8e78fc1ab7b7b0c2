"""CUDA for each kind of step."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import cast

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource, block, c_type, literal, subscript
from minigrad.compiler.cuda import matrices
from minigrad.compiler.cuda.fused_loops import loop_kernel
from minigrad.compiler.cuda.products import is_large, product_kernels
from minigrad.compiler.cuda.thread_mapping import BLOCK, CudaKernelSource, counters
from minigrad.compiler.fuse import FusedKernel, is_loop
from minigrad.compiler.fused_loop_body import in_c
from minigrad.compiler.in_place_writes import PATCH, patch_kernels
from minigrad.compiler.ir import Op
from minigrad.ops import families
from minigrad.ops.cumulative import CUMSUM

LONG_LINE = 2 * BLOCK  # terms. A whole block shares a running sum that is longer.


def has_kernel(op: Op) -> bool:
    """If not, the op runs through cuBLAS or CuPy."""
    if op.family is families.MATRIX:
        return matrices.is_small_enough(op)
    return "cuda" in op.family.kernels and not is_large(op)


def kernels_for(step: FusedKernel) -> list[CudaKernelSource]:
    op, rule = step.ops[0], step.ops[0].family.kernels["cuda"]
    kernels = cast(list[CudaKernelSource], [rule(step)] if is_loop(op) else rule(op))
    return [replace(each, ops=step.ops) for kernel in kernels for each in (*kernel.before, kernel) if each.body]


def _running_total(op: Op) -> list[KernelSource]:
    (x,), out, (axis,) = op.inputs, op.output, op.axes
    kernel = CudaKernelSource("scan", f"{op.primitive.name} along axis {axis} of {x.shape}", [out.buffer])
    if not out.buffer.size:
        return [kernel]
    element, length, i = c_type(x.dtype), x.shape[axis], f"i{axis}"
    others = [other for other in range(len(x.shape)) if other != axis]
    sizes, term = [x.shape[other] for other in others], kernel.read(x, subscript(x.layout.strides))
    iteration = [
        f"const {element} x = {term};",
        f"total = {i} ? {in_c(op, 'total', 'x')} : x;",
        f"{kernel.pointer(out.buffer)}[{subscript(out.layout.strides)}] = total;",
    ]
    # A product is never taken in stretches: one could overflow, where a zero before it keeps the whole finite.
    if op.primitive is not CUMSUM or length <= LONG_LINE or math.prod(sizes) >= length:
        line = block(f"for (int64_t {i} = 0; {i} < {length}; {i}++)", iteration)
        kernel.body, kernel.effort = kernel.across(others, sizes, [f"{element} total = 0;", *line]), -(-length // 16)
        return [kernel]
    share = -(-length // BLOCK)
    stretch = f"for (int64_t {i} = start; {i} < mg_min(start + {share}, {length}); {i}++)"
    kernel.blocks, kernel.effort, kernel.cooperates = math.prod(sizes), 4 + share // 8, True
    kernel.body = [
        *counters("block", others, sizes),
        f"const int64_t start = (int64_t)threadIdx.x * {share};",
        f"{element} *totals = ({element} *)mg_shared, total = 0;",
        f"{stretch} total += {term};",
        "totals[threadIdx.x] = total, total = 0;",
        "__syncthreads();",
        "for (int k = 0; k < threadIdx.x; k++) total += totals[k];",
        *block(stretch, iteration),
    ]
    return [kernel]


def _check(op: Op) -> list[KernelSource]:
    """Copies its input. It reports a bad value, raises the flag, and passes on one that is safe to index with."""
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


families.ELEMENTWISE.kernels["cuda"] = families.REDUCTION.kernels["cuda"] = loop_kernel  # these take a whole step
families.CONTRACTION.kernels["cuda"] = product_kernels
families.JOIN.kernels["cuda"] = partial(data_movement.join, CudaKernelSource)
families.GATHER.kernels["cuda"] = partial(data_movement.gather, CudaKernelSource)
families.SCATTER.kernels["cuda"] = partial(data_movement.scatter, CudaKernelSource)
PATCH.family.kernels["cuda"] = partial(patch_kernels, CudaKernelSource)
families.CUMULATIVE.kernels["cuda"] = _running_total
families.CHECK.kernels["cuda"] = _check
families.MATRIX.kernels["cuda"] = matrices.factorisation
