"""Two tools for the loops of an adaptive method, which the public loops of `transforms/control.py` lack."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from minigrad.core import Tensor, bool_, current, outside_trace, trees, wrap
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, is_mapped
from minigrad.core.trees import Tree
from minigrad.guards.loop_bodies import call_body
from minigrad.ops.creation import ones
from minigrad.ops.joining import stack
from minigrad.transforms.body_effects import trace_body
from minigrad.transforms.carries import FlatTree
from minigrad.transforms.loop_op import Tensors, traced_loop

# Takes the carry, which is a tree of tensors. Returns the next carry, and one row for each of the loop's stacks.
Body: TypeAlias = Callable[[Any], tuple[Tree, Tensors]]


def do_while(body: Body, goes_on: Callable[[Any], Tensor], init: Tree, most_iterations: int) -> tuple[Any, Tensors]:
    """Run `carry, rows = body(carry)` until `goes_on(carry)` is false. Return the last carry, and the stacked rows.

    This is a `while_loop` that stacks its outputs as `scan` does. A traced loop cannot know how many iterations it will
    take, so its stacks have `most_iterations` rows, and those beyond the last iteration mean nothing.
    """
    carry = FlatTree(init)
    if current().values_known and not any(map(is_mapped, carry.tensors)):
        value, all_rows = init, []
        while True:
            value, rows = body(value)
            all_rows.append(rows)
            condition = goes_on(value)
            if is_mapped(condition):
                break  # the examples of a `vmap` may stop at different times, so start again with a traced loop
            if not condition:
                return value, [stack(rows) for rows in zip(*all_rows)]

    def iteration(carried: Tensors, no_rows: Tensors) -> tuple[Tensors, Tensors]:
        value, rows = call_body(body, carry.unflatten(carried[1:]))
        return [goes_on(value), *trees.leaves(value)], rows

    starts = ones((), bool_, carry.tensors[0].device)
    last, stacks = traced_loop(iteration, [starts, *carry.tensors], [], most_iterations, stops=True)
    return carry.unflatten(last[1:]), stacks


def traced_if_possible(body: Body, init: Tree) -> Body:
    """In eager mode, return a quicker `body`, which runs a trace of it on bare arrays, and so is off the tape.

    A body that cannot be traced, such as one with an `if` on a tensor, is returned as it is.
    """
    if not current().values_known or current().is_mapping:
        return body
    carry = FlatTree(init)

    def iteration(carried: Tensors, no_rows: Tensors) -> tuple[Tensors, Tensors]:
        value, rows = call_body(body, carry.unflatten(carried))
        return trees.leaves(value), rows

    try:
        trace = trace_body(iteration, carry.tensors, [], None, None)
    except JitError:
        return body
    if trace.written:
        return body

    def run_trace(value: Tree) -> tuple[Tree, Tensors]:
        with outside_trace():
            arrays = trace.body.run([array_of(x) for x in (*trees.leaves(value), *trace.shared)])
        results = [wrap(array, var.device) for array, var in zip(arrays, trace.body.outputs)]
        count = len(carry.tensors)
        return carry.unflatten(results[:count]), results[count:]

    return run_trace
