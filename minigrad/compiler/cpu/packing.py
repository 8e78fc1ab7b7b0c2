"""A pass that lays out the right side of a product once, where many rows or many products will read it."""

from __future__ import annotations

from minigrad.compiler.buffers import Kind, Op, Value, copy_into, transposed
from minigrad.compiler.cpu.scalars import SMALL, statements
from minigrad.core import Primitive
from minigrad.core.sums import SHORT_PRODUCT
from minigrad.ops import families
from minigrad.ops.basics import MATMUL

STRIP = 32  # columns; a multiple of the strip that matmul.h takes on every target
NARROW, WIDEST = 4, 64  # columns, as in matmul.h; and the bytes of a vector on any target
LARGEST = 512 * 1024  # bytes. A larger matrix leaves the cache anyway, so the product packs it as it goes.


def _only_in_c(*args: object) -> None:
    raise AssertionError("The layout depends on the vector width, which only the C compiler knows.")


PACK = Primitive("pack", families.CONTRACTION, _only_in_c)
PACKED_MATMUL = Primitive("matmul", families.CONTRACTION, _only_in_c)


def pack_weights(ops: list[Op]) -> list[Op]:
    packed: dict[tuple[Value, bool], Value] = {}
    result = []

    def laid_out(b: Value, by_columns: bool) -> Value:
        if (b, by_columns) not in packed:
            shape = transposed(b).shape if by_columns else (-(-b.shape[1] // STRIP) * STRIP, b.shape[0])
            new = packed[b, by_columns] = Value.new(Kind.TEMPORARY, shape, b.dtype)
            new.buffer.origin = op.output.buffer.origin
            result.append(copy_into(transposed(b), new) if by_columns else Op(PACK, (b,), {}, new))
        return packed[b, by_columns]

    for op in ops:
        if op.primitive is MATMUL and op.output.dtype.kind == "f" and statements(op) > SMALL and not is_narrow(op):
            a, b = op.inputs
            if is_narrow(op, b_row=1):
                op = Op(MATMUL, (a, transposed(laid_out(b, by_columns=True))), {}, op.output)
            elif _is_worth_packing(a, b):
                op = Op(PACKED_MATMUL, (a, laid_out(b, by_columns=False)), {}, op.output)
        result.append(op)
    return result


def is_narrow(op: Op, b_row: int | None = None) -> bool:
    """Whether `mg_narrow` of matmul.h takes this product; or would, if that were the stride of its right side."""
    a, b = op.inputs
    (rows, depth), (a_row, a_column), lanes = a.shape[-2:], a.layout.strides[-2:], WIDEST // a.dtype.itemsize
    if op.primitive is not MATMUL or b.shape[-1] > NARROW or depth > SHORT_PRODUCT:
        return False
    return depth >= lanes and (b_row or b.layout.strides[-2]) == 1 if a_column == 1 else a_row == 1 and rows >= lanes


def _is_worth_packing(a: Value, b: Value) -> bool:
    """Rows of activations times a matrix of weights. With `a` transposed, both sides are as new as each other."""
    is_small = 0 < b.layout.size * b.dtype.itemsize <= LARGEST
    return len(b.shape) == 2 and is_small and a.layout.strides[-1] in (0, 1)
