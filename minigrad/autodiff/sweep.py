"""The backward sweep: one loop over the tape, from the newest op to the oldest, that applies the chain rule.

For `loss = (w * x).sum()`, it visits the node of `sum`, then the node of `multiply`, and so reaches the leaf `w`.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence

from minigrad.autodiff.accumulation import Part, Total, add_up, whole
from minigrad.core import Node, Tensor, wrap
from minigrad.core.slots import node_or_leaf
from minigrad.ops.basics import sum_to


def sweep(
    seeds: Iterable[tuple[Tensor, Tensor]],
    visit: Callable[[Node, Total | Tensor], Iterable[tuple[Tensor, Part | None]]],
) -> dict[Node | Tensor, Tensor]:
    """Return the gradient of each leaf, starting from `seeds`: pairs of a tensor and its gradient, such as (loss, 1).

    `visit(node, gradient)` returns such a pair for each input of the node. It is `pull_back`, below, with the
    bookkeeping of `visits.py`. A `Part` is the gradient from one use of a tensor, and a `Total` is a running sum of
    parts. On a first reading, take both for tensors.
    """
    totals: dict[Node | Tensor, Total | Tensor] = {}  # the gradient that each node or leaf has received so far
    waiting: list[tuple[int, Node]] = []  # the nodes still to visit, as a heap with the largest id on top

    def send(tensor: Tensor, grad: Part) -> None:
        source = node_or_leaf(tensor)  # the node that made the tensor, or the tensor itself if it is a leaf
        if isinstance(source, Node) and source not in totals:
            heapq.heappush(waiting, (-source.id, source))
        if grad.shape != tensor.shape and isinstance(grad, Tensor):
            grad = sum_to(grad, tensor.shape)  # the op broadcast this input, so sum over the broadcast axes
        totals[source] = add_up(totals.get(source), grad)  # a tensor that was used twice gets the sum of two parts

    for tensor, seed in seeds:
        send(tensor, seed)
    # Every op that used a node's result is newer than that node. So by the time that a node is the newest one
    # waiting, all those ops have been visited, and the node's gradient is complete.
    while waiting:
        _, node = heapq.heappop(waiting)
        for tensor, grad in visit(node, totals.pop(node)):
            if grad is not None:
                send(tensor, grad)
    # Each node was removed from `totals` when it was visited, so only the leaves remain.
    return {leaf: whole(total) for leaf, total in totals.items()}


def pull_back(node: Node, inputs: Sequence[Tensor], needs: Sequence[bool], grad: Tensor) -> Sequence[Part | None]:
    """Apply the chain rule to one op: given the gradient of its result, return the gradient of each input."""
    out = wrap(node.output, grad.device, node)
    return node.primitive.vjp(needs, grad, out, *inputs, **node.attrs)
