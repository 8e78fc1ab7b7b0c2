"""A pass that moves a widening product, such as that of a recurrent layer's inputs, into the loop that reads its rows.

The wide rows of all the turns would leave the cache before they are read. One turn's do not.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from minigrad.compiler.cpu.packing import LARGEST
from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.compiler.lowered_loops import Body, body_of
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL

FEWEST_ROWS, LEAST_WIDENING = 16, 2  # of a turn, and of the product


def sink_products(ops: list[Op]) -> list[Op]:
    """The old products are left unused."""
    uses = Counter(x.buffer for op in ops for x in {*op.inputs})
    made = {op.output.buffer: op for op in ops if uses[op.output.buffer] == 1}
    return [_with_products(body, made).as_op() if (body := body_of(op)) and body.length else op for op in ops]


def _with_products(body: Body, made: dict[Buffer, Op]) -> Body:
    for row in body.rows:
        product, bias = made.get(row.whole) if row.whole else None, None
        if product and product.primitive is ADD and product.inputs[1].shape == product.output.shape[-1:]:
            (x, bias), out = product.inputs, product.output
            product = made.get(x.buffer) if x.is_whole and x.shape == out.shape else None
        if not (product and product.primitive is MATMUL and _pays(product, row, body)):
            continue
        (a, weight), columns = product.inputs, product.output.shape[-1]
        if bias and bias.shape != (columns,):
            continue
        wide = Value(row, Layout.dense((row.size // columns, columns)))
        iterations = Value(a.buffer, Layout.dense((body.length or 0, wide.shape[0], a.shape[-1])))
        narrow, out = body.row_of(iterations, Kind.ARGUMENT), Value.new(Kind.TEMPORARY, wide.shape, wide.dtype)
        row.become(out.buffer)  # no longer a window
        first = [Op(MATMUL, (narrow, weight), {}, out if bias else wide)]
        first += [Op(ADD, (out, bias), {}, wide)] if bias else []
        body = replace(body, ops=first + body.ops, rows=[narrow.buffer if each is row else each for each in body.rows])
    return body


def _pays(product: Op, row: Buffer, body: Body) -> bool:
    (a, weight), out, width = product.inputs, product.output, row.dtype.itemsize
    columns, total, step = out.shape[-1], out.buffer.size * width, row.size * width
    in_turns = (total - step, -step) if body.reverse else (0, step)
    if (row.start, row.step) != in_turns or step * (body.length or 0) != total or total <= 2 * LARGEST:
        return False
    is_plain = a.is_whole and len(weight.shape) == 2 and out.dtype.kind == "f" and row.size % columns == 0
    widens = columns >= LEAST_WIDENING * a.shape[-1] > 0 and weight.layout.size * width <= LARGEST // 4
    return is_plain and widens and row.size >= FEWEST_ROWS * columns
