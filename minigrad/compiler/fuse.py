"""Fusion: grouping ops into kernels, and choosing the order in which the kernels run. Every target calls `fuse`.

NumPy runs each op as a loop of its own, and writes every intermediate result to memory. But element-wise ops and
reductions over the same shape can share one loop, in which those results stay in registers. Take
`(x - x.max(1, keepdims=True)).exp().sum(1)`:

    ops                      kernels
    m = max(x, axis=1)       for i, j:  m[i] = max(m[i], x[i, j])
    d = subtract(x, m)
    e = exp(d)
    s = sum(e, axis=1)       for i, j:  s[i] += exp(x[i, j] - m[i])

`d` and `e` never reach memory. The maximum cannot join the second loop, since `m[i]` is not known until the whole of
row `i` has been read. An op of any other family, such as a matrix product, is a kernel by itself.

In this file, "loop" means such a loop over elements, and not a lowered `mg.scan`.
"""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import TypeAlias

from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.families import reduced_shape

# The limits on one fused loop. A larger loop compiles slowly, and keeps too many buffers alive.
MAX_OPS = 96
MAX_INPUTS = 16

# `successors[a][b]` exists if op `b` must come after op `a`. It is True if the two ops may share a loop.
_Successors: TypeAlias = dict[Op, dict[Op, bool]]


@dataclass(eq=False)
class FusedKernel:
    """Ops that run together: either the ops of one fused loop, or a single op that cannot be fused."""

    ops: list[Op]
    # The buffers that the kernel must write to memory. The results of its other ops stay in registers.
    outputs: list[Buffer] = field(default_factory=list)
    # Whether the kernel changes state, or follows such a change. It may then run only after every check has passed.
    commits: bool = False
    # Whether the kernel's reductions, or its product, continue from what their outputs already hold.
    accumulates: bool = False
    # Whether the ops are tiny, and are written out element by element with no loop. They may then be of any family.
    # `cpu/scalarisation.py` makes such kernels.
    is_scalarised: bool = False
    # The kernels that must run after this kernel.
    successors: set[FusedKernel] = field(default_factory=set)

    @property
    def inputs(self) -> list[Buffer]:
        """The buffers that the kernel reads from memory."""
        inside = {op.output.buffer for op in self.ops if not op.is_store}
        return [value.buffer for op in self.ops for value in op.inputs if value.buffer not in inside]


def combining_kernel(reduction: Op, partial_results: Value) -> FusedKernel:
    """Return the kernel that finishes a reduction which was split into parts, by combining the parts' results.

    `partial_results` has one row for each part.
    """
    out = reduction.output.buffer
    flat = Value(out, Layout.dense((out.size,)))
    axis_attribute = reduction.primitive.axes[0]
    # On a GPU, "teams" is the number of parts that a reduction is split into. This last reduction is not split.
    attrs = {**reduction.attrs, axis_attribute: (0,), "teams": 1}
    return FusedKernel([Op(reduction.primitive, (partial_results,), attrs, flat)], [out])


def is_fusible(op: Op) -> bool:
    """Return whether the op is a simple loop over elements, and so can be fused."""
    return op.primitive.family in (families.ELEMENTWISE, families.REDUCTION)


def full_shape(op: Op) -> tuple[int, ...]:
    """Return the shape that the op iterates over: that of a reduction's input, or of any other op's output."""
    return (op.inputs[0] if op.primitive.family is families.REDUCTION else op.output).layout.shape


def loop_shape(op: Op) -> tuple[int, ...]:
    """Return the shape that the op iterates over, without the axes of size 1, which need no loop."""
    shape = full_shape(op)
    return tuple([size for size in shape if size != 1]) if 1 in shape else shape


def loop_strides(op: Op, layout: Layout) -> tuple[int, ...]:
    """Return the stride along each axis of `loop_shape(op)` for an operand that has this layout."""
    return _strides(full_shape(op), layout)


@functools.lru_cache(1024)
def _strides(shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    return tuple(stride for size, stride in zip(shape, layout.strides_over(shape)) if size != 1)


def output_strides(op: Op) -> tuple[int, ...]:
    """Return the stride of the op's output along each axis of its loop. It is 0 along the axes that are reduced."""
    if op.family is families.REDUCTION:
        return loop_strides(op, Layout.dense(reduced_shape(full_shape(op), op.axes, keepdims=True)))
    return loop_strides(op, op.output.layout)


def fuse(ops: list[Op], breaks: Callable[[list[Op]], Container[Op]] = lambda group: ()) -> list[FusedKernel]:
    """Group the ops into kernels, and return those in the order in which they should run.

    A *store* is an op that overwrites state or an argument, and a *check* is an op that may raise an error at run time.
    The order is close to that of the trace, but every store comes after every check. So a call that raises an error has
    changed no state.

    A target can split loops further with `breaks`. It is called with each group of ops that could share a loop, and
    returns the ops at which a new loop should start.
    """
    successors = _successors(ops)
    kernels = [kernel for group in _groups(ops, successors) for kernel in _split(group, breaks(group))]
    _connect(kernels, successors)
    return _in_order(kernels, ops)


def _successors(ops: list[Op]) -> _Successors:
    """Return, for each op, the ops that must come after it, and whether each of those may share its loop."""
    writers = {buffer: op for op in ops for buffer, _ in op.outputs}
    successors: _Successors = {op: {} for op in ops}
    for op in ops:
        for value in op.inputs:
            writer = writers.get(value.buffer)
            if writer is None:
                continue
            fusible = _touch_the_same_elements(writer, op, value)
            if writer.is_store:
                # The op wants the old value of the state, so it has to come before the store.
                first, second = op, writer
                fusible = fusible and op.family is families.ELEMENTWISE
            else:
                first, second = writer, op
            successors[first][second] = fusible and successors[first].get(second, True)

    # An op that works in place destroys its first input, so every other reader of that buffer has to come before it.
    destroyers = {op.inputs[0].buffer: op for op in ops if op.attrs.get("in_place")}
    if destroyers:
        for op in ops:
            for buffer, _ in op.inputs:
                if buffer in destroyers and destroyers[buffer] is not op:
                    successors[op][destroyers[buffer]] = False
    return successors


def _touch_the_same_elements(writer: Op, reader: Op, value: Value) -> bool:
    """Return whether, in each iteration of a shared loop, `reader` would read just the element that `writer` writes.

    `value` is the input through which `reader` reads the writer's buffer.
    """
    return (
        writer.family is families.ELEMENTWISE
        and is_fusible(reader)
        and loop_shape(writer) == loop_shape(reader)
        and value.layout.offset == writer.output.layout.offset
        and loop_strides(reader, value.layout) == output_strides(writer)
    )


def _groups(ops: list[Op], successors: _Successors) -> list[list[Op]]:
    """Return the groups of ops that may share a loop.

    Each op gets the latest *stage* that it can have. Ops with no successors are in stage 0. An op may be in the same
    stage as a successor that it can be fused with, but must be in an earlier stage than any other successor. An op and
    its successors in the same stage are then joined. Every dependency between two groups leads to a later stage, so no
    two groups ever wait for each other.
    """
    stage: dict[Op, int] = {}
    parent = {op: op for op in ops}  # a union-find forest, in which each tree is a group

    def root_of(op: Op) -> Op:
        while parent[op] is not op:
            parent[op] = parent[parent[op]]
            op = parent[op]
        return op

    for op in reversed(ops):
        limits = (stage[later] if fusible else stage[later] - 1 for later, fusible in successors[op].items())
        stage[op] = min(limits, default=0)
        for later in successors[op]:
            if stage[later] == stage[op]:
                parent[root_of(op)] = root_of(later)
    groups = defaultdict(list)
    for op in ops:
        groups[root_of(op)].append(op)
    return list(groups.values())


def _split(group: list[Op], breaks: Container[Op]) -> list[FusedKernel]:
    """Cut a group into kernels: at `breaks`, where a kernel is full, and between reductions over different axes."""
    kernel = FusedKernel([])
    kernels = [kernel]
    # These three describe the kernel that is being filled.
    computed: set[Buffer] = set()
    inputs: set[Value] = set()
    reduction_strides = None
    for op in group:
        reads = {value for value in op.inputs if value.buffer not in computed and value.buffer.size > 1}
        strides = output_strides(op) if op.family is families.REDUCTION else None
        reduces_other_axes = strides is not None and reduction_strides is not None and strides != reduction_strides
        is_full = len(kernel.ops) == MAX_OPS or len(inputs | reads) > MAX_INPUTS
        if kernel.ops and (is_full or reduces_other_axes or op in breaks):
            kernel = FusedKernel([], commits=kernel.commits)
            kernels.append(kernel)
            computed, inputs = set(), set()
            reduction_strides = None
        kernel.ops.append(op)
        kernel.commits |= op.is_store
        computed.add(op.output.buffer)
        inputs |= reads
        if strides is not None:
            reduction_strides = strides
    return kernels


def _connect(kernels: list[FusedKernel], successors: _Successors) -> None:
    """Fill in `successors` and `outputs` for each kernel."""
    kernel_of = {op: kernel for kernel in kernels for op in kernel.ops}

    def is_read_by_another_kernel(op: Op) -> bool:
        return any(kernel_of[later] is not kernel_of[op] and _reads_output_of(later, op) for later in successors[op])

    for kernel in kernels:
        kernel.successors = {kernel_of[later] for op in kernel.ops for later in successors[op]} - {kernel}
        kernel.outputs = [
            buffer
            for op in kernel.ops
            for buffer, _ in op.outputs
            if buffer.kind is not Kind.TEMPORARY or not is_fusible(op) or is_read_by_another_kernel(op)
        ]


def _reads_output_of(successor: Op, op: Op) -> bool:
    """Return whether a successor reads the op's output. A store may follow just because the op reads the old state."""
    return not successor.is_store or any(value.buffer is op.output.buffer for value in successor.inputs)


def _in_order(kernels: list[FusedKernel], ops: list[Op]) -> list[FusedKernel]:
    """Sort the kernels so that each comes after all the kernels that it waits for.

    Among the kernels that are ready, those that commit go last, and otherwise the order of `ops` decides.
    """
    position = {op: i for i, op in enumerate(ops)}
    waits_for = dict.fromkeys(kernels, 0)
    for kernel in kernels:
        for later in kernel.successors:
            waits_for[later] += 1

    def heap_entry(kernel: FusedKernel) -> tuple[bool, int, FusedKernel]:
        return kernel.commits, position[kernel.ops[-1]], kernel

    ready = sorted(heap_entry(kernel) for kernel in kernels if not waits_for[kernel])
    ordered = []
    while ready:
        _, _, kernel = heapq.heappop(ready)
        ordered.append(kernel)
        for later in kernel.successors:
            waits_for[later] -= 1
            if not waits_for[later]:
                heapq.heappush(ready, heap_entry(later))
    assert len(ordered) == len(kernels)
    return ordered
