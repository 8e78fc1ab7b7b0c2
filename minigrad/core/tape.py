"""The backward sweep: one loop over the tape, from the newest op to the oldest."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from minigrad.core import tensors
from minigrad.core.device import QUIET
from minigrad.core.errors import DeviceError, JitError, ShapeError, TapeError
from minigrad.core.gradients import Gradients
from minigrad.core.modes import grad_mode, is_plain, mode
from minigrad.core.operands import TensorLike, as_tensor
from minigrad.core.ops import copies, indexing, reductions, views
from minigrad.core.primitive import Node, dense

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


def sweep(
    seeds: Iterable[tuple[Tensor, Tensor]],
    keep: Container[Node | None] = (),
    within: Container[Node | Tensor] | None = None,
    free: bool = False,
) -> dict[Node | Tensor, Tensor]:
    """From `(tensor, its gradient)` pairs, the gradients of the leaves and of the nodes in `keep`.

    If `within` is given, only those nodes and leaves are visited.
    """
    found: dict[Node | Tensor, Tensor] = {}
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

    for tensor, seed in seeds:
        send(seed, tensor)
    # An op's users are all newer than it is, so the newest waiting node has its whole gradient.
    while waiting:
        _, node = heapq.heappop(waiting)
        total = totals.pop(node)
        inputs, needs = _saved_inputs(node), node.needs
        if within is not None:
            needs = [needed and (x._node or x) in within for x, needed in zip(inputs, needs)]
        if total.dense is None and node not in keep and (pieces := indexing.pieces_before(node, total.pieces)):
            for piece in pieces:  # they stay small on their way through a view
                send(piece, inputs[0])
        else:
            grad = total.finish()
            if node in keep:
                found[node] = grad
            for tensor, needed, part in zip(inputs, needs, _pull_back(node, needs, grad, inputs)):
                if needed and part is not None:
                    send(part, tensor)
        if free:
            node.inputs, node.output, node.saved, node.attrs = None, None, None, {}
    return found | {leaf: total.finish() for leaf, total in totals.items()}


def backward(
    root: Tensor, seed: TensorLike | None, keep: Iterable[Tensor], retain_graph: bool, create_graph: bool
) -> Gradients:
    """See `Tensor.backward`."""
    grads: dict[int, Tensor] = {}
    with grad_mode(create_graph):
        seeds, kept = [(root, _first_gradient(root, seed))], {tensor._node for tensor in keep}
        for source, grad in sweep(seeds, kept, free=not (retain_graph or create_graph)).items():
            if isinstance(source, Node):
                grads[source.id] = grad
            elif source.id in grads:
                raise TapeError(
                    f"This backward pass reached two tensors with one id: {source._describe()} and its fork. "
                    "Call backward once per replica, and join the results in a MultiGradientsParams."
                )
            else:
                grads[source.id] = copies.to(copies.cast(grad, source.dtype), source.device)
        return Gradients(_separated(grads))


def between(inputs: list[Tensor], outputs: list[Any], since: int) -> tuple[set[Node | Tensor], bool]:
    """The part of the tape between the inputs and the outputs, and whether they need any other gradient.

    The inputs were made after the tick `since`, so older nodes cannot depend on them.
    """
    within: set[Node | Tensor] = {x._node or x for x in inputs}
    reads_outside = any(x._node for x in inputs)
    nodes: set[Node] = set()
    pending = [out for out in outputs if isinstance(out, tensors.Tensor) and out._requires_grad]
    while pending:
        tensor = pending.pop()
        node = tensor._node
        if (node or tensor) in within or node in nodes:
            continue
        if node is None or node.id < since:
            reads_outside = True
            continue
        nodes.add(node)
        pending += [x for x, needed in zip(unfreed_inputs(node), node.needs) if needed]
    for node in sorted(nodes, key=lambda node: node.id):
        if any((x._node or x) in within for x in node.inputs or ()):
            within.add(node)
    return within, reads_outside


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


def unfreed_inputs(node: Node) -> tuple[Tensor, ...]:
    if node.inputs is None:
        raise TapeError(
            "An earlier backward() freed this part of the tape. Pass retain_graph=True to that call, "
            "or .detach() a value that is carried from one step to the next."
        )
    return node.inputs


def _saved_inputs(node: Node) -> tuple[Tensor, ...]:
    """The node's inputs, provided that they still are what the op saw."""
    inputs = unfreed_inputs(node)
    if mode.recorder is not None and node.id < mode.recorder.started_at:
        raise JitError(
            "backward() inside mg.jit reached a result that was computed outside it. "
            "Compute that inside the function, or .detach() it."
        )
    if node.primitive.reads_inputs:
        for tensor in inputs:
            if tensor._owner._written_at > node.id:
                raise TapeError(
                    f"The gradient of {node.primitive.name} needs the values that {tensor._describe()} had in "
                    "the forward pass, but it has been changed since. Call backward() before the "
                    "optimizer step or assignment, or run the forward pass again."
                )
    return inputs


def _pull_back(node: Node, needs: list[bool], grad: Tensor, inputs: tuple[Tensor, ...]) -> Iterable[Any]:
    on_arrays, device = node.primitive.array_vjp, grad.device
    if on_arrays is not None and not mode.grad and is_plain(device):
        arrays = [x._data for x in inputs]
        parts = QUIET.copy().run(on_arrays, needs, grad._data, node.output, node.saved, *arrays, **node.attrs)
        if parts is not None:
            return [None if part is None else tensors.wrap(dense(device, part), device) for part in parts]
    assert node.primitive.vjp is not None, f"{node.primitive.name} gives floats, so it needs a derivative"
    out = tensors.wrap(node.output, device)
    out._node, out._requires_grad = node, True
    derivative = partial(node.primitive.vjp, needs, grad, out, *inputs, **node.attrs)
    return derivative() if mode.observer is None else mode.observer.pull_back(node, grad, derivative)


def _separated(grads: dict[int, Tensor]) -> dict[int, Tensor]:
    """Give each gradient memory of its own: `a + b` hands one tensor to both `a` and `b`."""
    seen: set[int] = set()
    for key, grad in grads.items():
        if grad._base is not None or grad.id in seen:
            grads[key] = copies.copy(grad)
        seen.add(grad.id)
    return grads
