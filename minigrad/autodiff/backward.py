"""`backward`: the sweep with its bookkeeping. It checks, keeps and frees nodes, and lets fast forms step in."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from minigrad.autodiff.annotations import Cotangent, annotations_for
from minigrad.autodiff.conditions import Conditional
from minigrad.autodiff.gradient_maps import Gradients
from minigrad.autodiff.pruning import unfreed_inputs
from minigrad.autodiff.singularities import Facts
from minigrad.autodiff.sweep import pull_back, sweep
from minigrad.autodiff.totals import Total, pieces_before, whole
from minigrad.core import Node, Tensor, current, mode, using
from minigrad.core.errors import DeviceError, JitError, ShapeError, TapeError
from minigrad.core.fast_forms import attempt_backward
from minigrad.core.slots import fits, is_mapped, mention, node_of, node_or_leaf, owner_of, unmapped, written_at
from minigrad.ops import copies, views
from minigrad.ops.operands import TensorLike, as_tensor


def cotangents(
    seeds: Sequence[tuple[Tensor, Tensor | Cotangent]],
    keep: Container[Node | None] = (),
    within: Container[Node | Tensor] | None = None,
    free: bool = False,
    facts: Mapping[Node | Tensor, Facts] = {},
) -> Mapping[Node | Tensor, Tensor | Cotangent]:
    """The gradients of the leaves and of the nodes in `keep`. If `within` is given, nothing else is visited.

    Where the tape needs annotations, each gradient comes as a `Cotangent`. It always does if `facts` are given,
    as they are for the inputs of a loop's body.
    """
    kept: dict[Node | Tensor, Any] = {}
    stack, started_at = current(), current().started_at
    may_be_fast = mode.fast and not mode.grad and not stack.watches_derivatives
    annotations = annotations_for(seeds, keep, within, facts)

    def derivative(node: Node, inputs: Sequence[Tensor], needs: list[bool], grad: Tensor) -> Sequence[Any]:
        return (may_be_fast and attempt_backward(node, needs, grad)) or pull_back(node, inputs, needs, grad)

    def visit(node: Node, total: Any) -> Iterable[tuple[Tensor, Any]]:
        inputs, needs = _saved_inputs(node, started_at), node.needs
        if within is not None:
            needs = [needed and node_or_leaf(x) in within for x, needed in zip(inputs, needs)]
        if type(total) is Total and node not in keep and (pieces := pieces_before(node, total)):
            pairs: Any = [(inputs[0], piece) for piece in pieces]
            if annotations:
                annotations.pass_through_view(node)
        else:
            grad = whole(total) if type(total) is Total else total
            if annotations:
                grad = annotations.arrive(node, grad)
            if node in keep:
                kept[node] = annotations.cotangent(node, grad) if annotations else grad
            rule = partial(derivative, node, inputs, needs, grad)
            if annotations:
                rule = partial(annotations.pull_back, node, needs, grad, rule)
            pairs = itertools.compress(zip(inputs, stack.pull_back(node, grad, rule)), needs)
        if free:
            node.inputs, node.output, node.saved, node.attrs = None, None, None, {}
        return pairs

    if annotations is None:
        leaves = sweep(seeds, visit)  # type: ignore[arg-type]
        return kept | leaves
    leaves = sweep([annotations.start(x, seed) for x, seed in seeds], visit)
    return kept | {leaf: annotations.cotangent(leaf, annotations.arrive(leaf, grad)) for leaf, grad in leaves.items()}


def gradients(
    seeds: Sequence[tuple[Tensor, Tensor]],
    keep: Container[Node | None] = (),
    within: Container[Node | Tensor] | None = None,
) -> dict[Node | Tensor, Tensor]:
    """Just the values of `cotangents`. A gradient that a compiled branch leaves out is zeros."""
    found = cotangents(seeds, keep, within)
    return {source: grad.values if isinstance(grad, Cotangent) else grad for source, grad in found.items()}


def backward(
    root: Tensor, seed: TensorLike | None, keep: Iterable[Tensor], retain_graph: bool, create_graph: bool
) -> Gradients:
    """See `Tensor.backward`."""
    grads: dict[int, Tensor] = {}
    flags: dict[int, Tensor] = {}
    with using(grad=create_graph):
        seeds, kept = [(root, _first_gradient(root, seed))], {node_of(tensor) for tensor in keep}
        for source, grad in cotangents(seeds, kept, free=not (retain_graph or create_graph)).items():
            if isinstance(grad, Cotangent):
                grad, present, _ = grad
                if present is not None:  # under `vmap`, a map has the same keys for all the examples
                    flags[source.id] = unmapped(present).any() if is_mapped(present) else present
            if isinstance(source, Node):
                grads[source.id] = grad
            elif source.id in grads:
                raise TapeError(
                    f"This backward pass reached two tensors with one id: {mention(source)} and its fork.",
                    "Call backward once per replica, and join the results in a MultiGradientsParams.",
                )
            else:
                grads[source.id] = grad if fits(grad, source) else copies.cast(grad, source.dtype).to(source.device)
        grads = _separated(grads)
        return Gradients(grads | {key: Conditional(grads[key], present) for key, present in flags.items()})


def _first_gradient(root: Tensor, seed: TensorLike | None) -> Tensor:
    if not root.requires_grad:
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


def _saved_inputs(node: Node, started_at: int) -> tuple[Tensor, ...]:
    """The node's inputs, provided that they still are what the op saw."""
    inputs = node.inputs or unfreed_inputs(node)
    if node.id < started_at:
        raise JitError(
            "backward() inside mg.jit reached a result that was computed outside it.",
            "Compute that inside the function, or .detach() it.",
        )
    if node.primitive.reads_inputs:
        for tensor in inputs:
            if written_at(tensor) > node.id:
                raise TapeError(
                    f"The gradient of {node.primitive.name} needs the values that {mention(tensor)} had in the "
                    "forward pass, but it has been changed since.",
                    "Call backward() before the optimizer step or assignment, or run the forward pass again.",
                )
    return inputs


def _separated(grads: dict[int, Tensor]) -> dict[int, Tensor]:
    """Give each gradient memory of its own: `a + b` hands one tensor to both `a` and `b`."""
    seen: set[int] = set()
    for key, grad in grads.items():
        if owner_of(grad) is not grad or grad.id in seen:
            grads[key] = copies.copy(grad)
        seen.add(grad.id)
    return grads
