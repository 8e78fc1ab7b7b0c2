"""Writing the C for a fused loop: any number of element-wise ops, and reductions that share their axes.

`compiler/fused_loop_body.py` writes the statements for one element. This file puts loops around them that the C
compiler can vectorise. A row is processed in **chunks** of one or two vectors, whose elements are called **lanes**.

A C compiler may not reorder additions of floats, so it cannot vectorise `total += x[i]`. A reduction therefore keeps
one running value for each lane, and combines those at the end:

    for (start = 0; start < length; start += 16)
        for (k = 0; k < 16; k++) lanes[k] += x[start + k];

If a short row is not a whole number of chunks, its last chunk steps back and overlaps the one before, since that is
faster than finishing element by element. With chunks of 8, a row of 13 is covered by elements 0 to 7 and 5 to 12.

If the rows are too short even for that, the loops are swapped, so that the inner one runs down a column.

`kernels.py` calls `loop_kernel`, and `plans.py` passes `breaks_around_functions` to `fuse`.
"""

from __future__ import annotations

import math
from functools import partial

from minigrad.compiler.c_text import KernelSource, Strides, block, local_type, nest, subscript
from minigrad.compiler.cpu.vector_maths import with_vector_maths
from minigrad.compiler.fuse import FusedKernel, loop_shape, loop_strides, output_strides
from minigrad.compiler.fused_loop_body import (
    ExpressionWriter,
    FusedLoop,
    accumulator_type,
    clear,
    describe,
    fold,
    identity,
    loop_of,
    reductions,
)
from minigrad.compiler.ir import Op
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.copies import COPY

# The usual number of running values in a reduction.
LANES = 16
# A row of at least this many elements gets twice as many running values, and its last chunk never overlaps.
LONG_ROW = 512
# The number of bools in the widest vector register.
_BYTE_LANES = 64
# To load or store a column element by element costs about as much as this many ops in scalar code.
_OPS_TO_PAY_FOR_A_COLUMN = 3


def loop_kernel(fused: FusedKernel) -> KernelSource:
    """Return the C function for a fused loop."""
    source = KernelSource("loop", describe(fused), fused.outputs)
    if 0 in loop_shape(fused.ops[0]):
        source.body = _clear_totals(source, fused)
        return source

    def write_loops(expression: ExpressionWriter) -> list[str]:
        loop = loop_of(source, fused, expression, partial(_runs_down_columns, fused))
        return _reduction_loops(source, fused, loop) if loop.terms else _elementwise_loops(fused, loop)

    source.body = with_vector_maths(source, fused, write_loops)
    return source


def _runs_down_columns(fused: FusedKernel, sizes: list[int], operands: list[Strides]) -> bool:
    """Return whether the innermost loop should run down the columns, because the rows are too short to fill a vector.

    The elements of a column must then be loaded and stored one by one. That pays if there is much arithmetic to share.
    """
    if len(sizes) < 2 or not sizes[-1] < LANES // 2 <= sizes[-2] // 4:
        return False
    arithmetic = sum(1 + 8 * families.calls_a_function(op.primitive) for op in fused.ops if op.primitive is not COPY)
    streams = len({buffer for buffer in (*fused.inputs, *fused.outputs) if buffer.size >= math.prod(sizes[-2:])})
    return arithmetic >= _OPS_TO_PAY_FOR_A_COLUMN * max(streams, 1)


def breaks_around_functions(group: list[Op]) -> set[Op]:
    """Return the ops of a fusible group that should start a new loop, so that functions such as exp get their own.

    In `exp(x - x[:, :1])` with rows of 3, the subtraction needs a loop over each row, and exp would then use 3 lanes of
    each vector. In a separate loop, exp treats the whole array as one long row.
    """
    calls = [i for i, op in enumerate(group) if families.calls_a_function(op.primitive)]
    if not calls:
        return set()
    shape = loop_shape(group[0])
    if len(shape) < 2 or math.prod(shape) <= 2 * LANES:
        return set()

    # An op is flat if it can treat its operands as one long row: each of them is contiguous, or is a single number.
    dense = Layout.dense(shape).strides
    is_flat = [
        output_strides(op) == dense
        and all(loop_strides(op, x.layout) == dense or x.buffer.size == 1 for x in op.inputs)
        for op in group
    ]
    first, end = calls[0], calls[-1] + 1
    row_length = shape[-1]
    lanes = LANES if row_length > LANES else LANES // 2
    wasted_lanes = -row_length % lanes
    if not all(is_flat[first:end]) or wasted_lanes < row_length / 3:
        return set()

    breaks = set()
    if not all(is_flat[:first]):
        breaks.add(group[first])
    for i in range(end, len(group)):
        if not is_flat[i]:
            breaks.add(group[i])
            break
    return breaks


def _may_overlap(fused: FusedKernel, loop: FusedLoop) -> bool:
    """Return whether a row's last chunk may overlap the chunk before, and so compute some elements twice.

    That would be wrong for an op that updates state, such as `w -= lr * g`. Overlapping is also kept to *dense*
    loops, in which every operand has a stride of 0 or 1 along the row.
    """
    return loop.is_dense and not any(op.is_store for op in fused.ops)


def _chunked_row(length: int, lanes: int | str, counter: str, body: list[str]) -> list[str]:
    """Return loops that run `body` over a row in chunks. In `body`, `counter` is the element, and `k` is its lane."""
    # The counter has its own increment. If it were written as a sum with `k`, gcc might load the elements singly.
    head = f"for (int64_t k = 0, {counter} = MG_CHUNK_START(start, {lanes}, {length}); k < {lanes}; k++, {counter}++)"
    return block(f"for (int64_t start = 0; start < {length}; start += {lanes})", block(f"MG_LANES {head}", body))


def _elementwise_loops(fused: FusedKernel, loop: FusedLoop) -> list[str]:
    """Return the loops for a kernel with no reductions. Only short rows of an awkward length need explicit chunks."""
    if len(loop.shape) > 1:
        length = loop.shape[-1]
        if 4 < length < LONG_ROW and length % 8 and _may_overlap(fused, loop):
            lanes: int | str
            if length > 16:
                lanes = "MG_FLOATS"  # 8 or 16, depending on the processor
            elif length > 8:
                lanes = 8
            else:
                lanes = 4
            return nest(loop.shape[:-1], _chunked_row(length, lanes, f"i{len(loop.shape) - 1}", loop.body))
    return nest(loop.shape, loop.body)


def _clear_totals(source: KernelSource, fused: FusedKernel) -> list[str]:
    """Return loops that set each reduction's output to its starting value.

    There are none if the kernel runs on one block of rows at a time, and adds to the earlier blocks' totals.
    """
    if fused.accumulates:
        return []
    return [line for op in reductions(fused) for line in nest([op.output.buffer.size], [clear(source, op)])]


def _reduction_lanes(fused: FusedKernel, length: int) -> int:
    """Return how many running values a reduction keeps for a row of this length."""
    # gcc gives all of a loop's vectors one width, and fills whole vectors even with bools. In a chunk of 16 bools, its
    # floats too would get only 16 bytes. That matters if the loop has much arithmetic.
    has_bytes = any(buffer.dtype.itemsize == 1 < buffer.size for buffer in (*fused.inputs, *fused.outputs))
    if has_bytes and length >= 4 * _BYTE_LANES and any(families.calls_a_function(op.primitive) for op in fused.ops):
        return _BYTE_LANES
    if length >= LONG_ROW:
        return 2 * LANES
    if length >= LANES:
        return LANES
    return min(length, 8)


def _reduction_loops(source: KernelSource, fused: FusedKernel, loop: FusedLoop) -> list[str]:
    """Return the loops for a kernel that has reductions."""
    # `terms` names what each reduction takes in. `out_strides` is 0 along the axes that are reduced.
    shape, body, terms, out_strides, _ = loop
    # The first `outer` loops choose an element of the output, and the loops inside them are all reduced.
    outer = max((axis + 1 for axis, stride in enumerate(out_strides) if stride), default=0)
    targets = {op: f"{source.pointer(op.output.buffer)}[{subscript(out_strides)}]" for op in terms}
    if outer == len(shape):
        # The innermost axis is kept, as in `x.sum(0)`. Whole rows are added to the output, which vectorises as it is.
        updates = [fold(op, targets[op], term) for op, term in terms.items()]
        return _clear_totals(source, fused) + nest(shape, body + updates)

    length = shape[-1]
    lanes = _reduction_lanes(fused, length)
    overlaps = length % lanes and length < LONG_ROW and _may_overlap(fused, loop)
    writes_each_output_once = all(out_strides[:outer]) and not fused.accumulates
    before, inside, after = [], list(body), []
    for number, (op, term) in enumerate(terms.items()):
        running = f"lanes{number}"
        dtype = accumulator_type(op, math.prod(shape[outer:]) // lanes)
        before += [f"{local_type(dtype)} {running}[{lanes}];", _for_each_lane(lanes, f"{running}[k] = {identity(op)};")]
        if overlaps:  # an element that the chunk before has counted must not count again
            is_new = f"(int)k >= (int)(start - MG_CHUNK_START(start, {lanes}, {length}))"
            inside.append(f"const {local_type(op.inputs[0].dtype)} term{number} = {is_new} ? {term} : {identity(op)};")
            term = f"term{number}"
        inside.append(fold(op, f"{running}[k]", term))
        after += _combine_lanes(op, running, lanes)
        if writes_each_output_once:
            after.append(f"{targets[op]} = {running}[0];")
        else:
            after.append(fold(op, targets[op], f"{running}[0]"))

    counter = f"i{len(shape) - 1}"
    in_chunks = length if overlaps else length - length % lanes
    row = _chunked_row(in_chunks, lanes, counter, inside)
    if in_chunks < length:  # the remaining elements go to the first lanes
        head = f"for (int k = 0; k < {length - in_chunks}; k++)"
        row += block(head, [f"const int64_t {counter} = {in_chunks} + k;", *inside])
    loops = nest(shape[:outer], before + nest(shape[outer:-1], row, outer) + after)
    return loops if writes_each_output_once else _clear_totals(source, fused) + loops


def _for_each_lane(count: int, statement: str) -> str:
    return f"for (int k = 0; k < {count}; k++) {statement}"


def _combine_lanes(op: Op, running: str, lanes: int) -> list[str]:
    """Return statements that reduce the array `running` into its first element.

    They fold the upper half onto the lower half again and again, so that few operations have to wait for each other.
    """
    lines = []
    while lanes > 1:
        folded = lanes // 2
        lanes -= folded
        lines.append(_for_each_lane(folded, fold(op, f"{running}[k]", f"{running}[k + {lanes}]")))
    return lines
