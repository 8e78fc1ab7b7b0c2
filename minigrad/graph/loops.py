"""A loop as a value: the graph of one turn, and which of its values depend on which."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, TypeVar

from minigrad.autodiff.singularities import Facts, facts_after
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops import families

R = TypeVar("R")


def _remembered(method: Callable[..., R]) -> Callable[..., R]:
    """A loop asks each loop inside it several times. Asked afresh, the work would double with each level."""

    @functools.wraps(method)
    def remembering(loop: Loop, given: Iterable[Any], **options: bool) -> R:
        key = method.__name__, tuple(given), *options.items()
        if key not in loop.answers:
            loop.answers[key] = method(loop, key[1], **options)
        return loop.answers[key]

    return remembering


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
    answers: dict[Any, Any] = field(default_factory=dict, init=False)  # of the methods below

    @property
    def results(self) -> list[Var]:
        stacks = self.body.outputs[self.carries :]
        shapes = [Var((self.length or 0, *var.shape), var.dtype, var.device) for var in stacks]
        return [*self.body.inputs[: self.carries], *shapes]

    @property
    def _behind_results(self) -> list[Var]:
        """For each result, the value of the body that stands for it."""
        return [*self.body.inputs[: self.carries], *self.body.outputs[self.carries :]]

    @_remembered
    def reached(self, inputs: Sequence[bool], *, on_tape: bool = False) -> set[Var]:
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
        found = self.reached(inputs, on_tape=on_tape)
        return [var in found for var in self._behind_results]

    @_remembered
    def reaching(self, results: Sequence[bool]) -> set[Var]:
        """The body's values that a gradient of the chosen results may flow to."""
        body, size = self.body, -1
        found = {*compress(body.inputs[: self.carries], results), *compress(body.outputs, results)}
        while size < (size := len(found)):
            found = self._back_through_a_turn(found, Loop.reaching)
            found.update(new for held, new in zip(body.inputs[: self.carries], body.outputs) if held in found)
        return found

    @_remembered
    def surely_reaching(self, results: Sequence[bool]) -> set[Var]:
        """The body's inputs that get a gradient from the chosen results in every call, however branches go."""
        held, new = self.body.inputs[: self.carries], self.body.outputs[: self.carries]
        stacked = set(compress(self.body.outputs[self.carries :], results[self.carries :]))
        carried = set(compress(held, results))  # the carries that have a gradient after some turn
        others: set[Var] = set()
        may_end_early = self.stops or not self.length
        for _ in range(self.carries + 2 if may_end_early else min(self.length or 0, self.carries + 2)):
            outputs = stacked | {var for var, before in zip(new, held) if before in carried}
            found = self._back_through_a_turn(outputs, Loop.surely_reaching)
            earlier = found & (carried if may_end_early else set(held))
            if not may_end_early:
                others |= found.intersection(self.body.inputs[self.carries :])
            if earlier == carried:
                return carried | others
            carried = earlier
        has_ended = not may_end_early and (self.length or 0) <= self.carries + 2
        return carried | others if has_ended else others  # else the gradients go round the carries in a circle

    def _back_through_a_turn(self, outputs: set[Var], through_loop: Callable[..., set[Var]]) -> set[Var]:
        found = set(outputs)
        for call in reversed(self.body.calls):
            if not call.is_taped or found.isdisjoint(call.outputs):
                continue
            if "loop" in call.attrs:
                inner = call.attrs["loop"]
                inside = through_loop(inner, [var in found for var in call.outputs])
                found.update(var for var, own in zip(call.inputs, inner.body.inputs) if own in inside)
            else:
                found.update(call.inputs)
        return found

    @_remembered
    def facts(self, inputs: Sequence[Facts]) -> dict[Var, Facts]:
        """What holds for each of the body's values in every turn, given the facts of the loop's inputs."""
        body = self.body
        facts = dict(zip(body.inputs, inputs))
        facts.update({var: Facts(least=float(data.min())) for var, data in body.constants.items() if data.size})
        while True:
            for call in body.calls:
                facts.update(
                    zip(call.outputs, _facts_of_outputs(call, [facts.get(var, Facts()) for var in call.inputs]))
                )
            held = body.inputs[: self.carries]
            widened = [_widened(facts[var], facts.get(new, Facts())) for var, new in zip(held, body.outputs)]
            if widened == [facts[var] for var in held]:
                return facts
            facts.update(zip(held, widened))

    def facts_of_results(self, inputs: Sequence[Facts]) -> list[Facts]:
        facts = self.facts(inputs)
        return [facts.get(var, Facts()) for var in self._behind_results]


def _reached_outputs(call: Call, inputs: list[bool], on_tape: bool) -> Iterable[Var]:
    outputs: Iterable[Var] = call.outputs
    if call.primitive.family is families.LOOP:
        outputs = compress(outputs, call.attrs["loop"].reached_results(inputs, on_tape))
    return [var for var in outputs if var.dtype.kind == "f" or not on_tape]


def _facts_of_outputs(call: Call, inputs: list[Facts]) -> list[Facts]:
    if not call.is_taped:
        inputs = [Facts(least=facts.least) for facts in inputs]
    if "loop" in call.attrs:
        return call.attrs["loop"].facts_of_results(inputs)
    is_square = len(call.inputs) == 2 and call.inputs[0] is call.inputs[1]
    facts = facts_after(call.primitive, inputs, is_square)
    return [facts if var.dtype.kind == "f" else Facts() for var in call.outputs]


def _widened(before: Facts, after: Facts) -> Facts:
    """What holds for a carry both before and after a turn. A bound that falls keeps only its sign, so this ends."""
    least = before.least
    if not after.least >= least:
        least = 0 if after.least >= 0 else -math.inf
    return Facts(before.varies or after.varies, least, before.hazards | after.hazards)
