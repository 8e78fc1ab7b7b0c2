"""A rule's graph as steps on flat arrays, which do not care whose elements they get.

So many small parameters can go through them at once, and a large one in blocks. A value is either "whole", with
one number for each element, or has one number for each parameter, as a step count or a norm does.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.device import Array
from minigrad.core.dtypes import DType
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops import families
from minigrad.ops.basics import SUM
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.ops.logic import WHERE
from minigrad.ops.reductions import MAX, MIN
from minigrad.ops.views import BROADCAST, RESHAPE

_FOLDS = {SUM: np.add, MAX: np.maximum, MIN: np.minimum}


class Step(NamedTuple):
    function: Callable[..., Array]  # of the operands
    operands: tuple[int, ...]  # registers
    out: int
    is_whole: bool
    is_fold: bool  # from whole operands to one number for each parameter
    into: Callable[..., Array] | None  # the same as one call into C, which takes the array to fill last


@dataclass(eq=False)
class Recipe:
    """The registers are the rate, the gradient, the targets (the parameter and its state), constants, and the rest."""

    steps: list[Step]
    outputs: list[int]  # the register with each target's new value
    whole: dict[int, DType]  # the registers that are whole
    size: int

    def __post_init__(self) -> None:
        self.has_folds = any(step.is_fold for step in self.steps)
        self.on_numbers = [step for step in self.steps if not step.is_whole]
        self.on_elements = [step for step in self.steps if step.is_whole]
        self.runs_in_place = not self.has_folds and all(step.into for step in self.on_elements)


def recipe_of(graph: Graph, known: dict[object, Recipe]) -> Recipe | None:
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
        if call.primitive in (RESHAPE, BROADCAST) and (not is_whole or math.prod(out.shape) == size):
            same[out] = inputs[0]
        elif (
            family is families.ELEMENTWISE
            and call.primitive is not TRANSFER
            and (not is_whole or math.prod(out.shape) == size)
        ):
            whole.update([out] * is_whole)
            calls.append(Call(call.primitive, inputs, call.attrs, [out]))
        elif call.primitive in _FOLDS and is_whole and math.prod(out.shape) == 1:
            calls.append(Call(call.primitive, inputs, {}, [out]))
        else:
            return None
    recipe = _in_registers(replace(graph, calls=calls, outputs=[same.get(var, var) for var in graph.outputs]), whole)
    outline = [(call.primitive, repr(call.attrs), *step[1:4]) for call, step in zip(calls, recipe.steps)]
    return known.setdefault((*outline, *recipe.outputs, *recipe.whole.items(), *(var.dtype for var in targets)), recipe)


def _in_registers(graph: Graph, whole: set[Var]) -> Recipe:
    """A new value goes straight into its target if the old one is done with, and others reuse dead registers."""
    registers = {var: i for i, var in enumerate([*graph.inputs, *graph.constants])}
    targets, count = dict(zip(graph.outputs, graph.inputs[2:])), len(registers)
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
        steps.append(_step(call, operands, registers[out], out in whole))
    dtypes = {registers[var]: var.dtype for var in registers if var in whole}
    return Recipe(steps, [registers[var] for var in graph.outputs], dtypes, count)


def _step(call: Call, operands: tuple[int, ...], out: int, is_whole: bool) -> Step:
    primitive = call.primitive
    if primitive in _FOLDS:
        return Step(_FOLDS[primitive].reduceat, operands, out, False, True, None)
    if isinstance(ufunc := getattr(np, primitive.name, None), np.ufunc):  # an op with NumPy's name is NumPy's
        return Step(ufunc, operands, out, is_whole, False, ufunc)
    into: Any = {COPY: np.copyto, WHERE: np.where}.get(primitive)
    return Step(partial(primitive.forward, np, **call.attrs), operands, out, is_whole, False, into)
