"""A rule's graph as steps on flat arrays, which do not care whose elements they get.

So many small parameters can go through them at once, and a large one in blocks. A value is either "whole", with
one number for each element, or has one number for each parameter, as a step count or a norm does.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minigrad.core import Array, DType, Primitive
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops import families
from minigrad.ops.basics import SUM
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.ops.logic import WHERE
from minigrad.ops.reductions import MAX, MIN
from minigrad.ops.views import BROADCAST, RESHAPE

FOLDS = {SUM: np.add, MAX: np.maximum, MIN: np.minimum}
Calls: TypeAlias = list[tuple[Any, ...]]  # each a function and its arguments


class Instruction(NamedTuple):
    call: Call
    operands: tuple[int, ...]  # registers
    out: int

    @property
    def is_in_c(self) -> bool:
        return self.call.primitive in (COPY, WHERE, *FOLDS) or _ufunc(self.call.primitive) is not None

    def calls(self, values: list[Array], out: Array) -> Calls:
        """What fills `out`. A fold's values end in the place where each parameter starts."""
        primitive = self.call.primitive
        if primitive.name == "sign" and out.dtype.kind == "f" and out.ndim:  # NumPy's own branches on each element
            huge, limits = np.finfo(out.dtype).max, ((np.minimum, 1), (np.maximum, -1))
            scaling = [(np.multiply, *values, huge, out), (np.multiply, out, huge, out), (np.add, out, 0, out)]
            return [*scaling, *((partial(limit, out=out), out, end) for limit, end in limits)]
        if ufunc := _ufunc(primitive):  # NumPy wants the `out` of these two by name
            return [(partial(ufunc, out=out), *values) if ufunc in (np.maximum, np.minimum) else (ufunc, *values, out)]
        if primitive in FOLDS:
            return [(FOLDS[primitive].reduceat, *values, 0, None, out.reshape(-1))]
        if primitive is COPY:
            return [(out.__setitem__, ..., *values)]
        if primitive is WHERE:
            return [(out.__setitem__, ..., values[2]), (np.copyto, out, values[1], "no", values[0])]
        return [(lambda: out.__setitem__(..., primitive.forward(np, *values, **self.call.attrs)),)]


@functools.cache
def _ufunc(primitive: Primitive) -> np.ufunc | None:
    """An op that has the name of one of NumPy's is that one."""
    return found if isinstance(found := getattr(np, primitive.name, None), np.ufunc) else None


@dataclass(eq=False)
class FlatProgram:
    """The registers are the rate, the gradient, the targets (the parameter and its state), constants, and the rest."""

    steps: list[Instruction]
    outputs: list[int]  # the register with each target's new value
    whole: dict[int, DType]  # the registers that are whole

    @property
    def has_folds(self) -> bool:
        return any(step.call.primitive in FOLDS for step in self.steps)


def flat_program_of(graph: Graph, known: dict[object, FlatProgram]) -> FlatProgram | None:
    """The recipe for a graph, if its elements do not mix. Those for other shapes share one, through `known`."""
    _, grad, *targets = graph.inputs
    size = math.prod(grad.shape)
    whole = {var for var in (grad, *targets) if var.shape == grad.shape and (var.shape or var in graph.inputs[1:3])}
    if any(var.shape for var in targets if var not in whole) or any(x.size != 1 for x in graph.constants.values()):
        return None
    same: dict[Var, Var] = {}  # a view that keeps the elements in order changes nothing here
    calls = []
    for call in graph.calls:
        inputs, out, family = [same.get(var, var) for var in call.inputs], call.outputs[0], call.primitive.family
        is_whole = not whole.isdisjoint(inputs)
        keeps_size = not is_whole or math.prod(out.shape) == size
        if call.primitive in (RESHAPE, BROADCAST) and keeps_size:
            same[out] = inputs[0]
        elif family is families.ELEMENTWISE and call.primitive is not TRANSFER and keeps_size:
            whole.update([out] * is_whole)
            calls.append(Call(call.primitive, inputs, call.attrs, [out]))
        elif call.primitive in FOLDS and is_whole and math.prod(out.shape) == 1:
            calls.append(Call(call.primitive, inputs, {}, [out]))
        else:
            return None
    recipe = _in_registers(replace(graph, calls=calls, outputs=[same.get(var, var) for var in graph.outputs]), whole)
    graph_key = [(call.primitive, repr(call.attrs), call.outputs[0].dtype, *places) for call, *places in recipe.steps]
    return known.setdefault(
        (*graph_key, *recipe.outputs, *recipe.whole.items(), *(var.dtype for var in targets)), recipe
    )


def _in_registers(graph: Graph, whole: set[Var]) -> FlatProgram:
    """A new value goes straight into its target if the old one is done with, and others reuse dead registers."""
    registers = {var: i for i, var in enumerate([*graph.inputs, *graph.constants])}
    targets, count = dict(zip(graph.outputs, graph.inputs[2:])), len(registers)
    for call in reversed(graph.calls):  # the values that lead up to a new one may use its target too
        chain = [var for var in call.inputs if graph.last_reader[var] is call and var in whole and var not in targets]
        (out,) = call.outputs
        if chain and out in targets and chain[0].dtype == out.dtype and call.primitive is not WHERE:
            targets[chain[0]] = targets[out]
    fixed, finished, steps = count, set[Call](), []
    free: dict[DType, list[int]] = defaultdict(list)
    for call in graph.calls:
        (out,), operands = call.outputs, tuple(registers[var] for var in call.inputs)
        dying = [var for var in dict.fromkeys(call.inputs) if graph.last_reader[var] is call and var in whole]
        if is_one_pass := call.primitive is not WHERE:  # else its output must be none of its inputs
            finished.add(call)
        for var in dying * is_one_pass:
            free[var.dtype] += [registers[var]] * (registers[var] >= fixed)
        old = targets.get(out)
        if out in whole and old in whole and (old not in graph.last_reader or graph.last_reader[old] in finished):
            registers[out] = registers[old]
        elif out in whole and free[out.dtype]:
            registers[out] = free[out.dtype].pop()
        else:
            registers[out], count = count, count + 1
        finished.add(call)
        steps.append(Instruction(call, operands, registers[out]))
    dtypes = {registers[var]: var.dtype for var in registers if var in whole}
    return FlatProgram(steps, [registers[var] for var in graph.outputs], dtypes)
