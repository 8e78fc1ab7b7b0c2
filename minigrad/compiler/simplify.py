"""Three passes that remove work: `share_repeats`, `drop_unused` and `transpose_products`.

The first two are known elsewhere as common subexpression elimination and dead code elimination:

    before                  after share_repeats      after drop_unused
    t0 = exp(x)             t0 = exp(x)              t0 = exp(x)
    t1 = exp(x)
    t2 = sin(t1)            t2 = sin(t0)
    result = add(t0, t1)    result = add(t0, t0)     result = add(t0, t0)

The third transposes a matrix product whose result would otherwise be read across its rows, which is slow.

The first two also go into the bodies of loops. `lowered_loops.py` defines a loop's carries, stacks and rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from minigrad.compiler.ir import GPU_TRANSFER, Buffer, Kind, Op, Value, copy_into, transposed
from minigrad.compiler.lowered_loops import Body, all_ops, body_of
from minigrad.ops import families
from minigrad.ops.basics import MATMUL


def share_repeats(ops: list[Op], replacements: dict[Buffer, Buffer] | None = None) -> list[Op]:
    """Compute each distinct op once: drop an op that repeats an earlier op, and read the earlier output instead.

    `replacements` maps a buffer to the buffer that ops must read in its place. The pass adds an entry for each op that
    it drops. A caller may also pass entries in, to redirect reads.
    """
    first_outputs: dict[object, Buffer] = {}  # by the primitive, inputs and attributes of the op
    renamed = {} if replacements is None else replacements

    def rename(value: Value) -> Value:
        return Value(renamed.get(value.buffer, value.buffer), value.layout)

    kept = []
    for op in ops:
        if body := body_of(op):
            inside = share_repeats(body.ops, renamed)
            # The current row of an input stack is a window: a buffer that lies inside the stack, its `parent`.
            for window in body.rows:
                if window.parent:
                    window.parent = renamed.get(window.parent, window.parent)
            carries = [carry._replace(start=rename(carry.start), new=rename(carry.new)) for carry in body.carries]
            stacks = [(rename(row), stack) for row, stack in body.stacks]
            kept.append(replace(body, ops=inside, carries=carries, stacks=stacks).as_op())
            continue
        inputs = tuple(map(rename, op.inputs))
        out = op.output.buffer
        # An opaque op, such as a user's custom op, may give a different result each time.
        is_repeatable = op.family is not families.OPAQUE or op.primitive is GPU_TRANSFER
        if out.kind is Kind.TEMPORARY and is_repeatable:
            # Checks that differ only in their error count as equal, since the first of them would raise anyway.
            attrs = op.attrs | {"error": None} if op.family is families.CHECK else op.attrs
            renamed[out] = first_outputs.setdefault((op.primitive, inputs, repr(attrs)), out)
            if renamed[out] is not out:
                continue
        kept.append(Op(op.primitive, inputs, op.attrs, op.output, op.extra_outputs))
    return kept


def drop_unused(ops: list[Op], wanted: Iterable[Value] = ()) -> list[Op]:
    """Keep only the results, the stores, the checks and the `wanted` values, and the ops that these depend on.

    A store writes the new value of some state, such as a parameter. A check raises for a bad value, such as an index
    that is out of range.
    """
    return _needed_ops(ops, wanted, {})


def _needed_ops(ops: list[Op], wanted: Iterable[Value], trimmed_loops: dict[object, Op]) -> list[Op]:
    """Do the work of `drop_unused`, going from the last op to the first.

    `trimmed_loops` caches the result for each loop. `_trimmed` goes through a body several times, so without the cache
    the work would multiply with each level of nesting.
    """
    needed = {value.buffer for value in wanted}
    kept = []
    for op in reversed(ops):
        is_needed = op.output.buffer in needed or any(
            buffer in needed or buffer.kind is not Kind.TEMPORARY for buffer, _ in op.outputs
        )
        if not (is_needed or any(each.family is families.CHECK for each in all_ops([op]))):
            continue
        if body := body_of(op):
            key = op, *(buffer in needed for buffer, _ in op.outputs)
            if key not in trimmed_loops:
                trimmed_loops[key] = _trimmed(body, needed, trimmed_loops).as_op()
            op = trimmed_loops[key]
        kept.append(op)
        needed.update([buffer for buffer, _ in op.inputs])
    return kept[::-1]


def _trimmed(body: Body, needed: set[Buffer], trimmed_loops: dict[object, Op]) -> Body:
    """Return a loop's body without the stacks, carries and ops that contribute nothing to the `needed` buffers."""
    stacks = [(row, stack) for row, stack in body.stacks if stack.buffer in needed]
    controlling = 2 if body.stops else 1  # the counter, and perhaps the flag that says whether to go on
    read = {
        carry.current.buffer for i, carry in enumerate(body.carries) if carry.last.buffer in needed or i < controlling
    }
    # Computing one needed carry may read another carry, which is then needed too. So repeat until none is added.
    while True:
        carries = [carry for carry in body.carries if carry.current.buffer in read]
        trimmed = replace(body, carries=carries, stacks=stacks)
        trimmed = replace(trimmed, ops=_needed_ops(body.ops, trimmed.results, trimmed_loops))
        read.update(value.buffer for value in trimmed.values_read)
        if sum(carry.current.buffer in read for carry in body.carries) == len(carries):
            return replace(trimmed, rows=[row for row in body.rows if row in read])


def transpose_products(ops: list[Op]) -> list[Op]:
    """Compute a product already transposed, if only element-wise ops read it, and they all read it transposed.

    The usual case is the gradient of a linear layer's weight. `(x.T @ g).T` becomes `g.T @ x`, which the optimizer's
    update then reads in the order of memory.
    """
    reads: defaultdict[Buffer, set[Value | None]] = defaultdict(set)  # None stands for a read by any other kind of op
    for op in ops:
        for value in op.inputs:
            reads[value.buffer].add(value if op.family is families.ELEMENTWISE else None)

    replacements: dict[Value, Value] = {}
    result = []
    for op in ops:
        if _looks_like_a_weight_gradient(op) and reads[op.output.buffer] == {transposed(op.output)}:
            old = transposed(op.output)
            new = Value.new(Kind.TEMPORARY, old.shape, old.dtype, device=old.buffer.device)
            new.buffer.origin = op.output.buffer.origin
            replacements[old] = new
            left, right = op.inputs
            result.append(Op(MATMUL, (transposed(right), transposed(left)), {}, new))
            # The old output may still be a result of a loop's body. If it is not, `drop_unused` removes this copy.
            result.append(copy_into(transposed(new), op.output))
        elif replacements:
            result.append(replace(op, inputs=tuple(replacements.get(value, value) for value in op.inputs)))
        else:
            result.append(op)
    return result


def _looks_like_a_weight_gradient(op: Op) -> bool:
    """Return whether the op is `x.T @ g`, where both `x` and `g` are stored row by row."""
    return op.primitive is MATMUL and op.inputs[0].layout.strides[-2] == op.inputs[1].layout.strides[-1] == 1
