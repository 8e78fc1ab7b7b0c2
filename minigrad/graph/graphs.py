"""The data structure of a graph, and how to run a graph on arrays.

A `Graph` is a list of `Call`s in the order in which they run. Each call applies one op to some `Var`s and defines new
ones. The tracer in `tracing.py` builds graphs, and the compiler reads them. The function `lambda x: exp(x) + 1`
becomes:

    inputs:     x
    constants:  one
    calls:      a = exp(x)
                b = add(a, one)
    outputs:    b
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.core import Array, Attrs, Device, DType, Primitive, apply, run_on, wrap
from minigrad.core.arrays import compute, receive
from minigrad.core.slots import array_of


@dataclass(eq=False, slots=True)
class Var:
    """A value in a graph. It never changes: an in-place write in the traced function makes a new `Var`."""

    shape: tuple[int, ...]
    dtype: DType
    device: Device
    name: str = ""  # for an input, its kind (such as "argument") or the path of its tensor in a module
    site: Hashable = None  # for a constant, the instruction in the Python program that created it


@dataclass(eq=False, slots=True)
class Call:
    """One application of an op in a graph."""

    primitive: Primitive
    inputs: Sequence[Var]
    attrs: Attrs  # the op's arguments other than tensors, such as an axis
    outputs: Sequence[Var] = ()
    body: Graph | None = None  # for a composite (an op that is defined in other ops), the graph of its definition
    is_taped: bool = False  # whether the op was recorded on the tape, so that a gradient could pass through it
    scalars: Sequence[bool] = ()  # for a composite, which inputs act as Python numbers when dtypes are promoted
    origin: Any = None  # the layer and line of the user's program that applied the op, for reports

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Return an array for each output, given an array for each input."""
        if self.primitive.spans_devices:
            # Such an op, a loop for example, needs the device of each input, so it gets tensors.
            tensors = [wrap(array, var.device) for array, var in zip(arrays, self.inputs)]
            return list(map(array_of, apply(self.primitive, *tensors, **self.attrs)))
        if self.body is not None:
            return self.body.run(arrays)
        out = compute(self.primitive, self.inputs[0].device, arrays, self.attrs)
        return out if type(out) is tuple else (out,)


@dataclass(eq=False)
class Graph:
    """A pure function, as a list of ops.

    The inputs include any tensors that the traced function read from its surroundings, such as parameters.
    """

    inputs: list[Var] = field(default_factory=list)
    constants: dict[Var, np.ndarray] = field(default_factory=dict)  # NumPy arrays, whichever device uses them
    calls: list[Call] = field(default_factory=list)
    outputs: list[Var] = field(default_factory=list)
    updates: dict[Var, Var] = field(default_factory=dict)  # the last value of each input that was written in place
    returns_tuple: bool = False  # whether the traced function returned a tuple, rather than a single tensor

    @functools.cached_property
    def last_reader(self) -> dict[Var, Call | None]:
        """The last call that reads each value, after which the value can be freed.

        It is `None` for the graph's outputs and updates, which must be kept to the end.
        """
        readers: dict[Var, Call | None] = {var: call for call in self.calls for var in call.inputs}
        return readers | dict.fromkeys([*self.outputs, *self.updates.values()])

    @functools.cached_property
    def _constants_on_devices(self) -> dict[Var, Array]:
        """A copy of each constant on the device that uses it."""
        return {var: run_on(var.device, receive, data) for var, data in self.constants.items()}

    def run(self, arrays: Sequence[Array], known: Mapping[Call, Sequence[Array]] | None = None) -> list[Array]:
        """Run the ops one by one, and return the outputs followed by the updates.

        Args:
            arrays: An array for each input. None of them is changed.
            known: The results of any calls that have run already, and must not run again.
        """
        values = self._constants_on_devices | dict(zip(self.inputs, arrays, strict=True))
        for call in self.calls:
            if known and known.get(call):
                values.update(zip(call.outputs, known[call]))
            else:
                values.update(zip(call.outputs, call.run([values[var] for var in call.inputs])))
            for var in call.inputs:
                if self.last_reader[var] is call:
                    values[var] = None
        return [values[var] for var in (*self.outputs, *self.updates.values())]
