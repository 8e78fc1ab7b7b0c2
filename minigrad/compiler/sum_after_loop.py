"""A pass that replaces a sum of many small products inside a loop by one large product after the loop.

The usual case is the gradient of a recurrent net's weight, to which every time step adds a term:

    before                            after
    for t in range(n):                for t in range(n):
        g = ...                           g = ...
        total += x[t].T @ g               gs[t] = g
                                      total += concatenate(x).T @ concatenate(gs)

Both compute the same sum, but the second form need not read and write all of `total` in every iteration. Its price is
the memory for `gs`, which keeps an operand from every iteration. Moving work down past a loop is known as *sinking*.
See `lowered_loops.py` for the terms carry, stack and row.
"""

from __future__ import annotations

from dataclasses import replace

from minigrad.compiler.ir import Kind, Op, Value, transposed
from minigrad.compiler.lowered_loops import Body, body_of
from minigrad.compiler.simplify import drop_unused
from minigrad.core import Attrs, Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL
from minigrad.ops.copies import COPY

# A total of fewer elements than this is left inside the loop, since it stays in the processor's fastest cache.
SMALLEST_TOTAL = 4096


def sink_sums(ops: list[Op]) -> list[Op]:
    """Move the sums of products out of each loop that has a fixed number of iterations, wherever that pays."""
    result = []
    for op in ops:
        body = body_of(op)
        if body and not body.stops and body.length != 1:  # a loop that `stops` may end early, on a condition
            result += _SumSinker(body).rewrite()
        else:
            result.append(op)
    return result


class _SumSinker:
    """The rewriting of one loop."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.stack_of = dict(body.stacks)  # for each value that is kept from every iteration, the stack that keeps it
        self.writers = {op.output.buffer: op for op in body.ops}
        self.after_loop: list[Op] = []

    def rewrite(self) -> list[Op]:
        """Return the new loop, followed by the ops that compute the totals which were taken out of it."""
        body = self.body
        carries = body.carries.copy()
        # A total is a carry whose only use is `carry = carry + term`.
        for carry, addition in body.totals().items():
            term = addition.inputs[1]
            if self._is_worth_sinking(term):
                self.after_loop.append(Op(ADD, (carry.start, self._sum_over_iterations(term)), {}, carry.last))
                carries.remove(carry)
        if not self.after_loop:
            return [body.as_op()]
        new_stacks = [pair for pair in self.stack_of.items() if pair not in body.stacks]
        body = replace(body, carries=carries, stacks=[*body.stacks, *new_stacks])
        return [replace(body, ops=drop_unused(body.ops, body.results)).as_op(), *self.after_loop]

    def _is_worth_sinking(self, term: Value) -> bool:
        """Return whether `term` is a sum of large products, each at least as large as the operands kept for it."""
        op = self.writers.get(term.buffer)
        if op is None or op.output.dtype.kind != "f":
            return False
        if op.primitive in (ADD, COPY):
            return all(map(self._is_worth_sinking, op.inputs))
        if op.primitive is not MATMUL or len(op.output.shape) != 2:
            return False
        to_keep = [x for x in _operands(op) if x not in self.stack_of and not self._is_row_of_an_input(x)]
        return op.output.buffer.size >= max(sum(x.layout.size for x in to_keep), SMALLEST_TOTAL)

    def _sum_over_iterations(self, term: Value) -> Value:
        """Add the ops that compute the sum of `term` over all the iterations after the loop, and return that sum."""
        op = self.writers[term.buffer]
        if op.primitive is MATMUL:
            left, right = map(self._from_all_iterations, _operands(op))
            inputs = [transposed(left), right]
        else:
            inputs = list(map(self._sum_over_iterations, op.inputs))
        return Value(self._emit(op.primitive, inputs, op.attrs, op.output).buffer, term.layout)

    def _emit(self, primitive: Primitive, inputs: list[Value], attrs: Attrs, like: Value) -> Value:
        out = Value.new(Kind.TEMPORARY, like.shape, like.dtype, device=like.buffer.device)
        out.buffer.origin = like.buffer.origin
        self.after_loop.append(Op(primitive, tuple(inputs), attrs, out))
        return out

    def _is_row_of_an_input(self, x: Value) -> bool:
        """Return whether `x` is the current row of an input stack whose rows lie one after another with no gaps."""
        bytes_between_rows = -x.buffer.counter_stride if self.body.reverse else x.buffer.counter_stride
        return x.buffer in self.body.rows and x.is_whole and bytes_between_rows == x.layout.size * x.dtype.itemsize

    def _from_all_iterations(self, x: Value) -> Value:
        """Return the values of the matrix `x` in all the iterations as one tall matrix, each below the one before."""
        iterations = self.body.length or 0
        rows, columns = x.shape
        shape, strides, _ = Layout.dense((iterations * rows, columns))
        if self._is_row_of_an_input(x) and x.buffer.parent:  # the tall matrix exists already
            first_byte = x.buffer.start
            if self.body.reverse:
                first_byte += x.buffer.counter_stride * (iterations - 1)
            return Value(x.buffer.parent, Layout(shape, strides, first_byte // x.dtype.itemsize))
        new_stack = Value.new(Kind.TEMPORARY, (iterations, rows, columns), x.dtype, device=x.buffer.device)
        return Value(self.stack_of.setdefault(x, new_stack).buffer, Layout(shape, strides))


def _operands(product: Op) -> tuple[Value, Value]:
    """Return both operands of a product, each arranged so that the axis which is summed over comes first."""
    return transposed(product.inputs[0]), product.inputs[1]
