"""A pass that merges the terms of a gradient into one product or one sum, for a weight that a Python loop reuses.

If a Python loop computes `x @ w` fifty times, the gradient of `w` is a sum of fifty small products:

    x1.T @ g1 + x2.T @ g2 + ... + x50.T @ g50

That equals the single, more efficient product `X.T @ G`, where `X` holds the rows of all the `x`s and `G` those of all
the `g`s. The gradient of a bias, `g1.sum(0) + ... + g50.sum(0)`, is merged in the same way.

The rows are interleaved: `X` starts with row 0 of every `x`, then has row 1 of every `x`, and so on. So the rows that
belong to one tile of the batch are contiguous in `X`.

`compiler/pipeline.py` runs this pass.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce

from minigrad.compiler.ir import Kind, Op, Value, copy_into, transposed
from minigrad.core import Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL, SUM
from minigrad.ops.data_movement import JOIN

# Fewer terms than this are left as they are.
MIN_TERMS = 8
# The limit on the size of the joined operands, all of which have to be kept until the last one has been computed.
MAX_JOINED_BYTES = 64 << 20


def merge_gradient_terms(ops: list[Op]) -> list[Op]:
    """Return the ops with each long sum of like terms merged. The old terms are left for a later pass to drop."""
    merger = _Merger(ops)
    for op in ops:
        is_last_addition = op in merger.additions and merger.only_reader.get(op.output.buffer) not in merger.additions
        if is_last_addition and merger.try_merge(op):
            continue
        merger.ops.append(op)
    return merger.ops


def _batch_operands(term: Op) -> tuple[Value, ...]:
    """Return `(x, g)` for a term `x.T @ g`, `(g,)` for a term `g.sum(0)`, and `()` for anything else.

    The operands must also have contiguous rows, and must not be empty.
    """
    operands: tuple[Value, ...] = ()
    if term.primitive is MATMUL and len(term.output.shape) == 2:
        operands = transposed(term.inputs[0]), term.inputs[1]
    elif term.primitive is SUM and len(term.inputs[0].shape) == 2 and term.axes == (0,):
        operands = term.inputs
    are_usable = all(x.layout.size and (x.shape[1] == 1 or x.layout.strides[1] == 1) for x in operands)
    return operands if are_usable else ()


class _Merger:
    """Builds the new list of ops.

    Attributes:
        ops: The new ops so far.
        only_reader: For each buffer that is read just once, the op that reads it.
        additions: The ops that add two whole float tensors of the same shape.
    """

    def __init__(self, ops: list[Op]) -> None:
        reads = Counter(x.buffer for op in ops for x in op.inputs)
        self.ops: list[Op] = []
        self.only_reader = {x.buffer: op for op in ops for x in op.inputs if reads[x.buffer] == 1}
        self.additions = {
            op
            for op in ops
            if op.primitive is ADD and op.output.dtype.kind == "f"
            if all(x.is_whole and x.shape == op.output.shape for x in op.inputs)
        }
        self._producer = {op.output.buffer: op for op in ops}
        # A weight and its bias join the same gradients, so each join is remembered.
        self._joins: dict[tuple[Value, ...], Value] = {}

    def try_merge(self, total: Op) -> bool:
        """If it pays, append ops that compute the addition `total` from merged terms, and return True."""
        first_new = len(self.ops)
        terms = []
        for shapes, group in self._terms_by_shape(total).items():
            joined_bytes = len(group) * sum(rows * columns for rows, columns in shapes) * total.output.dtype.itemsize
            if len(group) >= MIN_TERMS and 0 < joined_bytes <= MAX_JOINED_BYTES:
                operands_of_each_term = [operands for _, operands in group]
                joined = [self._interleave(parts) for parts in zip(*operands_of_each_term)]
                terms.append(Value(self._sum_over_rows(*joined).buffer, total.output.layout))
            else:
                terms += [term for term, _ in group]
        if len(self.ops) == first_new:
            return False

        new_total = reduce(lambda a, b: self._emit(ADD, (a, b), a.shape), terms)
        self.ops.append(copy_into(new_total, total.output))
        for op in self.ops[first_new:]:
            op.output.buffer.origin = total.output.buffer.origin
        return True

    def _terms_by_shape(self, total: Op) -> dict[tuple[tuple[int, ...], ...], list[tuple[Value, tuple[Value, ...]]]]:
        """Return a `(term, its operands)` pair for each term of a tree of additions, grouped by operand shapes."""
        groups = defaultdict(list)
        pending = list(total.inputs)
        while pending:
            term = pending.pop()
            # A value that some other op reads too has to be computed anyway, so it is not taken apart.
            op = self._producer.get(term.buffer) if term.buffer in self.only_reader else None
            if op in self.additions:
                pending += [Value(each.buffer, term.layout) for each in op.inputs]
            else:
                operands = _batch_operands(op) if op else ()
                groups[tuple(x.shape for x in operands)].append((term, operands))
        return groups

    def _interleave(self, parts: tuple[Value, ...]) -> Value:
        """Return `stack(parts, axis=1)`, of shape (rows, len(parts), columns)."""
        if parts not in self._joins:
            rows, columns = parts[0].shape
            count = len(parts)
            into = [Layout.of((rows, columns), (count * columns, 1), i * columns) for i in range(count)]
            self._joins[parts] = self._emit(JOIN, parts, (rows, count, columns), into=into, add=False)
        return self._joins[parts]

    def _sum_over_rows(self, *operands: Value) -> Value:
        """Return the sum of all the rows of one interleaved operand, or the product `X.T @ G` of two."""
        rows, count, columns = operands[0].shape
        if len(operands) == 1:
            by_row = self._emit(SUM, operands, (rows, columns), axis=(1,), keepdims=False)
            return self._emit(SUM, [by_row], (columns,), axis=(0,), keepdims=False)
        left, right = (Value(x.buffer, Layout.dense((rows * count, x.shape[2]))) for x in operands)
        return self._emit(MATMUL, [transposed(left), right], (columns, right.shape[1]))

    def _emit(self, primitive: Primitive, inputs: Sequence[Value], shape: tuple[int, ...], **attrs: object) -> Value:
        """Append an op whose result has this shape, and return that result."""
        self.ops.append(Op(primitive, tuple(inputs), attrs, Value.new(Kind.TEMPORARY, shape, inputs[0].dtype)))
        return self.ops[-1].output
