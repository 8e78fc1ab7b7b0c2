"""Translating a traced graph into a `Block` of ONNX nodes, call by call. `exporters/onnx_files.py` calls `translate`.

Most ops have a *translator*, a function in `elementwise.py`, `moves.py` or `layers.py` that adds the op's nodes. An op
without a translator may have a *body*, a graph of simpler ops that defines it, which is then translated instead. This
module handles two kinds of op itself.

Loops. `mg.scan`, `mg.while_loop` and `mg.cond` are all traced as loop ops. A loop's inputs are its *carries*, which
each iteration hands to the next; then its *stacks*, of which each iteration reads one row; and then values that all
iterations share. Its results are the final carries, and then new stacks with a row from each iteration. The first carry
counts the iterations. If the loop can stop early, the second says whether to go on. This running total:

    mg.scan(lambda total, row: (total + row, total), start, xs)

becomes, in outline:

    Loop(len(xs), True, count, start) with the body (i, goes_on, count, total):
        row = Gather(xs, i)
        outputs: goes_on, count + 1, total + row, total    (ONNX stacks the last output)

A loop that runs at most once, as a branch of `mg.cond` does, becomes an If.

Checks. A check is an op that fails if a value is out of range. ONNX has no assertions, so a check becomes a lookup that
gives 1 if all is well, and otherwise has an index out of range. A result is multiplied by that 1, since a runtime would
skip a lookup that nothing depends on.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence

import numpy as np

from minigrad.autodiff.singularities import is_custom_op
from minigrad.capture.origins import Origin
from minigrad.core import PRIMITIVES, Primitive
from minigrad.core.dtypes import bool_, int64
from minigrad.exporters.onnx_graphs import elementwise, layers, moves
from minigrad.exporters.onnx_graphs.nodes import (
    Block,
    Unsupported,
    Value,
    add_node,
    adding_to,
    constant,
    ints,
    op,
    reduce,
    reshape,
    unsqueeze,
    zeros,
)
from minigrad.exporters.traces import ExportTrace, calls_in
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.layouts import OVERWRITE, STRIDED
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.basics import MATMUL
from minigrad.ops.copies import COPY

_COMPUTE_OUTSIDE = "Compute it outside the exported function, or export to C."
# Unlike the element-wise translators, these take the traced call as their first argument, to read shapes from it.
_NEEDING_SHAPES = moves.TRANSLATORS | layers.TRANSLATORS
# The largest int64. It also serves as the iteration limit of a loop that has no limit.
_INT64_MAX = 2**63 - 1


def translate(traced: ExportTrace) -> Block:
    """Return the trace as an ONNX graph, with the weights as constants. Raise a `JitError` if that is impossible."""
    _refuse_state(traced)
    values = {var: Value(var.dtype, name, shape=var.shape) for var, name in traced.inputs.items()}
    with adding_to(Block(list(values.values()))) as block:
        values |= {var: constant(data, name=var.name) for var, data in traced.state.items()}
        results, check_results = _GraphTranslator(traced).graph(
            traced.graph, [values[var] for var in traced.graph.inputs]
        )
        results[0] = _depending_on(check_results, results[0])
        block.outputs = [_output(x, var.shape) for x, var in zip(results, traced.graph.outputs)]
    for x, name in zip(block.outputs, traced.outputs):
        x.name = name
    block.prune()
    return block


def _refuse_state(traced: ExportTrace) -> None:
    """Raise an error if the function draws random numbers, changes its state or returns nothing."""
    calls = calls_in(traced.graph)
    for call in calls:
        if _name_of(call.primitive) == "random_bits":
            remedy = "Call model.eval() first, or draw outside and pass the numbers as an input."
            raise traced.refusal("a random draw to ONNX, whose files keep no state", remedy, call.origin)
    for var, new in traced.graph.updates.items():
        origin = next((call.origin for call in calls if new in call.outputs), None)
        remedy = "Call model.eval() first, or pass the state in and return it. A training step exports to C."
        raise traced.refusal(f"a change to '{var.name}' to ONNX, whose files keep no state", remedy, origin)
    if not traced.graph.outputs:
        raise traced.refusal("a function that returns no tensor to ONNX", "Return its results.")


def _name_of(primitive: Primitive) -> str | None:
    """Return the name under which an op's translator is listed, or None for a user's op, whatever that is called."""
    if primitive.forward is COPY.forward:
        return COPY.name
    return primitive.name if primitive in (PRIMITIVES.get(primitive.name), OVERWRITE, STRIDED) else None


def _output(x: Value, shape: Sequence[int | None]) -> Value:
    """Return a copy of `x` to use as an output. ONNX wants a graph's outputs to be distinct, and made in that graph."""
    out = op("Identity", x)
    out.shape = shape
    return out


def _outputs(values: Sequence[Value], variables: Sequence[Var]) -> list[Value]:
    """Return the values as the outputs of a body, each declared with its number of axes but no sizes."""
    return [_output(x, [None] * len(var.shape)) for x, var in zip(values, variables, strict=True)]


def _translate_check(call: Call, x: Value, low: float, high: float, error: object) -> Value:
    """Return a value that is 1 if all of `x` lies from `low` to `high`, and that otherwise makes the runtime fail.

    The value is item `n` of the one-item list `[1]`, where `n` counts the elements that are out of range. `error`,
    which builds Python's exception, is of no use in a file.
    """
    if x.dtype.kind != "f":
        x, low, high = x.astype(int64), math.ceil(max(low, -(2**63))), math.floor(min(high, _INT64_MAX))
    out_of_range = reduce("Sum", (~((x >= low) & (x <= high))).astype(int64), range(len(call.inputs[0].shape)), False)
    node = add_node("Gather", [ints([1]), out_of_range], [int64])
    node.label = f"a value is out of range at {os.path.basename(getattr(call.origin, 'line', ''))}".removesuffix(" at ")
    return node.outputs[0]


def _depending_on(check_results: Sequence[Value], x: Value) -> Value:
    """Return `x` times the results of the checks. Those are all 1, but now a runtime cannot skip computing them."""
    return x * functools.reduce(Value.__mul__, check_results).astype(x.dtype) if check_results else x


def _has_checks(call: Call) -> bool:
    """Return whether the call is a check, or has a check anywhere in its body."""
    body = call.attrs["loop"].body if call.primitive.family is families.LOOP else call.body
    return call.primitive.family is families.CHECK or (body is not None and any(map(_has_checks, body.calls)))


class _GraphTranslator:
    """Translates graphs, and the bodies inside them, into the current block. It keeps the trace for its errors."""

    def __init__(self, traced: ExportTrace) -> None:
        self._traced = traced

    def graph(
        self, graph: Graph, inputs: Sequence[Value], wanted: Sequence[Var] | None = None, origin: Origin | None = None
    ) -> tuple[list[Value], list[Value]]:
        """Translate a graph. Return the values of `wanted` (by default its outputs), and the results of its checks.

        A call that neither of these needs is skipped, so it does no harm if ONNX lacks its op. `origin` is the user's
        line and layer to blame for calls that have no origin of their own.
        """
        wanted = graph.outputs if wanted is None else wanted
        needed = set(wanted)
        calls: list[Call] = []
        check_results: list[Value] = []
        for call in reversed(graph.calls):
            if not needed.isdisjoint(call.outputs) or _has_checks(call):
                needed.update(call.inputs)
                calls.append(call)
        values = {var: constant(data) for var, data in graph.constants.items()} | dict(zip(graph.inputs, inputs))
        producers = {var: call for call in calls for var in call.outputs}
        for call in reversed(calls):
            operands = [values[var] for var in call.inputs]
            source = call.origin or origin
            try:
                with adding_to(None, source):
                    if call.primitive.family is families.LOOP:
                        values |= self._loop(call, operands, needed, check_results, source)
                    elif call.primitive is MATMUL and (whole := layers.spelt_out_attention(call, producers, values)):
                        values[call.outputs[0]] = whole  # one Attention op for all of `softmax(q @ k.mT) @ v`
                    else:
                        values.update(zip(call.outputs, self._call(call, operands, check_results, source), strict=True))
            except Unsupported as error:
                raise self._traced.refusal(error.args[0], error.args[1], source) from None
        return [values[var] for var in wanted], check_results

    def _call(
        self, call: Call, operands: list[Value], check_results: list[Value], origin: Origin | None
    ) -> list[Value]:
        """Translate a call that is not a loop, and return its outputs. Any checks are added to `check_results`."""
        name = _name_of(call.primitive)
        first = call.outputs[0]
        if call.primitive.family is families.CHECK:
            if 0 not in first.shape:
                check_results.append(_translate_check(call, operands[0], **call.attrs))
            return operands
        if all(0 in var.shape for var in call.outputs):
            return [constant(np.zeros(var.shape, var.dtype)) for var in call.outputs]
        if name in elementwise.TRANSLATORS:
            return [elementwise.TRANSLATORS[name](*operands, **call.attrs).astype(first.dtype)]
        # A translator returns None if ONNX's own op does not fit this call. The op's body is then translated instead.
        if name in _NEEDING_SHAPES and (out := _NEEDING_SHAPES[name](call, *operands, **call.attrs)):
            return [out]
        if call.body is not None:
            results, checks = self.graph(call.body, operands, origin=origin)
            check_results += checks
            return results
        name = call.primitive.name
        if is_custom_op(call.primitive):
            raise Unsupported(f"the custom op '{name}', which is Python", "Write it in tensor ops.")
        raise Unsupported(f"'{name}' of {call.inputs[0].dtype} to ONNX, which has no such op", _COMPUTE_OUTSIDE)

    def _loop(
        self, call: Call, operands: list[Value], needed: set[Var], check_results: list[Value], origin: Origin | None
    ) -> dict[Var, Value]:
        """Translate a loop, and return the values of its final carries and of those new stacks that are in `needed`.

        If the loop holds checks, one result that depends on them all is added to `check_results`.
        """
        loop: Loop = call.attrs["loop"]
        body, carries, length = loop.body, loop.carries, loop.length
        kept = [i for i, var in enumerate(call.outputs) if i < carries or var in needed]
        body_outputs = [body.outputs[i] for i in kept]  # the results of one iteration
        loop_outputs = [call.outputs[i] for i in kept]  # the results of the whole loop
        first = operands[:carries]
        stacks = operands[carries : carries + loop.rows]
        shared = operands[carries + loop.rows :]

        def iteration(carried: Sequence[Value], number: Value) -> list[Value]:
            """Translate the body for iteration `number`. Return the new carries, and then a row for each new stack."""
            row = -1 - number if loop.reverse else number
            results, checks = self.graph(
                body, [*carried, *(op("Gather", x, row) for x in stacks), *shared], body_outputs, origin
            )
            return [_depending_on(checks, results[0]), *results[1:]]

        def once() -> list[Value]:
            """Return the loop's results if it runs exactly once."""
            return [x if i < carries else unsqueeze(x, [0]) for i, x in enumerate(iteration(first, ints(0)))]

        def never() -> list[Value]:
            """Return the loop's results if it never runs: the first carries, and stacks of zeros."""
            return [*first, *(zeros(var.shape, var.dtype) for var in loop_outputs[carries:])]

        if length == 0 or (length == 1 and not loop.stops):
            results = once() if length else never()
        elif length == 1:
            branches = {"then_branch": Block(), "else_branch": Block()}
            for block, run in zip(branches.values(), (once, never)):
                with adding_to(block):
                    block.outputs = _outputs(run(), loop_outputs)
            results = add_node("If", [first[1]], [var.dtype for var in loop_outputs], **branches).outputs
        else:
            carried = [Value(var.dtype, shape=[None] * len(var.shape)) for var in body_outputs[:carries]]
            # The body of an ONNX Loop takes the iteration's number, a flag for going on, and the carries.
            number = Value(int64)
            goes_on = Value(bool_)
            with adding_to(Block([number, goes_on, *carried])) as block:
                new = iteration(carried, number)
                block.outputs = [_output(new[1] if loop.stops else goes_on, ()), *_outputs(new, body_outputs)]
            bounds = ints(_INT64_MAX if length is None else length), first[1] if loop.stops else constant(True)
            results = add_node("Loop", [*bounds, *first], [var.dtype for var in loop_outputs], body=block).outputs
            results = [
                x if i < carries else _whole_stack(x, loop_outputs[i].shape, loop) for i, x in enumerate(results)
            ]
        if _has_checks(call):
            # `iteration` made the count of iterations depend on the body's checks, so this 1 depends on them too.
            check_results.append((results[0] >= 0).astype(int64))
        return dict(zip(loop_outputs, results))


def _whole_stack(x: Value, shape: tuple[int, ...], loop: Loop) -> Value:
    """Return a stacked output of an ONNX Loop in the full `shape` and the order that minigrad gives it.

    ONNX stacks only the iterations that ran, in the order in which they ran. So the stack of a loop that can stop early
    is padded with zeros, and the stack of a reverse loop is flipped.
    """
    if loop.stops:
        # Pad takes the numbers of zeros to put before and after the elements: none, and as many as are missing.
        missing = ints([0, math.prod(shape)]) - op("Size", x, dtype=int64) * ints([0, 1])
        x = reshape(op("Pad", reshape(x, [-1]), missing), shape)
    return moves.sliced(x, len(shape), slice(None, None, -1)) if loop.reverse else x
