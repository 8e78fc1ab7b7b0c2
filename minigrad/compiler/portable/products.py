"""Matrix products for an exported C file.

The products of `mg.jit` need GNU C, and scratch memory in which to repack their operands. These products need neither.
Each is computed by one of three methods:

- "product", from `products.h`, loads the rows of the right operand into vector (SIMD) registers, so those rows must be
  contiguous.
- "dots", from `products.h`, takes dot products of the left operand's rows with the right operand's columns, which must
  both be contiguous.
- Plain nested loops compute the products of integers, and any product that is too small to fill a vector register.

The pass `lay_out_products` chooses the method, and `product_kernel` later writes the code.
"""

from __future__ import annotations

from dataclasses import replace

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource, block, c_type, nest, subscript
from minigrad.compiler.ir import Kind, Op, Value, copy_into, transposed
from minigrad.ops.basics import MATMUL

LANES = 16  # the most elements that a vector register holds on any processor
# A right operand that is stored by columns is transposed for the "product" method if the left operand has at least
# `FEW_ROWS` rows, or if the right operand is a constant and the inner axis is shorter than `LONG_INNER_AXIS`.
FEW_ROWS = 4
LONG_INNER_AXIS = 256


def _method(op: Op) -> str:
    """Return "product" or "dots" for the function of `products.h` that suits this product, or "" for plain loops."""
    a, b = op.inputs
    rows, depth = a.shape[-2:]
    columns = op.output.shape[-1]
    if op.output.dtype.kind != "f" or max(columns, depth) < LANES or not (depth and op.output.buffer.size):
        return ""
    is_stored_by_columns = b.layout.strides[-2] == 1
    is_worth_transposing = rows >= FEW_ROWS or (b.buffer.kind is Kind.CONSTANT and depth < LONG_INNER_AXIS)
    return "dots" if columns < LANES or (is_stored_by_columns and not is_worth_transposing) else "product"


def lay_out_products(ops: list[Op]) -> list[Op]:
    """Choose a method for each product, and copy any operand that is not laid out as that method needs.

    The copy of a weight costs nothing at run time, since constant folding then makes it once, during the export.
    """
    result: list[Op] = []
    copies: dict[Value, Value] = {}

    def with_contiguous_rows(x: Value) -> Value:
        if x.layout.strides[-1] != 1 and x.shape[-1] > 1 and x not in copies:
            copies[x] = Value.new(Kind.TEMPORARY, x.shape, x.dtype)
            copies[x].buffer.origin = op.output.buffer.origin
            result.append(copy_into(x, copies[x]))
        return copies.get(x, x)

    for op in ops:
        method = _method(op) if op.primitive is MATMUL else ""
        if method:
            a, b = op.inputs
            if method == "dots":
                inputs = with_contiguous_rows(a), transposed(with_contiguous_rows(transposed(b)))
            else:
                inputs = a, with_contiguous_rows(b)
            op = replace(op, inputs=inputs, attrs={"method": method})
        result.append(op)
    return result


def product_kernel(op: Op) -> KernelSource:
    """Return the C function for a product, by the method that `lay_out_products` has chosen."""
    (a, b), out = op.inputs, op.output
    *batch, rows, columns = out.shape
    depth = a.shape[-1]
    if not depth or not out.buffer.size:
        return data_movement.zero(KernelSource, out.buffer)
    kernel = KernelSource("matmul", f"{a.shape} @ {b.shape}", [out.buffer], declaration="MG_PRODUCT_KERNEL void")
    method = op.attrs.get("method")
    if not method:
        kernel.body = _in_plain_loops(kernel, a, b, out)
        return kernel

    def matrix(value: Value, *axes: int) -> str:
        """Return the C arguments for one matrix of the batch: its address, and its strides along `axes`."""
        address = kernel.pointer(value.buffer, value.layout.offset)
        offset_in_batch = subscript(value.layout.strides_over(out.shape)[:-2])
        if offset_in_batch != "0":
            address += f" + ({offset_in_batch})"
        return ", ".join([address, *(str(value.layout.strides[axis]) for axis in axes)])

    operands = [matrix(a, -2), matrix(b, -1)] if method == "dots" else [matrix(a, -2, -1), matrix(b, -2)]
    call = f"mg_{method}_{c_type(out.dtype)}({rows}, {columns}, {depth}, {', '.join(operands)}, {matrix(out)});"
    kernel.body = nest(batch, [call])
    return kernel


def _in_plain_loops(kernel: KernelSource, a: Value, b: Value, out: Value) -> list[str]:
    """Return the textbook product: loops over the batch, rows and columns, around a loop over the inner axis."""
    a_batch, b_batch = (x.layout.strides_over(out.shape)[:-2] for x in (a, b))
    x = kernel.read(a, subscript((*a_batch, a.layout.strides[-2], 0, a.layout.strides[-1])))
    y = kernel.read(b, subscript((*b_batch, 0, b.layout.strides[-1], b.layout.strides[-2])))
    element = c_type(out.dtype)
    # Integers are added up unsigned, since in C only unsigned overflow is sure to wrap around.
    total_type = element if out.dtype.kind == "f" else "uint64_t"
    k = f"i{len(out.shape)}"
    terms = block(f"for (int64_t {k} = 0; {k} < {a.shape[-1]}; {k}++)", [f"total += ({total_type}){x} * {y};"])
    value = "total != 0" if out.dtype.kind == "b" else f"({element})total"
    store = f"{kernel.pointer(out.buffer)}[{subscript(out.layout.strides)}] = {value};"
    return nest(out.shape, [f"{total_type} total = 0;", *terms, store])
