"""A pass that makes a series of writes into one tensor take linear time.

A graph never changes a value, so `y[0] = a` is traced as an *overwrite*: an op that copies all of `y`, with new values
in one part. Filling n rows in that way would copy the tensor n times. `merge_overwrites` merges such a chain of
overwrites into one *patch* op, which copies the tensor once and then writes each piece:

    before                                   after
    t0 = overwrite(x, a, into=row 0)
    t1 = overwrite(t0, b, into=row 1)        t1 = patch(x, a, b, pieces=[row 0, row 1])

A *store* is an op that writes to *state*: a tensor that outlives the call, such as a weight or an argument. If the
chain starts from such a tensor and is stored back into it, the patch becomes the store, and even the one copy is left
out. The pass leaves the overwrites that it has bypassed for `drop_unused` to remove.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TypeAlias

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource
from minigrad.compiler.ir import Buffer, Op, Value
from minigrad.compiler.lowered_loops import body_of
from minigrad.core import Array, Family, Primitive
from minigrad.core.arrays import set_at
from minigrad.graph.layouts import OVERWRITE, Layout, are_apart
from minigrad.ops import families

# One write of a patch, as `(into, start, stop)`. `into` is the part of the output that it writes. Among the patch's
# inputs after the old tensor, `inputs[start]` has the new values, and `inputs[start + 1 : stop]` has any index arrays.
Piece: TypeAlias = tuple[Layout, int, int]


def _patch(xp: ModuleType, old: Array, *inputs: Array, pieces: list[Piece]) -> Array:
    out = old.copy()
    for into, start, stop in pieces:
        set_at(xp, into.view(out), inputs[start + 1 : stop], inputs[start])
    return out


# Several overwrites, one after another. The first input is the old tensor, except in a patch that is a store, whose
# output already holds the old values.
PATCH = Primitive("patch", Family("patch", None, families.OPAQUE.batch), _patch)


def patch_kernels(source_type: type[KernelSource], op: Op) -> list[KernelSource]:
    """Return the code for a patch: a copy of the old tensor unless the patch is a store, and then each write."""
    out = op.output
    if op.is_store:
        inputs = op.inputs
        kernels = []
    else:
        inputs = op.inputs[1:]
        kernels = [data_movement.move(source_type, op.inputs[0], out.buffer, out.layout, "=")]
    for into, start, stop in op.attrs["pieces"]:
        write = Op(OVERWRITE, (out, *inputs[start:stop]), {"into": into, "in_place": True}, out)
        kernels += data_movement.scatter(source_type, write)
    return kernels


def merge_overwrites(ops: list[Op], in_place: bool, results: Sequence[Value] = ()) -> list[Op]:
    """Merge each chain of overwrites into one patch.

    With `in_place`, a store of state that has changed only in some parts writes just those parts. If the ops
    are the body of a loop, `results` are the values that an iteration hands on.
    """
    ops, overwrites = _bypass_overwrites(ops)

    # A link is the output of an overwrite that nothing reads but the next overwrite, so it need never exist. That
    # next overwrite must take it whole (`is_whole`): all of its buffer in row-major order, and not some other view.
    readers = Counter(value.buffer for op in ops for value in op.inputs)
    readers.update(value.buffer for value in results)
    overwritten = {op.inputs[0].buffer for op in overwrites.values() if op.inputs[0].is_whole}
    links = {buffer for buffer in overwritten if buffer in overwrites and readers[buffer] == 1}

    stored = {op.output.buffer for op in ops if op.is_store}
    result = []
    for op in ops:
        ends_a_chain = op.output.buffer in overwrites and op.output.buffer not in links and op.inputs[0].buffer in links
        if ends_a_chain:
            old, inputs, pieces = _chain(op, overwrites, links)
            op = Op(PATCH, (old, *inputs), {"pieces": pieces}, op.output)
        elif in_place and op.is_store and op.inputs[0].buffer in overwrites:
            old, inputs, pieces = _chain(overwrites[op.inputs[0].buffer], overwrites, overwrites.keys())
            # The new values must not be read from any state that this store or another store changes.
            if old.buffer is op.output.buffer and old.is_whole and stored.isdisjoint(x.buffer for x in inputs):
                op = Op(PATCH, tuple(inputs), {"pieces": pieces}, op.output)
        result.append(op)
    return result


def _bypass_overwrites(ops: list[Op]) -> tuple[list[Op], dict[Buffer, Op]]:
    """Redirect reads past overwrites where possible, since a read in the middle of a chain would break the chain.

    Return the new ops, and the overwrites among them by their output buffer.
    """
    overwrites: dict[Buffer, Op] = {}
    result = []
    for op in ops:
        if overwrites and not body_of(op):
            op = replace(op, inputs=tuple(_earliest_source(value, overwrites) for value in op.inputs))
        if op.primitive is OVERWRITE:
            overwrites[op.output.buffer] = op
        result.append(op)
    return result, overwrites


def _earliest_source(value: Value, overwrites: dict[Buffer, Op]) -> Value:
    """Follow a part of a buffer back through the overwrites, and return the earliest value with the same elements.

    After `y[0] = a` and `y[1] = b`, reading `y[0]` gives `a`, and reading `y[2]` gives that row of the original `y`.
    """
    while value.buffer in overwrites:
        op = overwrites[value.buffer]
        has_indices = len(op.inputs) != 2
        if has_indices or value.is_whole:
            break
        old, written = op.inputs
        if op.attrs["into"] == value.layout and written.shape == value.shape:
            return written
        if not (old.is_whole and are_apart(op.attrs["into"], value.layout)):
            break
        value = Value(old.buffer, value.layout)
    return value


def _chain(last: Op, overwrites: dict[Buffer, Op], links: Container[Buffer]) -> tuple[Value, list[Value], list[Piece]]:
    """Follow a chain of overwrites back from `last`, for as long as each one's old tensor is among the `links`.

    Return the tensor that the chain starts from, and the other inputs and the pieces of the equivalent patch.
    """
    chain = [last]
    old = last.inputs[0]
    while old.buffer in links and old.is_whole:
        chain.append(overwrites[old.buffer])
        old = chain[-1].inputs[0]
    inputs: list[Value] = []
    pieces = []
    for op in reversed(chain):
        start = len(inputs)
        inputs += op.inputs[1:]
        pieces.append((op.attrs["into"], start, len(inputs)))
    return old, inputs, pieces
