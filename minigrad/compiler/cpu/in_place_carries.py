"""A pass that updates part of a loop's carry in place, so that filling a long buffer takes linear time.

A carry is a value that a loop passes from one iteration to the next. In

    table = mg.fori_loop(0, n, lambda i, table: table.at[i].set(row), table)

each iteration makes a copy of `table` with one row changed, which costs n * n rows in all. If nothing needs the old
table afterwards, the iteration can write that one row into the carry's own memory instead. The same goes for
`carry + scatter(values, indices)`, which is how the gradient of indexing builds up over the iterations.

`plans.py` runs this pass on the body of each loop. An iteration reads `carry.current` and computes `carry.new`, and the
ops after the loop read `carry.last`. A value `is_whole` if it covers all of its buffer, in row-major order.
"""

from __future__ import annotations

from dataclasses import replace

from minigrad.compiler.in_place_writes import merge_overwrites
from minigrad.compiler.ir import Buffer, Kind, Op
from minigrad.compiler.lowered_loops import Body, CarriedBuffer
from minigrad.compiler.simplify import drop_unused
from minigrad.graph.layouts import OVERWRITE
from minigrad.ops.basics import ADD
from minigrad.ops.copies import COPY
from minigrad.ops.data_movement import SCATTER

# A carry with fewer elements is left alone, since copying it takes next to no time.
MIN_ELEMENTS = 64


def overwrite_in_place(body: Body) -> Body:
    """Return the body with each large carry updated in place, wherever that is safe."""
    ops = body.ops
    for carry in body.carries:
        if carry.last.buffer.size >= MIN_ELEMENTS and carry.new.is_whole:
            ops = _update_in_place(ops, carry, [value.buffer for value in body.results]) or ops
    if ops is body.ops:  # with no op in place, any run of writes can at least share one copy
        ops = merge_overwrites(ops, in_place=False, results=body.results)
    return replace(body, ops=drop_unused(ops, body.results))


def _update_in_place(ops: list[Op], carry: CarriedBuffer, results: list[Buffer]) -> list[Op] | None:
    """Return the ops with this carry updated in place, or None if that cannot be done.

    The new carry must come from the old one by a chain of overwrites, and nothing may need an earlier version once it
    has been overwritten. `results` are the buffers that the body gives at the end of an iteration.
    """
    producer = {op.output.buffer: op for op in ops}
    # Walk from the new carry back to the old one, and map each op on the way to its in-place version.
    overwrites: dict[Op, Op] = {}
    buffer = carry.new.buffer
    while buffer is not carry.current.buffer:
        overwrite = _as_overwrite(producer[buffer], producer) if buffer in producer else None
        if overwrite is None:
            return None
        overwrites[producer[buffer]] = overwrite
        old, *other_inputs = overwrite.inputs
        buffer = old.buffer
        if not old.is_whole or buffer in results or any(value.buffer is buffer for value in other_inputs):
            return None

    ops = [overwrites.get(op, op) for op in ops]
    for overwrite in reversed(overwrites.values()):
        reordered = _moved_after_readers(ops, overwrite)
        if reordered is None:
            return None
        ops = reordered
    for overwrite in overwrites.values():
        # The output now uses the carry's memory.
        overwrite.output.buffer.place_like(replace(carry.current.buffer, kind=Kind.PART))
    return ops


def _as_overwrite(op: Op, producer: dict[Buffer, Op]) -> Op | None:
    """Return an op that gives the same result by changing its first input in place, or None if there is no such op."""
    if op.primitive is OVERWRITE:
        return replace(op, attrs=op.attrs | {"in_place": True})
    if op.primitive is not ADD:
        return None
    # Look for `old + scatter(...)`, with the operands in either order.
    for old, term in (op.inputs, op.inputs[::-1]):
        scatter = producer.get(term.buffer)
        if scatter and scatter.primitive is COPY and scatter.inputs[0].is_whole and scatter.output.dtype.itemsize == 8:
            # A total that is kept in float64 gets its terms through a cast, so look behind that.
            scatter = producer.get(scatter.inputs[0].buffer) if scatter.output.dtype.kind == "f" else None
        # A scatter with the attribute "outer" does not index the leading axes (see `inner_indices.py`). It is skipped.
        if not scatter or scatter.primitive is not SCATTER or not scatter.attrs["add"] or "outer" in scatter.attrs:
            continue
        if term.is_whole and term.shape == old.shape == op.output.shape:
            attrs = {"into": scatter.output.layout, "add": True, "in_place": True}
            return Op(OVERWRITE, (old, *scatter.inputs), attrs, op.output)
    return None


def _moved_after_readers(ops: list[Op], overwrite: Op) -> list[Op] | None:
    """Return the ops with `overwrite`, and every op that must follow it, moved to the end.

    The other ops then read the old value before it is destroyed. Return None if an op that must follow the overwrite
    needs the old value too.
    """
    moved = [overwrite]
    written_by_moved = {overwrite.output.buffer}
    read_by_moved = {value.buffer for value in overwrite.inputs}
    for op in ops[ops.index(overwrite) + 1 :]:
        inputs = {value.buffer for value in op.inputs}
        destroys_a_needed_value = op.attrs.get("in_place") and op.inputs[0].buffer in read_by_moved
        if inputs & written_by_moved or destroys_a_needed_value:
            if overwrite.inputs[0].buffer in inputs:
                return None
            moved.append(op)
            written_by_moved.update(value.buffer for value in op.outputs)
            read_by_moved |= inputs
    return [op for op in ops if op not in moved] + moved
