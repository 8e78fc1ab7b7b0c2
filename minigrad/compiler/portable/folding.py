"""Constant folding: a pass that computes at export time whatever depends only on constants.

In an exported model the weights are constants too. So a batch norm's scale, `weight / sqrt(variance + eps)`, or a
transposed copy of a weight, is computed here with NumPy, and the C file holds only the result.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from minigrad.compiler.ir import Kind, Op
from minigrad.compiler.lowered_loops import body_of
from minigrad.core.primitive import PRIMITIVES

# A result of up to this many elements is always folded. A larger result is folded only if it is no larger than its
# inputs together, so that folding does not make the file grow.
ALWAYS_FOLDED = 256


def fold_constants(ops: list[Op]) -> list[Op]:
    """Return the ops that have to run in C. The outputs of all the other ops become constants."""
    kept = []
    for op in ops:
        if body := body_of(op):
            kept.append(replace(body, ops=fold_constants(body.ops)).as_op())
        elif not _try_to_fold(op):
            kept.append(op)
    return kept


def _try_to_fold(op: Op) -> bool:
    """Compute the op now and turn its output buffers into constants, if that is possible. Return whether it was."""
    inputs = {value.buffer: value.buffer.array for value in op.inputs}
    if any(buffer.kind is not Kind.CONSTANT for buffer in inputs) or op.output.buffer.kind is not Kind.TEMPORARY:
        return False
    is_built_in = op.primitive.name in PRIMITIVES and op.primitive.forward is PRIMITIVES[op.primitive.name].forward
    if not is_built_in or op.output.buffer.size > max(ALWAYS_FOLDED, sum(buffer.size for buffer in inputs)):
        return False
    results = {value.buffer: np.empty(value.buffer.size, value.dtype) for value in op.outputs}
    # An op that raises is left for run time, since it may be a check in a branch that is never taken.
    with contextlib.suppress(Exception):
        op.run(lambda value: value.view(inputs | results))
        # The result is named after the largest input that has a name of its own, as in "from weight".
        name = max(inputs, key=lambda buffer: (buffer.name != "constant", buffer.size)).name
        for buffer, array in results.items():
            buffer.kind, buffer.array = Kind.CONSTANT, array
            buffer.name = name if name == "constant" or name.startswith("from ") else f"from {name}"
        return True
    return False
