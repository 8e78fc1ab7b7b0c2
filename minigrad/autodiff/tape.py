"""The backward sweep: one loop over the tape, from the newest op to the oldest."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.autodiff.gradients import Gradients
from minigrad.core import tensors
from minigrad.core.device import CPU, QUIET
from minigrad.core.errors import DeviceError, JitError, ShapeError, TapeError
from minigrad.core.modes import grad_mode, is_plain, mode
from minigrad.core.primitive import Node, apply
from minigrad.ops import arithmetic, copies, indexing, reductions, views
from minigrad.ops.operands import TensorLike, as_tensor

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor


def sweep(
    seeds: Iterable[tuple[Tensor, Tensor]],
    keep: Container[Node | None] = (),
    within: Container[Node | Tensor] | None = None,
    free: bool = False,
) -> dict[Node | Tensor, Tensor]:
    """From `(tensor, its gradient)` pairs, the gradients of the leaves and of the nodes in `keep`.

    If `within` is given, only those nodes and leaves are visited.
    """
    # All keyed by the identity of a node or a leaf; ids only label the results.
    totals: dict[Node | Tensor, Tensor | None] = {}
    pieces: dict[Node | Tensor, list[indexing.Piece]] = {}  # the gradients of slices, which stay small until needed
    kept: dict[Node | Tensor, Tensor] = {}
    waiting: list[tuple[int, Node]] = []
    on_arrays = not mode.grad and is_plain(CPU)  # nothing needs to see the ops inside a derivative

    def send(grad: Tensor | indexing.Piece, tensor: Tensor) -> None:
        node = tensor._node
        key = node or tensor
        if node and key not in totals:
            heapq.heappush(waiting, (-node.id, node))
        total = totals.setdefault(key)
        if isinstance(grad, indexing.Piece):
            pieces.setdefault(key, []).append(grad)
            return
        if grad._data.shape != tensor._data.shape:
            grad = reductions.sum_to(grad, tensor.shape)  # the one place that undoes broadcasting
        totals[key] = grad if total is None else apply(arithmetic.ADD, total, grad)

    def finish(key: Node | Tensor) -> Tensor:
        total = totals.pop(key)
        for part in indexing.gather_pieces(pieces.pop(key)) if key in pieces else ():
            total = part if total is None else total + part
        assert total is not None
        return total

    for tensor, seed in seeds:
        send(seed, tensor)
    # An op's users are all newer than it is, so the newest waiting node has its whole gradient.
    while waiting:
        _, node = heapq.heappop(waiting)
        inputs, needs = _saved_inputs(node), node.needs
        if within is not None:
            needs = [needed and (x._node or x) in within for x, needed in zip(inputs, needs)]
        if totals[node] is None and node not in keep and (earlier := indexing.pieces_before(node, pieces[node])):
            del totals[node], pieces[node]
            for piece in earlier:  # they stay small on their way through a view
                send(piece, inputs[0])
        else:
            grad = finish(node)
            if node in keep:
                kept[node] = grad
            parts = _pull_back_arrays(node, needs, grad, inputs) if on_arrays else None
            for tensor, needed, part in zip(inputs, needs, parts or _pull_back(node, needs, grad, inputs)):
                if needed and part is not None:
                    send(part, tensor)
        if free:
            node.inputs, node.output, node.saved, node.attrs = None, None, None, {}
    return kept | {leaf: finish(leaf) for leaf in list(totals)}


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
                    f"This backward pass reached two tensors with one id: {source._describe()} and its fork.",
                    "Call backward once per replica, and join the results in a MultiGradientsParams.",
                )
            else:
                grads[source.id] = copies.to(as_tensor(grad, source._data.dtype), source.device)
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
                f"backward() needs a scalar, but this tensor has shape {root.shape}.",
                "Reduce it with .sum() or .mean(), or pass a seed of that shape.",
            )
        one = as_tensor(1, root.dtype, root.device)
        return views.reshape(one, root.shape) if root.ndim else one
    grad = as_tensor(seed, root.dtype, root.device)
    if grad.shape != root.shape:
        raise ShapeError(f"The seed has shape {grad.shape}, but must have the tensor's shape, {root.shape}.")
    if grad.device is not root.device:
        raise DeviceError(f"The seed is on '{grad.device}'.", f"Move it with .to('{root.device}').")
    return copies.copy(grad)


def unfreed_inputs(node: Node) -> tuple[Tensor, ...]:
    if node.inputs is None:
        raise TapeError(
            "An earlier backward() freed this part of the tape.",
            "Pass retain_graph=True to that call, or .detach() a value that is carried from one step to the next.",
        )
    return node.inputs


def _saved_inputs(node: Node) -> tuple[Tensor, ...]:
    """The node's inputs, provided that they still are what the op saw."""
    inputs = unfreed_inputs(node)
    if mode.recorder is not None and node.id < mode.recorder.started_at:
        raise JitError(
            "backward() inside mg.jit reached a result that was computed outside it.",
            "Compute that inside the function, or .detach() it.",
        )
    if node.primitive.reads_inputs:
        for tensor in inputs:
            if (tensor if tensor._base is None else tensor._base)._written_at > node.id:
                raise TapeError(
                    f"The gradient of {node.primitive.name} needs the values that {tensor._describe()} had in the "
                    "forward pass, but it has been changed since.",
                    "Call backward() before the optimizer step or assignment, or run the forward pass again.",
                )
    return inputs


def _pull_back(node: Node, needs: list[bool], grad: Tensor, inputs: tuple[Tensor, ...]) -> Iterable[Any]:
    assert node.primitive.vjp is not None, f"{node.primitive.name} gives floats, so it needs a derivative"
    out = tensors.wrap(node.output, grad.device)
    out._node, out._requires_grad = node, True
    derivative = partial(node.primitive.vjp, needs, grad, out, *inputs, **node.attrs)
    return derivative() if mode.observer is None else mode.observer.pull_back(node, grad, derivative)


def _pull_back_arrays(node: Node, needs: list[bool], grad: Tensor, inputs: tuple[Tensor, ...]) -> list[Any] | None:
    """The same as `_pull_back` but faster, if the primitive knows how."""
    array_vjp, device, wrap = node.primitive.array_vjp, grad.device, tensors.wrap
    if array_vjp is None or device.kind != "cpu" or not inputs[0]._data.ndim:
        return None
    arrays = [x._data for x in inputs]
    parts = QUIET.copy().run(array_vjp, needs, grad._data, node.output, node.saved, *arrays, **node.attrs)
    if parts is None:
        return None
    return [None if part is None else wrap(np.ascontiguousarray(part), device) for part in parts]


def _separated(grads: dict[int, Tensor]) -> dict[int, Tensor]:
    """Give each gradient memory of its own: `a + b` hands one tensor to both `a` and `b`."""
    seen: set[int] = set()
    for key, grad in grads.items():
        if grad._base is not None or grad.id in seen:
            grads[key] = copies.copy(grad)
        seen.add(grad.id)
    return grads
