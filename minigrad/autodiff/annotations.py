"""What a backward sweep carries beside the gradients, on the few tapes that need it.

There are two such things: whether a gradient exists at all (`conditional_gradients.py`), and which of its zeros are zeros by
chance (`zero_times_infinity.py`). A loop's derivative is a sweep inside a sweep, so it takes and returns all three as one
`Cotangent`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from minigrad.autodiff.conditional_gradients import Flag, both, either, zero_unless
from minigrad.autodiff.multiple_outputs import results_of
from minigrad.autodiff.singularities import Facts
from minigrad.autodiff.tape_survey import Source, TapeFacts, survey
from minigrad.autodiff.zero_times_infinity import ChanceZeros
from minigrad.core import Node, Tensor, wrap
from minigrad.core.slots import array_of, node_or_leaf
from minigrad.ops import families


class Cotangent(NamedTuple):
    """A gradient, with what the sweep knows of it."""

    values: Tensor
    present: Flag = None  # whether it exists in this call
    live: Tensor | None = None  # marks on the elements that could be zero only by chance


def annotations_for(
    seeds: Sequence[tuple[Tensor, Any]],
    keep: Container[Node | None],
    within: Container[Source] | None,
    given: Mapping[Source, Facts],
) -> Annotations | None:
    """The annotations for a sweep from `seeds`, unless it needs none. `given` are the facts of some of its leaves."""
    found = survey([x for x, _ in seeds], within, given)
    return Annotations(TapeFacts(found, given), keep) if found.singular or found.has_loops or given else None


class Annotations:
    """Follows one sweep. The gradients of the nodes in `keep` are wanted, besides those of the leaves."""

    def __init__(self, facts: TapeFacts, keep: Container[Node | None]) -> None:
        self._facts = facts
        self._present: dict[Source, Flag] = {}
        self._picked: dict[Node, dict[int, list[Cotangent]]] = {}  # what has arrived for each result of a loop
        self._zeros = ChanceZeros(facts.of, keep)

    def start(self, x: Tensor, seed: Tensor | Cotangent) -> tuple[Tensor, Tensor]:
        """Take in one seed of the sweep, and return it as the sweep wants it."""
        values, present, live = seed if isinstance(seed, Cotangent) else Cotangent(seed)
        self._note(x, present)
        if self._zeros.hazards_of(x):
            self._zeros.live.send(x, live)
        return x, values

    def _note(self, x: Tensor, present: Flag) -> None:
        """A gradient exists if it does along any of its ways."""
        source = node_or_leaf(x)
        self._present[source] = either(self._present.get(source, present), present)

    def arrive(self, source: Source, grad: Tensor) -> Tensor:
        """Called with the whole gradient of each node and leaf. It returns that gradient, as it should be."""
        return self._zeros.arrive(source, grad)

    def cotangent(self, source: Source, grad: Tensor) -> Cotangent:
        """For a leaf once the sweep has ended, or for a node at which it ends."""
        return Cotangent(grad, self._present[source], self._zeros.live.peek(source))

    def pull_back(self, node: Node, needs: Sequence[bool], grad: Tensor, rule: Callable[[], Any]) -> Sequence[Any]:
        """The gradients of the node's inputs. `rule` gives them for an op that is no loop."""
        inputs, present = node.inputs or (), self._present[node]
        if "loop" in node.attrs:
            return self._pull_back_loop(node, needs, grad)
        if loop := self._facts.loop_behind(node):
            arrived = self._picked.setdefault(loop, {}).setdefault(node.attrs["position"], [])
            arrived.append(self.cotangent(node, grad))
            parts = rule()
        else:
            parts = self._zeros.follow(node, needs, grad, rule())
        # The zeros of a gradient that does not exist could turn into NaN in a product with an infinity.
        may_spoil = node.primitive.family is not families.ELEMENTWISE and not node.primitive.family.is_view
        if present is not None and may_spoil:
            parts = [zero_unless(present, x) if isinstance(x, Tensor) else x for x in parts]
        for x, needed, part in zip(inputs, needs, parts):
            if needed and part is not None:
                self._note(x, present)
        return parts

    def pass_through_view(self, node: Node) -> None:
        """For a reshape or a transpose whose gradient goes on in pieces, with no call of its rule."""
        assert node.inputs is not None
        self._note(node.inputs[0], self._present[node])
        self._zeros.pass_through_view(node)

    def _pull_back_loop(self, node: Node, needs: Sequence[bool], grad: Tensor) -> list[Tensor | None]:
        inputs, totals, picked = node.inputs or (), array_of(grad).items, self._picked.pop(node)
        results = results_of(wrap(node.output, grad.device, node))
        cotangents = [_joined(totals[i], picked[i]) if i in totals else None for i in range(len(results))]
        facts = list(map(self._facts.of, inputs))
        found = node.primitive.vjp(needs, cotangents, results, *inputs, facts=facts, **node.attrs)
        for x, cotangent in zip(inputs, found):
            if cotangent is not None:
                self.start(x, cotangent._replace(present=both(cotangent.present, self._present[node])))
        return [None if cotangent is None else cotangent.values for cotangent in found]


def _joined(total: Tensor, parts: list[Cotangent]) -> Cotangent:
    """The cotangent of a result that has been picked from its loop several times, as in a second derivative."""
    _, present, live = parts[0]
    for part in parts[1:]:
        present = either(present, part.present)
        if part.live is not None:
            live = part.live if live is None else live + part.live
    return Cotangent(total, present, live)
