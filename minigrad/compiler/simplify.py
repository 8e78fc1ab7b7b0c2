"""Passes that remove work: repeats, and ops whose outputs nobody uses."""

from __future__ import annotations

from minigrad.compiler.buffers import CROSSING, Buffer, Kind, Op, Value
from minigrad.ops import families

_UNKNOWN = (families.OPAQUE, families.MATRIX)  # a user's forward may give something else each time


def share_repeats(ops: list[Op]) -> list[Op]:
    """Compute each distinct op once."""
    first: dict[object, Buffer] = {}
    same: dict[Buffer, Buffer] = {}
    kept = []
    for op in ops:
        inputs = tuple(Value(same.get(buffer, buffer), layout) for buffer, layout in op.inputs)
        out = op.output.buffer
        if out.kind is Kind.TEMPORARY and (op.family not in _UNKNOWN or op.primitive is CROSSING):
            attrs = op.attrs | {"error": None} if op.family is families.CHECK else op.attrs  # the first one raises
            same[out] = first.setdefault((op.primitive, inputs, repr(attrs)), out)
            if same[out] is not out:
                continue
        kept.append(Op(op.primitive, inputs, op.attrs, op.output, op.more))
    return kept


def drop_unused(ops: list[Op]) -> list[Op]:
    """Keep results, stores and checks, and what they need."""
    needed: set[Buffer] = set()
    kept = []
    for op in reversed(ops):
        is_needed = any(buffer in needed or buffer.kind is not Kind.TEMPORARY for buffer, _ in op.outputs)
        if is_needed or op.family is families.CHECK:
            needed.update(value.buffer for value in op.inputs)
            kept.append(op)
    return kept[::-1]
