"""Annotations: what a backward sweep carries beside the gradients, on the few tapes that need more.

There are two annotations, and each has a file that explains it:

- A *flag* says whether a gradient exists at all. Under `mg.jit`, the gradient of a parameter that is used in only one
  branch of `mg.cond` exists only in the calls that take that branch. See `conditional_gradients.py`.
- *Marks* say which zeros in a gradient are zero by chance. The gradient of `y` in `cos(y)` at y = 0 is such a zero,
  and must not cancel the infinite slope of `y = sqrt(x)`. See `zero_times_infinity.py`.

Both are tensors, so they pass through loops and get compiled just as gradients do. Before each sweep, `backward.py`
calls `annotations_for`. That usually returns `None`, and the sweep runs without this file. Otherwise it returns an
`Annotations` object, which is told of every node that the sweep visits, and moves the annotations along in step.

Marks matter only if an op may be at a *singular point*, where the chain rule can end in 0 * infinity, as for `sqrt` at
0. The *hazards* of a tensor are the kinds of singular point among the ops that computed it. See `singularities.py`.

A *loop* here is the single op that `mg.remat`, or a traced `mg.scan`, `mg.while_loop` or `mg.cond`, puts on the tape.
Its derivative rule runs an inner sweep over the loop's body. So that derivative rule takes and returns each gradient
together with its annotations, as a `Cotangent`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from minigrad.autodiff.accumulation import Part
from minigrad.autodiff.conditional_gradients import Flag, both, either, zero_unless
from minigrad.autodiff.multiple_outputs import results_of
from minigrad.autodiff.singularities import TensorFacts
from minigrad.autodiff.tape_survey import Source, TapeFacts, survey
from minigrad.autodiff.zero_times_infinity import ChanceZeros
from minigrad.core import Node, Tensor, wrap
from minigrad.core.slots import array_of, node_or_leaf
from minigrad.ops import families


class Cotangent(NamedTuple):
    """A gradient together with its annotations."""

    values: Tensor
    present: Flag = None  # whether the gradient exists in this call. None means that it always does.
    live: Tensor | None = None  # the live marks: nonzero at each element where a zero gradient would be zero by chance


def annotations_for(
    seeds: Sequence[tuple[Tensor, Tensor | Cotangent]],
    keep: Container[Node | None],
    within: Container[Source] | None,
    given: Mapping[Source, TensorFacts],
) -> Annotations | None:
    """Return the `Annotations` for a sweep from `seeds`, or `None` if the sweep needs none.

    `keep` and `within` are as in `Visitor`, in `visits.py`. For the sweep over a loop's body, `given` holds what the
    outer sweep knows about the body's inputs.
    """
    found = survey([x for x, _ in seeds], within, given)
    if found.singular or found.has_loops or given:
        return Annotations(TapeFacts(found, given), keep)
    return None


class Annotations:
    """The flags and the marks of one sweep. `keep` has the nodes whose gradients are wanted, besides the leaves'."""

    def __init__(self, facts: TapeFacts, keep: Container[Node | None]) -> None:
        self._facts = facts
        self._present: dict[Source, Flag] = {}  # the flag of each node or leaf that has received a gradient
        # For each loop's node, and each position among the loop's results, the cotangents that have arrived.
        self._loop_cotangents: dict[Node, dict[int, list[Cotangent]]] = {}
        self._zeros = ChanceZeros(facts.of, keep)

    def start(self, x: Tensor, seed: Tensor | Cotangent) -> tuple[Tensor, Tensor]:
        """Record the annotations of a gradient for `x`, and return the plain pair `(x, gradient)` for `sweep`."""
        values, present, live = seed if isinstance(seed, Cotangent) else Cotangent(seed)
        self._send_flag(x, present)
        if self._zeros.hazards_of(x):
            self._zeros.live.send(x, live)
        return x, values

    def _send_flag(self, x: Tensor, present: Flag) -> None:
        """Record the flag of one part of the gradient of `x`. The gradient exists if any of its parts does."""
        source = node_or_leaf(x)
        self._present[source] = either(self._present.get(source, present), present)

    def arrive(self, source: Source, grad: Tensor) -> Tensor:
        """Take the complete gradient of a node or a leaf, and return it with NaN where its value cannot be known."""
        return self._zeros.arrive(source, grad)

    def cotangent(self, source: Source, grad: Tensor) -> Cotangent:
        """Return the complete gradient of a node or a leaf, together with its annotations."""
        return Cotangent(grad, self._present[source], self._zeros.live.peek(source))

    def pull_back(
        self, node: Node, needs: Sequence[bool], grad: Tensor, derivative: Callable[[], Sequence[Part | None]]
    ) -> Sequence[Part | None]:
        """Return the gradients of the node's inputs, and pass the node's annotations on to those inputs.

        `derivative()` applies the op's derivative rule in the ordinary way. It is used for every op but a loop.
        """
        if "loop" in node.attrs:
            return self._pull_back_loop(node, needs, grad)
        inputs = node.inputs or ()
        present = self._present[node]
        loop = self._facts.loop_behind(node)
        if loop:
            # This node picks one result of a loop. Keep its annotations until the sweep comes to the loop itself.
            arrived = self._loop_cotangents.setdefault(loop, {}).setdefault(node.attrs["position"], [])
            arrived.append(self.cotangent(node, grad))
            parts = derivative()
        else:
            parts = self._zeros.follow(node, needs, grad, derivative())

        # A gradient that does not exist is all zeros, and has to stay so. But an op such as matmul could multiply those
        # zeros by an infinity, which gives NaN. Element-wise ops and views keep a zero gradient zero by themselves.
        may_make_nan = node.primitive.family is not families.ELEMENTWISE and not node.primitive.family.is_view
        if present is not None and may_make_nan:
            parts = [zero_unless(present, part) if isinstance(part, Tensor) else part for part in parts]
        for x, needed, part in zip(inputs, needs, parts):
            if needed and part is not None:
                self._send_flag(x, present)
        return parts

    def pass_through_view(self, node: Node) -> None:
        """Pass on the annotations of a reshape or a transpose for which the sweep does not call `pull_back`.

        That happens when the gradient stays in pieces, one for each slice that was taken: see `accumulation.py`.
        """
        assert node.inputs is not None
        self._send_flag(node.inputs[0], self._present[node])
        self._zeros.pass_through_view(node)

    def _pull_back_loop(self, node: Node, needs: Sequence[bool], grad: Tensor) -> list[Tensor | None]:
        """Call a loop's derivative rule with cotangents. `grad` is a `Bundle` of the gradients of its results."""
        inputs = node.inputs or ()
        totals = array_of(grad).items
        arrived = self._loop_cotangents.pop(node)
        results = results_of(wrap(node.output, grad.device, node))
        of_results = [_merge(totals[i], arrived[i]) if i in totals else None for i in range(len(results))]
        facts = list(map(self._facts.of, inputs))
        of_inputs = node.primitive.vjp(needs, of_results, results, *inputs, facts=facts, **node.attrs)
        for x, cotangent in zip(inputs, of_inputs):
            if cotangent is not None:
                # The input's gradient exists only if the body produced it and the loop itself got a gradient.
                present = both(cotangent.present, self._present[node])
                self.start(x, cotangent._replace(present=present))
        return [None if cotangent is None else cotangent.values for cotangent in of_inputs]


def _merge(total: Tensor, parts: list[Cotangent]) -> Cotangent:
    """Return the cotangent of one result of a loop, from the annotations of `parts` and their summed values, `total`.

    There are several parts if the result was picked from the loop several times, as happens in a second derivative.
    """
    _, present, live = parts[0]
    for part in parts[1:]:
        present = either(present, part.present)
        if part.live is not None:
            live = part.live if live is None else live + part.live
    return Cotangent(total, present, live)
