"""A pass that sums a small weight's gradient a stretch of the batch at a time.

As one product it needs all the rows, so it would wait for the region that makes them, and then each thread would read
them all back from memory or from another core. In stretches it joins that region.
"""

from __future__ import annotations

import math

from minigrad.compiler.buffers import Kind, Op, Value
from minigrad.compiler.long_sums import stretches
from minigrad.ops.basics import MATMUL, SUM

LARGEST = 32 * 1024  # bytes of a gradient. Each part of a region keeps a total of its own.
MOST_PARTS = 16
SHORTEST, BEST, MOST_STRETCHES = 32, 100, 128


def split_deep_products(ops: list[Op]) -> list[Op]:
    result = []
    for op in ops:
        if op.primitive is MATMUL and (count := _stretch_count(op)):
            parts = Value.new(Kind.TEMPORARY, (count, *op.output.shape), op.output.dtype)
            parts.buffer.origin = op.output.buffer.origin
            result.append(Op(MATMUL, tuple(stretches(op, 0, count, op.inputs[0].shape[-1] // count)), {}, parts))
            op = Op(SUM, (parts,), {"axis": (0,), "keepdims": False}, op.output)
        result.append(op)
    return result


def _stretch_count(op: Op) -> int:
    """0 to leave it whole. It does not depend on the threads, so neither does this rounding."""
    (a, b), out = op.inputs, op.output
    if len(out.shape) != 2 or out.dtype.kind != "f" or not 0 < out.layout.size * out.dtype.itemsize <= LARGEST:
        return 0
    (rows, depth), columns = a.shape, b.shape[1]
    is_over_a_batch = (a.layout.strides[1], b.layout.strides[0]) == (rows, columns)
    if not is_over_a_batch or MOST_PARTS * rows * columns > depth * (rows + columns):
        return 0
    counts = [n for n in range(4, min(depth // SHORTEST, MOST_STRETCHES) + 1) if depth % n == 0]
    return min(counts, key=lambda n: abs(math.log2(depth / n / BEST)) + 4 / math.gcd(n, 8), default=0)
