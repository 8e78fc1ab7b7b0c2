"""Splits the graph of a function and its derivative into a forward graph and a backward graph, for `recurrence.py`.

A derivative usually needs values that the forward pass has computed. These are the *residuals*: the forward graph
returns them as extra outputs, and the backward graph takes them as extra inputs. For `y = 2 * exp(x)`, where `g` is the
gradient of `y`, the only residual is `e`:

    joint graph                  forward graph          backward graph
    inputs: x, g                 inputs: x              inputs: x, g, e
    e = exp(x)                   e = exp(x)
    y = 2 * e                    y = 2 * e
    grad_x = 2 * g * e                                  grad_x = 2 * g * e
    outputs: y, grad_x           outputs: y, e          outputs: grad_x
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops.copies import COPY


def _calls_behind(graph: Graph, wanted: Iterable[Var], known: Container[Var] = ()) -> tuple[list[Call], set[Var]]:
    """Return the calls that are needed to compute `wanted`, in order, and the set of `wanted` and all that they read.

    The values in `known` are taken as given, so the calls that would compute them are left out.
    """
    needed = set(wanted)
    calls = []
    for call in reversed(graph.calls):
        if any(var in needed and var not in known for var in call.outputs):
            calls.append(call)
            needed.update(call.inputs)
    return calls[::-1], needed


def split_at_seeds(graph: Graph, inputs: int, results: int) -> tuple[Graph, Graph]:
    """Return the forward graph and the backward graph.

    Args:
        graph: The joint graph. The function's own inputs and outputs come first. The later inputs include the *seeds*,
            which are the gradients of the function's outputs. The later outputs are the gradients of its inputs.
        inputs: How many inputs the function itself has.
        results: How many outputs the function itself has.
    """
    forward_calls, _ = _calls_behind(graph, graph.outputs[:results])
    # A view or a copy is never saved. The backward graph can make it again for free, and it may be as big as a weight.
    costly = [call for call in forward_calls if not (call.primitive.family.is_view or call.primitive is COPY)]
    can_be_saved = dict.fromkeys(var for call in costly for var in call.outputs)
    # `graph.updates` holds the last value of each input that is written in place. The backward graph does those writes.
    backward_calls, read = _calls_behind(graph, [*graph.outputs[results:], *graph.updates.values()], can_be_saved)
    residuals = [var for var in can_be_saved if var in read]
    return (
        Graph(graph.inputs[:inputs], graph.constants, forward_calls, graph.outputs[:results] + residuals),
        Graph(graph.inputs + residuals, graph.constants, backward_calls, graph.outputs[results:], graph.updates),
    )
