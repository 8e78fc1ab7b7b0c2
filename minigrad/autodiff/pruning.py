"""Finding the part of the tape that a derivative for some inputs has to visit."""

from __future__ import annotations

from typing import Any

from minigrad.core import Node, Tensor
from minigrad.core.errors import TapeError
from minigrad.core.slots import node_of, node_or_leaf, set_needs_grad
from minigrad.ops.views import alias


def fresh_input(x: Tensor) -> Tensor:
    """`x` behind a node or as a leaf of its own, so that nested derivatives cannot be confused."""
    return set_needs_grad(alias(x), True)


def between(inputs: list[Tensor], outputs: list[Any], since: int) -> tuple[set[Node | Tensor], bool]:
    """The part of the tape between the inputs and the outputs, and whether they need any other gradient.

    The inputs were made after the tick `since`, so older nodes cannot depend on them.
    """
    within: set[Node | Tensor] = {node_or_leaf(x) for x in inputs}
    reads_outside = any(node_of(x) for x in inputs)
    nodes: set[Node] = set()
    pending = [out for out in outputs if isinstance(out, Tensor) and out.requires_grad]
    while pending:
        tensor = pending.pop()
        node = node_of(tensor)
        if (node or tensor) in within or node in nodes:
            continue
        if node is None or node.id < since:
            reads_outside = True
            continue
        nodes.add(node)
        pending += [x for x, needed in zip(unfreed_inputs(node), node.needs) if needed]
    for node in sorted(nodes, key=lambda node: node.id):
        if any(node_or_leaf(x) in within for x in node.inputs or ()):
            within.add(node)
    return within, reads_outside


def unfreed_inputs(node: Node) -> tuple[Tensor, ...]:
    if node.inputs is None:
        raise TapeError(
            "An earlier backward() freed this part of the tape.",
            "Pass retain_graph=True to that call, or .detach() a value that is carried from one step to the next.",
        )
    return node.inputs
