"""Looks over the tape before each backward sweep, to find out whether the sweep needs annotations.

Annotations are extra tensors that a sweep carries beside the gradients (see `annotations.py`). A sweep needs them only
if its tape has a loop, or an op that may be at a *singular point*, where its slope is infinite or jumps. `survey` looks
for both.

In eager mode, the values are at hand. So `sqrt(x)` counts as singular only if some element of `x` really is 0, and
nearly every tape turns out to need nothing. While `mg.jit` traces, the values are unknown, so every `sqrt` counts.

If the survey does find something, `TapeFacts` works out the `TensorFacts` of every tensor (see `singularities.py`).
The main fact is the tensor's *hazards*: the kinds of singular point among the ops that computed it.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minigrad.autodiff.multiple_outputs import PICK
from minigrad.autodiff.singularities import (
    MAY_BE_SINGULAR,
    SINGULAR_IF_INFINITE,
    TensorFacts,
    facts_after,
    singular_places,
)
from minigrad.core import Node, Tensor, current, mode, wrap
from minigrad.core.arrays import is_all_finite
from minigrad.core.slots import array_of, node_of, node_or_leaf, unmapped
from minigrad.ops import families
from minigrad.ops.elementwise import UNKNOWN_SLOPE

Source = Node | Tensor  # a tensor's node, or the tensor itself if it is a leaf


class Survey(NamedTuple):
    """What `survey` has found on a tape."""

    nodes: set[Node]  # all the nodes that the sweep will visit
    singular: set[Node]  # the nodes that may be at a singular point
    has_loops: bool


def survey(outputs: Iterable[Tensor], within: Container[Source] | None, ends: Container[Source]) -> Survey:
    """Walk back over the tape from `outputs`, and collect its nodes, its singular ops, and whether it has a loop.

    The walk stays inside `within`, if that is given, and stops at the nodes in `ends`.
    """
    interpreter = current()
    started_at = interpreter.started_at
    values_known = interpreter.values_known
    nodes: set[Node] = set()
    singular: set[Node] = set()
    has_loops = False
    pending = list(outputs)
    while pending:
        node = node_of(pending.pop())
        # A node that was freed, or is older than the trace, is skipped here. The sweep raises the error for it.
        if node is None or node in nodes or node.inputs is None or node.id < started_at:
            continue
        if (within is not None and node not in within) or node in ends:
            continue
        nodes.add(node)
        pending += node.inputs
        primitive = node.primitive
        # `UNKNOWN_SLOPE` is a copy whose derivative is NaN, which an earlier sweep may have put into a gradient.
        if primitive.name in MAY_BE_SINGULAR or primitive is UNKNOWN_SLOPE:
            if not (values_known and _is_regular(node)):
                singular.add(node)
        elif "loop" in node.attrs:
            has_loops = True
    return Survey(nodes, singular, has_loops)


def _is_regular(node: Node) -> bool:
    """Return whether the op's values, which can be read, show that no element is at a singular point."""
    if node.primitive.family is not families.ELEMENTWISE:  # a user's op that merely has the name of a singular op
        return True
    if node.primitive.name in ("abs", "hypot") and not mode.grad:  # a kink matters only to a second derivative
        return True
    inputs = node.inputs or ()
    out = node.output
    arrays = [array_of(x) for x in inputs]
    if type(out) is not np.ndarray:
        # Under `mg.vmap`, look at the stacks of all the examples.
        out = array_of(unmapped(wrap(out, inputs[0].device)))
        arrays = [array_of(unmapped(x)) for x in inputs]
        if type(out) is not np.ndarray:  # on a GPU, reading the values would cost more than it saves
            return False
        if node.primitive.name == "power":  # the stacks of the two inputs may not broadcast, so check only the base
            return bool(arrays[0].all())
    if node.primitive.name in SINGULAR_IF_INFINITE and is_all_finite(out):
        return True
    return not np.count_nonzero(singular_places(node.primitive, out, arrays))


class TapeFacts:
    """The `TensorFacts` of each tensor on a surveyed tape. `given` has the facts of a loop body's inputs."""

    def __init__(self, found: Survey, given: Mapping[Source, TensorFacts]) -> None:
        self._facts: dict[Source, TensorFacts] = dict(given)
        self._of_results: dict[Node | None, Sequence[TensorFacts]] = {}  # for each loop, the facts of its results
        for node in sorted(found.nodes, key=lambda node: node.id):  # oldest first, so inputs come before results
            self._facts[node] = self._facts_of_result(node, node in found.singular)

    def of(self, x: Tensor) -> TensorFacts:
        """Return the facts of a tensor. A tensor that the survey did not cover, such as a leaf, has no hazards."""
        facts = self._facts.get(node_or_leaf(x))
        if facts is not None:
            return facts
        return TensorFacts(varies=True) if x.requires_grad else TensorFacts(lower_bound=current().lower_bound(x))

    def loop_behind(self, node: Node) -> Node | None:
        """If `node` picks one of the results of a loop, return that loop's node. Otherwise return `None`."""
        source = node_of(node.inputs[0]) if node.primitive is PICK and node.inputs else None
        return source if source in self._of_results else None

    def _facts_of_result(self, node: Node, is_singular: bool) -> TensorFacts:
        """Return the facts of the node's result. The facts of its inputs must be known already."""
        if loop := self.loop_behind(node):
            return self._of_results[loop][node.attrs["position"]]
        inputs = node.inputs or ()
        facts = list(map(self.of, inputs))
        if "loop" in node.attrs:
            self._of_results[node] = node.attrs["loop"].facts_of_results(facts)
            return TensorFacts(varies=True)
        is_square = len(inputs) == 2 and inputs[0] is inputs[1]
        return facts_after(node.primitive, facts, is_square, is_singular)
