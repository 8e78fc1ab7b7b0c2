"""C for a fused loop: any number of element-wise ops, and reductions that share their axes."""

from __future__ import annotations

import math

from minigrad.compiler.c_text import KernelSource, block, local_type, nest, subscript
from minigrad.compiler.fuse import FusedKernel, loop_shape, loop_strides, output_strides
from minigrad.compiler.fused_loop_body import FusedLoop, clear, describe, fold, identity, lane_type, loop_of, reductions
from minigrad.compiler.ir import Op
from minigrad.graph.layouts import Layout
from minigrad.ops import families

# A reduction keeps several running values. They do not depend on each other, so the loop
# vectorises without letting the compiler reorder additions. Long rows take more of them.
LANES, LONG_ROW = 16, 512


def loop_kernel(step: FusedKernel) -> KernelSource:
    kernel = KernelSource("loop", describe(step), step.outputs)
    if 0 in loop_shape(step.ops[0]):
        kernel.body = _start(kernel, step)
        return kernel
    loop = loop_of(kernel, step)
    if loop.terms:
        kernel.body = _reduce(kernel, step, loop)
    elif len(loop.shape) > 1 and 4 < (length := loop.shape[-1]) < LONG_ROW and length % 8 and _may_repeat(step, loop):
        lanes = "MG_FLOATS" if length > 16 else 8 if length > 8 else 4
        kernel.body = nest(loop.shape[:-1], _stretches(length, lanes, f"i{len(loop.shape) - 1}", loop.body))
    else:
        kernel.body = nest(loop.shape, loop.body)
    return kernel


def around_functions(group: list[Op]) -> set[Op]:
    """Where to break a loop whose rows fill vectors badly, so that exp and its kin run over all the rows as one."""
    calls = [i for i, op in enumerate(group) if families.calls_a_function(op.primitive)]
    if not calls or len(shape := loop_shape(group[0])) < 2 or math.prod(shape) <= 2 * LANES:
        return set()
    dense = Layout.dense(shape).strides
    flat = [
        output_strides(op) == dense
        and all(loop_strides(op, x.layout) == dense or x.buffer.size == 1 for x in op.inputs)
        for op in group
    ]
    first, end = calls[0], calls[-1] + 1
    lanes = LANES if shape[-1] > LANES else LANES // 2
    if not all(flat[first:end]) or -shape[-1] % lanes < shape[-1] / 3:
        return set()
    return {
        *[group[first]] * (not all(flat[:first])),
        *[op for op, is_flat in zip(group[end:], flat[end:]) if not is_flat][:1],
    }


def _may_repeat(step: FusedKernel, loop: FusedLoop) -> bool:
    """Whether a row can end in one more vector that overlaps the one before, instead of in slow single elements."""
    return loop.is_dense and not any(op.is_store for op in step.ops)


def _stretches(length: int, lanes: object, counter: str, body: list[str]) -> list[str]:
    """The counter moves by itself. Were it a sum with `k`, gcc could fetch the elements one by one."""
    head = f"for (int64_t k = 0, {counter} = MG_STRETCH(start, {lanes}, {length}); k < {lanes}; k++, {counter}++)"
    return block(f"for (int64_t start = 0; start < {length}; start += {lanes})", block(f"MG_LANES {head}", body))


def _start(kernel: KernelSource, step: FusedKernel) -> list[str]:
    if step.accumulates:
        return []
    return [line for op in reductions(step) for line in nest([op.output.buffer.size], [clear(kernel, op)])]


def _reduce(kernel: KernelSource, step: FusedKernel, loop: FusedLoop) -> list[str]:
    shape, body, terms, kept, _ = loop
    outer = max((axis + 1 for axis, stride in enumerate(kept) if stride), default=0)
    targets = {op: f"{kernel.pointer(op.output.buffer)}[{subscript(kept)}]" for op in terms}
    if outer == len(shape):  # the innermost axis stays, so whole rows are folded into the output
        return _start(kernel, step) + nest(shape, body + [fold(op, targets[op], term) for op, term in terms.items()])

    length, is_only_visit = shape[-1], all(kept[:outer]) and not step.accumulates
    lanes = 2 * LANES if length >= LONG_ROW else LANES if length >= LANES else 8 if length >= 8 else length
    overlaps = length % lanes and length < LONG_ROW and _may_repeat(step, loop)
    before, inside, after = [], list(body), []
    for number, (op, term) in enumerate(terms.items()):
        name, dtype = f"lanes{number}", lane_type(op, math.prod(shape[outer:]) // lanes)
        before += [f"{local_type(dtype)} {name}[{lanes}];", _over(lanes, f"{name}[k] = {identity(op)};")]
        if overlaps:  # what the stretch before has counted must not count again
            is_new = f"(int)k >= (int)(start - MG_STRETCH(start, {lanes}, {length}))"
            inside.append(f"const {local_type(op.inputs[0].dtype)} term{number} = {is_new} ? {term} : {identity(op)};")
        inside.append(fold(op, f"{name}[k]", f"term{number}" if overlaps else term))
        after += _fold_lanes(op, name, lanes)
        after.append(f"{targets[op]} = {name}[0];" if is_only_visit else fold(op, targets[op], f"{name}[0]"))

    last, whole = f"i{len(shape) - 1}", length - length % lanes
    if overlaps:
        row = _stretches(length, lanes, last, inside)
    else:
        row = _stretches(whole, lanes, last, inside)
        if whole < length:
            row += block(
                f"for (int k = 0; k < {length - whole}; k++)", [f"const int64_t {last} = {whole} + k;", *inside]
            )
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
