"""Checks the invariants that the IR must satisfy after every pass. The tests run it, through `pipeline.observers`.

A pass that broke an invariant would produce C that silently reads the wrong memory. The verifier turns such a mistake
into an error that names the pass and the op.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.compiler.ir_text import as_text
from minigrad.compiler.lowered_loops import Body, body_of
from minigrad.ops import families


def verify(stage: str, ops: list[Op]) -> None:
    """Raise an `AssertionError` for the first op that breaks an invariant. `stage` names the pass that has just run."""
    for op, problem in _problems(ops, set()):
        raise AssertionError(f"After the pass '{stage}', this op {problem}:\n{as_text([op])}")


def _problems(ops: list[Op], written: set[Buffer]) -> Iterator[tuple[Op, str]]:
    """Yield each op that breaks an invariant, with a description of the problem.

    `written` holds the temporaries that have a value so far. The buffers that these ops write are added to it.
    """
    for op in ops:
        for value in op.inputs:
            if not _has_a_value(value.buffer, written):
                yield op, "reads a temporary that no earlier op has written"
        for value in (*op.inputs, *op.outputs):
            if not _is_in_bounds(value):
                yield op, "reaches outside a buffer"
        if op.family is families.ELEMENTWISE and not _broadcasts(op):
            yield op, "has an input that does not broadcast to its result"
        if body := body_of(op):
            yield from _problems_of_loop(op, body, written.copy())
        for buffer, _ in op.outputs:
            if buffer.kind is Kind.CONSTANT:
                yield op, "writes to a constant"
            if buffer.kind is Kind.TEMPORARY and buffer in written:
                yield op, "writes a temporary that already has a value"
            written.add(buffer)


def _problems_of_loop(op: Op, body: Body, written: set[Buffer]) -> Iterator[tuple[Op, str]]:
    yield from _problems(body.ops, written)
    if not all(_has_a_value(value.buffer, written) for value in body.results):
        yield op, "has a result that its body never computes"
    for carry in body.carries:
        # These are the carry's values before the loop, after one iteration, and after the loop.
        values = carry.start, carry.new, carry.last
        if len({(x.layout.size, x.dtype) for x in values}) > 1:
            yield op, "has a carry whose size or dtype changes"


def _has_a_value(buffer: Buffer, written: set[Buffer]) -> bool:
    return buffer.kind is not Kind.TEMPORARY or buffer in written


def _is_in_bounds(value: Value) -> bool:
    shape, strides, offset = value.layout
    spans = [(size - 1) * stride for size, stride in zip(shape, strides)]  # negative along a reversed axis
    first = offset + sum(span for span in spans if span < 0)
    last = offset + sum(span for span in spans if span > 0)
    return 0 in shape or 0 <= first <= last < value.buffer.size


def _broadcasts(op: Op) -> bool:
    try:
        return np.broadcast_shapes(op.output.shape, *(x.shape for x in op.inputs)) == op.output.shape
    except ValueError:
        return False
