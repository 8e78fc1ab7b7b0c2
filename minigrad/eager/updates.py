"""The update of a large parameter as one kernel, which works in place."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from minigrad.core import CPU
from minigrad.eager.cache import cached
from minigrad.eager.kernels import WORK_FOR_A_PART, roles_of
from minigrad.eager.tiles import FLAT_TILE, Job, count_parts, program_for
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.numpy_kernels.flat_programs import FlatProgram


def _graph_of(recipe: FlatProgram, registers: Mapping[int, np.ndarray]) -> Graph:
    """The recipe's steps on whole values, for one tile. Each of `registers` is an input."""
    inputs = {i: Var((FLAT_TILE,) * (i in recipe.whole), x.dtype, CPU) for i, x in registers.items()}
    graph, values = Graph(list(inputs.values())), dict(inputs)
    for call, operands, out in recipe.steps:
        if out in recipe.whole:
            result = Var((FLAT_TILE,), call.outputs[0].dtype, CPU)
            graph.calls.append(Call(call.primitive, [values[i] for i in operands], call.attrs, [result]))
            values[out] = result
    targets = enumerate(recipe.outputs, 2)  # they follow the rate and the gradient
    graph.updates = {inputs[i]: values[out] for i, out in targets if i in recipe.whole and values[out] is not inputs[i]}
    return graph


def job_for(recipe: FlatProgram, registers: Mapping[int, np.ndarray]) -> Job | None:
    """The call that writes the new values into those `registers` that are targets. Register 1 is the gradient."""
    graph, arrays = _graph_of(recipe, registers), list(registers.values())
    roles = roles_of([i in recipe.whole for i in registers])
    program = cached(GraphKey(graph).key, "an optimizer's update", lambda: program_for(graph, roles, FLAT_TILE))
    if program is None:
        return None
    size = registers[1].size
    return program.prepare(size, count_parts(size, FLAT_TILE, 2 * size / WORK_FOR_A_PART), arrays)
