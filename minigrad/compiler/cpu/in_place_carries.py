"""A pass that changes a part of a carry where it lies, so that filling a long buffer takes linear time."""

from __future__ import annotations

from dataclasses import replace

from minigrad.compiler.ir import Buffer, Kind, Op
from minigrad.compiler.lowered_loops import Body, CarriedBuffer
from minigrad.compiler.simplify import drop_unused
from minigrad.graph.layouts import OVERWRITE
from minigrad.ops.basics import ADD
from minigrad.ops.copies import COPY
from minigrad.ops.data_movement import SCATTER

SMALLEST = 64  # elements. Less is copied in no time.


def overwrite_in_place(body: Body) -> Body:
    ops = body.ops
    for carry in body.carries:
        if carry.last.buffer.size >= SMALLEST and carry.new.is_whole:
            ops = _in_place(ops, carry, [value.buffer for value in body.results]) or ops
    return replace(body, ops=drop_unused(ops, body.results))


def _in_place(ops: list[Op], carry: CarriedBuffer, results: list[Buffer]) -> list[Op] | None:
    """If the new carry is the old one after some overwrites, and nothing needs the stages between: the new ops."""
    made, buffer = {op.output.buffer: op for op in ops}, carry.new.buffer
    chain: dict[Op, Op] = {}
    while buffer is not carry.held.buffer:
        if buffer not in made or (link := _as_overwrite(made[buffer], made)) is None:
            return None
        chain[made[buffer]], (old, *others) = link, link.inputs
        buffer = old.buffer
        if not old.is_whole or buffer in results or any(value.buffer is buffer for value in others):
            return None
    reordered: list[Op] | None = [chain.get(op, op) for op in ops]
    for link in reversed(chain.values()):
        reordered = reordered and _after_other_readers(reordered, link)
    for link in chain.values() if reordered else ():
        link.output.buffer.become(replace(carry.held.buffer, kind=Kind.PART))
    return reordered


def _as_overwrite(op: Op, made: dict[Buffer, Op]) -> Op | None:
    if op.primitive is OVERWRITE:
        return replace(op, attrs=op.attrs | {"in_place": True})
    for old, term in (op.inputs, op.inputs[::-1]) if op.primitive is ADD else ():
        scatter = made.get(term.buffer)
        if scatter and scatter.primitive is COPY and scatter.inputs[0].is_whole and scatter.output.dtype.itemsize == 8:
            scatter = made.get(scatter.inputs[0].buffer) if scatter.output.dtype.kind == "f" else None  # a wide total
        is_whole = term.is_whole and term.shape == old.shape == op.output.shape
        if (
            scatter
            and scatter.primitive is SCATTER
            and scatter.attrs["add"]
            and "outer" not in scatter.attrs
            and is_whole
        ):
            attrs = {"into": scatter.output.layout, "add": True, "in_place": True}
            return Op(OVERWRITE, (old, *scatter.inputs), attrs, op.output)
    return None


def _after_other_readers(ops: list[Op], link: Op) -> list[Op] | None:
    """The ops with `link`, and all that waits for it, at the end; unless some of that reads what it overwrites."""
    later, written, read = [link], {link.output.buffer}, {value.buffer for value in link.inputs}
    for op in ops[ops.index(link) + 1 :]:
        inputs = {value.buffer for value in op.inputs}
        if inputs & written or (op.attrs.get("in_place") and op.inputs[0].buffer in read):
            if link.inputs[0].buffer in inputs:
                return None
            later.append(op)
            written.update(value.buffer for value in op.outputs)
            read |= inputs
    return [op for op in ops if op not in later] + later
