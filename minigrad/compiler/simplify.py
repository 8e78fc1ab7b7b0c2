"""Passes that remove work: repeats, ops whose outputs nobody uses, and reading across the rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from minigrad.compiler.ir import CROSSING, Buffer, Kind, Op, Value, copy_into, transposed
from minigrad.compiler.lowered_loops import Body, all_ops, body_of
from minigrad.ops import families
from minigrad.ops.basics import MATMUL


def share_repeats(ops: list[Op], same: dict[Buffer, Buffer] | None = None) -> list[Op]:
    """Compute each distinct op once. `same` gathers which buffers give way to which."""
    first: dict[object, Buffer] = {}
    renamed = {} if same is None else same

    def rename(value: Value) -> Value:
        return Value(renamed.get(value.buffer, value.buffer), value.layout)

    kept = []
    for op in ops:
        if body := body_of(op):
            inside = share_repeats(body.ops, renamed)
            for row in body.rows:
                row.whole = row.whole and renamed.get(row.whole, row.whole)
            carries = [carry._replace(start=rename(carry.start), new=rename(carry.new)) for carry in body.carries]
            stacks = [(rename(y), stack) for y, stack in body.stacks]
            kept.append(replace(body, ops=inside, carries=carries, stacks=stacks).as_op())
            continue
        inputs, out = tuple(map(rename, op.inputs)), op.output.buffer
        is_known = op.family is not families.OPAQUE or op.primitive is CROSSING  # a user's forward may vary
        if out.kind is Kind.TEMPORARY and is_known:
            attrs = op.attrs | {"error": None} if op.family is families.CHECK else op.attrs  # the first one raises
            renamed[out] = first.setdefault((op.primitive, inputs, repr(attrs)), out)
            if renamed[out] is not out:
                continue
        kept.append(Op(op.primitive, inputs, op.attrs, op.output, op.more))
    return kept


def drop_unused(ops: list[Op], wanted: Iterable[Value] = ()) -> list[Op]:
    """Keep results, stores, checks and what is `wanted`, and what they need."""
    return _needed_ops(ops, wanted, {})


def _needed_ops(ops: list[Op], wanted: Iterable[Value], trimmed: dict[object, Op]) -> list[Op]:
    """`trimmed` remembers each loop, since a body is gone through several times, and so are the bodies inside it."""
    needed = {value.buffer for value in wanted}
    kept = []
    for op in reversed(ops):
        is_needed = op.output.buffer in needed or any(
            buffer in needed or buffer.kind is not Kind.TEMPORARY for buffer, _ in op.outputs
        )
        if not (is_needed or any(each.family is families.CHECK for each in all_ops([op]))):
            continue
        if body := body_of(op):
            key = op, *(buffer in needed for buffer, _ in op.outputs)
            if key not in trimmed:
                trimmed[key] = _trimmed(body, needed, trimmed).as_op()
            op = trimmed[key]
        kept.append(op)
        needed.update([buffer for buffer, _ in op.inputs])
    return kept[::-1]


def _trimmed(body: Body, needed: set[Buffer], inner: dict[object, Op]) -> Body:
    """With just the stacks that are read later, and the carries that are read later or by a turn."""
    stacks = [(y, stack) for y, stack in body.stacks if stack.buffer in needed]
    read = {carry.held.buffer for i, carry in enumerate(body.carries) if carry.last.buffer in needed or i <= body.stops}
    while True:
        trimmed = replace(body, carries=[carry for carry in body.carries if carry.held.buffer in read], stacks=stacks)
        ops = _needed_ops(body.ops, trimmed.results, inner)
        read.update(value.buffer for value in (*trimmed.results, *(value for op in ops for value in op.inputs)))
        if sum(carry.held.buffer in read for carry in body.carries) == len(trimmed.carries):
            return replace(trimmed, ops=ops, rows=[row for row in body.rows if row in read])


def turn_products(ops: list[Op]) -> list[Op]:
    """A weight's gradient `x.T @ g` that is only read transposed becomes `g.T @ x`, which is read in order."""
    reads = defaultdict(set)
    for op in ops:
        for value in op.inputs:
            reads[value.buffer].add(value if op.family is families.ELEMENTWISE else None)
    turned: dict[Value, Value] = {}
    result = []
    for op in ops:
        is_gradient = op.primitive is MATMUL and op.inputs[0].layout.strides[-2] == op.inputs[1].layout.strides[-1] == 1
        if is_gradient and reads[op.output.buffer] == {flipped := transposed(op.output)}:
            turned[flipped] = new = Value.new(
                Kind.TEMPORARY, flipped.shape, flipped.dtype, device=flipped.buffer.device
            )
            new.buffer.origin = op.output.buffer.origin
            result.append(Op(MATMUL, tuple(map(transposed, op.inputs[::-1])), {}, new))
            result.append(copy_into(transposed(new), op.output))  # in case a body returns it
        else:
            result.append(replace(op, inputs=tuple(turned.get(value, value) for value in op.inputs)) if turned else op)
    return result
