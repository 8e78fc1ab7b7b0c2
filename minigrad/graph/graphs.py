"""What a graph is made of, and running one on arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.core import Array, Device, DType, Primitive, apply, run_on, wrap
from minigrad.core.arrays import compute, receive
from minigrad.core.slots import array_of


@dataclass(eq=False, slots=True)
class Var:
    """A value in a graph. It is never changed: a write in the traced function makes another."""

    shape: tuple[int, ...]
    dtype: DType
    device: Device
    name: str = ""
    site: Any = None  # for a constant, the spot in the program that gave it


@dataclass(eq=False, slots=True)
class Call:
    """One op. If it has a `body`, that graph says what it computes."""

    primitive: Primitive
    inputs: Sequence[Var]
    attrs: dict[str, Any]
    outputs: Sequence[Var] = ()
    body: Graph | None = None
    is_taped: bool = False  # whether a gradient could pass through it
    scalars: Sequence[bool] = ()  # for a composite, which inputs act as Python numbers
    origin: Any = None  # where in the user's program it comes from, for reports

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        if self.primitive.spans_devices:
            tensors = [wrap(array, var.device) for array, var in zip(arrays, self.inputs)]
            return list(map(array_of, apply(self.primitive, *tensors, **self.attrs)))
        if self.body is not None:
            return self.body.run(arrays)
        out = compute(self.primitive, self.inputs[0].device, arrays, self.attrs)
        return out if type(out) is tuple else (out,)


@dataclass(eq=False)
class Graph:
    """A pure function. What the traced one read of its surroundings is among the inputs."""

    inputs: list[Var] = field(default_factory=list)
    constants: dict[Var, np.ndarray] = field(default_factory=dict)  # on the host, wherever they are used
    calls: list[Call] = field(default_factory=list)
    outputs: list[Var] = field(default_factory=list)
    updates: dict[Var, Var] = field(default_factory=dict)  # for each input that was written, its last value
    returns_tuple: bool = False

    @functools.cached_property
    def last_reader(self) -> dict[Var, Call | None]:
        """`None` for a value that outlives the graph."""
        readers: dict[Var, Call | None] = {var: call for call in self.calls for var in call.inputs}
        return readers | dict.fromkeys([*self.outputs, *self.updates.values()])

    @functools.cached_property
    def _placed_constants(self) -> dict[Var, Array]:
        return {var: run_on(var.device, receive, data) for var, data in self.constants.items()}

    def run(self, arrays: Sequence[Array], known: Mapping[Call, Sequence[Array]] | None = None) -> list[Array]:
        """From an array for each input: the outputs, and then the updates. `known` ops have run already."""
        values = self._placed_constants | dict(zip(self.inputs, arrays, strict=True))
        for call in self.calls:
            values.update(
                zip(call.outputs, (known and known.get(call)) or call.run([values[var] for var in call.inputs]))
            )
            for var in call.inputs:
                if self.last_reader[var] is call:
                    values[var] = None
        return [values[var] for var in (*self.outputs, *self.updates.values())]
