"""C for a fused loop: any number of element-wise ops, and reductions that share their axes."""

from __future__ import annotations

import math

from minigrad.compiler.c_text import Kernel, block, local_type, nest, subscript
from minigrad.compiler.fuse import Step, loop_shape
from minigrad.compiler.graph import Op
from minigrad.compiler.loop_body import Loop, clear, describe, fold, identity, loop_of, reductions, running_type

# A reduction keeps several running values. They do not depend on each other, so the loop
# vectorises without letting the compiler reorder additions. Long rows take more of them.
LANES, LONG_ROW = 16, 512


def loop_kernel(step: Step) -> Kernel:
    kernel = Kernel("loop", describe(step), step.outputs)
    if 0 in loop_shape(step.ops[0]):
        kernel.body = _start(kernel, step)
        return kernel
    loop = loop_of(kernel, step)
    kernel.body = _reduce(kernel, step, loop) if loop.terms else nest(loop.shape, loop.body)
    return kernel


def _start(kernel: Kernel, step: Step) -> list[str]:
    if step.accumulates:
        return []
    return [line for op in reductions(step) for line in nest([op.output.buffer.size], [clear(kernel, op)])]


def _reduce(kernel: Kernel, step: Step, loop: Loop) -> list[str]:
    shape, body, terms, kept = loop
    outer = max((axis + 1 for axis, stride in enumerate(kept) if stride), default=0)
    targets = {op: f"{kernel.pointer(op.output.buffer)}[{subscript(kept)}]" for op in terms}
    if outer == len(shape):  # the innermost axis stays, so whole rows are folded into the output
        return _start(kernel, step) + nest(shape, body + [fold(op, targets[op], term) for op, term in terms.items()])

    length, is_only_visit = shape[-1], all(kept[:outer]) and not step.accumulates
    lanes = min(length, LANES if length < LONG_ROW else 2 * LANES)
    before, inside, after = [], list(body), []
    for number, (op, term) in enumerate(terms.items()):
        name, dtype = f"lanes{number}", running_type(op, math.prod(shape[outer:]) // lanes)
        before += [f"{local_type(dtype)} {name}[{lanes}];", _over(lanes, f"{name}[k] = {identity(op)};")]
        inside.append(fold(op, f"{name}[k]", term))
        after += _fold_lanes(op, name, lanes)
        after.append(f"{targets[op]} = {name}[0];" if is_only_visit else fold(op, targets[op], f"{name}[0]"))

    def stretch(start: object, count: int) -> list[str]:
        return block(
            f"MG_LANES for (int k = 0; k < {count}; k++)", [f"const int64_t i{len(shape) - 1} = {start} + k;", *inside]
        )

    whole = length - length % lanes
    row = block(f"for (int64_t start = 0; start < {whole}; start += {lanes})", stretch("start", lanes))
    if whole < length:
        row += stretch(whole, length - whole)
    rows = nest(shape[:outer], before + nest(shape[outer:-1], row, outer) + after)
    return rows if is_only_visit else _start(kernel, step) + rows


def _over(count: int, statement: str) -> str:
    return f"for (int k = 0; k < {count}; k++) {statement}"


def _fold_lanes(op: Op, name: str, lanes: int) -> list[str]:
    """Fold one half onto the other until one value is left, which takes few dependent steps."""
    lines = []
    while lanes > 1:
        half, lanes = lanes // 2, lanes - lanes // 2
        lines.append(_over(half, fold(op, f"{name}[k]", f"{name}[k + {lanes}]")))
    return lines
