"""Computing at export time what rests on constants alone, such as a batch norm's scale or a transposed weight."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from minigrad.compiler.ir import Kind, Op
from minigrad.compiler.lowered_loops import body_of
from minigrad.core.primitive import PRIMITIVES

ALWAYS_FOLDED = 256  # elements. A larger result is kept only if it is no larger than what it is made from.


def fold_constants(ops: list[Op]) -> list[Op]:
    kept = []
    for op in ops:
        if body := body_of(op):
            kept.append(replace(body, ops=fold_constants(body.ops)).as_op())
        elif not _fold(op):
            kept.append(op)
    return kept


def _fold(op: Op) -> bool:
    sources = {value.buffer: value.buffer.array for value in op.inputs}
    if any(buffer.kind is not Kind.CONSTANT for buffer in sources) or op.output.buffer.kind is not Kind.TEMPORARY:
        return False
    is_ours = op.primitive.name in PRIMITIVES and op.primitive.forward is PRIMITIVES[op.primitive.name].forward
    if not is_ours or op.output.buffer.size > max(ALWAYS_FOLDED, sum(buffer.size for buffer in sources)):
        return False
    results = {value.buffer: np.empty(value.buffer.size, value.dtype) for value in op.outputs}
    with contextlib.suppress(Exception):  # a check that fails may lie in a branch that is never taken
        op.run(lambda value: value.view(sources | results))
        name = max(sources, key=lambda buffer: (buffer.name != "constant", buffer.size)).name
        for buffer, array in results.items():
            buffer.kind, buffer.array = Kind.CONSTANT, array
            buffer.name = name if name == "constant" or name.startswith("from ") else f"from {name}"
        return True
    return False
