"""The backward sweep: one loop over the tape, from the newest op to the oldest."""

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
    """From `(tensor, its gradient)` pairs, the gradient of each leaf that they were computed from.

    `visit(node, gradient)` gives such pairs for the node's inputs. It is `pull_back`, with some bookkeeping.
    A `Part` is a gradient, or a `Piece` of one for a slice. A `Total` is the parts that have met at one tensor.
    """
    totals: dict[Node | Tensor, Total | Tensor] = {}  # what has arrived so far
    waiting: list[tuple[int, Node]] = []  # a heap, with the newest node on top

    def send(tensor: Tensor, grad: Part) -> None:
        source = node_or_leaf(tensor)
        if isinstance(source, Node) and source not in totals:
            heapq.heappush(waiting, (-source.id, source))
        if grad.shape != tensor.shape and isinstance(grad, Tensor):
            grad = sum_to(grad, tensor.shape)  # the one place that undoes broadcasting
        totals[source] = add_up(totals.get(source), grad)  # a tensor that was used twice gets two gradients

    for tensor, seed in seeds:
        send(tensor, seed)
    # An op's users are all newer than it is, so the newest waiting node has its whole gradient.
    while waiting:
        _, node = heapq.heappop(waiting)
        for tensor, grad in visit(node, totals.pop(node)):
            if grad is not None:
                send(tensor, grad)
    return {leaf: whole(total) for leaf, total in totals.items()}


def pull_back(node: Node, inputs: Sequence[Tensor], needs: Sequence[bool], grad: Tensor) -> Sequence[Part | None]:
    """One step of the chain rule: from the gradient of an op's result, those of its inputs."""
    out = wrap(node.output, grad.device, node)
    return node.primitive.vjp(needs, grad, out, *inputs, **node.attrs)
