"""Passes that remove work: repeats, and ops whose outputs nobody uses."""

from __future__ import annotations

from minigrad.compiler.buffers import Buffer, Kind, Op, Value
from minigrad.compiler.record import CROSSING
from minigrad.core.primitive import Family

_PURE = (Family.ELEMENTWISE, Family.REDUCTION, Family.CONTRACTION)


def share_repeats(ops: list[Op]) -> list[Op]:
    """Compute each distinct op once."""
    first: dict[object, Buffer] = {}
    same: dict[Buffer, Buffer] = {}
    kept = []
    for op in ops:
        inputs = tuple(Value(same.get(buffer, buffer), layout) for buffer, layout in op.inputs)
        out = op.output.buffer
        if out.kind is Kind.TEMPORARY and (op.family in _PURE or op.primitive is CROSSING):
            same[out] = first.setdefault((op.primitive, inputs, *op.attrs.items()), out)
            if same[out] is not out:
                continue
        kept.append(Op(op.primitive, inputs, op.attrs, op.output))
    return kept


def drop_unused(ops: list[Op]) -> list[Op]:
    """Keep results, stores and checks, and what they need."""
    needed: set[Buffer] = set()
    kept = []
    for op in reversed(ops):
        out = op.output.buffer
        if out in needed or out.kind is not Kind.TEMPORARY or op.family is Family.CHECK:
            needed.update(value.buffer for value in op.inputs)
            kept.append(op)
    return kept[::-1]
