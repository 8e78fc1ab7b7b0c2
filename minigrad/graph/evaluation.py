"""Running a graph in tensor ops, so that it can be differentiated, mapped or traced in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from minigrad.core import Primitive, Tensor, apply, current, mode, using, wrap
from minigrad.core.slots import array_of, is_mapped, set_scalar
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.operands import as_tensor


def evaluate(graph: Graph, inputs: Sequence[Tensor], known: Mapping[Var, Tensor] | None = None) -> list[Tensor]:
    """The outputs. What was off the tape when it was traced stays off. A tracer takes `known` values as they are."""
    values = {var: as_tensor(data, var.dtype, var.device) for var, data in graph.constants.items()}
    values.update(zip(graph.inputs, inputs, strict=True))
    for call in graph.calls:
        given = [values[var] for var in call.inputs]
        for x, is_scalar in zip(given, call.scalars):
            set_scalar(x, is_scalar)
        with using(grad=mode.grad and call.is_taped):
            is_loop = call.primitive.family is families.LOOP
            out: Any = (apply_loop if is_loop else apply)(call.primitive, *given, **call.attrs)
        for var, x in zip(call.outputs, [out] if isinstance(out, Tensor) else out):
            values[var], x.device = x, var.device
            if known and var in known:
                mode.interpreter.substitute(x, known[var])
        for var in call.inputs:
            if graph.last_reader[var] is call:
                values.pop(var, None)
    return [values[var] for var in graph.outputs]


def apply_loop(primitive: Primitive, *inputs: Tensor, loop: Loop) -> list[Tensor]:
    """`apply`, after which a result is on the tape, or differs from example to example, only if it has to."""
    results: Any = apply(primitive, *inputs, loop=loop)
    for x, var in zip(results, loop.results):
        x.device = var.device
    if is_mapped(results[0]):
        differs = loop.reached_results(map(array_of(results[0]).batch.maps, inputs))
        results = [x if is_own else array_of(x).stacked[0] for x, is_own in zip(results, differs)]
    taped = loop.reached_results([x.requires_grad for x in inputs], on_tape=True)
    return [x if is_taped else current().made(wrap(array_of(x), x.device)) for x, is_taped in zip(results, taped)]
