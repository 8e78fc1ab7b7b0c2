"""How the IR represents a loop, such as `mg.scan` or `mg.while_loop`, and how a pass reaches the ops inside one.

The IR is the compiler's intermediate representation, which `ir.py` defines.

A loop is a single op, which holds a `Body`: the ops of one iteration. Those ops read buffers outside the loop directly.
Branches and `mg.remat` are loops too, of at most one iteration.

- A **carry** is a value that each iteration hands on to the next, such as the hidden state of a recurrent net.
- A **stack** is a tensor whose first axis has one **row** for each iteration. A loop reads the rows of its input
  stacks, and fills the rows of its output stacks. The current row is a **window**: a buffer with no memory of its own,
  which slides along the stack.

For example, `mg.scan(lambda h, x: (h * w.exp() + x, h), h0, xs)` is lowered like this, apart from its counter. The
square brackets give each value's shape:

    h = h0[2]                                        the carry's start
    loop 5 times:
        t0: float32[2] = exp(w[2])
        t1: float32[2] = multiply(h[2], t0[2])
        t2: float32[2] = add(t1[2], row_of(xs)[2])   a row of an input stack
        row_of(ys) = h[2]                            a row of an output stack
        next h = t2[2]                               the carry's new value

`t0` is the same in every iteration, so `apply_inside_loops_too` will move it in front of the loop. That is called
hoisting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from minigrad.compiler.ir import GPU_TRANSFER, Buffer, Kind, Op, Value, copy_into
from minigrad.core import Device, Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.basics import ADD
from minigrad.ops.copies import COPY

# The primitive of a lowered loop. The op's attribute "body" holds the `Body`.
LOOP = Primitive("loop", families.LOOP, None)


class CarriedBuffer(NamedTuple):
    """One carry of a loop, as four values.

    `current` and `last` are two names for the same memory. Inside the loop it counts as state, so the body treats a
    carry just as a whole program treats a weight: the ops read the old value, and a store at the end writes the new
    value.
    """

    start: Value  # the value before the first iteration
    current: Value  # what the ops of an iteration read
    new: Value  # what an iteration computes for the next iteration
    last: Value  # what the ops after the loop read

    @staticmethod
    def of(start: Value) -> CarriedBuffer:
        """Return a carry with memory of its own. Its `new` is the same as `current`, until the caller replaces it."""
        last = Value.new(Kind.TEMPORARY, start.shape, start.dtype, device=start.buffer.device)
        held = Value(replace(last.buffer, kind=Kind.STATE, parent=last.buffer), last.layout)
        return CarriedBuffer(start, held, held, last)


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """The ops of one iteration of a loop, and how they connect to the program around the loop."""

    ops: list[Op]
    carries: list[CarriedBuffer]  # the first carry counts the iterations
    rows: list[Buffer]  # the windows that slide along the input stacks
    stacks: list[tuple[Value, Value]]  # for each output stack: the row that an iteration computes, and the stack
    length: int | None  # the greatest number of iterations, or None if there is no limit
    reverse: bool  # whether the loop goes from the last row to the first
    stops: bool  # whether the second carry is a flag, which ends the loop once it is false
    depth: int  # which iteration counter belongs to this loop; as a rule, the number of loops around it

    @property
    def results(self) -> list[Value]:
        """All that an iteration must compute: the new carries, and a row of each output stack."""
        return [*(carry.new for carry in self.carries), *(row for row, _ in self.stacks)]

    @property
    def values_read(self) -> list[Value]:
        """The inputs of all the body's ops, followed by the body's results."""
        return [value for op in self.ops for value in op.inputs] + self.results

    def totals(self) -> dict[CarriedBuffer, Op]:
        """Return the carries that are only running totals, `carry = carry + term`, each with the op that adds to it."""
        additions = {op.output: op for op in self.ops if op.primitive is ADD}
        uses = Counter(value.buffer for value in self.values_read)
        totals = {}
        for carry in self.carries:
            addition = additions.get(carry.new)
            is_private = uses[carry.current.buffer] == uses[carry.new.buffer] == 1
            if addition and addition.inputs[0] == carry.current and is_private:
                totals[carry] = addition
        return totals

    def as_op(self) -> Op:
        """Return the loop as one op.

        The op's inputs are all that the body reads from outside. Its outputs are the final carries and the output
        stacks. So other passes can treat a loop like any other op.
        """
        inside = {value.buffer for op in self.ops for value in op.outputs}
        inside.update(carry.current.buffer for carry in self.carries)
        inputs = [carry.start for carry in self.carries]
        for value in self.values_read:
            stack = value.buffer.parent
            if stack is not None and value.buffer in self.rows:
                inputs.append(Value(stack, Layout.dense((stack.size,))))
            elif value.buffer not in inside:
                inputs.append(value)
        first, *more = [*(carry.last for carry in self.carries), *(stack for _, stack in self.stacks)]
        return Op(LOOP, tuple(inputs), {"body": self}, first, tuple(more))

    def row_of(self, stack: Value, kind: Kind) -> Value:
        """Return the row of `stack` that belongs to the current iteration.

        `kind` is `Kind.ARGUMENT` for a row that the body reads, and `Kind.PART` for a row that the body writes.
        """
        whole, (shape, (row_stride, *strides), offset) = stack
        layout = Layout(shape[1:], tuple(strides), offset)
        if not row_stride and kind is Kind.ARGUMENT:  # all the rows are the same memory, so no window is needed
            return Value(whole, layout)

        size = whole.size
        start, stride = (row_stride * (shape[0] - 1), -row_stride) if self.reverse else (0, row_stride)
        if layout.strides == Layout.dense(layout.shape).strides:
            # The row is contiguous. A window of exactly that row lets other passes treat it as a whole buffer.
            start += offset
            size = layout.size
            layout = Layout.dense(layout.shape)
        itemsize = whole.dtype.itemsize
        start, stride = start * itemsize, stride * itemsize
        window = Buffer(
            kind,
            size,
            whole.dtype,
            device=whole.device,
            parent=whole,
            start=start,
            counter_stride=stride,
            counter=self.depth,
        )
        return Value(window, layout)

    def with_stores(self) -> list[Op]:
        """Return the body's ops, followed by the ops that write the rows of the output stacks and the new carries.

        This turns some of the body's buffers into windows, so no other pass may run on the body afterwards.
        """
        ops = self.ops.copy()
        computed = {value.buffer: value for op in self.ops for value in op.outputs}

        def copied(value: Value) -> Value:
            copy = Value.new(Kind.TEMPORARY, value.shape, value.dtype, device=value.buffer.device)
            ops.append(copy_into(value, copy))
            return copy

        # Where it can, the op that computes a row writes straight into the stack.
        for row, stack in self.stacks:
            can_redirect = row.is_whole and row.buffer in computed and row.buffer.parent is None
            written = row if can_redirect else copied(row)
            written.buffer.place_like(self.row_of(stack, Kind.PART).buffer)

        stores = []
        for _, held, new, last in self.carries:
            was_changed_in_place = new.buffer.parent is last.buffer and new.buffer in computed
            if not was_changed_in_place:
                # The store takes the shape of the op that computes the new value, so that the two can be fused.
                new = computed[new.buffer] if new.is_whole and new.buffer in computed else copied(new)
                stores.append(copy_into(new, Value(held.buffer, new.layout)))
        return ops + stores


def body_of(op: Op) -> Body | None:
    """Return the body if the op is a loop, and otherwise None."""
    return op.attrs["body"] if op.primitive is LOOP else None


def all_ops(ops: list[Op]) -> Iterator[Op]:
    """Yield these ops, and also the ops inside their loops, to any depth."""
    for op in ops:
        yield op
        if body := body_of(op):
            yield from all_ops(body.ops)


def move_to(device: Device, ops: list[Op]) -> None:
    """Put every buffer that the ops touch on one device. Transfers between devices then become ordinary copies."""
    for op in all_ops(ops):
        buffers = [value.buffer for value in (*op.inputs, *op.outputs)]
        if body := body_of(op):
            buffers += [value.buffer for value in body.results]
            buffers += [carry.current.buffer for carry in body.carries]
            buffers += body.rows
        for buffer in buffers:
            buffer.device = device
        if op.primitive is GPU_TRANSFER:
            op.primitive, op.attrs = COPY, {"dtype": op.output.dtype}


def can_fail(op: Op) -> bool:
    """Return whether the op, or any op inside it, can raise an error, as a check or a matrix factorisation can."""
    return any(each.family in (families.CHECK, families.MATRIX) for each in all_ops([op]))


def apply_inside_loops_too(rewrite: Callable[[list[Op]], list[Op]], ops: list[Op]) -> list[Op]:
    """Apply the pass `rewrite` to the body of every loop, innermost first, and then to `ops` themselves.

    After a body has been rewritten, the ops that compute the same thing in every iteration move in front of the loop.
    """
    result = []
    for op in ops:
        if body := body_of(op):
            hoisted, body = _hoist_invariants(replace(body, ops=apply_inside_loops_too(rewrite, body.ops)))
            result += [*hoisted, body.as_op()]
        else:
            result.append(op)
    return rewrite(result)


def _hoist_invariants(body: Body) -> tuple[list[Op], Body]:
    """Return the ops that can run once in front of the loop, and the body without those ops."""
    if body.length == 1:
        # This loop may be a branch, which may not run at all. Or it may be `mg.remat`, which saves memory only if its
        # values are recomputed just where the backward pass needs them.
        return [], body
    varying = {*body.rows, *(carry.current.buffer for carry in body.carries)}
    hoisted, remaining = [], []
    for op in body.ops:
        # An opaque op, such as a user's custom op, may give a different result each time.
        is_opaque = any(each.family is families.OPAQUE for each in all_ops([op]))
        # A loop that stops may run no iterations. Then an op inside it must not raise an error, or loop for ever.
        is_unsafe = body.stops and (can_fail(op) or op.primitive is LOOP)
        if is_opaque or is_unsafe or any(value.buffer in varying for value in op.inputs):
            varying.update(value.buffer for value in op.outputs)
            remaining.append(op)
        else:
            hoisted.append(op)
    return hoisted, replace(body, ops=remaining)
