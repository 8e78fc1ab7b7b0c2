"""Finding the part of the tape that a derivative for some inputs has to visit."""

from __future__ import annotations

from typing import Any, NoReturn

from minigrad.core import Node, Primitive, Tensor
from minigrad.core.errors import TapeError
from minigrad.core.slots import array_of, node_of, node_or_leaf, set_needs_grad, set_values
from minigrad.ops import families
from minigrad.ops.views import alias


def fresh_input(x: Tensor) -> Tensor:
    """`x` behind a node or as a leaf of its own, so that nested derivatives cannot be confused."""
    return set_needs_grad(alias(x), True)


def _history_is_gone(*args: object) -> NoReturn:
    raise TapeError(
        "A module stored this tensor during an earlier mg.grad, so no gradient can flow back through it.",
        "Store .detach() of a state that is carried from call to call. Compute anything else in each call.",
    )


_STORED = Primitive("a tensor that was stored under mg.grad", families.OPAQUE, _history_is_gone, _history_is_gone)


def without_history(leaf: Any) -> Any:
    """A result as it can be kept after its derivative has been taken.

    A plain `detach` would do for a hidden state. But a cached function of the weights would then pass for a constant.
    """
    if not isinstance(leaf, Tensor) or node_of(leaf) is None:
        return leaf
    kept = leaf.detach()
    set_values(kept, array_of(kept), Node(kept.id, _STORED, (), [], {}, array_of(kept)), None)
    return set_needs_grad(kept, True)


def is_dead_end(node: Node) -> bool:
    """Whether the node comes from `without_history`."""
    return node.primitive is _STORED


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
        if node is not None and is_dead_end(node):
            _history_is_gone()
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
