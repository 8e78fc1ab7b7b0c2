"""A pass that divides a loop, such as `mg.scan`, among threads by the rows of its batch. `plans.py` runs it.

One iteration of a small recurrent net is too short to hand to another thread. But in

    for x in xs:
        h = tanh(h @ w + x)
        loss += h.sum()

a row of `h` never depends on another row. So with 64 rows and two threads, one thread can take rows 0 to 31 through all
the iterations while the other takes rows 32 to 63, and neither waits for the other. Each thread's copy of the loop is
called its **share**.

Every value in the loop's body is of one of three kinds:

- It is split by rows, as `h` is. Each thread computes its own rows, and they are joined after the loop.
- It is a sum over the rows, as `loss` is. Each thread has a partial sum, and these are added after the loop.
- It stays whole, and every thread computes all of it. If too much of the work is of this kind, the loop is not divided.

A *carry* is a value that one iteration hands to the next, as `h` and `loss` are. A *stack* is an output that gains a
row in each iteration. `Body` and `CarriedBuffer` in `lowered_loops.py` describe the fields that hold them.
"""

from __future__ import annotations

import enum
import itertools
from collections import Counter
from dataclasses import replace
from functools import reduce

import numpy as np

from minigrad.compiler.cpu.kernels import has_kernel
from minigrad.compiler.cpu.packing import CACHED_MATRIX_BYTES
from minigrad.compiler.cpu.regions import CYCLES_PER_THREAD
from minigrad.compiler.cpu.tiling import (
    CutAxes,
    estimate_cycles,
    find_cut,
    is_in_order,
    shortened,
    shortened_destinations,
)
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.ir import Buffer, Kind, Op, Value, copy_into
from minigrad.compiler.lowered_loops import Body, CarriedBuffer, body_of, can_fail
from minigrad.core import Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.basics import ADD, MATMUL, SUM
from minigrad.ops.copies import COPY
from minigrad.ops.data_movement import JOIN

# A loop that has been divided. Its attribute "shares" holds one body for each thread.
PARALLEL_LOOP = Primitive("shared loop", families.LOOP, None)

MIN_ROWS_PER_SHARE = 4
MAX_SHARES = 8
# At most this fraction of an iteration's work may stay whole, and so be repeated by every thread.
MAX_REPEATED_WORK = 0.15
# Each thread counts its iterations in an array of counters. They lie this far apart, so that no two share a cache line.
COUNTER_SPACING = 16


class _Role(enum.Enum):
    """What a thread holds of a buffer. A buffer with no role stays whole."""

    ROWS = enum.auto()  # the thread's own rows
    PARTIAL_SUM = enum.auto()  # the sum over the thread's own rows


def parallelise_loops(ops: list[Op], threads: int) -> list[Op]:
    """Return the ops with each suitable loop divided among up to `threads` threads."""
    result = []
    for op in ops:
        result += _parallelised(op, threads) or [op]
    return result


def _parallelised(loop: Op, threads: int) -> list[Op] | None:
    """Return the ops that replace `loop`, or None if it is not a loop, cannot be divided, or would gain nothing."""
    body = body_of(loop)
    # `body.stops` means that the loop may end early, on a condition that it computes.
    if threads == 1 or not body or body.stops or not body.length:
        return None
    # A worker thread can neither raise an error nor return to Python for an op that needs NumPy.
    if can_fail(loop) or not all(map(has_kernel, body.ops)):
        return None

    cycles = {op: estimate_cycles(FusedKernel([op])) for op in body.ops}
    iteration_cycles = sum(cycles.values())
    products = [op for op in body.ops if op.family is families.CONTRACTION]
    largest_weight_bytes = max((op.inputs[-1].layout.size * op.output.dtype.itemsize for op in products), default=0)

    # Nothing marks an axis as the batch. So try the two sizes of a first axis that account for the most work.
    cycles_by_rows = Counter[int]()
    for op in body.ops:
        rows = op.output.shape[0] if op.output.shape else 1
        cycles_by_rows[rows] += cycles[op]
    for rows, _ in cycles_by_rows.most_common(2):
        shares_worth_making = iteration_cycles * body.length // (4 * CYCLES_PER_THREAD)
        count = min(threads, MAX_SHARES, rows // MIN_ROWS_PER_SHARE, shares_worth_making)
        # In these two cases it is better to leave the loop alone, and let threads share the tiles of each iteration.
        could_use_more_threads = count < threads and iteration_cycles > 4 * CYCLES_PER_THREAD * count
        rereads_a_large_weight = largest_weight_bytes > CACHED_MATRIX_BYTES and rows < 32 * count
        if count < 2 or could_use_more_threads or rereads_a_large_weight:
            continue
        split = _RowSplit(body, rows)
        repeated_cycles = sum(cycles[op] for op in body.ops if op.output.buffer not in split.roles)
        if repeated_cycles <= MAX_REPEATED_WORK * iteration_cycles:
            return split.build_ops(loop, count)
    return None


class _RowSplit:
    """Works out which values of a body can be split by rows, and then builds each thread's share of the loop.

    It starts by splitting everything that can be split. If some op cannot use an input in that form, the input is made
    whole, and so is everything that the input is computed from. This is repeated until nothing changes.

    Attributes:
        rows: The size of the batch.
        whole: The buffers that are known to have to stay whole.
        roles: The role of each buffer that is not whole.
        axes: For each op whose output has a role, the axis along which each input is split, and last the output's
            axis. None stands for an operand that is not split.
    """

    def __init__(self, body: Body, rows: int) -> None:
        self.body = body
        self.rows = rows
        self.whole: set[Buffer] = set()
        self.roles: dict[Buffer, _Role] = {}
        self.axes: dict[Op, CutAxes] = {}
        # What each buffer is computed from. A carry comes from its own new value in the iteration before.
        self._sources = {op.output.buffer: op.inputs for op in body.ops}
        self._sources |= {carry.current.buffer: (carry.new,) for carry in body.carries}
        # The ops of the form `total += term`, where nothing else in the body reads the carry `total`.
        self._accumulations = set(body.totals().values())
        while True:
            whole_before = len(self.whole)
            self._assign_roles()
            if len(self.whole) == whole_before:
                break

    def _assign_roles(self) -> None:
        """Go through the body once, and give a role to every buffer that can have one."""
        self.roles = {}
        for carry in self.body.carries:
            if carry.current.shape[:1] == (self.rows,) and carry.current.buffer not in self.whole:
                self.roles[carry.current.buffer] = _Role.ROWS
        for op in self.body.ops:
            role = None if op.output.buffer in self.whole else self._role_of(op)
            if role:
                self.roles[op.output.buffer] = role
            else:
                self._make_whole(*op.inputs)
        # A thread must be able to update its part of each carry from what it has computed itself.
        for carry in self.body.carries:
            role = self.roles.get(carry.current.buffer)
            axis = None if role is None else 0
            if role is not _Role.PARTIAL_SUM and not self._is_available(carry.new, axis):
                self._make_whole(carry.current)
        self._make_whole(*(y for y, _ in self.body.stacks if not self._is_available(y, 0)))

    def _make_whole(self, *values: Value) -> None:
        """Mark the values, and all that they are computed from, as whole."""
        pending = [value.buffer for value in values]
        while pending:
            buffer = pending.pop()
            if buffer not in self.whole:
                self.whole.add(buffer)
                pending += [value.buffer for value in self._sources.get(buffer, ())]

    def _is_available(self, x: Value, axis: int | None) -> bool:
        """Return whether each thread holds its own rows of `x` along `axis`; or all of `x`, if `axis` is None."""
        role = self.roles.get(x.buffer)
        if role is None:
            return True
        if role is not _Role.ROWS or axis is None or axis >= len(x.shape):
            return False
        return is_in_order(x.layout, self.rows, x, axis)

    def _role_of(self, op: Op) -> _Role | None:
        """Return the role of the op's output and note its axes in `self.axes`, or return None if it must be whole."""
        roles = [self.roles.get(x.buffer) for x in op.inputs]
        if op in self._accumulations and roles[1] is _Role.PARTIAL_SUM and op.inputs[0].buffer not in self.whole:
            # A carry that only collects partial sums is a partial sum too.
            self.roles[op.inputs[0].buffer] = roles[0] = _Role.PARTIAL_SUM
        if op.primitive in (ADD, COPY) and set(roles) == {_Role.PARTIAL_SUM} and op.output.dtype.kind == "f":
            self.axes[op] = [None] * (len(roles) + 1)
            return _Role.PARTIAL_SUM
        for axes in self._ways_to_split(op):
            if all(map(self._is_available, op.inputs, axes)):
                self.axes[op] = axes
                return _Role.PARTIAL_SUM if axes[-1] is None else _Role.ROWS
        return None

    def _ways_to_split(self, op: Op) -> list[CutAxes]:
        """Return each choice of axes along which the op falls into `self.rows` slices."""
        if op.family is families.CONTRACTION and len(op.inputs) == 2 and len(op.output.shape) == 2:
            rows, depth = op.inputs[0].shape
            ways: list[CutAxes] = []
            if rows == self.rows:
                ways.append([0, None, 0])
            if depth == self.rows and op.primitive is MATMUL:  # a packed operand cannot be split along its rows
                ways.append([1, 0, None])
            return ways
        # An op that depends on an element's position, as a random draw does, would count from 0 in each share.
        if "{position}" in (op.primitive.kernel or ""):
            return []
        cut = find_cut(FusedKernel([op]), 1)
        # A share may have any number of rows, so an op whose slices must be taken in multiples of several will not do.
        if cut is None or cut.length != self.rows or cut.multiple > 1:
            return []
        output_axis = cut.axes[op][-1]
        if op.family is families.CONTRACTION and output_axis != 0:
            return []
        if output_axis is None and op.primitive is not SUM:  # the threads' results can only be combined by adding
            return []
        return [cut.axes[op]]

    def build_ops(self, loop: Op, count: int) -> list[Op]:
        """Return the loop in `count` shares, followed by the ops that combine the threads' final carries."""
        row_ranges = list(itertools.pairwise(self.rows * k // count for k in range(count + 1)))
        shares = [self._build_share(k, start, end - start) for k, (start, end) in enumerate(row_ranges)]
        final_carries = [[carry.last for carry in share.carries] for share in shares]
        first, *more = [*itertools.chain(*final_carries), *(stack for _, stack in self.body.stacks)]
        ops = [Op(PARALLEL_LOOP, loop.inputs, {"shares": shares}, first, tuple(more))]

        def add(a: Value, b: Value) -> Value:
            ops.append(Op(ADD, (a, b), {}, Value.new(Kind.TEMPORARY, a.shape, a.dtype)))
            return ops[-1].output

        for carry, per_thread in zip(self.body.carries, zip(*final_carries)):
            role = self.roles.get(carry.current.buffer)
            if role is _Role.ROWS:
                into = [_slice(carry.last, 0, start, end - start).layout for start, end in row_ranges]
                ops.append(Op(JOIN, per_thread, {"into": into, "add": False}, carry.last))
            elif role is _Role.PARTIAL_SUM:
                ops.append(copy_into(reduce(add, per_thread), carry.last))
            else:  # every thread has computed the same value
                ops.append(copy_into(per_thread[0], carry.last))
        return ops

    def _build_share(self, thread: int, first: int, length: int) -> Body:
        """Return the body for the thread that takes `length` rows of the batch, starting at row `first`."""
        body = self.body
        # A body's `depth` is the index of its iteration counter in the array of counters. Each thread gets its own.
        counter = body.depth + COUNTER_SPACING * (thread + 1)
        # The thread's own version of each buffer. `body.rows` are the windows onto the current iteration's inputs,
        # which have to follow the thread's own counter.
        own: dict[Buffer, Buffer] = {row: replace(row, counter=counter) for row in body.rows}

        def own_part(x: Value, axis: int | None) -> Value:
            if self.roles.get(x.buffer) is _Role.ROWS and axis is not None:  # the buffer holds only this thread's rows
                return Value(own[x.buffer], shortened(x.layout, axis, length))
            x = Value(own.get(x.buffer, x.buffer), x.layout)
            return x if axis is None else _slice(x, axis, first, length)

        def split_axis(x: Value) -> int | None:
            return 0 if self.roles.get(x.buffer) is _Role.ROWS else None

        carries = []
        for carry in body.carries:
            start = carry.start
            if thread > 0 and self.roles.get(carry.current.buffer) is _Role.PARTIAL_SUM:
                # The starting value of a sum must count only once, so all threads but the first start from zero.
                zero = Buffer(Kind.CONSTANT, 1, start.dtype, array=np.zeros(1, start.dtype))
                start = Value(zero, Layout(start.shape, (0,) * len(start.shape)))
            carries.append(CarriedBuffer.of(own_part(start, split_axis(carry.current))))
            own[carry.current.buffer] = carries[-1].current.buffer

        ops = []
        for op in body.ops:
            out = op.output.buffer
            axes = self.axes[op] if out in self.roles else [None] * (len(op.inputs) + 1)
            own[out] = replace(out, size=out.size if axes[-1] is None else out.size // self.rows * length)
            attrs = op.attrs
            if op.family is families.JOIN and out in self.roles:
                attrs = attrs | {"into": shortened_destinations(op, length)}
            ops.append(Op(op.primitive, tuple(map(own_part, op.inputs, axes)), attrs, own_part(op.output, axes[-1])))
        carries = [
            carry._replace(new=own_part(original.new, split_axis(original.current)))
            for carry, original in zip(carries, body.carries)
        ]

        # Each thread writes its own rows of the stacked outputs. The first thread also writes those that are whole.
        stacks = [(own_part(y, 0), _slice(stack, 1, first, length)) for y, stack in body.stacks if split_axis(y) == 0]
        if thread == 0:
            stacks += [(own_part(y, None), stack) for y, stack in body.stacks if split_axis(y) is None]
        rows = [own[row] for row in body.rows]
        return replace(body, ops=ops, carries=carries, rows=rows, stacks=stacks, depth=counter)


def _slice(x: Value, axis: int, first: int, length: int) -> Value:
    """Return a view of `x[first : first + length]` along `axis`."""
    shape, strides, offset = shortened(x.layout, axis, length)
    return Value(x.buffer, Layout.of(shape, strides, offset + first * x.layout.strides[axis]))
