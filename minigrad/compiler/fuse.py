"""Fusion: element-wise ops and reductions over one shape share a loop, and the loops get an order."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.families import reduced_shape

# Beyond these, a loop compiles slowly and keeps too many buffers alive.
MAX_OPS, MAX_INPUTS = 96, 16


@dataclass(eq=False)
class FusedKernel:
    """One fused loop, or one op of another family."""

    ops: list[Op]
    outputs: list[Buffer] = field(default_factory=list)  # those that must reach memory
    commits: bool = False  # runs only when nothing can fail any more
    accumulates: bool = False  # its reductions, or its product, go on from what their outputs hold
    is_scalar: bool = False  # its ops are small and of any family, and are written out element by element
    unblocks: set[FusedKernel] = field(default_factory=set)  # the steps that must come after it

    @property
    def inputs(self) -> list[Buffer]:
        inside = {op.output.buffer for op in self.ops if not op.is_store}
        return [value.buffer for op in self.ops for value in op.inputs if value.buffer not in inside]


def folding_step(reduction: Op, partial_results: Value) -> FusedKernel:
    """The step that finishes a reduction that was done in parts, from one row of results for each part."""
    out = reduction.output.buffer
    flat = Value(out, Layout.dense((out.size,)))
    attrs = {**reduction.attrs, reduction.primitive.axes[0]: (0,), "teams": 1}
    return FusedKernel([Op(reduction.primitive, (partial_results,), attrs, flat)], [out])


def is_loop(op: Op) -> bool:
    return op.primitive.family in (families.ELEMENTWISE, families.REDUCTION)


def loop_shape(op: Op) -> tuple[int, ...]:
    """What the op iterates over, without the axes of size 1."""
    shape = full_shape(op)
    return tuple([size for size in shape if size != 1]) if 1 in shape else shape


def loop_strides(op: Op, layout: Layout) -> tuple[int, ...]:
    """How an operand of `op` moves along each axis of the loop."""
    return _strides(full_shape(op), layout)


@functools.lru_cache(1024)
def _strides(shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    return tuple(stride for size, stride in zip(shape, layout.strides_over(shape)) if size != 1)


def output_strides(op: Op) -> tuple[int, ...]:
    if op.family is families.REDUCTION:
        return loop_strides(op, Layout.dense(reduced_shape(full_shape(op), op.axes, keepdims=True)))
    return loop_strides(op, op.output.layout)


def full_shape(op: Op) -> tuple[int, ...]:
    return (op.inputs[0] if op.primitive.family is families.REDUCTION else op.output).layout.shape


def _in_step(writer: Op, reader: Op, value: Value) -> bool:
    """Whether, on each turn of one loop, `reader` touches just the element that `writer` does."""
    return (
        writer.family is families.ELEMENTWISE
        and is_loop(reader)
        and loop_shape(writer) == loop_shape(reader)
        and value.layout.offset == writer.output.layout.offset
        and loop_strides(reader, value.layout) == output_strides(writer)
    )


def _successors(ops: list[Op]) -> dict[Op, dict[Op, bool]]:
    """For each op, those that must come after it, and whether they may share its loop."""
    writers = {buffer: op for op in ops for buffer, _ in op.outputs}
    after: dict[Op, dict[Op, bool]] = {op: {} for op in ops}
    for op in ops:
        for value in op.inputs:
            if (writer := writers.get(value.buffer)) is None:
                continue
            fusible = _in_step(writer, op, value)
            if writer.is_store:  # state is read before it is overwritten
                first, second, fusible = op, writer, fusible and op.family is families.ELEMENTWISE
            else:
                first, second = writer, op
            after[first][second] = fusible and after[first].get(second, True)
    overwritten = {op.inputs[0].buffer: op for op in ops if op.attrs.get("in_place")}
    for op in ops if overwritten else ():
        after[op].update(
            {overwritten[buffer]: False for buffer, _ in op.inputs if overwritten.get(buffer, op) is not op}
        )
    return after


def _groups(ops: list[Op], after: dict[Op, dict[Op, bool]]) -> list[list[Op]]:
    """Give each op the latest stage it can have, then join neighbours in the same stage.

    Only an edge that cannot fuse starts a new stage, so no two groups ever wait for each other.
    """
    stage: dict[Op, int] = {}
    leader = {op: op for op in ops}

    def find(op: Op) -> Op:
        while leader[op] is not op:
            leader[op] = leader[leader[op]]
            op = leader[op]
        return op

    for op in reversed(ops):
        stage[op] = min((stage[later] - (not fusible) for later, fusible in after[op].items()), default=0)
        for later in after[op]:
            if stage[later] == stage[op]:
                leader[find(op)] = find(later)
    groups = defaultdict(list)
    for op in ops:
        groups[find(op)].append(op)
    return list(groups.values())


def _split(group: list[Op], breaks: Container[Op]) -> list[FusedKernel]:
    """Cut a group where it grows too big, or where a reduction needs other axes than the one before."""
    steps = [FusedKernel([])]
    inside: set[Buffer] = set()
    inputs: set[Value] = set()
    axes = None
    for op in group:
        reads = {value for value in op.inputs if value.buffer not in inside and value.buffer.size > 1}
        own_axes = output_strides(op) if op.family is families.REDUCTION else None
        clashes = op in breaks or (None not in (axes, own_axes) and axes != own_axes)
        if steps[-1].ops and (len(steps[-1].ops) == MAX_OPS or len(inputs | reads) > MAX_INPUTS or clashes):
            steps.append(FusedKernel([], commits=steps[-1].commits))
            inside, inputs, axes = set(), set(), None
        steps[-1].ops.append(op)
        steps[-1].commits |= op.is_store
        inside.add(op.output.buffer)
        inputs |= reads
        axes = axes if own_axes is None else own_axes
    return steps


def fuse(ops: list[Op], breaks: Callable[[list[Op]], Container[Op]] = lambda group: ()) -> list[FusedKernel]:
    """The ops as steps: near to the recorded order, but with every store after every check.

    `breaks` picks those of a group that a back end wants to start a new loop.
    """
    after = _successors(ops)
    steps = [step for group in _groups(ops, after) for step in _split(group, breaks(group))]
    step_of = {op: step for step in steps for op in step.ops}
    position = {op: i for i, op in enumerate(ops)}

    waits_for = dict.fromkeys(steps, 0)
    for step in steps:
        step.unblocks = {step_of[later] for op in step.ops for later in after[op]} - {step}
        for later in step.unblocks:
            waits_for[later] += 1
        step.outputs = [
            buffer
            for op in step.ops
            for buffer, _ in op.outputs
            if buffer.kind is not Kind.TEMPORARY
            or not is_loop(op)
            or any(step_of[later] is not step and _reads(later, op) for later in after[op])
        ]

    def entry(step: FusedKernel) -> tuple[bool, int, FusedKernel]:
        return step.commits, position[step.ops[-1]], step

    ready = sorted(entry(step) for step in steps if not waits_for[step])
    ordered = []
    while ready:
        ordered.append(heapq.heappop(ready)[-1])
        for later in ordered[-1].unblocks:
            waits_for[later] -= 1
            if not waits_for[later]:
                heapq.heappush(ready, entry(later))
    assert len(ordered) == len(steps)
    return ordered


def _reads(reader: Op, writer: Op) -> bool:
    return not reader.is_store or any(value.buffer is writer.output.buffer for value in reader.inputs)
