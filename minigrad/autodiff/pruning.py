"""Finds the part of the tape that lies between a function's inputs and its outputs, for `mg.grad` and its relatives.

`loss.backward()` visits the whole tape behind the loss. But `mg.grad(f)(x)` wants only the gradient of `x`. Suppose
that `f(x)` is `(x * w.exp()).sum()`, where `w` is a parameter:

    x ----------- multiply --- sum
    w --- exp ---/

The gradient of `x` passes through `sum` and `multiply`, so visiting `exp` would be wasted work. `tape_between` returns
the set of nodes and leaves that matter, and the sweep takes that set as its argument `within`.

This file also cuts a tensor off from its tape: when a module has stored that tensor during such a call, and when only
forward mode needed the tape.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from minigrad.core import Node, Primitive, Tensor
from minigrad.core.errors import TapeError
from minigrad.core.slots import array_of, base_of, is_forward_only, node_of, node_or_leaf, set_needs_grad, set_values
from minigrad.ops import families
from minigrad.ops.views import alias


def fresh_input(x: Tensor) -> Tensor:
    """Return a new tensor with the values of `x`, to serve as the variable of one derivative.

    The new tensor has a node of its own if `x` is on the tape, and is otherwise a new leaf. Either way, uses of `x`
    itself do not count as uses of the variable. So nested derivatives with respect to one `x` cannot be confused.
    """
    variable = set_needs_grad(alias(x), True)
    node = node_of(variable)
    if node is not None:
        node.needs = [True]  # a running `jvp` has just made the node forward-only, but now another derivative needs it
    return variable


def _history_is_gone(*args: object) -> NoReturn:
    raise TapeError(
        "A module stored this tensor during an earlier mg.grad, so no gradient can flow back through it.",
        "Store .detach() of a state that is carried from call to call. Compute anything else in each call.",
    )


# The op of a dead end: a node that has no inputs, and raises an error if a gradient reaches it.
_STORED = Primitive("a tensor that was stored under mg.grad", families.OPAQUE, _history_is_gone, _history_is_gone)


def without_history(leaf: object) -> object:
    """Return a copy of a tensor in which a dead end replaces the tape. Anything that has no node is returned as is.

    This is for a tensor that a module stores during `mg.grad`. A plain `detach` would be right for a hidden state.
    But if the tensor caches a function of the weights, the next call would take it for a constant, and silently get
    wrong gradients. The dead end raises an error instead.
    """
    if not isinstance(leaf, Tensor) or node_of(leaf) is None:
        return leaf
    kept = leaf.detach()
    dead_end = Node(kept.id, _STORED, inputs=(), needs=[], attrs={}, output=array_of(kept))
    set_values(kept, array_of(kept), dead_end, None)
    return set_needs_grad(kept, True)


def is_dead_end(node: Node) -> bool:
    """Return whether the node was made by `without_history`."""
    return node.primitive is _STORED


# The op of a node whose inputs have been dropped because only forward mode needed them. No gradient goes through it.
# Its attribute `since` is the tick at which that `jvp` began, so the dropped tape was no older than that.
_FORWARD_ONLY = Primitive(
    "a result of forward mode", families.OPAQUE, None, lambda *args, since: [], reads_inputs=False
)


def make_forward_only(node: Node, keeps_inputs: bool, since: int) -> None:
    """Mark a node whose tangent has been found, and whose inputs need no gradient. See `transforms/forward_mode.py`."""
    node.needs = [False] * len(node.needs)
    if not keeps_inputs:
        node.primitive, node.inputs, node.attrs, node.saved = _FORWARD_ONLY, (), {"since": since}, None


def give_forward_only_node(leaf: Tensor, since: int) -> Node:
    """Turn a leaf into the result of a forward-only node, and return that node."""
    node = Node(leaf.id, _FORWARD_ONLY, inputs=(), needs=[False], attrs={"since": since}, output=array_of(leaf))
    set_values(leaf, array_of(leaf), node, base_of(leaf))
    return node


def tape_between(inputs: list[Tensor], outputs: Iterable[object], since: int) -> tuple[set[Node | Tensor], bool]:
    """Find the part of the tape that leads from `inputs` to `outputs`.

    Args:
        inputs: The variables of the derivative, from `fresh_input`.
        outputs: The function's results. Those that are not tensors, or require no gradient, are ignored.
        since: A value of `tick`, the counter that numbers tensors and nodes, from before the inputs were made. No older
            node can depend on them, so the search stops there.

    Returns:
        The inputs' own nodes or leaves, with every node on a path from an input to an output. Then whether any other
        tensor that requires a gradient lies behind the inputs or the outputs, as `w` does in the example above.
    """
    within: set[Node | Tensor] = {node_or_leaf(x) for x in inputs}
    reads_outside = any(node_of(x) for x in inputs)

    # Walk back from the outputs, and collect every node that they depend on.
    nodes: set[Node] = set()
    pending = [out for out in outputs if isinstance(out, Tensor) and out.requires_grad]
    while pending:
        tensor = pending.pop()
        node = node_of(tensor)
        if (node or tensor) in within or node in nodes:
            continue
        if node is not None and is_dead_end(node):
            _history_is_gone()
        if node is None or node.id < since or is_forward_only(node):
            reads_outside = True
            continue
        nodes.add(node)
        pending += [x for x, needed in zip(unfreed_inputs(node), node.needs) if needed]

    # Then walk forward, from the oldest of those nodes, and keep each node that depends on an input.
    for node in sorted(nodes, key=lambda node: node.id):
        if any(node_or_leaf(x) in within for x in node.inputs or ()):
            within.add(node)
    return within, reads_outside


def unfreed_inputs(node: Node) -> tuple[Tensor, ...]:
    """Return the node's inputs, or raise an error if an earlier backward pass has freed them."""
    if node.inputs is None:
        raise TapeError(
            "An earlier backward() freed this part of the tape.",
            "Pass retain_graph=True to that call, or .detach() a value that is carried from one step to the next.",
        )
    return node.inputs
