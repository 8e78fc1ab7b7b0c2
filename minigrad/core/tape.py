"""The backward sweep: one loop over the tape, from the newest op to the oldest."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from minigrad.core import tensors
from minigrad.core.errors import DeviceError, JitError, ShapeError, TapeError
from minigrad.core.gradients import Gradients
from minigrad.core.modes import grad_mode, mode
from minigrad.core.operands import TensorLike, as_tensor
from minigrad.core.ops import copies, indexing, reductions, views
from minigrad.core.primitive import Node

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor


class _Total:
    """The gradient of one node or leaf, as its parts arrive."""

    __slots__ = ("dense", "pieces")

    def __init__(self) -> None:
        self.dense: Tensor | None = None
        self.pieces: list[indexing.Piece] = []

    def add(self, grad: Tensor | indexing.Piece, tensor: Tensor) -> None:
        if isinstance(grad, indexing.Piece):
            self.pieces.append(grad)
            return
        if grad.shape != tensor.shape:
            grad = reductions.sum_to(grad, tensor.shape)  # the one place that undoes broadcasting
        self.dense = grad if self.dense is None else self.dense + grad

    def finish(self) -> Tensor:
        parts = indexing.gather_pieces(self.pieces) if self.pieces else []
        if self.dense is not None:
            parts.append(self.dense)
        return sum(parts[1:], parts[0])


def backward(
    root: Tensor, seed: TensorLike | None, keep: Iterable[Tensor], retain_graph: bool, create_graph: bool
) -> Gradients:
    """See `Tensor.backward`."""
    kept = {tensor._node for tensor in keep}
    found: dict[int, Tensor] = {}
    totals: dict[Node | Tensor, _Total] = {}  # keyed by identity; ids only label the results
    waiting: list[tuple[int, Node]] = []

    def send(grad: Tensor | indexing.Piece, tensor: Tensor) -> None:
        node = tensor._node
        total = totals.get(node or tensor)
        if total is None:
            total = totals[node or tensor] = _Total()
            if node:
                heapq.heappush(waiting, (-node.id, node))
        total.add(grad, tensor)

    with grad_mode(create_graph):
        send(_first_gradient(root, seed), root)
        # An op's users are all newer than it is, so the newest waiting node has its whole gradient.
        while waiting:
            _, node = heapq.heappop(waiting)
            grad = totals.pop(node).finish()
            if node in kept:
                found[node.id] = grad
            inputs = _saved_inputs(node)
            for tensor, needed, part in zip(inputs, node.needs, _pull_back(node, grad, inputs)):
                if needed and part is not None:
                    send(part, tensor)
            if not (retain_graph or create_graph):
                node.inputs, node.output, node.attrs = None, None, {}

        for leaf, total in totals.items():
            assert not isinstance(leaf, Node)
            if leaf.id in found:
                raise TapeError(
                    f"This backward pass reached two tensors with one id: {leaf._describe()} and its fork. "
                    "Call backward once per replica, and join the results in a MultiGradientsParams."
                )
            found[leaf.id] = copies.to(copies.cast(total.finish(), leaf.dtype), leaf.device)
        return Gradients(_separated(found))


def _first_gradient(root: Tensor, seed: TensorLike | None) -> Tensor:
    if not root._requires_grad:
        raise TapeError(
            "This tensor has no gradients: nothing it was computed from has requires_grad=True, "
            "or it was computed under mg.no_grad()."
        )
    if seed is None:
        if root.size != 1:
            raise TapeError(
                f"backward() needs a scalar, but this tensor has shape {root.shape}. "
                "Reduce it with .sum() or .mean(), or pass a seed of that shape."
            )
        return views.reshape(as_tensor(1, root.dtype, root.device), root.shape)
    grad = as_tensor(seed, root.dtype, root.device)
    if grad.shape != root.shape:
        raise ShapeError(f"The seed has shape {grad.shape}, but must have the tensor's shape, {root.shape}.")
    if grad.device is not root.device:
        raise DeviceError(f"The seed is on '{grad.device}'. Move it with .to('{root.device}').")
    return copies.copy(grad)


def _saved_inputs(node: Node) -> tuple[Tensor, ...]:
    """The node's inputs, provided that they still are what the op saw."""
    if node.inputs is None:
        raise TapeError(
            "An earlier backward() freed this part of the tape. Pass retain_graph=True to that call, "
            "or .detach() a value that is carried from one step to the next."
        )
    if mode.recorder is not None and node.id < mode.recorder.started_at:
        raise JitError(
            "backward() inside mg.jit reached a result that was computed outside it. "
            "Compute that inside the function, or .detach() it."
        )
    if node.primitive.reads_inputs:
        for tensor in node.inputs:
            if tensor._owner._written_at > node.id:
                raise TapeError(
                    f"The gradient of {node.primitive.name} needs the values that {tensor._describe()} had in "
                    "the forward pass, but it has been changed since. Call backward() before the "
                    "optimizer step or assignment, or run the forward pass again."
                )
    return node.inputs


def _pull_back(node: Node, grad: Tensor, inputs: tuple[Tensor, ...]) -> Iterable[Any]:
    assert node.primitive.vjp is not None, f"{node.primitive.name} gives floats, so it needs a derivative"
    out = tensors.wrap(node.output, grad.device)
    out._node, out._requires_grad = node, True
    return node.primitive.vjp(node.needs, grad, out, *inputs, **node.attrs)


def _separated(grads: dict[int, Tensor]) -> dict[int, Tensor]:
    """Give each gradient memory of its own: `a + b` hands one tensor to both `a` and `b`."""
    seen: set[int] = set()
    for key, grad in grads.items():
        if grad._base is not None or grad.id in seen:
            grads[key] = copies.copy(grad)
        seen.add(grad.id)
    return grads
