"""A pass that lays out the right side of a product once, where many rows or many products will read it."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial

from minigrad.compiler.cpu.scalarisation import SMALL, statements
from minigrad.compiler.ir import Kind, Op, Value, copy_into, transposed
from minigrad.compiler.lowered_loops import body_of, everywhere
from minigrad.core import Primitive
from minigrad.core.sums import SHORT_PRODUCT
from minigrad.ops import families
from minigrad.ops.basics import MATMUL

STRIP = 32  # columns; a multiple of the strip that matmul.h takes on every target
NARROW, WIDEST = 4, 64  # columns, as in matmul.h; and the bytes of a vector on any target
FEW_ROWS = 8
LARGEST = 512 * 1024  # bytes. A larger matrix leaves the cache anyway, so the product packs it as it goes,
MANY_READINGS = 6  # unless there are so many products to share the cost.


def _only_in_c(*args: object) -> None:
    raise AssertionError("The layout depends on the vector width, which only the C compiler knows.")


PACK = Primitive("pack", families.CONTRACTION, _only_in_c)
PACKED_MATMUL = Primitive("matmul", families.CONTRACTION, _only_in_c)


def pack_weights(ops: list[Op]) -> list[Op]:
    products, rows = [op for op in ops if op.primitive is MATMUL], Counter[Value]()
    for op in products:
        rows[op.inputs[1]] += math.prod(op.output.shape[:-1])
    seldom = {op for op in products if rows[op.inputs[1]] <= FEW_ROWS}  # as in predicting for one input
    often = {b for b, count in _readings(ops).items() if count >= MANY_READINGS}
    return everywhere(partial(_packed, seldom, often), ops)


def _readings(ops: list[Op]) -> Counter[Value]:
    """How many products have each matrix on their right, counting every turn of a loop that leaves it as it is."""
    counts = Counter(op.inputs[1] for op in ops if op.primitive is MATMUL)
    for op in ops:
        if body := body_of(op):
            fixed = {x.buffer for x in op.inputs}
            for b, count in _readings(body.ops).items():
                counts[b] += count * (body.length or MANY_READINGS) if b.buffer in fixed else count
    return counts


def _packed(seldom: set[Op], often: set[Value], ops: list[Op]) -> list[Op]:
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
        if op.primitive is MATMUL and op.output.dtype.kind == "f" and statements(op) > SMALL:
            a, b = op.inputs
            is_narrow = b.shape[-1] <= NARROW
            if is_narrow and b.layout.strides[-2] != 1 and _has_dense_rows(a):
                op = Op(MATMUL, (a, transposed(laid_out(b, by_columns=True))), {}, op.output)
            elif op not in seldom and _is_worth_packing(a, b, b in often) and not (is_narrow and _has_dense_rows(a)):
                op = Op(PACKED_MATMUL, (a, laid_out(b, by_columns=False)), {}, op.output)
        result.append(op)
    return result


def function_for(product: Op) -> str:
    """Which of matmul.h's takes it: "inner", "narrow" or "matmul"."""
    a, b = product.inputs
    (rows, depth), columns, lanes = a.shape[-2:], b.shape[-1], WIDEST // a.dtype.itemsize
    if product.primitive is not MATMUL:
        return "matmul"
    if _has_dense_rows(a) and b.layout.strides[-2] == 1 and not product.attrs.get("add"):
        is_thin = rows <= FEW_ROWS and depth >= 2 * lanes * rows
        is_small_and_long = max(rows // 2, columns // 4) <= FEW_ROWS and depth >= 16 * lanes and depth % lanes == 0
        if columns <= NARROW or is_thin or is_small_and_long:
            return "inner"
    is_narrow = columns <= NARROW and a.layout.strides[-2] == 1 and rows >= lanes and depth <= SHORT_PRODUCT
    return "narrow" if is_narrow else "matmul"


def _has_dense_rows(a: Value) -> bool:
    """Of a length for `mg_inner`: a vector at least, and few enough terms for each of four lanes."""
    return a.layout.strides[-1] == 1 and WIDEST // a.dtype.itemsize <= a.shape[-1] <= 4 * SHORT_PRODUCT


def _is_worth_packing(a: Value, b: Value, is_often_read: bool) -> bool:
    """Rows of activations times a matrix of weights. With `a` transposed, both sides are as new as each other."""
    size = b.layout.size * b.dtype.itemsize
    pays = size > 0 and (size <= LARGEST or is_often_read)
    return len(b.shape) == 2 and pays and a.layout.strides[-1] in (0, 1)
