"""Turns the graph of an optimizer's update rule into a *flat program*: NumPy calls on one-dimensional arrays.

Most update rules treat every element of a parameter alike, so the parameter's shape does not matter. One flat program
can therefore update many small parameters that were concatenated, or a large parameter a block at a time. `updates.py`
does both, and `eager/updates.py` compiles the program to C.

A program's instructions read and write *registers*, which are numbered arrays. Register 0 is the learning rate, and
register 1 is the gradient. Next come the *targets*, which the update overwrites: the parameter, and then its state. The
constants and the temporary values follow. Apart from casts, the update `param - lr * grad` becomes:

    r3 = multiply(r0, r1)
    r2 = subtract(r2, r3)

A register is either *per element*, with a number for each element of the parameter, or *per parameter*, with a single
number such as a step count or a norm. A *fold* is a sum, a maximum or a minimum over a whole parameter, and so turns
the first kind into the second. An update rule that mixes elements in any other way, as a matrix product does, has no
flat program.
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

FOLDS = {SUM: np.add, MAX: np.maximum, MIN: np.minimum}  # each fold's op, and the ufunc that it reduces with
RATE, GRADIENT, FIRST_TARGET = 0, 1, 2  # the numbers of the first registers. The first target is the parameter.
Calls: TypeAlias = list[tuple[Any, ...]]  # each tuple is a function, followed by the arguments to call it with


class Instruction(NamedTuple):
    """One op of a flat program."""

    call: Call  # the op in the graph, which has the primitive, its attributes and the result's dtype
    operands: tuple[int, ...]  # the registers that the op reads
    out: int  # the register that the op writes

    @property
    def is_in_c(self) -> bool:
        """Whether `calls` gives only functions written in C, so that Ctrl-C cannot leave an update half done."""
        return self.call.primitive in (COPY, WHERE, *FOLDS) or _ufunc(self.call.primitive) is not None

    def calls(self, values: list[Array], out: Array) -> Calls:
        """Return the calls that compute this op from the arrays `values` into the array `out`.

        For a fold, `values` has one more item at its end: the index at which each parameter's elements start.
        """
        primitive = self.call.primitive
        if primitive.name == "sign" and out.dtype.kind == "f" and out.ndim:
            # `np.sign` is slow, because it branches on each element. Multiplying twice by the largest float takes every
            # number but 0 to a size of at least 1, adding 0 turns -0.0 into 0.0, and clipping to [-1, 1] does the rest.
            huge = np.finfo(out.dtype).max
            return [
                (np.multiply, *values, huge, out),
                (np.multiply, out, huge, out),
                (np.add, out, 0, out),
                (partial(np.minimum, out=out), out, 1),
                (partial(np.maximum, out=out), out, -1),
            ]
        ufunc = _ufunc(primitive)
        if ufunc:
            if ufunc in (np.maximum, np.minimum):  # NumPy wants the `out` of these two as a keyword argument
                return [(partial(ufunc, out=out), *values)]
            return [(ufunc, *values, out)]
        if primitive in FOLDS:
            return [(FOLDS[primitive].reduceat, *values, 0, None, out.reshape(-1))]
        if primitive is COPY:
            return [(out.__setitem__, ..., *values)]
        if primitive is WHERE:
            condition, if_true, if_false = values
            return [(out.__setitem__, ..., if_false), (np.copyto, out, if_true, "no", condition)]
        return [(lambda: out.__setitem__(..., primitive.forward(np, *values, **self.call.attrs)),)]


@functools.cache
def _ufunc(primitive: Primitive) -> np.ufunc | None:
    """Return the NumPy ufunc that has the op's name, if any. Such an op always computes the same as the ufunc."""
    function = getattr(np, primitive.name, None)
    return function if isinstance(function, np.ufunc) else None


@dataclass(eq=False)
class FlatProgram:
    """An update rule as a list of instructions on registers."""

    instructions: list[Instruction]
    outputs: list[int]  # for each target, the register that holds its new value at the end
    per_element: dict[int, DType]  # the registers that have a number for each element, with their dtypes

    @property
    def has_folds(self) -> bool:
        return any(instruction.call.primitive in FOLDS for instruction in self.instructions)


def flat_program_of(graph: Graph, known: dict[object, FlatProgram]) -> FlatProgram | None:
    """Return the flat program of an update rule's graph, or `None` if the graph mixes elements other than by folds.

    Args:
        graph: Its inputs are the learning rate, the gradient and the targets. Its outputs are the targets' new values.
        known: The programs that were made before. If an equal program is there, that object is returned. So parameters
            of different shapes get the same program, and can be updated together.
    """
    _, grad, *targets = graph.inputs
    size = math.prod(grad.shape)
    # An input is per element if it has the gradient's shape. But if that shape is (), a step count has it too. In that
    # case only the gradient and the parameter are per element, and all the state is per parameter.
    candidates = [grad, *targets] if grad.shape else graph.inputs[GRADIENT : FIRST_TARGET + 1]
    per_element = {var for var in candidates if var.shape == grad.shape}
    # All other state, and every constant, must be a single number.
    if any(var.shape for var in targets if var not in per_element):
        return None
    if any(x.size != 1 for x in graph.constants.values()):
        return None

    # A reshape, or a broadcast of a single number, does nothing to flat arrays. Its result is an alias of its input.
    aliases: dict[Var, Var] = {}
    calls = []
    for call in graph.calls:
        inputs = [aliases.get(var, var) for var in call.inputs]
        out = call.outputs[0]
        is_per_element = not per_element.isdisjoint(inputs)
        keeps_size = not is_per_element or math.prod(out.shape) == size
        if call.primitive in (RESHAPE, BROADCAST) and keeps_size:
            aliases[out] = inputs[0]
        elif call.primitive.family is families.ELEMENTWISE and call.primitive is not TRANSFER and keeps_size:
            if is_per_element:
                per_element.add(out)
            calls.append(Call(call.primitive, inputs, call.attrs, [out]))
        elif call.primitive in FOLDS and is_per_element and math.prod(out.shape) == 1:
            calls.append(Call(call.primitive, inputs, {}, [out]))
        else:
            return None

    outputs = [aliases.get(var, var) for var in graph.outputs]
    program = _assign_registers(replace(graph, calls=calls, outputs=outputs), per_element)
    instruction_keys = [
        (call.primitive, repr(call.attrs), call.outputs[0].dtype, operands, result)
        for call, operands, result in program.instructions
    ]
    key = (*instruction_keys, *program.outputs, *program.per_element.items(), *(var.dtype for var in targets))
    return known.setdefault(key, program)


def _destinations(graph: Graph, per_element: set[Var]) -> dict[Var, Var]:
    """Return, for each value that should be computed in a target's own memory, that target.

    Those values are the targets' new values, and a chain of values that leads up to each. In `m = beta * m + grad`, for
    example, the product can be stored in `m` as well as the sum.
    """
    destinations = dict(zip(graph.outputs, graph.inputs[FIRST_TARGET:]))
    for call in reversed(graph.calls):
        (out,) = call.outputs
        last_read_here = [var for var in call.inputs if graph.last_reader[var] is call]
        candidates = [var for var in last_read_here if var in per_element and var not in destinations]
        if candidates and out in destinations and candidates[0].dtype == out.dtype and call.primitive is not WHERE:
            destinations[candidates[0]] = destinations[out]
    return destinations


def _assign_registers(graph: Graph, per_element: set[Var]) -> FlatProgram:
    """Give each value of the graph a register, using few arrays so that they stay in the processor's cache.

    A per-element value goes straight into its target if nothing will read the target's old value again. Otherwise it
    reuses the register of a temporary value that is no longer needed, or else it gets a new register.
    """
    registers = {var: i for i, var in enumerate([*graph.inputs, *graph.constants])}
    destinations = _destinations(graph, per_element)
    first_temporary = count = len(registers)
    finished = set[Call]()  # the calls that will have read their inputs by the time that `out` is written
    free: dict[DType, list[int]] = defaultdict(list)
    instructions = []
    for call in graph.calls:
        (out,) = call.outputs
        operands = tuple(registers[var] for var in call.inputs)
        # An op may write over an input that it is the last to read. But `where` takes two passes, and the first pass
        # would destroy what the second reads.
        if call.primitive is not WHERE:
            finished.add(call)
            for var in dict.fromkeys(call.inputs):
                if graph.last_reader[var] is call and var in per_element and registers[var] >= first_temporary:
                    free[var.dtype].append(registers[var])

        target = destinations.get(out)
        if (
            out in per_element
            and target in per_element
            and (target not in graph.last_reader or graph.last_reader[target] in finished)
        ):
            registers[out] = registers[target]
        elif out in per_element and free[out.dtype]:
            registers[out] = free[out.dtype].pop()
        else:
            registers[out] = count
            count += 1
        finished.add(call)
        instructions.append(Instruction(call, operands, registers[out]))
    dtypes = {registers[var]: var.dtype for var in registers if var in per_element}
    return FlatProgram(instructions, [registers[var] for var in graph.outputs], dtypes)
