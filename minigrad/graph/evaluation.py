"""Running a graph on tensors, so that its ops can be differentiated, mapped by `vmap` or traced again.

`Graph.run` computes on bare arrays. `evaluate` instead sends each op through `apply`, as if the Python function that
the graph came from were running again. Loops and `remat`, in `transforms/`, use it to run their bodies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from minigrad.core import Primitive, Tensor, apply, current, mode, using, wrap
from minigrad.core.slots import array_of, is_mapped, set_weak_scalar
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.operands import as_tensor


def evaluate(graph: Graph, inputs: Sequence[Tensor], known: Mapping[Var, Tensor] | None = None) -> list[Tensor]:
    """Apply the graph's ops to `inputs`, and return its outputs. An op that was traced off the tape stays off it.

    `known` holds values that were saved from an earlier run, so that a backward pass need not compute them again. It
    may be given only while a loop's body is traced. The ops that make those values are still applied, so that they are
    on the tape, but later ops read the saved values in place of their results.
    """
    values = {var: as_tensor(data, var.dtype, var.device) for var, data in graph.constants.items()}
    for var, x in zip(graph.inputs, inputs, strict=True):
        values[var] = as_tensor(x, var.dtype)  # a weak scalar may stand for a float32 number
    # Under `mg.jit`, each op keeps the layer and the line that it first came from: see `capture/origins.py`.
    coming_from = getattr(current(), "coming_from", nullcontext)
    for call in graph.calls:
        operands = [values[var] for var in call.inputs]
        # Restore which operands were weak scalars, which take on the dtype of the tensor that they meet.
        for x, is_weak_scalar in zip(operands, call.scalars):
            set_weak_scalar(x, is_weak_scalar)
        with using(grad=mode.grad and call.is_taped), coming_from(call.origin):
            apply_op = apply_loop if call.primitive.family is families.LOOP else apply
            out: Tensor | Sequence[Tensor] = apply_op(call.primitive, *operands, **call.attrs)
        for var, x in zip(call.outputs, [out] if isinstance(out, Tensor) else out):
            values[var] = x
            x.device = var.device  # `apply` labels every result with the device of the first input
            if known and var in known:
                mode.interpreter.substitute(x, known[var])
        for var in call.inputs:
            if graph.last_reader[var] is call:
                values.pop(var, None)
    return [values[var] for var in graph.outputs]


def apply_loop(primitive: Primitive, *inputs: Tensor, loop: Loop) -> list[Tensor]:
    """Apply a loop op, and return results that are on the tape, or mapped by `vmap`, only where they have to be.

    `apply` treats all of an op's results alike: if one input needs a gradient, or differs from example to example, then
    so does every result. But a loop's counter, say, depends on no such input, and would be an ordinary tensor after a
    Python loop. So this asks the loop which results really depend on such inputs.
    """
    results: Any = apply(primitive, *inputs, loop=loop)
    for x, var in zip(results, loop.results):
        x.device = var.device
    if is_mapped(results[0]):
        batch = array_of(results[0]).batch
        mapped = loop.dependent_results(map(batch.maps, inputs))
        # A result that is the same for all the examples is taken from the first.
        results = [x if differs or not batch.maps(x) else array_of(x).stacked[0] for x, differs in zip(results, mapped)]
    taped = loop.dependent_results([x.requires_grad for x in inputs], on_tape=True)
    return [
        x if is_taped else current().note_tensor(wrap(array_of(x), x.device)) for x, is_taped in zip(results, taped)
    ]
