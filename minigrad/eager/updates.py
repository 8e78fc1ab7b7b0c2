"""Compiles an optimizer's update of one large parameter into a single loop, which works in place.

`numpy_kernels/updates.py` calls `job_for` with the update rule as a `FlatProgram`: a list of element-wise instructions
on numbered arrays, called *registers* (see `numpy_kernels/flat_programs.py`). Only the instructions that work on every
element are compiled. The caller has NumPy compute the single numbers beforehand, such as Adam's bias correction.

The *targets* are the registers that the update overwrites: the parameter, and then its state. The loop is compiled for
one *tile* of `FLAT_TILE` elements, and is called once for each tile. Threads take runs of tiles, called *parts* (see
`tiles.py`).
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from minigrad.core import CPU
from minigrad.eager.cache import cached
from minigrad.eager.kernels import LEAST_ELEMENTS_PER_PART, roles_of
from minigrad.eager.tiles import FLAT_TILE, Job, count_parts, program_for
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.numpy_kernels.flat_programs import FIRST_TARGET, GRADIENT, FlatProgram


def _graph_of(program: FlatProgram, registers: Mapping[int, np.ndarray]) -> Graph:
    """Return the graph of the program's per-element instructions, for one tile. Each of `registers` is an input."""
    inputs = {i: Var((FLAT_TILE,) if i in program.per_element else (), x.dtype, CPU) for i, x in registers.items()}
    graph = Graph(list(inputs.values()))
    values = dict(inputs)  # the value that each register holds at this point of the program
    for call, operands, out in program.instructions:
        if out in program.per_element:
            result = Var((FLAT_TILE,), call.outputs[0].dtype, CPU)
            graph.calls.append(Call(call.primitive, [values[i] for i in operands], call.attrs, [result]))
            values[out] = result
    for target, out in enumerate(program.outputs, FIRST_TARGET):
        if target in program.per_element and values[out] is not inputs[target]:
            graph.updates[inputs[target]] = values[out]
    return graph


def job_for(program: FlatProgram, registers: Mapping[int, np.ndarray]) -> Job | None:
    """Return a prepared call that overwrites the parameter and its state, or `None` if NumPy must do the work.

    `registers` has the array of each register that the compiled instructions take as an input.
    """
    graph = _graph_of(program, registers)
    roles = roles_of([i in program.per_element for i in registers])
    kernel = cached(GraphKey(graph).key, "an optimizer's update", lambda: program_for(graph, roles, FLAT_TILE))
    if kernel is None:
        return None
    size = registers[GRADIENT].size
    # The work is counted as the elements of two arrays, the parameter and its gradient.
    parts = count_parts(size, FLAT_TILE, 2 * size / LEAST_ELEMENTS_PER_PART)
    return kernel.prepare(size, parts, list(registers.values()))
