"""A pass that lays out the right side of a product once, where many rows or many products will read it."""

from __future__ import annotations

from minigrad.compiler.buffers import Kind, Op, Value
from minigrad.compiler.cpu.scalars import SMALL, statements
from minigrad.core import Primitive
from minigrad.ops import families
from minigrad.ops.basics import MATMUL

STRIP = 32  # columns; a multiple of the strip that matmul.h takes on every target
LARGEST = 512 * 1024  # bytes. A larger matrix leaves the cache anyway, so the product packs it as it goes.


def _only_in_c(*args: object) -> None:
    raise AssertionError("The layout depends on the vector width, which only the C compiler knows.")


PACK = Primitive("pack", families.CONTRACTION, _only_in_c)
PACKED_MATMUL = Primitive("matmul", families.CONTRACTION, _only_in_c)


def pack_weights(ops: list[Op]) -> list[Op]:
    packed: dict[Value, Value] = {}
    result = []
    for op in ops:
        if op.primitive is MATMUL and _is_worth_packing(*op.inputs) and statements(op) > SMALL:
            a, b = op.inputs
            if b not in packed:
                depth, columns = b.shape
                packed[b] = Value.new(Kind.TEMPORARY, (-(-columns // STRIP) * STRIP, depth), b.dtype)
                result.append(Op(PACK, (b,), {}, packed[b]))
            op = Op(PACKED_MATMUL, (a, packed[b]), {}, op.output)
        result.append(op)
    return result


def _is_worth_packing(a: Value, b: Value) -> bool:
    """Rows of activations times a matrix of weights. With `a` transposed, both sides are as new as each other."""
    is_small = 0 < b.layout.size * b.dtype.itemsize <= LARGEST
    return b.dtype.kind == "f" and len(b.shape) == 2 and is_small and a.layout.strides[-1] in (0, 1)
