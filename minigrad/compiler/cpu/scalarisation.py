"""Small tensors in a loop's body: their steps become one kernel, in which each element is a variable."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce

import numpy as np

from minigrad.compiler.c_text import KernelSource, literal, local_type
from minigrad.compiler.data_movement import destinations
from minigrad.compiler.fuse import FusedKernel, full_shape, is_loop
from minigrad.compiler.fused_loop_body import identity, in_c
from minigrad.compiler.ir import Buffer, Op, Value
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.basics import MATMUL

FEW = 4  # elements, which no vector would do better
SMALL = 64  # statements that one step may take otherwise
LONGEST = 500  # statements in one kernel. The compiler's time grows faster than that number.


def statements(op: Op) -> int:
    if op.family is families.CONTRACTION:
        return op.output.buffer.size * max(1, op.inputs[0].shape[-1])
    return max(
        math.prod(full_shape(op)), op.output.buffer.size, sum(x.layout.size for x in op.inputs) * (not is_loop(op))
    )


def _is_small(step: FusedKernel) -> bool:
    op = step.ops[0]
    if is_loop(op):
        sizes, has_calls = (
            list(map(statements, step.ops)),
            any(families.calls_a_function(each.primitive) for each in step.ops),
        )
        return max(sizes) <= FEW or (max(sizes) <= 16 and sum(sizes) <= SMALL and not has_calls)
    is_product = op.primitive is MATMUL and op.output.dtype.kind == "f"
    return (is_product or op.family is families.JOIN) and statements(op) <= SMALL


def gather_scalars(steps: list[FusedKernel]) -> list[FusedKernel]:
    """As in `fuse`, each step gets its latest stage, and only a step that is not small starts a new one."""
    small, stage = set(filter(_is_small, steps)), dict[FusedKernel, int]()
    for step in reversed(steps):
        stage[step] = min((stage[later] - (not {step, later} <= small) for later in step.unblocks), default=0)
    filling: dict[int, FusedKernel] = {}
    merged, length = {step: replace(step, unblocks=set()) for step in steps}, defaultdict[FusedKernel, int](int)
    for step in filter(small.__contains__, steps):
        if stage[step] not in filling or length[filling[stage[step]]] > LONGEST:
            filling[stage[step]] = FusedKernel([], is_scalar=True)
        group = merged[step] = filling[stage[step]]
        group.ops += step.ops
        group.outputs += step.outputs
        length[group] += sum(map(statements, step.ops))
    for step in steps:
        merged[step].unblocks |= {merged[later] for later in step.unblocks} - {merged[step]}
    result = list(dict.fromkeys(merged[step] for step in reversed(steps)))[::-1]
    read = {buffer for step in result for buffer in step.inputs}
    for group in length:
        group.outputs = [buffer for buffer in group.outputs if buffer in read or buffer.whole is not None]
    return result


def _places(layout: Layout) -> np.ndarray:
    return sum((i * stride for i, stride in zip(np.indices(layout.shape), layout.strides)), np.array(layout.offset))


class _Writer:
    def __init__(self, step: FusedKernel) -> None:
        names = ", ".join(dict.fromkeys(op.primitive.name for op in step.ops))
        self.kernel = KernelSource("scalars", f"{names} on small tensors", step.outputs)
        self.elements: dict[Buffer, list[str]] = {}
        self._names: dict[tuple[str, str], str] = {}

    def variable(self, buffer: Buffer, text: str) -> str:
        """The name of an expression in the buffer's type. An equal one is written once."""
        kind, text = local_type(buffer.dtype), f"({text}) != 0" if buffer.dtype.kind == "b" else text
        if (kind, text) not in self._names:
            self._names[kind, text] = name = f"v{len(self._names)}"
            self.kernel.body.append(f"const {kind} {name} = {text};")
        return self._names[kind, text]

    def read(self, value: Value) -> np.ndarray:
        buffer, places = value.buffer, _places(value.layout)
        if buffer in self.elements:
            names = [self.elements[buffer][i] for i in places.flat]
        else:
            whole = Value(buffer, Layout.dense(()))
            names = [self.variable(buffer, self.kernel.read(whole, str(i))) for i in places.flat]
        return np.array(names, object).reshape(value.shape)

    def compute(self, op: Op) -> list[str]:
        out, inputs = op.output, list(map(self.read, op.inputs))
        zero = literal(0, out.dtype)

        def named(text: str) -> str:
            return self.variable(out.buffer, text)

        if op.family is families.ELEMENTWISE:
            rows = zip(*(np.broadcast_to(x, out.shape).flat for x in inputs))
            return [named(in_c(op, *row, position=str(i))) for i, row in enumerate(rows)]
        if op.family is families.REDUCTION:
            terms = np.moveaxis(inputs[0], op.axes, range(-len(op.axes), 0))
            lines = terms.reshape(out.buffer.size, math.prod(inputs[0].shape[axis] for axis in op.axes))
            return [reduce(lambda a, b: named(in_c(op, a, b)), [*line] or [identity(op)]) for line in lines]
        if op.family is families.CONTRACTION:
            a, b = np.broadcast_arrays(inputs[0][..., None, :], inputs[1].swapaxes(-1, -2)[..., None, :, :])
            totals = [zero] * out.buffer.size
            for k in range(a.shape[-1]):
                pairs = zip(a[..., k].flat, b[..., k].flat, totals)
                totals = [named(f"MG_FMA({x}, {y}, {total})" if k else f"{x} * {y}") for x, y, total in pairs]
            return totals
        totals = [zero] * out.buffer.size
        for part, into in zip(inputs, destinations(op)):
            for i, name in zip(_places(into).flat, np.broadcast_to(part, into.shape).flat):
                totals[i] = named(f"{totals[i]} + {name}") if op.attrs["add"] and totals[i] != zero else name
        return totals


def scalar_kernel(step: FusedKernel) -> KernelSource:
    writer, last = _Writer(step), list[str]()
    for op in step.ops:
        out, names = op.output.buffer, writer.compute(op)
        if not op.is_store:
            writer.elements[out] = names = [name if name[0] == "v" else writer.variable(out, name) for name in names]
        if out in step.outputs:  # a carry is overwritten only when nothing can read it any more
            stores = [f"{writer.kernel.pointer(out)}[{i}] = {name};" for i, name in enumerate(names)]
            (last if op.is_store else writer.kernel.body).extend(stores)
    writer.kernel.body += last
    return writer.kernel
