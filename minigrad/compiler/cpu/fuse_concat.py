"""A pass that lets a join of a few like parts end the loop that makes them, which then writes each to its place."""

from __future__ import annotations

from minigrad.compiler.cpu.scalarisation import SMALL
from minigrad.compiler.cpu.tiling import is_in_order
from minigrad.compiler.data_movement import are_apart, destinations
from minigrad.compiler.fused_loop_body import PLACE
from minigrad.compiler.ir import Op, Value
from minigrad.ops import families
from minigrad.ops.data_movement import JOIN

MOST_PARTS = 8


def place_parts(ops: list[Op]) -> list[Op]:
    looped = {op.output.buffer for op in ops if op.family is families.ELEMENTWISE}
    return [_placed(op) if op.primitive is JOIN and all(x.buffer in looped for x in op.inputs) else op for op in ops]


def _placed(join: Op) -> Op:
    places, out = destinations(join), join.output
    if not 1 < len(places) == len(join.inputs) <= MOST_PARTS or (first := places[0]).size <= SMALL:
        return join
    rows = next(size for size in first.shape if size != 1)
    are_alike = all(into[:2] == first[:2] and is_in_order(into, rows, out) for into in places)
    if not (are_alike and len(places) * first.size == out.buffer.size and are_apart(places, out.buffer.size)):
        return join
    return Op(PLACE, join.inputs, {"offsets": [into.offset for into in places]}, Value(out.buffer, first))
