"""`backward`: starting a sweep from its seeds, and turning what reaches the leaves into a gradient map."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from minigrad.autodiff.accumulation import Part
from minigrad.autodiff.annotations import Annotations, Cotangent, annotations_for
from minigrad.autodiff.conditional_gradients import Conditional
from minigrad.autodiff.gradient_maps import Gradients
from minigrad.autodiff.singularities import Facts
from minigrad.autodiff.sweep import sweep
from minigrad.autodiff.visits import Parts, Visitor
from minigrad.core import Node, Tensor, current, using
from minigrad.core.errors import DeviceError, ShapeError, TapeError
from minigrad.core.slots import fits, is_mapped, mention, node_of, node_or_leaf, owner_of, unmapped
from minigrad.ops import copies, views
from minigrad.ops.creation import zeros_like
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
    annotations = annotations_for(seeds, keep, within, facts)
    if annotations is None:
        visitor = Visitor(keep, within, free)
        leaves = sweep(seeds, visitor.visit)  # type: ignore[arg-type]
        return visitor.kept | leaves
    annotated = _AnnotatedVisitor(annotations, keep, within, free)
    leaves = sweep([annotations.start(x, seed) for x, seed in seeds], annotated.visit)
    found = {leaf: annotations.cotangent(leaf, annotations.arrive(leaf, grad)) for leaf, grad in leaves.items()}
    return annotated.cotangents | found


class _AnnotatedVisitor(Visitor):
    """For the few tapes on which more than the gradients has to travel."""

    def __init__(self, annotations: Annotations, *settings: Any) -> None:
        super().__init__(*settings)
        self._annotations = annotations
        self.cotangents: dict[Node | Tensor, Cotangent] = {}  # in place of `kept`

    def pass_on(self, view: Node, source: Tensor, pieces: Sequence[Part]) -> list[tuple[Tensor, Part]]:
        self._annotations.pass_through_view(view)
        return super().pass_on(view, source, pieces)

    def apply_rule(self, node: Node, needs: list[bool], grad: Tensor) -> Parts:
        grad = self._annotations.arrive(node, grad)
        if node in self.keep:
            self.cotangents[node] = self._annotations.cotangent(node, grad)
        return super().apply_rule(node, needs, grad)

    def derivative(self, node: Node, needs: list[bool], grad: Tensor) -> Parts:
        return self._annotations.pull_back(node, needs, grad, partial(super().derivative, node, needs, grad))


def gradients(
    seeds: Sequence[tuple[Tensor, Tensor]],
    keep: Container[Node | None] = (),
    within: Container[Node | Tensor] | None = None,
) -> dict[Node | Tensor, Tensor]:
    """Just the values of `cotangents`. A gradient that a compiled branch leaves out is zeros."""
    found = cotangents(seeds, keep, within)
    return {source: grad.values if isinstance(grad, Cotangent) else grad for source, grad in found.items()}


def gradients_for(
    inputs: Sequence[Tensor], seeds: Sequence[tuple[Tensor, Tensor]], within: Container[Node | Tensor]
) -> list[Tensor]:
    """One gradient for each input, in memory of its own. An input that the seeds do not reach gets zeros."""
    found = gradients(seeds, {node_of(x) for x in inputs}, within)
    return [found[source].copy() if (source := node_or_leaf(x)) in found else zeros_like(x) for x in inputs]


def backward(
    root: Tensor, seed: TensorLike | None, keep: Iterable[Tensor], retain_graph: bool, create_graph: bool
) -> Gradients:
    """See `Tensor.backward`."""
    return current().as_one_event(gradient_map, root, seed, keep, retain_graph, create_graph)


def gradient_map(
    root: Tensor, seed: TensorLike | None, keep: Iterable[Tensor], retain_graph: bool, create_graph: bool
) -> Gradients:
    """Sweep from `root`, and file the gradient of each leaf under its id."""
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


def _separated(grads: dict[int, Tensor]) -> dict[int, Tensor]:
    """Give each gradient memory of its own: `a + b` hands one tensor to both `a` and `b`."""
    seen: set[int] = set()
    for key, grad in grads.items():
        if owner_of(grad) is not grad or grad.id in seen:
            grads[key] = copies.copy(grad)
        seen.add(grad.id)
    return grads
