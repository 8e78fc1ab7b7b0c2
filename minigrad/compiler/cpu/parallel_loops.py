"""Sharing a loop out among threads by the rows of its batch. Each takes all the turns, and waits for no other.

Every value of the body is either cut into rows, or a sum over the rows of which each thread has a part, or else
computed whole by all of them.
"""

from __future__ import annotations

import enum
import itertools
from collections import Counter
from dataclasses import replace
from functools import reduce

import numpy as np

from minigrad.compiler.cpu.kernels import has_kernel
from minigrad.compiler.cpu.packing import LARGEST
from minigrad.compiler.cpu.regions import CYCLES_PER_THREAD
from minigrad.compiler.cpu.tiling import Axes, cycles, find_cut, is_in_order, shortened, shortened_places
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.ir import Buffer, Kind, Op, Value, copy_into
from minigrad.compiler.lowered_loops import Body, CarriedBuffer, body_of, can_fail
from minigrad.core import Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.basics import ADD, MATMUL, SUM
from minigrad.ops.copies import COPY
from minigrad.ops.data_movement import JOIN

SHARED = Primitive("shared loop", families.LOOP, None)  # its attribute `shares` has a body for each thread
FEWEST_ROWS, MOST_SHARES = 4, 8
MOST_WHOLE = 0.15  # of the work
COUNTERS_APART = 16  # so that no two threads count in one cache line


class _Role(enum.Enum):
    ROWS = enum.auto()
    SUM = enum.auto()


def share_loops(ops: list[Op], threads: int) -> list[Op]:
    return [each for op in ops for each in _shared(op, threads) or [op]]


def _shared(loop: Op, threads: int) -> list[Op] | None:
    if threads == 1 or not (body := body_of(loop)) or body.stops or not body.length:
        return None
    if can_fail(loop) or not all(map(has_kernel, body.ops)):
        return None
    work = {op: cycles(FusedKernel([op])) for op in body.ops}
    iteration = sum(work.values())
    largest = max(
        (op.inputs[-1].layout.size * op.output.dtype.itemsize for op in work if op.family is families.CONTRACTION),
        default=0,
    )
    sizes = Counter[int]()
    for op in body.ops:
        sizes[(op.output.shape or (1,))[0]] += work[op]
    for rows, _ in sizes.most_common(2):
        count = min(threads, MOST_SHARES, rows // FEWEST_ROWS, iteration * body.length // (4 * CYCLES_PER_THREAD))
        # Regions do better where a turn could use more threads than that, or where each would read a large weight.
        could_use_more = count < threads and iteration > 4 * CYCLES_PER_THREAD * count
        if count < 2 or could_use_more or (largest > LARGEST and rows < 32 * count):
            continue
        sharing = _Sharing(body, rows)
        if sum(work[op] for op in body.ops if op.output.buffer not in sharing.roles) <= MOST_WHOLE * iteration:
            return sharing.ops(loop, count)
    return None


class _Sharing:
    """It starts from cutting all that can be cut, and makes whole whatever some reader cannot take in that form."""

    def __init__(self, body: Body, rows: int) -> None:
        self.body, self.rows = body, rows
        self.whole, self.roles, self.axes = set[Buffer](), dict[Buffer, _Role](), dict[Op, Axes]()
        self._sources = {op.output.buffer: op.inputs for op in body.ops}
        self._sources |= {carry.held.buffer: (carry.new,) for carry in body.carries}
        self._totals = {op: carry for carry, op in body.totals().items()}
        size = -1
        while size < (size := len(self.whole)):
            self._assign_roles()

    def _assign_roles(self) -> None:
        held = (carry.held for carry in self.body.carries)
        self.roles = {x.buffer: _Role.ROWS for x in held if x.shape[:1] == (self.rows,) and x.buffer not in self.whole}
        for op in self.body.ops:
            if op.output.buffer not in self.whole and (role := self._role_of(op)):
                self.roles[op.output.buffer] = role
            else:
                self._make_whole(*op.inputs)
        for _, old, new, _ in self.body.carries:
            role = self.roles.get(old.buffer)
            if role is not _Role.SUM and not self._fits(new, None if role is None else 0):
                self._make_whole(old)
        self._make_whole(*(y for y, _ in self.body.stacks if not self._fits(y, 0)))

    def _make_whole(self, *values: Value) -> None:
        pending = [value.buffer for value in values]
        while pending:
            if (buffer := pending.pop()) not in self.whole:
                self.whole.add(buffer)
                pending += [value.buffer for value in self._sources.get(buffer, ())]

    def _fits(self, x: Value, axis: int | None) -> bool:
        """Whether a thread has the part of `x` that its rows take along this axis; for `None`, all of it."""
        if (role := self.roles.get(x.buffer)) is None:
            return True
        return (
            role is _Role.ROWS
            and axis is not None
            and axis < len(x.shape)
            and is_in_order(x.layout, self.rows, x, axis)
        )

    def _role_of(self, op: Op) -> _Role | None:
        roles = [self.roles.get(x.buffer) for x in op.inputs]
        if op in self._totals and roles[1] is _Role.SUM and op.inputs[0].buffer not in self.whole:
            self.roles[op.inputs[0].buffer] = roles[0] = _Role.SUM
        if op.primitive in (ADD, COPY) and set(roles) == {_Role.SUM} and op.output.dtype.kind == "f":
            self.axes[op] = [None] * (len(roles) + 1)
            return _Role.SUM
        for axes in self._ways_to_cut(op):
            if all(map(self._fits, op.inputs, axes)):
                self.axes[op] = axes
                return _Role.SUM if axes[-1] is None else _Role.ROWS
        return None

    def _ways_to_cut(self, op: Op) -> list[Axes]:
        if op.family is families.CONTRACTION and len(op.inputs) == 2 == len(op.output.shape):
            (rows, depth), is_packed = op.inputs[0].shape, op.primitive is not MATMUL
            ways: list[Axes] = [[0, None, 0]] if rows == self.rows else []
            return [*ways, [1, 0, None]] if depth == self.rows and not is_packed else ways
        cut = None if "{position}" in (op.primitive.kernel or "") else find_cut(FusedKernel([op]), 1)
        if (
            cut is None
            or cut.length != self.rows
            or cut.multiple > 1
            or (op.family is families.CONTRACTION and cut.axes[op][-1] != 0)
        ):
            return []
        return [cut.axes[op]] if cut.axes[op][-1] is not None or op.primitive is SUM else []

    def ops(self, loop: Op, count: int) -> list[Op]:
        """The shared loop, and the ops that put the threads' carries together."""
        ends = list(itertools.pairwise(self.rows * k // count for k in range(count + 1)))
        shares = [self._share(k, first, end - first) for k, (first, end) in enumerate(ends)]
        lasts = [[carry.last for carry in share.carries] for share in shares]
        first, *more = [*itertools.chain(*lasts), *(stack for _, stack in self.body.stacks)]
        ops = [Op(SHARED, loop.inputs, {"shares": shares}, first, tuple(more))]

        def added(a: Value, b: Value) -> Value:
            ops.append(Op(ADD, (a, b), {}, Value.new(Kind.TEMPORARY, a.shape, a.dtype)))
            return ops[-1].output

        for (_, held, _, last), parts in zip(self.body.carries, zip(*lasts)):
            if (role := self.roles.get(held.buffer)) is _Role.ROWS:
                places = [_slice(last, 0, start, end - start).layout for start, end in ends]
                ops.append(Op(JOIN, parts, {"into": places, "add": False}, last))
            else:
                ops.append(copy_into(reduce(added, parts) if role else parts[0], last))
        return ops

    def _share(self, number: int, first: int, length: int) -> Body:
        body, counter = self.body, self.body.depth + COUNTERS_APART * (number + 1)
        own: dict[Buffer, Buffer] = {row: replace(row, counter=counter) for row in body.rows}

        def part(x: Value, axis: int | None) -> Value:
            if self.roles.get(x.buffer) is _Role.ROWS and axis is not None:
                return Value(own[x.buffer], shortened(x.layout, axis, length))
            x = Value(own.get(x.buffer, x.buffer), x.layout)
            return x if axis is None else _slice(x, axis, first, length)

        def axis_of(x: Value) -> int | None:
            return 0 if self.roles.get(x.buffer) is _Role.ROWS else None

        carries, ops = [], []
        for start, held, _, _ in body.carries:
            if number and self.roles.get(held.buffer) is _Role.SUM:
                zero = Buffer(Kind.CONSTANT, 1, start.dtype, array=np.zeros(1, start.dtype))
                start = Value(zero, Layout(start.shape, (0,) * len(start.shape)))
            carries.append(CarriedBuffer.of(part(start, axis_of(held))))
            own[held.buffer] = carries[-1].held.buffer
        for op in body.ops:
            out, attrs = op.output.buffer, op.attrs
            axes = self.axes[op] if out in self.roles else [None] * (len(op.inputs) + 1)
            own[out] = replace(out, size=out.size if axes[-1] is None else out.size // self.rows * length)
            if op.family is families.JOIN and out in self.roles:
                attrs = attrs | {"into": shortened_places(op, length)}
            ops.append(Op(op.primitive, tuple(map(part, op.inputs, axes)), attrs, part(op.output, axes[-1])))
        carries = [mine._replace(new=part(old.new, axis_of(old.held))) for mine, old in zip(carries, body.carries)]
        stacks = [(part(y, 0), _slice(stack, 1, first, length)) for y, stack in body.stacks if axis_of(y) == 0]
        stacks += [(part(y, None), stack) for y, stack in body.stacks if axis_of(y) is None and not number]
        rows = [own[row] for row in body.rows]
        return replace(body, ops=ops, carries=carries, rows=rows, stacks=stacks, depth=counter)


def _slice(x: Value, axis: int, first: int, length: int) -> Value:
    shape, strides, offset = shortened(x.layout, axis, length)
    return Value(x.buffer, Layout.of(shape, strides, offset + first * x.layout.strides[axis]))
