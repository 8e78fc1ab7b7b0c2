"""Looking over a tape before a sweep, for loops and for points with an infinite slope."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minigrad.autodiff.multiple_outputs import PICK
from minigrad.autodiff.singularities import MAY_BE_SINGULAR, SINGULAR_AT_INFINITY, Facts, facts_after, singular_places
from minigrad.core import Node, Tensor, current, mode, wrap
from minigrad.core.arrays import is_all_finite
from minigrad.core.slots import array_of, node_of, node_or_leaf, unmapped
from minigrad.ops import families
from minigrad.ops.elementwise import UNKNOWN_SLOPE

Source = Node | Tensor  # what stands for a tensor on the tape


class Survey(NamedTuple):
    nodes: set[Node]  # all that the sweep will visit
    singular: set[Node]  # those that may be at a point with an infinite slope
    has_loops: bool


def survey(outputs: Iterable[Tensor], within: Container[Source] | None, ends: Container[Source]) -> Survey:
    """The tape behind `outputs`, as far as it lies `within`, and up to the nodes in `ends`."""
    stack = current()
    started_at, values_known = stack.started_at, stack.values_known
    nodes: set[Node] = set()
    singular: set[Node] = set()
    has_loops = False
    pending = list(outputs)
    while pending:
        node = node_of(pending.pop())
        if node is None or node in nodes or node.inputs is None or node.id < started_at:
            continue
        if (within is not None and node not in within) or node in ends:
            continue
        nodes.add(node)
        pending += node.inputs
        primitive = node.primitive
        if primitive.name in MAY_BE_SINGULAR or primitive is UNKNOWN_SLOPE:
            if not (values_known and _is_regular(node)):
                singular.add(node)
        elif "loop" in node.attrs:
            has_loops = True
    return Survey(nodes, singular, has_loops)


def _is_regular(node: Node) -> bool:
    """Whether the op's values, which are at hand, show that it is at no singular point."""
    if node.primitive.family is not families.ELEMENTWISE:
        return True
    if node.primitive.name in ("abs", "hypot") and not mode.grad:  # a kink matters only to a second derivative
        return True
    inputs = node.inputs or ()
    out, arrays = node.output, [array_of(x) for x in inputs]
    if type(out) is not np.ndarray:
        out, arrays = array_of(unmapped(wrap(out, inputs[0].device))), [array_of(unmapped(x)) for x in inputs]
        if type(out) is not np.ndarray:  # on a GPU, looking would cost more than it saves
            return False
        if node.primitive.name == "power":  # under `vmap`, the stacks of its two inputs may not broadcast
            return bool(arrays[0].all())
    if node.primitive.name in SINGULAR_AT_INFINITY and is_all_finite(out):
        return True
    return not np.count_nonzero(singular_places(node.primitive, out, arrays))


class TapeFacts:
    """The facts of each tensor on a tape that has been surveyed. `given` are those of some of its leaves."""

    def __init__(self, found: Survey, given: Mapping[Source, Facts]) -> None:
        self._facts: dict[Source, Facts] = dict(given)
        self._of_results: dict[Node | None, Sequence[Facts]] = {}  # for each loop
        for node in sorted(found.nodes, key=lambda node: node.id):
            self._facts[node] = self._after(node, node in found.singular)

    def of(self, x: Tensor) -> Facts:
        facts = self._facts.get(node_or_leaf(x))
        if facts is not None:
            return facts
        return Facts(varies=True) if x.requires_grad else Facts(least=current().least(x))

    def loop_behind(self, node: Node) -> Node | None:
        """The loop that `node` picks a result of, if it does."""
        source = node_of(node.inputs[0]) if node.primitive is PICK and node.inputs else None
        return source if source in self._of_results else None

    def _after(self, node: Node, is_singular: bool) -> Facts:
        if loop := self.loop_behind(node):
            return self._of_results[loop][node.attrs["position"]]
        inputs = node.inputs or ()
        facts = list(map(self.of, inputs))
        if "loop" in node.attrs:
            self._of_results[node] = node.attrs["loop"].facts_of_results(facts)
            return Facts(varies=True)
        is_square = len(inputs) == 2 and inputs[0] is inputs[1]
        return facts_after(node.primitive, facts, is_square, is_singular)
