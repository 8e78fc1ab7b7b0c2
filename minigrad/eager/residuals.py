"""Cutting one graph of a function and its derivative into a forward graph and a backward graph.

The values that cross the cut are the *residuals*: the forward graph gives them as further outputs, and the backward
graph takes them as further inputs.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops.copies import COPY


def _calls_behind(graph: Graph, wanted: Iterable[Var], known: Container[Var] = ()) -> tuple[list[Call], set[Var]]:
    """The calls that compute `wanted` from the inputs and from `known`, and all the values that they read."""
    needed, calls = set(wanted), []
    for call in reversed(graph.calls):
        if any(var in needed and var not in known for var in call.outputs):
            calls.append(call)
            needed.update(call.inputs)
    return calls[::-1], needed


def split_at_seeds(graph: Graph, inputs: int, results: int) -> tuple[Graph, Graph]:
    """The function itself takes the graph's first `inputs` inputs, and gives its first `results` outputs."""
    forward_calls, _ = _calls_behind(graph, graph.outputs[:results])
    # A view or a copy is free to make again, and may be of a whole weight.
    costly = [call for call in forward_calls if not (call.primitive.family.is_view or call.primitive is COPY)]
    made = dict.fromkeys(var for call in costly for var in call.outputs)
    backward_calls, read = _calls_behind(graph, [*graph.outputs[results:], *graph.updates.values()], made)
    residuals = [var for var in made if var in read]
    return (
        Graph(graph.inputs[:inputs], graph.constants, forward_calls, graph.outputs[:results] + residuals),
        Graph(graph.inputs + residuals, graph.constants, backward_calls, graph.outputs[results:], graph.updates),
    )
