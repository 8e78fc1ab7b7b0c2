"""A pass that lets a fused loop write its results straight into their concatenation. `plans.py` runs it.

In `concatenate([x.exp(), x * 2], axis=1)`, one loop would write two temporaries, and a join (the op behind
`concatenate` and `stack`) would then copy them. This pass turns the join into `PLACE`, an element-wise op that can be
fused with that loop:

    out[i][j] = exp(x[i][j]);
    out[i][columns + j] = x[i][j] * 2;
"""

from __future__ import annotations

from minigrad.compiler.cpu.scalarisation import SMALL_KERNEL_STATEMENTS
from minigrad.compiler.cpu.tiling import is_in_order
from minigrad.compiler.data_movement import are_apart, destinations
from minigrad.compiler.fused_loop_body import PLACE
from minigrad.compiler.ir import Op, Value
from minigrad.ops import families
from minigrad.ops.data_movement import JOIN

# A join of more inputs than this stays a join.
MAX_INPUTS = 8


def fuse_concats(ops: list[Op]) -> list[Op]:
    """Return the ops with each suitable join of element-wise results replaced by `PLACE`."""
    elementwise_results = {op.output.buffer for op in ops if op.family is families.ELEMENTWISE}
    result = []
    for op in ops:
        if op.primitive is JOIN and all(x.buffer in elementwise_results for x in op.inputs):
            op = _as_elementwise(op)
        result.append(op)
    return result


def _as_elementwise(join: Op) -> Op:
    """Return a `PLACE` op that does what the join does, or the join itself if it is not suitable."""
    places = destinations(join)  # for each input, the layout of the slice of the output that it goes to
    out = join.output
    if len(places) != len(join.inputs) or not 1 < len(places) <= MAX_INPUTS:
        return join
    first = places[0]
    if first.size <= SMALL_KERNEL_STATEMENTS:  # a small join is left for scalarisation.py, which can write it out
        return join

    # One loop can write all the inputs only if their places differ in nothing but the offset. For that loop to be cut
    # into tiles, each row of an input must also stay within the same row of the output.
    rows = next(size for size in first.shape if size != 1)  # the length of the first axis that is not 1
    fit_one_loop = all(
        (into.shape, into.strides) == (first.shape, first.strides) and is_in_order(into, rows, out) for into in places
    )
    # The inputs must cover the output exactly once.
    if not (fit_one_loop and len(places) * first.size == out.buffer.size and are_apart(places, out.buffer.size)):
        return join
    return Op(PLACE, join.inputs, {"offsets": [into.offset for into in places]}, Value(out.buffer, first))
