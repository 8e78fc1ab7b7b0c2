"""C for each kind of step."""

from __future__ import annotations

from functools import partial

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource, c_type, literal, nest, subscript
from minigrad.compiler.cpu import factorise_and_sort
from minigrad.compiler.cpu.fused_loops import loop_kernel
from minigrad.compiler.cpu.packing import PACK, PACKED_MATMUL, function_for
from minigrad.compiler.cpu.scalarisation import scalar_kernel
from minigrad.compiler.fuse import FusedKernel, is_loop
from minigrad.compiler.fused_loop_body import in_c
from minigrad.compiler.in_place_writes import PATCH, patch_kernels
from minigrad.compiler.ir import Op, Value
from minigrad.ops import families

_BLOCK_ROWS, _TILE_ROWS, _DEPTH = 192, 8, 256  # the most that matmul.h takes at a time, on any target


def has_kernel(op: Op) -> bool:
    """If not, the op runs through NumPy."""
    if op.family is families.CONTRACTION:
        return op.output.dtype.kind == "f"
    if op.family in (families.MATRIX, families.SORT):
        return factorise_and_sort.is_small_enough(op)
    return "c" in op.family.kernels


def kernels_for(step: FusedKernel) -> list[KernelSource]:
    op, rule = step.ops[0], step.ops[0].family.kernels["c"]
    kernels = [scalar_kernel(step)] if step.is_scalar else [rule(step)] if is_loop(op) else rule(op)
    return [kernel for kernel in kernels if kernel.body]


def _product(op: Op) -> list[KernelSource]:
    out, element = op.output, c_type(op.output.dtype)
    if op.primitive is PACK:
        (b,) = op.inputs
        kernel = KernelSource("pack", f"{b.shape} in strips", [out.buffer])
        sizes = ", ".join(map(str, b.layout.strides))
        source, target = kernel.pointer(b.buffer, b.layout.offset), kernel.pointer(out.buffer)
        kernel.body = [f"mg_pack_{element}({b.shape[0]}, {b.shape[1]}, {source}, {sizes}, {target});"]
        return [kernel]

    a, b = op.inputs
    (*batch, rows, columns), depth = out.shape, a.shape[-1]
    if not depth or not out.buffer.size:
        return [data_movement.zero(KernelSource, out.buffer)]
    kernel = KernelSource("matmul", f"{a.shape} @ {(*b.shape[:-2], depth, columns)}", [out.buffer])
    kernel.declaration, kernel.inlined_lines = "MG_PRODUCT_KERNEL void", 100

    def start(value: Value) -> str:
        step = subscript(value.layout.strides_over(out.shape)[:-2])
        return kernel.pointer(value.buffer, value.layout.offset) + ("" if step == "0" else f" + {step}")

    (a_row, a_column), (b_row, b_column) = a.layout.strides[-2:], b.layout.strides[-2:]
    left, right, result = start(a), start(b), (start(out), out.layout.strides[-2])
    is_packed, adds = int(op.primitive is PACKED_MATMUL), int(op.attrs.get("add", False))
    panels = "0"
    if function_for(op) == "matmul" and a_row == 1:
        panels = kernel.room_for((min(rows, _BLOCK_ROWS) + _TILE_ROWS) * min(depth, _DEPTH), out.dtype)
    operands = {
        "matmul": (left, a_row, a_column, right, b_row, b_column, is_packed, *result, adds, panels),
        "narrow": (left, a_column, right, b_row, b_column, *result, adds),
        "inner": (left, a_row, right, b_column, *result),
    }[name := function_for(op)]
    kernel.body = nest(batch, [f"mg_{name}_{element}({rows}, {columns}, {depth}, {', '.join(map(str, operands))});"])
    return [kernel]


def _running_total(op: Op) -> list[KernelSource]:
    (x,), out, (axis,) = op.inputs, op.output, op.axes
    kernel = KernelSource("running", f"{op.primitive.name} along axis {axis} of {x.shape}", [out.buffer])
    if out.buffer.size:
        target, index = kernel.pointer(out.buffer), subscript(out.layout.strides)
        running = in_c(op, f"{target}[{index} - {out.layout.strides[axis]}]", "x")
        element = f"const {c_type(x.dtype)} x = {kernel.read(x, subscript(x.layout.strides))};"
        kernel.body = nest(x.shape, [element, f"{target}[{index}] = i{axis} ? {running} : x;"])
    return [kernel]


def _check(op: Op) -> list[KernelSource]:
    """Copies its input and returns 0; or returns 1, with the bad value first in the output."""
    (x,), out = op.inputs, op.output
    kernel = KernelSource("check", f"range check over {x.shape}", [out.buffer], declaration="MG_KERNEL int")
    if out.buffer.size:
        low, high = (literal(op.attrs[end], x.dtype) for end in ("low", "high"))
        target = kernel.pointer(out.buffer)
        body = [
            f"const {c_type(x.dtype)} x = {kernel.read(x, subscript(x.layout.strides))};",
            f"if (!(x >= {low} && x <= {high})) return {target}[0] = x, 1;",
            f"{target}[{subscript(out.layout.strides)}] = x;",
        ]
        kernel.body = [*nest(x.shape, body), "return 0;"]
    return [kernel]


families.ELEMENTWISE.kernels["c"] = families.REDUCTION.kernels["c"] = loop_kernel  # these take a whole step
families.CONTRACTION.kernels["c"] = _product
families.JOIN.kernels["c"] = partial(data_movement.join, KernelSource)
families.GATHER.kernels["c"] = partial(data_movement.gather, KernelSource)
families.SCATTER.kernels["c"] = partial(data_movement.scatter, KernelSource)
PATCH.family.kernels["c"] = partial(patch_kernels, KernelSource)
families.CUMULATIVE.kernels["c"] = _running_total
families.CHECK.kernels["c"] = _check
families.MATRIX.kernels["c"] = factorise_and_sort.factorisation
families.SORT.kernels["c"] = factorise_and_sort.merge_sort
