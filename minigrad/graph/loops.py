"""`Loop`, the description of a traced loop, with the analyses that say which of its values depend on which.

A `Loop` is the one attribute of the loop op in `transforms/loop_op.py`. It holds the **body**, which is the graph of
one iteration, and stands for this Python:

    for i in range(length):
        carries, ys = body(carries, [stack[i] for stack in stacks], shared)
        # each y becomes row i of a stacked output

The **carries** pass from each iteration to the next. Each **stack** gives one **row** to each iteration. The **shared**
values are the same in all iterations. The inputs and outputs of the op and of its body line up by position:

    op's inputs:      first carries | stacks       | shared values
    body's inputs:    carries       | rows         | shared values
    body's outputs:   next carries  | ys
    op's results:     last carries  | stacked ys

A dependence can take several iterations to show. If the body is `a, b = b, b * w`, then `b` depends on `w` after one
iteration, but `a` only after two. So each analysis here goes through the body again and again until it finds nothing
new.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, TypeVar

from minigrad.autodiff.singularities import TensorFacts, facts_after
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops import families

R = TypeVar("R")


def _memoised(method: Callable[..., R]) -> Callable[..., R]:
    """Cache the results of one of `Loop`'s analyses.

    An analysis of a loop analyses each inner loop several times. With no cache, the work would double with each level.
    """

    @functools.wraps(method)
    def memoised(loop: Loop, argument: Iterable[Hashable], **options: bool) -> R:
        items = tuple(argument)
        key = method.__name__, items, *options.items()
        if key not in loop.analysis_cache:
            loop.analysis_cache[key] = method(loop, items, **options)
        return loop.analysis_cache[key]

    return memoised


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """A traced loop. A branch, or a block that `mg.remat` recomputes, counts as a loop of at most one iteration.

    In the loop op, carry 0 counts the iterations. Most analyses take one bool for each of the op's inputs, or for each
    of its results. The **chosen** inputs or results are those whose bool is true.
    """

    body: Graph
    carries: int  # how many carries there are
    rows: int  # how many stacks there are among the inputs, and so how many rows each iteration gets
    length: int | None  # the largest number of iterations, or `None` if there is no limit
    reverse: bool = False  # whether the last row comes first
    # Whether the loop ends as soon as carry 1 is false. The stacked outputs then mean nothing in the rows not reached.
    stops: bool = False
    streams: frozenset[int] = frozenset()  # the positions of the carries that are the state of a random generator
    # The body's values that are kept from every iteration, as extra stacked outputs, for the derivative to read.
    saved: frozenset[Var] = frozenset()
    # Whether the iterations are the examples of a `vmap`, and so are independent. The only carries are then counters.
    is_over_examples: bool = False
    analysis_cache: dict[Hashable, Any] = field(default_factory=dict, init=False)  # see `_memoised`

    @property
    def results(self) -> list[Var]:
        """A `Var` with the shape, dtype and device of each of the op's results."""
        ys = self.body.outputs[self.carries :]
        stacks = [Var((self.length or 0, *var.shape), var.dtype, var.device) for var in ys]
        return [*self.body.inputs[: self.carries], *stacks]

    @property
    def _body_values_of_results(self) -> list[Var]:
        """The value of the body that stands for each of the op's results in the analyses.

        For a carry that is the body's input, which takes on both the first value and all later ones.
        """
        return [*self.body.inputs[: self.carries], *self.body.outputs[self.carries :]]

    # Forwards: what depends on the chosen inputs

    @_memoised
    def dependent_values(self, inputs: Sequence[bool], *, on_tape: bool = False) -> set[Var]:
        """Return the body's values that depend on the chosen inputs in some iteration.

        With `on_tape`, count only a dependence that a gradient could flow back through.
        """
        body = self.body
        dependent = set(compress(body.inputs, inputs))
        while True:
            count_before = len(dependent)
            for call in body.calls:
                if (call.is_taped or not on_tape) and not dependent.isdisjoint(call.inputs):
                    dependent.update(_dependent_outputs(call, [var in dependent for var in call.inputs], on_tape))
            # If the number of iterations depends on the inputs, so does every carry. `vmap` gives a batch axis to
            # whatever depends on them. So a random generator is exempt, since all the examples share that.
            length_depends = self.stops and body.inputs[1] in dependent and not on_tape
            for i, (carry, next_carry) in enumerate(zip(body.inputs[: self.carries], body.outputs)):
                if next_carry in dependent or (length_depends and i not in self.streams):
                    dependent.add(carry)
            if len(dependent) == count_before:
                return dependent

    def dependent_results(self, inputs: Iterable[bool], on_tape: bool = False) -> list[bool]:
        """Return whether each of the op's results depends on the chosen inputs. See `dependent_values`."""
        dependent = self.dependent_values(inputs, on_tape=on_tape)
        return [var in dependent for var in self._body_values_of_results]

    # Backwards: where the gradients of the chosen results go

    @_memoised
    def may_get_gradient(self, results: Sequence[bool]) -> set[Var]:
        """Return the body's values that a gradient of the chosen results may flow to."""
        body = self.body
        carries = body.inputs[: self.carries]
        reached = {*compress(carries, results), *compress(body.outputs, results)}
        while True:
            count_before = len(reached)
            reached = self._back_through_body(reached, Loop.may_get_gradient)
            # The gradient of a carry goes on to the output of the iteration before.
            reached.update(next_carry for carry, next_carry in zip(carries, body.outputs) if carry in reached)
            if len(reached) == count_before:
                return reached

    @_memoised
    def always_get_gradient(self, results: Sequence[bool]) -> set[Var]:
        """Return the body's inputs that get a gradient from the chosen results in every call, whichever branches run.

        For any other input, the derivative keeps a flag at run time that says whether the input has a gradient. So it
        is safe for this set to be too small.
        """
        carries, next_carries = self.body.inputs[: self.carries], self.body.outputs[: self.carries]
        chosen_ys = set(compress(self.body.outputs[self.carries :], results[self.carries :]))
        # This follows the gradients back from the end of the loop, one iteration at a time.
        sure_carries = set(compress(carries, results))  # the carries that have a gradient at the point reached
        sure_others: set[Var] = set()  # the rows and shared values that have had a gradient so far
        may_end_early = self.stops or not self.length
        # A gradient moves along a chain of carries by one carry in each pass. The search gives up soon after the
        # longest possible chain would have ended.
        most_passes = self.carries + 2
        for _ in range(most_passes if may_end_early else min(self.length or 0, most_passes)):
            outputs = chosen_ys | {var for var, carry in zip(next_carries, carries) if carry in sure_carries}
            reached = self._back_through_body(outputs, Loop.always_get_gradient)
            if may_end_early:
                # This iteration may not run, so only what holds both with it and without it is sure.
                earlier_carries = reached & sure_carries
            else:
                earlier_carries = reached & set(carries)
                sure_others |= reached.intersection(self.body.inputs[self.carries :])
            if earlier_carries == sure_carries:
                return sure_carries | sure_others
            sure_carries = earlier_carries
        if not may_end_early and (self.length or 0) <= most_passes:  # every iteration has been followed
            return sure_carries | sure_others
        # The gradients go round the carries in a circle, so no carry is counted as sure.
        return sure_others

    def _back_through_body(self, outputs: set[Var], through_inner_loop: Callable[..., set[Var]]) -> set[Var]:
        """Return the values that gradients of `outputs` flow to within one iteration, including `outputs` themselves.

        `through_inner_loop` is the analysis to apply to a loop inside the body.
        """
        reached = set(outputs)
        for call in reversed(self.body.calls):
            if not call.is_taped or reached.isdisjoint(call.outputs):
                continue
            if "loop" in call.attrs:
                inner = call.attrs["loop"]
                inside = through_inner_loop(inner, [var in reached for var in call.outputs])
                reached.update(var for var, inner_var in zip(call.inputs, inner.body.inputs) if inner_var in inside)
            else:
                reached.update(call.inputs)
        return reached

    # What the backward sweep needs to know in order to handle infinite slopes

    @_memoised
    def facts(self, inputs: Sequence[TensorFacts]) -> dict[Var, TensorFacts]:
        """Return the `TensorFacts` that hold for each of the body's values in every iteration, given those of the
        inputs.

        They say whether a gradient flows through the value, how small it can be, and which kinds of infinite slope may
        lie behind it. See `autodiff/singularities.py`.
        """
        body = self.body
        carries = body.inputs[: self.carries]
        facts = dict(zip(body.inputs, inputs))
        facts.update(
            {var: TensorFacts(lower_bound=float(data.min())) for var, data in body.constants.items() if data.size}
        )
        while True:
            for call in body.calls:
                input_facts = [facts.get(var, TensorFacts()) for var in call.inputs]
                facts.update(zip(call.outputs, _facts_of_outputs(call, input_facts)))
            widened = [_widened(facts[var], facts.get(new, TensorFacts())) for var, new in zip(carries, body.outputs)]
            if widened == [facts[var] for var in carries]:
                return facts
            facts.update(zip(carries, widened))

    def facts_of_results(self, inputs: Sequence[TensorFacts]) -> list[TensorFacts]:
        """Return the `TensorFacts` of each of the op's results, given those of its inputs."""
        facts = self.facts(inputs)
        return [facts.get(var, TensorFacts()) for var in self._body_values_of_results]


def _dependent_outputs(call: Call, inputs: list[bool], on_tape: bool) -> Iterable[Var]:
    """Return the outputs of `call` that depend on its chosen inputs. With `on_tape`, only floats count."""
    outputs: Iterable[Var] = call.outputs
    if call.primitive.family is families.LOOP:
        outputs = compress(outputs, call.attrs["loop"].dependent_results(inputs, on_tape))
    return [var for var in outputs if var.dtype.kind == "f" or not on_tape]


def _facts_of_outputs(call: Call, inputs: list[TensorFacts]) -> list[TensorFacts]:
    """Return the `TensorFacts` of each output of `call`, given those of its inputs."""
    if not call.is_taped:  # no gradient passes, so only the lower bounds matter
        inputs = [TensorFacts(lower_bound=facts.lower_bound) for facts in inputs]
    if "loop" in call.attrs:
        return call.attrs["loop"].facts_of_results(inputs)
    is_square = len(call.inputs) == 2 and call.inputs[0] is call.inputs[1]
    facts = facts_after(call.primitive, inputs, is_square)
    return [facts if var.dtype.kind == "f" else TensorFacts() for var in call.outputs]


def _widened(before: TensorFacts, after: TensorFacts) -> TensorFacts:
    """Return facts that hold for a carry both before and after an iteration.

    A lower bound that falls could go on falling for ever. So it drops at once to 0 or to minus infinity, and the search
    in `Loop.facts` is sure to end.
    """
    lower_bound = before.lower_bound
    if not after.lower_bound >= lower_bound:
        lower_bound = 0 if after.lower_bound >= 0 else -math.inf
    return TensorFacts(before.varies or after.varies, lower_bound, before.hazards | after.hazards)
