"""C for a fused loop: any number of element-wise ops, and reductions that share their axes."""

from __future__ import annotations

import math

import numpy as np

from minigrad.compiler.c_text import Kernel, Strides, block, literal, local_type, merge_axes, nest, subscript
from minigrad.compiler.fuse import Step, loop_shape, loop_strides, output_strides
from minigrad.compiler.graph import Buffer, Op
from minigrad.core.dtypes import float64
from minigrad.core.primitive import Family

# A reduction keeps this many running values. They do not depend on each other, so the loop
# vectorises without letting the compiler reorder additions.
LANES = 64


def loop_kernel(step: Step) -> Kernel:
    full_shape = loop_shape(step.ops[0])
    names = dict.fromkeys(op.primitive.name for op in step.ops)
    kernel = Kernel("loop", f"{', '.join(names)} over {full_shape}", step.outputs)
    reductions = [op for op in step.ops if op.family is Family.REDUCTION]
    if 0 in full_shape:
        kernel.body = [line for op in reductions for line in _clear(kernel, op)]
        return kernel

    operands = [output_strides(op) for op in step.ops if op.family is Family.ELEMENTWISE]
    operands += [loop_strides(op, value.layout) for op in step.ops for value in op.inputs]
    shape, merged = merge_axes(full_shape, operands + [output_strides(op) for op in reductions])
    body, terms = _body(kernel, step, merged)
    if reductions:
        kernel.body = _reduce(kernel, shape, merged[output_strides(reductions[0])], body, terms)
    else:
        kernel.body = nest(shape, body)
    return kernel


def _body(kernel: Kernel, step: Step, merged: dict[Strides, Strides]) -> tuple[list[str], dict[Op, str]]:
    """One turn of the loop: loads and arithmetic, then stores. Also what each reduction is to take in."""
    lines, stores, terms = [], [], {}
    computed: dict[Buffer, str] = {}
    loaded: dict[str, str] = {}

    def operand(op: Op, position: int) -> str:
        value = op.inputs[position]
        if value.buffer in computed:
            return computed[value.buffer]
        text = kernel.read(value, subscript(merged[loop_strides(op, value.layout)]))
        if text.endswith("]") and text not in loaded:
            loaded[text] = f"x{len(loaded)}"
            lines.append(f"const {local_type(value.dtype)} {loaded[text]} = {_stored(text, value.buffer)};")
        return loaded.get(text, text)

    for op in step.ops:
        out = op.output.buffer
        operands = [operand(op, position) for position in range(len(op.inputs))]
        if op.family is Family.REDUCTION:
            terms[op] = operands[0]
            continue
        index = subscript(merged[output_strides(op)])
        if op.primitive.name == "copy" and op.inputs[0].dtype == out.dtype:
            name = operands[0]
        else:
            name = f"v{len(lines)}"
            expression = _template(op).format(*operands, position=f"({index})")
            lines.append(f"const {local_type(out.dtype)} {name} = {_stored(expression, out)};")
        if not op.is_store:
            computed[out] = name
        if out in step.outputs:
            stores.append(f"{kernel.pointer(out)}[{index}] = {name};")
    return lines + stores, terms


def _template(op: Op) -> str:
    template = (op.inputs[-1].dtype.kind != "f" and op.primitive.integer_kernel) or op.primitive.kernel
    assert template is not None, f"{op.primitive.name} needs a C expression"
    return template


def _stored(expression: str, buffer: Buffer) -> str:
    return f"({expression}) != 0" if buffer.dtype.kind == "b" else expression


def _identity(op: Op) -> str:
    """The value that a reduction starts from."""
    dtype = op.output.dtype
    low, high = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return literal({"sum": 0, "prod": 1, "max": low, "min": high}[op.primitive.name], dtype)


def _fold(op: Op, target: str, term: str) -> str:
    return f"{target} = {_template(op).format(target, term)};"


def _clear(kernel: Kernel, op: Op) -> list[str]:
    return nest([op.output.buffer.size], [f"{kernel.pointer(op.output.buffer)}[i0] = {_identity(op)};"])


def _reduce(kernel: Kernel, shape: list[int], strides: Strides, body: list[str], terms: dict[Op, str]) -> list[str]:
    outer = max((axis + 1 for axis, stride in enumerate(strides) if stride), default=0)
    targets = {op: f"{kernel.pointer(op.output.buffer)}[{subscript(strides)}]" for op in terms}
    clear = [line for op in terms for line in _clear(kernel, op)]
    if outer == len(shape):  # the innermost axis stays, so whole rows are folded into the output
        return clear + nest(shape, body + [_fold(op, targets[op], term) for op, term in terms.items()])

    last, length = f"i{len(shape) - 1}", shape[-1]
    lanes = min(length, LANES)
    lane = last if length == lanes else f"{last} - start"
    before, inside, after = [], list(body), []
    for number, (op, term) in enumerate(terms.items()):
        name = f"lanes{number}"
        # Long sums run in doubles, which is at least as accurate as NumPy's pairwise sum.
        dtype = float64 if op.primitive.name == "sum" and op.output.dtype.kind == "f" else op.output.dtype
        before += [
            f"{local_type(dtype)} {name}[{lanes}];",
            f"for (int k = 0; k < {lanes}; k++) {name}[k] = {_identity(op)};",
        ]
        inside.append(_fold(op, f"{name}[{lane}]", term))
        after.append(f"for (int k = 1; k < {lanes}; k++) {_fold(op, f'{name}[0]', f'{name}[k]')}")
        after.append(f"{targets[op]} = {name}[0];" if all(strides[:outer]) else _fold(op, targets[op], f"{name}[0]"))
    if length == lanes:
        row = nest([length], inside, len(shape) - 1)
    else:
        row = block(f"for (int64_t {last} = start; {last} < mg_min(start + {lanes}, {length}); {last}++)", inside)
        row = block(f"for (int64_t start = 0; start < {length}; start += {lanes})", row)
    rows = nest(shape[:outer], before + nest(shape[outer:-1], row, outer) + after)
    return rows if all(strides[:outer]) else clear + rows
