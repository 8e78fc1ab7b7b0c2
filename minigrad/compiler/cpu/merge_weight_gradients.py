"""A pass for a weight that a Python loop uses many times: the terms of its gradient become one product, or one sum.

Their sides are joined row by row of the batch, so a tile of the batch finds its own share in one stretch.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

from minigrad.compiler.ir import Kind, Op, Value, copy_into, transposed
from minigrad.core import Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL, SUM
from minigrad.ops.data_movement import JOIN

FEWEST_TERMS = 8
LARGEST = 64 << 20  # bytes of the joined sides, which all have to be kept until the last is known


def gather_sums(ops: list[Op]) -> list[Op]:
    gatherer = _Gatherer(ops)
    for op in ops:
        is_total = op in gatherer.additions and gatherer.parents.get(op.output.buffer) not in gatherer.additions
        if not (is_total and gatherer.gather(op)):
            gatherer.ops.append(op)
    return gatherer.ops


def _sides(term: Op) -> tuple[Value, ...]:
    """With the batch first; or none, if it is no sum over a batch."""
    if term.primitive is MATMUL and len(term.output.shape) == 2:
        sides: tuple[Value, ...] = transposed(term.inputs[0]), term.inputs[1]
    else:
        sides = term.inputs if term.primitive is SUM and len(term.inputs[0].shape) == 2 and term.axes == (0,) else ()
    return sides if all(x.layout.size and (x.shape[1] == 1 or x.layout.strides[1] == 1) for x in sides) else ()


class _Gatherer:
    def __init__(self, ops: list[Op]) -> None:
        uses = Counter(x.buffer for op in ops for x in op.inputs)
        self.ops, self._made, self._joins = list[Op](), {op.output.buffer: op for op in ops}, dict[object, Value]()
        self.parents = {x.buffer: op for op in ops for x in op.inputs if uses[x.buffer] == 1}
        self.additions = {
            op
            for op in ops
            if op.primitive is ADD and op.output.dtype.kind == "f"
            if all(x.is_whole and x.shape == op.output.shape for x in op.inputs)
        }

    def gather(self, total: Op) -> bool:
        """Add ops that give this total in another way, if that pays. The old ones are then left unused."""
        terms, alike, pending = [], defaultdict(list), list(total.inputs)
        while pending:
            x = pending.pop()
            op = self._made.get(x.buffer) if x.buffer in self.parents else None
            if op in self.additions:
                pending += [Value(each.buffer, x.layout) for each in op.inputs]
            else:
                sides = _sides(op) if op else ()
                alike[tuple(side.shape for side in sides)].append((x, sides))
        count = len(self.ops)
        for shapes, group in alike.items():
            size = len(group) * sum(rows * columns for rows, columns in shapes) * total.output.dtype.itemsize
            if len(group) >= FEWEST_TERMS and 0 < size <= LARGEST:
                joined = [self._joined(side) for side in zip(*(sides for _, sides in group))]
                terms.append(Value(self._summed(*joined).buffer, total.output.layout))
            else:
                terms += [x for x, _ in group]
        if is_changed := len(self.ops) > count:
            self.ops.append(copy_into(reduce(lambda *both: self._emit(ADD, both, both[0].shape), terms), total.output))
            for op in self.ops[count:]:
                op.output.buffer.origin = total.output.buffer.origin
        return is_changed

    def _joined(self, parts: tuple[Value, ...]) -> Value:
        if parts not in self._joins:
            (rows, columns), count = parts[0].shape, len(parts)
            places = [Layout.of((rows, columns), (count * columns, 1), i * columns) for i in range(count)]
            self._joins[parts] = self._emit(JOIN, parts, (rows, count, columns), into=places, add=False)
        return self._joins[parts]

    def _summed(self, *sides: Value) -> Value:
        rows, count, columns = sides[0].shape
        if len(sides) == 1:
            by_row = self._emit(SUM, sides, (rows, columns), axis=(1,), keepdims=False)
            return self._emit(SUM, [by_row], (columns,), axis=(0,), keepdims=False)
        left, right = (Value(x.buffer, Layout.dense((rows * count, x.shape[2]))) for x in sides)
        return self._emit(MATMUL, [transposed(left), right], (columns, right.shape[1]))

    def _emit(self, primitive: Primitive, inputs: Sequence[Value], shape: tuple[int, ...], **attrs: Any) -> Value:
        self.ops.append(Op(primitive, tuple(inputs), attrs, Value.new(Kind.TEMPORARY, shape, inputs[0].dtype)))
        return self.ops[-1].output
