"""A lowered loop: the ops of one turn, which read the buffers around them directly, and the passes on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from minigrad.compiler.ir import CROSSING, Buffer, Kind, Op, Value, copy_into
from minigrad.core import Device, Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.basics import ADD
from minigrad.ops.copies import COPY

LOOP = Primitive("loop", families.LOOP, None)


class CarriedBuffer(NamedTuple):
    start: Value
    held: Value  # what a turn reads. It is the memory of `last`, which the body treats as a step does its state.
    new: Value
    last: Value

    @staticmethod
    def of(start: Value) -> CarriedBuffer:
        last = Value.new(Kind.TEMPORARY, start.shape, start.dtype, device=start.buffer.device)
        held = Value(replace(last.buffer, kind=Kind.STATE, whole=last.buffer), last.layout)
        return CarriedBuffer(start, held, held, last)


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    ops: list[Op]
    carries: list[CarriedBuffer]  # the first counts the turns. With `stops`, the second says whether to go on.
    rows: list[Buffer]  # windows that move along a stack from outside
    stacks: list[tuple[Value, Value]]  # what a turn gives, and the stack of them all
    length: int | None
    reverse: bool
    stops: bool
    depth: int  # which counter is its own: as a rule, the number of loops around it

    @property
    def results(self) -> list[Value]:
        return [*(carry.new for carry in self.carries), *(y for y, _ in self.stacks)]

    def totals(self) -> dict[CarriedBuffer, Op]:
        """The carries that only add up a term of each turn, with the ops that add it."""
        made = {op.output: op for op in self.ops if op.primitive is ADD}
        uses = Counter(value.buffer for value in (*self.results, *(value for op in self.ops for value in op.inputs)))
        return {
            carry: op
            for carry in self.carries
            if (op := made.get(carry.new)) and op.inputs[0] == carry.held
            if uses[carry.held.buffer] == uses[carry.new.buffer] == 1
        }

    def as_op(self) -> Op:
        """The loop as one op, whose inputs are all that it reads from outside."""
        inside = {value.buffer for op in self.ops for value in op.outputs} | {c.held.buffer for c in self.carries}
        inputs = [carry.start for carry in self.carries]
        for value in (*(value for op in self.ops for value in op.inputs), *self.results):
            if (whole := value.buffer.whole) is not None and value.buffer in self.rows:
                inputs.append(Value(whole, Layout.dense((whole.size,))))
            elif value.buffer not in inside:
                inputs.append(value)
        first, *more = [*(carry.last for carry in self.carries), *(stack for _, stack in self.stacks)]
        return Op(LOOP, tuple(inputs), {"body": self}, first, tuple(more))

    def row_of(self, stack: Value, kind: Kind) -> Value:
        """The row that belongs to the running turn."""
        whole, (shape, (stride, *strides), offset) = stack
        layout, size = Layout(shape[1:], tuple(strides), offset), whole.size
        if not stride and kind is Kind.ARGUMENT:
            return Value(whole, layout)
        start, step = (stride * (shape[0] - 1), -stride) if self.reverse else (0, stride)
        if layout[:2] == Layout.dense(layout.shape)[:2]:  # then other passes can take it for a whole buffer
            start, size, layout = start + offset, layout.size, Layout.dense(layout.shape)
        width = whole.dtype.itemsize
        window = Buffer(kind, size, whole.dtype, "", None, whole.device, whole, start * width, step * width, self.depth)
        return Value(window, layout)

    def with_stores(self) -> list[Op]:
        """The ops, and then those that put the results in their places. No other pass may come after this."""
        ops, made = self.ops.copy(), {value.buffer: value for op in self.ops for value in op.outputs}

        def copied(value: Value) -> Value:
            ops.append(
                copy_into(value, Value.new(Kind.TEMPORARY, value.shape, value.dtype, device=value.buffer.device))
            )
            return ops[-1].output

        for y, stack in self.stacks:
            is_free = y.is_whole and y.buffer in made and y.buffer.whole is None
            (y if is_free else copied(y)).buffer.become(self.row_of(stack, Kind.PART).buffer)  # its op writes there
        news = [  # each in the shape of its own op, whose loop the store can then join
            (made[new.buffer] if new.is_whole and new.buffer in made else copied(new), held)
            for _, held, new, last in self.carries
            if new.buffer.whole is not last.buffer or new.buffer not in made  # or it was changed in place
        ]
        return ops + [copy_into(new, Value(held.buffer, new.layout)) for new, held in news]


def body_of(op: Op) -> Body | None:
    return op.attrs["body"] if op.primitive is LOOP else None


def all_ops(ops: list[Op]) -> Iterator[Op]:
    """With those inside the loops."""
    for op in ops:
        yield op
        if body := body_of(op):
            yield from all_ops(body.ops)


def move_to(device: Device, ops: list[Op]) -> None:
    """Put all that the ops touch on one device, where a transfer is just a copy."""
    for op in all_ops(ops):
        values = [*op.inputs, *op.outputs]
        if body := body_of(op):
            values += [*body.results, *(carry.held for carry in body.carries)]
        for buffer in (*(value.buffer for value in values), *(body.rows if body else ())):
            buffer.device = device
        if op.primitive is CROSSING:
            op.primitive, op.attrs = COPY, {"dtype": op.output.dtype}


def can_fail(op: Op) -> bool:
    return any(each.family in (families.CHECK, families.MATRIX) for each in all_ops([op]))


def everywhere(rewrite: Callable[[list[Op]], list[Op]], ops: list[Op]) -> list[Op]:
    """Apply a pass to each body too, and then move before the loop what is the same in every turn."""
    result = []
    for op in ops:
        if body := body_of(op):
            before, body = _hoisted(replace(body, ops=everywhere(rewrite, body.ops)))
            result += [*before, body.as_op()]
        else:
            result += [op]
    return rewrite(result)


def _hoisted(body: Body) -> tuple[list[Op], Body]:
    if body.length == 1:  # a branch may not run at all, and `remat` is there to run late
        return [], body
    varying = {*body.rows, *(carry.held.buffer for carry in body.carries)}
    before, inside = [], []
    for op in body.ops:
        is_unknown = any(each.family is families.OPAQUE for each in all_ops([op]))
        may_not_run = body.stops and (can_fail(op) or op.primitive is LOOP)
        if is_unknown or may_not_run or any(value.buffer in varying for value in op.inputs):
            varying.update(value.buffer for value in op.outputs)
            inside.append(op)
        else:
            before.append(op)
    return before, replace(body, ops=inside)
