"""One turn of a fused loop, as statements that are the same in C and in CUDA."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minigrad.compiler.c_text import KernelSource, Strides, literal, local_type, merge_axes, subscript
from minigrad.compiler.fuse import FusedKernel, loop_shape, loop_strides, output_strides
from minigrad.compiler.ir import Buffer, Op
from minigrad.core import DType, Primitive, float64
from minigrad.graph.graphs import Call
from minigrad.ops import families
from minigrad.ops.basics import SUM
from minigrad.ops.copies import COPY

# It stores each input at one of its `offsets`. Its output is where the first goes, so this one is not whole.
PLACE = Primitive("join", families.ELEMENTWISE, None)


class FusedLoop(NamedTuple):
    shape: list[int]  # with the counters i0, i1, ...
    body: list[str]  # loads and arithmetic, then stores
    terms: dict[Op, str]  # what each reduction takes in on this turn
    kept: Strides  # how the reductions' outputs move; 0 along the axes that they fold away
    is_dense: bool  # whether the last axis runs through neighbouring elements, or stands still, in every operand


def describe(step: FusedKernel) -> str:
    return f"{', '.join(dict.fromkeys(op.primitive.name for op in step.ops))} over {loop_shape(step.ops[0])}"


def reductions(step: FusedKernel) -> list[Op]:
    return [op for op in step.ops if op.family is families.REDUCTION]


def loop_of(kernel: KernelSource, step: FusedKernel) -> FusedLoop:
    operands = [output_strides(op) for op in step.ops if op.family is families.ELEMENTWISE]
    operands += [loop_strides(op, value.layout) for op in step.ops for value in op.inputs]
    kept = [output_strides(op) for op in reductions(step)]
    shape, merged = merge_axes(loop_shape(step.ops[0]), operands + kept)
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
        names = [operand(op, position) for position in range(len(op.inputs))]
        if op.family is families.REDUCTION:
            terms[op] = names[0]
            continue
        index = subscript(merged[output_strides(op)])
        if op.primitive is PLACE:
            stores += [f"{kernel.pointer(out)}[{at} + {index}] = {x};" for at, x in zip(op.attrs["offsets"], names)]
            computed[out] = names[0]
            continue
        if op.primitive is COPY and op.inputs[0].dtype == out.dtype:
            name = names[0]
        else:
            name, position = f"v{len(lines)}", f"({index})"
            if "{position}" in (op.primitive.kernel or "") and "per_tile" in op.attrs:
                kernel.extra["int64_t tile"] = "tile"
                position = f"(tile * {op.attrs['per_tile']} + {index})"
            text = in_c(op, *names, position=position)
            lines.append(f"const {local_type(out.dtype)} {name} = {_stored(text, out)};")
        if not op.is_store:
            computed[out] = name
        if out in step.outputs:
            stores.append(f"{kernel.pointer(out)}[{index}] = {name};")
    is_dense = all(strides[-1:] in ((0,), (1,)) for strides in merged.values())
    return FusedLoop(shape, lines + stores, terms, merged[kept[0]] if kept else (), is_dense)


def in_c(op: Op | Call, *operands: str, position: str = "") -> str:
    """The op's C expression on these operands. An attribute that it names becomes a literal of their type."""
    dtype = op.inputs[-1].dtype
    template = (dtype.kind != "f" and op.primitive.integer_kernel) or op.primitive.kernel or ""
    template = op.attrs.get("expression", template)  # an exporter's own spelling
    numbers = {name: literal(value, dtype) for name, value in op.attrs.items() if "{" + name + "}" in template}
    return template.format(*operands, position=position, **numbers)


def _stored(expression: str, buffer: Buffer) -> str:
    return f"({expression}) != 0" if buffer.dtype.kind == "b" else expression


def identity(op: Op) -> str:
    """The value that a reduction starts from. For integers, an infinity is the end of their range."""
    dtype, start = op.output.dtype, 0 if op.family is families.CONTRACTION else op.primitive.identity
    if dtype.kind != "f" and math.isinf(start):
        start = start > 0 if dtype.kind == "b" else np.iinfo(dtype).max if start > 0 else np.iinfo(dtype).min
    return literal(start, dtype)


def fold(op: Op, target: str, term: str) -> str:
    return f"{target} = {in_c(op, target, term)};"


def lane_type(op: Op, terms: int) -> DType:
    """What a reduction of so many terms runs in. Long sums take doubles, to be as accurate as NumPy's."""
    dtype = op.inputs[0].dtype
    return float64 if op.primitive is SUM and dtype.kind == "f" and terms > 64 else dtype


def clear(kernel: KernelSource, op: Op) -> str:
    """Set element `i0` of a reduction's output to its start."""
    return f"{kernel.pointer(op.output.buffer)}[i0] = {identity(op)};"
