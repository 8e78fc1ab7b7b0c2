"""A loop as a value: the graph of one turn, and which of its values depend on which."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops import families


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """What the loop op holds. A scan, a while loop, a branch and `remat` are all one of these.

    The op takes the first carries, then the stacks that give each turn a row, then whatever else the body reads.
    It gives the last carries, then a stack for each further output of the body. Carry 0 counts the turns.
    """

    body: Graph
    carries: int
    rows: int
    length: int | None  # the most turns that it takes
    reverse: bool = False
    stops: bool = False  # whether it ends once carry 1 is false. The later rows of its stacks then mean nothing.
    streams: frozenset[int] = frozenset()  # the carries that are a random generator's state
    saved: frozenset[Var] = frozenset()  # the outputs that the derivative reads, rather than computes again

    @property
    def results(self) -> list[Var]:
        stacks = self.body.outputs[self.carries :]
        shapes = [Var((self.length or 0, *var.shape), var.dtype, var.device) for var in stacks]
        return [*self.body.inputs[: self.carries], *shapes]

    def reached(self, inputs: Iterable[bool], on_tape: bool = False) -> set[Var]:
        """The body's values that depend, in some turn, on the chosen inputs; with `on_tape`, differentiably."""
        body, size = self.body, -1
        found = set(compress(body.inputs, inputs))
        while size < (size := len(found)):
            for call in body.calls:
                if (call.is_taped or not on_tape) and not found.isdisjoint(call.inputs):
                    found.update(_reached_outputs(call, [var in found for var in call.inputs], on_tape))
            is_uneven = self.stops and body.inputs[1] in found and not on_tape  # the number of turns depends on them
            for i, (held, new) in enumerate(zip(body.inputs[: self.carries], body.outputs)):
                if new in found or (is_uneven and i not in self.streams):
                    found.add(held)
        return found

    def reached_results(self, inputs: Iterable[bool], on_tape: bool = False) -> list[bool]:
        found = self.reached(inputs, on_tape)
        return [var in found for var in (*self.body.inputs[: self.carries], *self.body.outputs[self.carries :])]

    def reaching(self, results: Sequence[bool]) -> set[Var]:
        """The body's values that a gradient of the chosen results flows to."""
        body, size = self.body, -1
        found = {*compress(body.inputs[: self.carries], results), *compress(body.outputs, results)}
        while size < (size := len(found)):
            for call in reversed(body.calls):
                if call.is_taped and not found.isdisjoint(call.outputs):
                    found.update(_reaching_inputs(call, [var in found for var in call.outputs]))
            found.update(new for held, new in zip(body.inputs[: self.carries], body.outputs) if held in found)
        return found


def _reached_outputs(call: Call, inputs: list[bool], on_tape: bool) -> Iterable[Var]:
    outputs: Iterable[Var] = call.outputs
    if call.primitive.family is families.LOOP:
        outputs = compress(outputs, call.attrs["loop"].reached_results(inputs, on_tape))
    return [var for var in outputs if var.dtype.kind == "f" or not on_tape]


def _reaching_inputs(call: Call, outputs: list[bool]) -> Iterable[Var]:
    if "loop" not in call.attrs:
        return call.inputs
    inside = call.attrs["loop"].reaching(outputs)
    return [var for var, own in zip(call.inputs, call.attrs["loop"].body.inputs) if own in inside]
