"""A pass that moves a widening product into the loop that reads its rows. `compiler/pipeline.py` runs it.

A product widens if its result has many more columns than its left-hand input. A recurrent layer starts with one:

    gates = xs @ w + bias  # for all the time steps at once
    for t in range(steps):
        h = cell(h, gates[t])

If `gates` is large, it leaves the cache before the loop reads it. So this pass has each iteration compute its own
`xs[t] @ w + bias`, which stays in the cache. Only the narrow `xs` then has to come from main memory.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from minigrad.compiler.cpu.packing import CACHED_MATRIX_BYTES
from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.compiler.lowered_loops import Body, body_of
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL

# A product is moved only if each iteration's piece of it has at least this many rows.
MIN_ROWS = 16
# Its result must also have at least this many times as many columns as its left-hand input.
MIN_WIDENING = 2


def move_products_into_loops(ops: list[Op]) -> list[Op]:
    """Return the ops with widening products moved into loops. The old products are left for a later pass to drop."""
    reads = Counter(x.buffer for op in ops for x in {*op.inputs})
    # A result that some other op reads too has to be computed whole anyway.
    producer = {op.output.buffer: op for op in ops if reads[op.output.buffer] == 1}
    result = []
    for op in ops:
        body = body_of(op)
        result.append(_with_products_inside(body, producer).as_op() if body and body.length else op)
    return result


def _with_products_inside(body: Body, producer: dict[Buffer, Op]) -> Body:
    """Return the body with the products that feed it moved inside. `producer` gives the op that writes a buffer."""
    # Each of `body.rows` is a window onto the current iteration's piece of a buffer from outside, such as `gates[t]`.
    # That piece is one row of the stack, but it is usually a matrix with many rows of its own.
    for row in body.rows:
        product = producer.get(row.parent) if row.parent else None
        bias = None
        if product and product.primitive is ADD and product.inputs[1].shape == product.output.shape[-1:]:
            addition = product
            x, bias = addition.inputs
            product = producer.get(x.buffer) if x.is_whole and x.shape == addition.output.shape else None
        if not (product and product.primitive is MATMUL and _is_worth_moving(product, row, body)):
            continue
        a, weight = product.inputs
        columns = product.output.shape[-1]
        if bias and bias.shape != (columns,):
            continue

        wide = Value(row, Layout.dense((row.size // columns, columns)))
        a_by_iteration = Value(a.buffer, Layout.dense((body.length or 0, wide.shape[0], a.shape[-1])))
        narrow = body.row_of(a_by_iteration, Kind.ARGUMENT)
        temporary = Value.new(Kind.TEMPORARY, wide.shape, wide.dtype)
        # `row` takes the kind and the parent of a temporary. That has no parent, so `row` gets memory of its own.
        row.place_like(temporary.buffer)
        if bias:
            new_ops = [Op(MATMUL, (narrow, weight), {}, temporary), Op(ADD, (temporary, bias), {}, wide)]
        else:
            new_ops = [Op(MATMUL, (narrow, weight), {}, wide)]
        row.origin = temporary.buffer.origin = product.output.buffer.origin
        rows = [narrow.buffer if each is row else each for each in body.rows]
        body = replace(body, ops=new_ops + body.ops, rows=rows)
    return body


def _is_worth_moving(product: Op, row: Buffer, body: Body) -> bool:
    """Return whether to move the product, whose result the body reads through the window `row`."""
    a, weight = product.inputs
    out = product.output
    columns = out.shape[-1]
    itemsize = row.dtype.itemsize
    total_bytes = out.buffer.size * itemsize
    row_bytes = row.size * itemsize

    # The iterations must go through the whole result, piece by piece, forwards or backwards.
    start_and_step = (total_bytes - row_bytes, -row_bytes) if body.reverse else (0, row_bytes)
    if (row.start, row.counter_stride) != start_and_step or row_bytes * (body.length or 0) != total_bytes:
        return False
    if total_bytes <= 2 * CACHED_MATRIX_BYTES:  # a small result is still in the cache when the loop reads it
        return False
    is_simple = a.is_whole and len(weight.shape) == 2 and out.dtype.kind == "f" and row.size % columns == 0
    widens = columns >= MIN_WIDENING * a.shape[-1] > 0
    has_small_weight = weight.layout.size * itemsize <= CACHED_MATRIX_BYTES // 4
    return is_simple and widens and has_small_weight and row.size >= MIN_ROWS * columns
