"""The statements inside a fused loop, which are the same in C and in CUDA.

`fuse.py` decides which ops share a loop. `loop_of` then writes one iteration of that loop: it loads each input once,
computes each op into a local variable, and stores the results that other kernels need. For `(x - m).exp()`, where `x`
has shape (4, 8) and `m` has shape (4, 1):

    const float x0 = in0[8 * i0 + i1];
    const float x1 = in1[i0];
    const float v2 = x0 - x1;
    const float v3 = exp(v2);
    out0[8 * i0 + i1] = v3;

Each target puts its own loops or threads around these statements, and keeps the running totals of any reductions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from minigrad.compiler.c_text import KernelSource, Strides, literal, local_type, merge_axes, subscript
from minigrad.compiler.fuse import FusedKernel, loop_shape, loop_strides, output_strides
from minigrad.compiler.ir import Buffer, Op
from minigrad.core import DType, Primitive, float64
from minigrad.graph.graphs import Call
from minigrad.ops import families
from minigrad.ops.basics import SUM
from minigrad.ops.copies import COPY

# A concatenation in a form that can be fused: it stores each input at the matching entry of its attribute "offsets".
# The op fills its whole buffer. But its `output` describes only the slice where the first input goes, so that the
# output has the inputs' shape, as in any element-wise op.
PLACE = Primitive("join", families.ELEMENTWISE, None)

_MOST_TERMS_IN_FLOAT32 = 64  # a running sum of more terms than this is kept in a double

# A function that writes an op as a C expression, and is called as `c_expression` is.
ExpressionWriter: TypeAlias = Callable[..., str]


class FusedLoop(NamedTuple):
    """One iteration of a fused loop as text, with what a target needs to know to put loops around it."""

    shape: list[int]  # the sizes of the nested loops, whose counters are i0, i1 and so on
    body: list[str]  # the loads and the arithmetic, followed by the stores
    terms: dict[Op, str]  # for each reduction, the expression that it takes in during this iteration
    reduction_strides: Strides  # the strides of the reductions' outputs, which are 0 along the axes that are reduced
    is_dense: bool  # whether every operand has a stride of 0 or 1 along the last axis


def describe(fused: FusedKernel) -> str:
    """Return the comment for a fused loop, such as "subtract, exp over (4, 8)"."""
    names = dict.fromkeys(op.primitive.name for op in fused.ops)
    return f"{', '.join(names)} over {loop_shape(fused.ops[0])}"


def reductions(fused: FusedKernel) -> list[Op]:
    return [op for op in fused.ops if op.family is families.REDUCTION]


def loop_of(
    source: KernelSource,
    fused: FusedKernel,
    expression: ExpressionWriter | None = None,
    swaps_last_axes: Callable[[list[int], list[Strides]], bool] | None = None,
) -> FusedLoop:
    """Write one iteration of a fused loop. Each buffer that it reads or writes becomes a parameter of `source`.

    `expression` writes each element-wise op, and is `c_expression` by default. The loops follow the order of memory,
    unless `swaps_last_axes(sizes, the operands' strides)` is true.
    """
    expression = expression or c_expression
    operands = [output_strides(op) for op in fused.ops if op.family is families.ELEMENTWISE]
    operands += [loop_strides(op, value.layout) for op in fused.ops for value in op.inputs]
    kept = [output_strides(op) for op in reductions(fused)]
    shape, merged = merge_axes(loop_shape(fused.ops[0]), operands + kept)
    if swaps_last_axes and swaps_last_axes(shape, [merged[strides] for strides in operands]):
        shape = [*shape[:-2], shape[-1], shape[-2]]
        merged = {old: (*new[:-2], new[-1], new[-2]) for old, new in merged.items()}

    lines, stores, terms = [], [], {}
    computed: dict[Buffer, str] = {}  # the C variable that holds each result of this iteration
    loaded: dict[str, str] = {}  # the C variable that holds each element loaded so far, by the text of the load

    def operand(op: Op, position: int) -> str:
        """Return the variable or literal for one input of an op, and load that input first if necessary."""
        value = op.inputs[position]
        if value.buffer in computed:
            return computed[value.buffer]
        text = source.read(value, subscript(merged[loop_strides(op, value.layout)]))
        is_load = text.endswith("]")  # as opposed to a literal
        if is_load and text not in loaded:
            loaded[text] = f"x{len(loaded)}"
            lines.append(f"const {local_type(value.dtype)} {loaded[text]} = {_normalised(text, value.buffer)};")
        return loaded.get(text, text)

    for op in fused.ops:
        out = op.output.buffer
        names = [operand(op, position) for position in range(len(op.inputs))]
        if op.family is families.REDUCTION:
            terms[op] = names[0]
            continue
        index = subscript(merged[output_strides(op)])
        if op.primitive is PLACE:
            if out in fused.outputs:
                for offset, name in zip(op.attrs["offsets"], names):
                    stores.append(f"{source.pointer(out)}[{offset} + {index}] = {name};")
            computed[out] = names[0]
            continue
        if op.primitive is COPY and op.inputs[0].dtype == out.dtype:
            name = names[0]
        else:
            name = f"v{len(lines)}"
            text = expression(op, *names, position=_position_in_tensor(source, op, index))
            lines.append(f"const {local_type(out.dtype)} {name} = {_normalised(text, out)};")
        # A store overwrites something that outlives the call, such as a weight. Other ops must read the old value.
        if not op.is_store:
            computed[out] = name
        if out in fused.outputs:
            stores.append(f"{source.pointer(out)}[{index}] = {name};")
    is_dense = all(strides[-1:] in ((0,), (1,)) for strides in merged.values())
    return FusedLoop(shape, lines + stores, terms, merged[kept[0]] if kept else (), is_dense)


def _position_in_tensor(source: KernelSource, op: Op, index: str) -> str:
    """Return a C expression for the current element's position in the op's whole output, as a random draw needs.

    If the kernel computes only one tile of the output, it gets the number of that tile as a further parameter.
    """
    if "{position}" in (op.primitive.kernel or "") and "per_tile" in op.attrs:
        source.extra["int64_t tile"] = "tile"
        return f"(tile * {op.attrs['per_tile']} + {index})"
    return f"({index})"


def c_expression(op: Op | Call, *operands: str, position: str = "") -> str:
    """Return the op as a C expression, by filling in the template of its primitive, such as `"{0} * {1}"`.

    A template may also name an attribute of the op, which becomes a literal of the operands' type, or `{position}`.
    """
    dtype = op.inputs[-1].dtype
    if "expression" in op.attrs:  # set by `portable/expressions.py`, for an exported C file
        template = op.attrs["expression"]
    elif dtype.kind != "f" and op.primitive.integer_kernel:
        template = op.primitive.integer_kernel
    else:
        template = op.primitive.kernel or ""
    numbers = {name: literal(value, dtype) for name, value in op.attrs.items() if "{" + name + "}" in template}
    return template.format(*operands, position=position, **numbers)


def _normalised(expression: str, buffer: Buffer) -> str:
    """Return the expression, forced to be exactly 0 or 1 if the buffer holds booleans."""
    return f"({expression}) != 0" if buffer.dtype.kind == "b" else expression


def identity(op: Op) -> str:
    """Return the literal that a reduction starts from, such as 0 for a sum and minus infinity for a maximum.

    Integers and booleans have no infinity, so they start from that end of their range.
    """
    dtype = op.output.dtype
    start = 0 if op.family is families.CONTRACTION else op.primitive.identity
    if dtype.kind == "b" and math.isinf(start):
        start = start > 0
    elif dtype.kind != "f" and math.isinf(start):
        start = np.iinfo(dtype).max if start > 0 else np.iinfo(dtype).min
    return literal(start, dtype)


def fold(op: Op, target: str, term: str) -> str:
    """Return the statement that takes one more term into a reduction's running result, as in `total = total + x;`."""
    return f"{target} = {c_expression(op, target, term)};"


def accumulator_type(op: Op, terms: int) -> DType:
    """Return the dtype for a *lane*: one of a reduction's running results, which takes in `terms` terms.

    A long sum uses doubles, to be as accurate as NumPy.
    """
    dtype = op.inputs[0].dtype
    return float64 if op.primitive is SUM and dtype.kind == "f" and terms > _MOST_TERMS_IN_FLOAT32 else dtype


def clear(source: KernelSource, op: Op) -> str:
    """Return the statement that sets element `i0` of a reduction's output to the value that it starts from."""
    return f"{source.pointer(op.output.buffer)}[i0] = {identity(op)};"
