"""A pass that makes a run of writes into one buffer take linear time, rather than copy it whole for each."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource
from minigrad.compiler.ir import Buffer, Op, Value
from minigrad.compiler.lowered_loops import body_of
from minigrad.core import Array, Family, Primitive
from minigrad.core.arrays import set_at
from minigrad.graph.layouts import OVERWRITE, Layout, are_apart
from minigrad.ops import families


def _patch(xp: Any, old: Array, *inputs: Array, pieces: list[tuple[Layout, int, int]]) -> Array:
    out = old.copy()
    for into, start, stop in pieces:
        set_at(xp, into.view(out), inputs[start + 1 : stop], inputs[start])
    return out


# Several overwrites in turn. A piece says where it goes, and which of the later inputs are its values and indices.
# As a store, it has no first input.
PATCH = Primitive("patch", Family("patch", None, families.OPAQUE.batch), _patch)


def patch_kernels(kind: type[KernelSource], op: Op) -> list[KernelSource]:
    out, inputs = op.output, op.inputs[not op.is_store :]
    kernels = [] if op.is_store else [data_movement.move(kind, op.inputs[0], out.buffer, out.layout, "=")]
    for into, start, stop in op.attrs["pieces"]:
        kernels += data_movement.scatter(
            kind, Op(OVERWRITE, (out, *inputs[start:stop]), {"into": into, "in_place": True}, out)
        )
    return kernels


def gather_patches(ops: list[Op], in_place: bool) -> list[Op]:
    """With `in_place`, a store of a buffer that has changed in parts writes just those parts."""
    writes: dict[Buffer, Op] = {}
    forwarded = []
    for op in ops:
        if writes and not body_of(op):
            op = replace(op, inputs=tuple(_at_its_source(value, writes) for value in op.inputs))
        if op.primitive is OVERWRITE:
            writes[op.output.buffer] = op
        forwarded.append(op)

    readers = Counter(value.buffer for op in forwarded for value in op.inputs)
    inner = {op.inputs[0].buffer for op in writes.values() if op.inputs[0].is_whole}
    inner = {buffer for buffer in inner if buffer in writes and readers[buffer] == 1}
    stored, result = {op.output.buffer for op in forwarded if op.is_store}, []
    for op in forwarded:
        if op.output.buffer in writes and op.output.buffer not in inner and op.inputs[0].buffer in inner:
            old, inputs, pieces = _run(op, writes, inner)
            op = Op(PATCH, (old, *inputs), {"pieces": pieces}, op.output)
        elif in_place and op.is_store and op.inputs[0].buffer in writes:
            old, inputs, pieces = _run(writes[op.inputs[0].buffer], writes, writes.keys())
            if old.buffer is op.output.buffer and old.is_whole and stored.isdisjoint(x.buffer for x in inputs):
                op = Op(PATCH, tuple(inputs), {"pieces": pieces}, op.output)
        result.append(op)
    return result


def _run(last: Op, writes: dict[Buffer, Op], inner: Any) -> tuple[Value, list[Value], list[tuple[Layout, int, int]]]:
    """What a run of overwrites starts from, and its inputs and pieces."""
    run = [last]
    while (old := run[-1].inputs[0]).buffer in inner and old.is_whole:
        run.append(writes[old.buffer])
    inputs: list[Value] = []
    pieces = []
    for op in reversed(run):
        pieces.append((op.attrs["into"], len(inputs), len(inputs) + len(op.inputs) - 1))
        inputs += op.inputs[1:]
    return old, inputs, pieces


def _at_its_source(value: Value, writes: dict[Buffer, Op]) -> Value:
    """A part of a buffer, read from the write that filled it, or else from before the writes that missed it."""
    while (op := writes.get(value.buffer)) and len(op.inputs) == 2 and not value.is_whole:
        old, values = op.inputs
        if op.attrs["into"] == value.layout and values.shape == value.shape:
            return values
        if not (old.is_whole and are_apart(op.attrs["into"], value.layout)):
            break
        value = Value(old.buffer, value.layout)
    return value
