"""A pass that packs the right-hand matrix of a product once, where many rows or many products will read it.

To compute `a @ b`, `matmul.h` takes a few columns of `b` at a time, called a **strip**, and runs down all its rows.
That is fastest if the strip is contiguous in memory. To **pack** `b` is to copy it, one strip after another. With
strips of two columns:

    b = [[0, 1, 2, 3],        is packed as        0 1 4 5 8 9   2 3 6 7 10 11
         [4, 5, 6, 7],
         [8, 9, 10, 11]]

A product can pack each strip as it goes. But one weight is often read by every time step of a recurrent net, or by
every tile of a batch (a run of rows that is multiplied separately: see `tiling.py`). So this pass adds a `PACK` op,
which runs once in each call, and has those products read its result.

`compiler/pipeline.py` runs `pack_weights`, and `kernels.py` calls `product_function` to choose a product's C function.
"""

from __future__ import annotations

import math
from collections import Counter
from functools import partial

from minigrad.compiler.cpu.scalarisation import SMALL_KERNEL_STATEMENTS, count_statements
from minigrad.compiler.cpu.sizes import round_up
from minigrad.compiler.ir import Kind, Op, Value, copy_into, transposed
from minigrad.compiler.lowered_loops import apply_inside_loops_too, body_of
from minigrad.core import Primitive
from minigrad.core.sums import SHORT_PRODUCT
from minigrad.ops import families
from minigrad.ops.basics import MATMUL

# The width of a strip depends on the processor, but it always divides this number.
STRIP_COLUMNS = 32
# A product with at most this many columns is narrow. It equals MG_NARROW in matmul.h.
NARROW_COLUMNS = 4
# The size of the widest vector register on any processor.
MAX_VECTOR_BYTES = 64
# A matrix is not worth packing if at most this many rows are multiplied by it, as in a prediction for one input.
FEW_ROWS = 8
# A larger matrix leaves the cache anyway, so each product packs it strip by strip as it goes.
CACHED_MATRIX_BYTES = 512 * 1024
# Even a larger matrix is packed in advance if this many products share the cost.
MANY_READS = 6


def _only_in_c(*args: object) -> None:
    raise AssertionError("The layout depends on the vector width, which only the C compiler knows.")


PACK = Primitive("pack", families.CONTRACTION, _only_in_c)
# A product whose right-hand input is the result of `PACK`.
PACKED_MATMUL = Primitive("matmul", families.CONTRACTION, _only_in_c)


def pack_weights(ops: list[Op]) -> list[Op]:
    """Return the ops with a `PACK` for each matrix that is worth packing, and with its products reading the copy."""
    products = [op for op in ops if op.primitive is MATMUL]
    rows_by_matrix = Counter[Value]()
    for op in products:
        rows_by_matrix[op.inputs[1]] += math.prod(op.output.shape[:-1])
    with_few_rows = {op for op in products if rows_by_matrix[op.inputs[1]] <= FEW_ROWS}
    often_read = {b for b, count in _count_reads(ops).items() if count >= MANY_READS}
    return apply_inside_loops_too(partial(_pack_operands, with_few_rows, often_read), ops)


def _count_reads(ops: list[Op]) -> Counter[Value]:
    """Count the products that have each matrix on their right.

    A product in a loop counts once for each iteration, if its matrix comes from outside the loop.
    """
    counts = Counter(op.inputs[1] for op in ops if op.primitive is MATMUL)
    for op in ops:
        if body := body_of(op):
            from_outside = {x.buffer for x in op.inputs}
            iterations = body.length or MANY_READS  # a loop of unknown length is assumed to be long enough
            for b, count in _count_reads(body.ops).items():
                counts[b] += count * iterations if b.buffer in from_outside else count
    return counts


def _pack_operands(with_few_rows: set[Op], often_read: set[Value], ops: list[Op]) -> list[Op]:
    """Rewrite one list of ops, which is the whole program or a loop's body.

    Args:
        with_few_rows: The products whose right-hand matrix meets too few rows in all to be worth packing.
        often_read: The matrices that are worth packing whatever their size.
        ops: The ops to rewrite.
    """
    copies: dict[tuple[Value, bool], Value] = {}
    result = []

    def copy_for(product: Op, transpose: bool) -> Value:
        """Return a transposed or a packed copy of the product's right-hand matrix. Each copy is made only once."""
        b = product.inputs[1]
        if (b, transpose) not in copies:
            shape = transposed(b).shape if transpose else (round_up(b.shape[1], STRIP_COLUMNS), b.shape[0])
            copy = Value.new(Kind.TEMPORARY, shape, b.dtype)
            copy.buffer.origin = product.output.buffer.origin
            result.append(copy_into(transposed(b), copy) if transpose else Op(PACK, (b,), {}, copy))
            copies[b, transpose] = copy
        return copies[b, transpose]

    for op in ops:
        if op.primitive is MATMUL and op.output.dtype.kind == "f" and count_statements(op) > SMALL_KERNEL_STATEMENTS:
            a, b = op.inputs
            if b.shape[-1] <= NARROW_COLUMNS and _has_rows_for_dot_products(a):
                # A strip would be mostly padding. Dot products do better, and they need the columns of `b` contiguous.
                if b.layout.strides[-2] != 1:
                    op = Op(MATMUL, (a, transposed(copy_for(op, transpose=True))), {}, op.output)
            elif op not in with_few_rows and not _is_small_gram_matrix(op) and _is_worth_packing(a, b, b in often_read):
                op = Op(PACKED_MATMUL, (a, copy_for(op, transpose=False)), {}, op.output)
        result.append(op)
    return result


def product_function(product: Op) -> str:
    """Return which function of matmul.h computes the product `a @ b`.

    Returns:
        "inner" for dot products of the rows of `a` with the columns of `b`, which need no packing; "narrow" for a
        transposed `a` and a `b` with very few columns; or "matmul" for the general case.
    """
    a, b = product.inputs
    rows, depth = a.shape[-2:]
    columns = b.shape[-1]
    lanes = MAX_VECTOR_BYTES // a.dtype.itemsize
    if product.primitive is not MATMUL:
        return "matmul"
    if _has_rows_for_dot_products(a) and b.layout.strides[-2] == 1 and not product.attrs.get("add"):
        # In both of these cases, the result is too small to pay for packing `b`, and each sum fills several vectors.
        has_few_long_rows = rows <= FEW_ROWS and depth >= 2 * lanes * rows
        has_few_long_sums = max(rows // 2, columns // 4) <= FEW_ROWS and depth >= 16 * lanes and depth % lanes == 0
        if columns <= NARROW_COLUMNS or has_few_long_rows or has_few_long_sums or _is_small_gram_matrix(product):
            return "inner"
    if columns <= NARROW_COLUMNS and a.layout.strides[-2] == 1 and rows >= lanes and depth <= SHORT_PRODUCT:
        return "narrow"
    return "matmul"


def _is_small_gram_matrix(product: Op) -> bool:
    """Return whether the product is `a @ a.T` for a few long rows, as in the normal equations of a fit."""
    a, b = product.inputs
    rows, depth = a.shape[-2:]
    return a.buffer is b.buffer and rows == b.shape[-1] <= 4 * FEW_ROWS and depth >= 16 * rows


def _has_rows_for_dot_products(a: Value) -> bool:
    """Return whether the rows of `a` suit `mg_inner`.

    They must be contiguous and fill a vector. In float32, they must also be short enough to be summed accurately by a
    vector of only four lanes, each of which keeps one running total.
    """
    is_accurate = a.shape[-1] <= 4 * SHORT_PRODUCT or a.dtype.itemsize == 8
    return a.layout.strides[-1] == 1 and a.shape[-1] >= MAX_VECTOR_BYTES // a.dtype.itemsize and is_accurate


def _is_worth_packing(a: Value, b: Value, is_often_read: bool) -> bool:
    """Return whether `a @ b` looks like rows of activations times a weight matrix that pays for its packing.

    A transposed `a` suggests a weight's gradient, in which `b` is no weight, but was computed just now, as `a` was.
    """
    size = b.layout.size * b.dtype.itemsize
    pays = size > 0 and (size <= CACHED_MATRIX_BYTES or is_often_read)
    is_transposed = a.layout.strides[-1] not in (0, 1)  # a stride of 0 is that of a broadcast axis
    # A small row-major temporary, such as a weight that a loop carries, is aligned, and is read as quickly in place.
    is_aligned = (b.buffer.parent or b.buffer).kind is Kind.TEMPORARY and b.is_whole and not b.buffer.counter_stride
    reads_well = is_aligned and size <= 32 * 1024 and b.shape[-1] % STRIP_COLUMNS == 0 and a.shape[-2] >= b.shape[-1]
    return len(b.shape) == 2 and pays and not is_transposed and not reads_well
