"""Walking a traced graph: each op by its rule, a loop as a Loop or an If, and a check as an op that fails."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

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
from minigrad.exporters.traces import Traced, calls_in
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.layouts import OVERWRITE, STRIDED
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.basics import MATMUL
from minigrad.ops.copies import COPY

_OUTSIDE = "Compute it outside the exported function, or export to C."
_SHAPED = moves.RULES | layers.RULES


def translate(traced: Traced) -> Block:
    _refuse_state(traced)
    values = {var: Value(var.dtype, name, shape=var.shape) for var, name in traced.inputs.items()}
    with adding_to(Block(list(values.values()))) as block:
        values |= {var: constant(data, name=var.name) for var, data in traced.state.items()}
        results, passed = _Walk(traced).graph(traced.graph, [values[var] for var in traced.graph.inputs])
        results[0] = _after(passed, results[0])
        block.outputs = [_output(x, var.shape) for x, var in zip(results, traced.graph.outputs)]
    for x, name in zip(block.outputs, traced.outputs):
        x.name = name
    block.prune()
    return block


def _refuse_state(traced: Traced) -> None:
    calls = calls_in(traced.graph)
    for call in calls:
        if _name_of(call.primitive) == "random_bits":
            cure = "Call model.eval() first, or draw outside and pass the numbers as an input."
            raise traced.refusal("a random draw to ONNX, whose files keep no state", cure, call.origin)
    for var, new in traced.graph.updates.items():
        origin = next((call.origin for call in calls if new in call.outputs), None)
        cure = "Call model.eval() first, or pass the state in and return it. A training step exports to C."
        raise traced.refusal(f"a change to '{var.name}' to ONNX, whose files keep no state", cure, origin)
    if not traced.graph.outputs:
        raise traced.refusal("a function that returns no tensor to ONNX", "Return its results.")


def _name_of(primitive: Primitive) -> str | None:
    """None for a user's op, whatever it is called."""
    if primitive.forward is COPY.forward:
        return COPY.name
    return primitive.name if primitive in (PRIMITIVES.get(primitive.name), OVERWRITE, STRIDED) else None


def _output(x: Value, shape: Sequence[int | None]) -> Value:
    """A graph's outputs are its own values, and all different."""
    out = op("Identity", x)
    out.shape = shape
    return out


def _outputs(values: Sequence[Value], variables: Sequence[Var]) -> list[Value]:
    return [_output(x, [None] * len(var.shape)) for x, var in zip(values, variables, strict=True)]


def _check(call: Call, x: Value, low: float, high: float, error: object) -> Value:
    """ONNX has no assertion, but an index out of range is an error. This gives 1, or that error."""
    if x.dtype.kind != "f":
        x, low, high = x.astype(int64), math.ceil(max(low, -(2**63))), math.floor(min(high, 2**63 - 1))
    misses = reduce("Sum", (~((x >= low) & (x <= high))).astype(int64), range(len(call.inputs[0].shape)), False)
    node = add_node("Gather", [ints([1]), misses], [int64])
    node.label = f"a value is out of range at {os.path.basename(getattr(call.origin, 'line', ''))}".removesuffix(" at ")
    return node.outputs[0]


def _after(passed: Sequence[Value], x: Value) -> Value:
    """`x`, made to depend on the checks, or a runtime would leave them out."""
    return x * functools.reduce(Value.__mul__, passed).astype(x.dtype) if passed else x


def _has_checks(call: Call) -> bool:
    body = call.attrs["loop"].body if call.primitive.family is families.LOOP else call.body
    return call.primitive.family is families.CHECK or (body is not None and any(map(_has_checks, body.calls)))


class _Walk:
    def __init__(self, traced: Traced) -> None:
        self._traced = traced

    def graph(
        self, graph: Graph, inputs: Sequence[Value], wanted: Sequence[Var] | None = None, origin: Any = None
    ) -> tuple[list[Value], list[Value]]:
        """The values of `wanted`, and a 1 for each check. The rest is left out, so it cannot be refused."""
        wanted = graph.outputs if wanted is None else wanted
        needed, calls, passed = set(wanted), list[Call](), list[Value]()
        for call in reversed(graph.calls):
            if not needed.isdisjoint(call.outputs) or _has_checks(call):
                needed.update(call.inputs)
                calls.append(call)
        values = {var: constant(data) for var, data in graph.constants.items()} | dict(zip(graph.inputs, inputs))
        producers = {var: call for call in calls for var in call.outputs}
        for call in reversed(calls):
            given, source = [values[var] for var in call.inputs], call.origin or origin
            try:
                with adding_to(None, source):
                    if call.primitive.family is families.LOOP:
                        values |= self._loop(call, given, needed, passed, source)
                    elif call.primitive is MATMUL and (whole := layers.spelt_out_attention(call, producers, values)):
                        values[call.outputs[0]] = whole
                    else:
                        values.update(zip(call.outputs, self._call(call, given, passed, source), strict=True))
            except Unsupported as error:
                raise self._traced.refusal(error.args[0], error.args[1], source) from None
        return [values[var] for var in wanted], passed

    def _call(self, call: Call, given: list[Value], passed: list[Value], origin: Any) -> list[Value]:
        name, first = _name_of(call.primitive), call.outputs[0]
        if call.primitive.family is families.CHECK:
            passed += [] if 0 in first.shape else [_check(call, given[0], **call.attrs)]
            return given
        if all(0 in var.shape for var in call.outputs):
            return [constant(np.zeros(var.shape, var.dtype)) for var in call.outputs]
        if name in elementwise.RULES:
            return [elementwise.RULES[name](*given, **call.attrs).astype(first.dtype)]
        if name in _SHAPED and (out := _SHAPED[name](call, *given, **call.attrs)):
            return [out]
        if call.body is not None:
            results, checks = self.graph(call.body, given, origin=origin)
            passed += checks
            return results
        if name is None:
            raise Unsupported(f"the custom op '{call.primitive.name}', which is Python", "Write it in tensor ops.")
        raise Unsupported(f"'{name}' of {call.inputs[0].dtype} to ONNX, which has no such op", _OUTSIDE)

    def _loop(
        self, call: Call, given: list[Value], needed: set[Var], passed: list[Value], origin: Any
    ) -> dict[Var, Value]:
        loop: Loop = call.attrs["loop"]
        body, carries, length = loop.body, loop.carries, loop.length
        kept = [i for i, var in enumerate(call.outputs) if i < carries or var in needed]
        inner, outer = [body.outputs[i] for i in kept], [call.outputs[i] for i in kept]
        first, stacks, shared = given[:carries], given[carries : carries + loop.rows], given[carries + loop.rows :]

        def iteration(held: Sequence[Value], number: Value) -> list[Value]:
            row = -1 - number if loop.reverse else number
            results, checks = self.graph(body, [*held, *(op("Gather", x, row) for x in stacks), *shared], inner, origin)
            return [_after(checks, results[0]), *results[1:]]

        def once() -> list[Value]:
            return [x if i < carries else unsqueeze(x, [0]) for i, x in enumerate(iteration(first, ints(0)))]

        def never() -> list[Value]:
            return [*first, *(zeros(var.shape, var.dtype) for var in outer[carries:])]

        if length == 0 or (length == 1 and not loop.stops):
            results = once() if length else never()
        elif length == 1:
            branches = {"then_branch": Block(), "else_branch": Block()}
            for block, run in zip(branches.values(), (once, never)):
                with adding_to(block):
                    block.outputs = _outputs(run(), outer)
            results = add_node("If", [first[1]], [var.dtype for var in outer], **branches).outputs
        else:
            held = [Value(var.dtype, shape=[None] * len(var.shape)) for var in inner[:carries]]
            with adding_to(Block([number := Value(int64), goes_on := Value(bool_), *held])) as block:
                new = iteration(held, number)
                block.outputs = [_output(new[1] if loop.stops else goes_on, ()), *_outputs(new, inner)]
            bounds = ints(2**63 - 1 if length is None else length), first[1] if loop.stops else constant(True)
            results = add_node("Loop", [*bounds, *first], [var.dtype for var in outer], body=block).outputs
            results = [x if i < carries else _whole_stack(x, outer[i].shape, loop) for i, x in enumerate(results)]
        if _has_checks(call):
            passed.append((results[0] >= 0).astype(int64))  # the count of turns comes after the body's checks
        return dict(zip(outer, results))


def _whole_stack(x: Value, shape: tuple[int, ...], loop: Loop) -> Value:
    """A Loop stacks only the turns that it took, in the order that it took them."""
    if loop.stops:
        missing = ints([0, math.prod(shape)]) - op("Size", x, dtype=int64) * ints([0, 1])
        x = reshape(op("Pad", reshape(x, [-1]), missing), shape)
    return moves.sliced(x, len(shape), slice(None, None, -1)) if loop.reverse else x
