"""A pass that turns a sum of products over the turns, such as a weight's gradient, into one product after the loop."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from minigrad.compiler.ir import Kind, Op, Value, transposed
from minigrad.compiler.lowered_loops import Body, body_of
from minigrad.compiler.simplify import drop_unused
from minigrad.core import Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL
from minigrad.ops.copies import COPY

SMALLEST = 4096  # elements. A smaller total is added up where it stands, in the first cache.


def sink_sums(ops: list[Op]) -> list[Op]:
    result = []
    for op in ops:
        body = body_of(op)
        result += _Sinker(body).ops() if body and not body.stops and body.length != 1 else [op]
    return result


class _Sinker:
    def __init__(self, body: Body) -> None:
        self.body, self.stacks, self.after = body, dict(body.stacks), list[Op]()
        self.made = {op.output.buffer: op for op in body.ops}

    def ops(self) -> list[Op]:
        body, kept = self.body, self.body.carries.copy()
        for carry, adding in body.totals().items():
            if self._pays(term := adding.inputs[1]):
                self.after.append(Op(ADD, (carry.start, self._total(term)), {}, carry.last))
                kept.remove(carry)
        if not self.after:
            return [body.as_op()]
        body = replace(
            body, carries=kept, stacks=[*body.stacks, *(s for s in self.stacks.items() if s not in body.stacks)]
        )
        return [replace(body, ops=drop_unused(body.ops, body.results)).as_op(), *self.after]

    def _pays(self, term: Value) -> bool:
        """Whether it is a sum of products, each larger than what would have to be kept of every turn for it."""
        if (op := self.made.get(term.buffer)) is None or op.output.dtype.kind != "f":
            return False
        if op.primitive in (ADD, COPY):
            return all(map(self._pays, op.inputs))
        if op.primitive is not MATMUL or len(op.output.shape) != 2:
            return False
        more = sum(x.layout.size for x in _sides(op) if x not in self.stacks and not self._is_row(x))
        return op.output.buffer.size >= max(more, SMALLEST)

    def _total(self, term: Value) -> Value:
        op = self.made[term.buffer]
        if op.primitive is MATMUL:
            left, right = map(self._all_turns, _sides(op))
            inputs = [transposed(left), right]
        else:
            inputs = list(map(self._total, op.inputs))
        return Value(self._emit(op.primitive, inputs, op.attrs, op.output).buffer, term.layout)

    def _emit(self, primitive: Primitive, inputs: list[Value], attrs: dict[str, Any], like: Value) -> Value:
        out = Value.new(Kind.TEMPORARY, like.shape, like.dtype, device=like.buffer.device)
        self.after.append(Op(primitive, tuple(inputs), attrs, out))
        return out

    def _is_row(self, x: Value) -> bool:
        """Whether it is a row of a dense stack."""
        step = -x.buffer.step if self.body.reverse else x.buffer.step
        return x.buffer in self.body.rows and x.is_whole and step == x.layout.size * x.dtype.itemsize

    def _all_turns(self, x: Value) -> Value:
        """The matrices of all the turns, one below the other."""
        iterations, (rows, columns) = self.body.length or 0, x.shape
        shape, strides, _ = Layout.dense((iterations * rows, columns))
        if self._is_row(x) and x.buffer.whole:
            first = x.buffer.start + x.buffer.step * (iterations - 1) * self.body.reverse
            return Value(x.buffer.whole, Layout(shape, strides, first // x.dtype.itemsize))
        new = Value.new(Kind.TEMPORARY, (iterations, rows, columns), x.dtype, device=x.buffer.device)
        return Value(self.stacks.setdefault(x, new).buffer, Layout(shape, strides))


def _sides(product: Op) -> tuple[Value, Value]:
    """Both with the summed axis first."""
    return transposed(product.inputs[0]), product.inputs[1]
