"""Matrix products for a C file. The compiled step's need GNU C and room to pack in; these need neither."""

from __future__ import annotations

from dataclasses import replace

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource, block, c_type, nest, subscript
from minigrad.compiler.ir import Kind, Op, Value, copy_into, transposed
from minigrad.ops.basics import MATMUL

LANES = 16  # the most that a vector has on any target
FEW_ROWS, LONG = 4, 256


def _form(op: Op) -> str:
    """Which function of products.h takes it, if any."""
    (a, b), columns = op.inputs, op.output.shape[-1]
    rows, depth = a.shape[-2:]
    if op.output.dtype.kind != "f" or max(columns, depth) < LANES or not (depth and op.output.buffer.size):
        return ""
    is_worth_turning = rows >= FEW_ROWS or (b.buffer.kind is Kind.CONSTANT and depth < LONG)
    return "dots" if columns < LANES or (b.layout.strides[-2] == 1 and not is_worth_turning) else "product"


def lay_out_products(ops: list[Op]) -> list[Op]:
    """Copy the operands that a product would read across their rows. For a weight, that is then done only once."""
    result: list[Op] = []
    copies: dict[Value, Value] = {}

    def in_rows(x: Value) -> Value:
        if x.layout.strides[-1] != 1 and x.shape[-1] > 1 and x not in copies:
            copies[x] = Value.new(Kind.TEMPORARY, x.shape, x.dtype)
            copies[x].buffer.origin = op.output.buffer.origin
            result.append(copy_into(x, copies[x]))
        return copies.get(x, x)

    for op in ops:
        if op.primitive is MATMUL and (form := _form(op)):
            a, b = op.inputs
            inputs = (in_rows(a), transposed(in_rows(transposed(b)))) if form == "dots" else (a, in_rows(b))
            op = replace(op, inputs=inputs, attrs={"form": form})
        result.append(op)
    return result


def product_kernel(op: Op) -> KernelSource:
    (a, b), out, form = op.inputs, op.output, op.attrs.get("form")
    (*batch, rows, columns), depth = out.shape, a.shape[-1]
    if not depth or not out.buffer.size:
        return data_movement.zero(KernelSource, out.buffer)
    kernel = KernelSource("matmul", f"{a.shape} @ {b.shape}", [out.buffer], declaration="MG_PRODUCT_KERNEL void")
    if not form:
        kernel.body = _in_plain_loops(kernel, a, b, out)
        return kernel

    def matrix(value: Value, *axes: int) -> str:
        step = subscript(value.layout.strides_over(out.shape)[:-2])
        start = kernel.pointer(value.buffer, value.layout.offset) + ("" if step == "0" else f" + ({step})")
        return ", ".join([start, *(str(value.layout.strides[axis]) for axis in axes)])

    sides = [matrix(a, -2), matrix(b, -1)] if form == "dots" else [matrix(a, -2, -1), matrix(b, -2)]
    call = f"mg_{form}_{c_type(out.dtype)}({rows}, {columns}, {depth}, {', '.join(sides)}, {matrix(out)});"
    kernel.body = nest(batch, [call])
    return kernel


def _in_plain_loops(kernel: KernelSource, a: Value, b: Value, out: Value) -> list[str]:
    left, right = (x.layout.strides_over(out.shape)[:-2] for x in (a, b))
    x = kernel.read(a, subscript((*left, a.layout.strides[-2], 0, a.layout.strides[-1])))
    y = kernel.read(b, subscript((*right, 0, *b.layout.strides[:-3:-1])))
    element, axis = c_type(out.dtype), len(out.shape)
    total = element if out.dtype.kind == "f" else "uint64_t"  # which wraps
    terms = block(f"for (int64_t i{axis} = 0; i{axis} < {a.shape[-1]}; i{axis}++)", [f"total += ({total}){x} * {y};"])
    value = "total != 0" if out.dtype.kind == "b" else f"({element})total"
    store = f"{kernel.pointer(out.buffer)}[{subscript(out.layout.strides)}] = {value};"
    return nest(out.shape, [f"{total} total = 0;", *terms, store])
