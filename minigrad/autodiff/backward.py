"""The ways to start a backward sweep. Each runs `sweep` with a `Visitor`, and packs up what reaches the leaves.

- `backward` is `Tensor.backward`. It checks the seed, and returns a `Gradients` map from tensor id to gradient.
- `gradients` and `gradients_for` serve transforms such as `mg.grad`, which want the gradients of given inputs.
- `cotangents` does the work for all of them. It also chooses between the ordinary sweep and the rare one that needs
  annotations (see `annotations.py`).

A *seed* is a gradient to start from. A tensor's *source* is its node, or the tensor itself if it is a leaf.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from minigrad.autodiff.accumulation import Part
from minigrad.autodiff.annotations import Annotations, Cotangent, annotations_for
from minigrad.autodiff.conditional_gradients import Conditional
from minigrad.autodiff.gradient_maps import Gradients
from minigrad.autodiff.singularities import TensorFacts
from minigrad.autodiff.sweep import sweep
from minigrad.autodiff.visits import Parts, Visitor
from minigrad.core import Node, Tensor, current, using
from minigrad.core.errors import DeviceError, ShapeError, TapeError
from minigrad.core.slots import (
    describe_tensor,
    is_forward_only,
    is_mapped,
    node_of,
    node_or_leaf,
    owner_of,
    same_shape_dtype_device,
    unmapped,
)
from minigrad.ops import copies, views
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import TensorLike, as_tensor, from_data


def cotangents(
    seeds: Sequence[tuple[Tensor, Tensor | Cotangent]],
    keep: Container[Node | None] = (),
    within: Container[Node | Tensor] | None = None,
    free: bool = False,
    facts: Mapping[Node | Tensor, TensorFacts] = {},
) -> Mapping[Node | Tensor, Tensor | Cotangent]:
    """Run one sweep, and return the gradients of the leaves and of the nodes in `keep`, by source.

    If the tape needs annotations, each gradient comes as a `Cotangent`, which holds the gradient together with its
    annotations. Otherwise each comes as a plain tensor.

    Args:
        seeds: Pairs of a tensor and its gradient.
        keep: The nodes whose gradients are wanted too.
        within: If given, the only nodes and leaves to visit. See `pruning.py`.
        free: Whether to free each node after visiting it.
        facts: For the sweep over a loop's body, what is known about the body's inputs. Giving any facts turns the
            annotations on.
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
    """A `Visitor` that also reports each visit to the `Annotations`, which move along with the gradients."""

    def __init__(self, annotations: Annotations, *settings: Any) -> None:
        super().__init__(*settings)
        self._annotations = annotations
        self.cotangents: dict[Node | Tensor, Cotangent] = {}  # the annotated gradients of the nodes in `keep`

    def pass_pieces(self, view: Node, source: Tensor, pieces: Sequence[Part]) -> list[tuple[Tensor, Part]]:
        self._annotations.pass_through_view(view)
        return super().pass_pieces(view, source, pieces)

    def input_gradients(self, node: Node, needs: list[bool], grad: Tensor) -> Parts:
        grad = self._annotations.arrive(node, grad)
        if node in self.keep:
            self.cotangents[node] = self._annotations.cotangent(node, grad)
        return super().input_gradients(node, needs, grad)

    def derivative(self, node: Node, needs: list[bool], grad: Tensor) -> Parts:
        return self._annotations.pull_back(node, needs, grad, partial(super().derivative, node, needs, grad))


def gradients(
    seeds: Sequence[tuple[Tensor, Tensor]],
    keep: Container[Node | None] = (),
    within: Container[Node | Tensor] | None = None,
) -> dict[Node | Tensor, Tensor]:
    """Return the same as `cotangents`, without annotations.

    Under `mg.jit`, a tensor may be used only in the branch of an `mg.cond` that a call does not take. Its gradient is
    then zeros here, with no flag to say that it is absent (see `conditional_gradients.py`).
    """
    found = cotangents(seeds, keep, within)
    return {source: grad.values if isinstance(grad, Cotangent) else grad for source, grad in found.items()}


def gradients_for(
    inputs: Sequence[Tensor], seeds: Sequence[tuple[Tensor, Tensor]], within: Container[Node | Tensor]
) -> list[Tensor]:
    """Return one gradient for each input, in memory of its own. An input that the sweep does not reach gets zeros."""
    found = gradients(seeds, {node_of(x) for x in inputs}, within)
    grads = []
    for x in inputs:
        source = node_or_leaf(x)
        grads.append(found[source].copy() if source in found else zeros_like(x))
    return grads


def backward(
    root: Tensor, seed: TensorLike | None, keep: Iterable[Tensor], retain_graph: bool, create_graph: bool
) -> Gradients:
    """Do the work of `Tensor.backward`, which describes the arguments. `root` is the tensor to differentiate."""
    # This calls `gradient_map`, unless `mg.jit` already knows from an earlier call which ops the sweep would apply.
    return current().as_one_event(gradient_map, root, seed, keep, retain_graph, create_graph)


def gradient_map(
    root: Tensor, seed: TensorLike | None, keep: Iterable[Tensor], retain_graph: bool, create_graph: bool
) -> Gradients:
    """Sweep back from `root`, and return the gradient of each leaf, and of each tensor in `keep`, under its id."""
    grads: dict[int, Tensor] = {}
    flags: dict[int, Tensor] = {}  # whether each gradient exists, if only the compiled code can tell (see `gradients`)
    # Derivative rules are made of ordinary ops. So with `create_graph`, they are recorded on the tape like any others.
    with using(grad=create_graph):
        seeds = [(root, _checked_seed(root, seed))]
        kept_nodes = {node_of(tensor) for tensor in keep}
        if any(node and is_forward_only(node) for node in kept_nodes):
            raise TapeError(
                "mg.jvp and mg.jacfwd keep no tape, so backward() cannot reach a tensor that depends on their inputs.",
                "Take this gradient with mg.grad or mg.vjp.",
            )
        for source, grad in cotangents(seeds, kept_nodes, free=not (retain_graph or create_graph)).items():
            if isinstance(grad, Cotangent):
                grad, present, _ = grad
                if present is not None:
                    # Under `mg.vmap`, all the examples share one map. It has the gradient if any example does.
                    flags[source.id] = unmapped(present).any() if is_mapped(present) else present
            if isinstance(source, Node):
                grads[source.id] = grad
            elif source.id in grads:  # `Module.fork` makes copies of parameters that keep the ids of the originals
                raise TapeError(
                    f"This backward pass reached two tensors with one id: {describe_tensor(source)} and its fork.",
                    "Call backward once per replica, and join the results in a MultiGradientsParams.",
                )
            elif same_shape_dtype_device(grad, source):
                grads[source.id] = grad
            else:
                grads[source.id] = copies.cast(grad, source.dtype).to(source.device)
        grads = _with_own_memory(grads)
        return Gradients(grads | {key: Conditional(grads[key], present) for key, present in flags.items()})


def _checked_seed(root: Tensor, seed: TensorLike | None) -> Tensor:
    """Return the gradient that the sweep starts from: a copy of the user's seed, or by default 1."""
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
        one = from_data(1, root.dtype, root.device)
        return views.reshape(one, root.shape) if root.ndim else one
    grad = as_tensor(seed, root.dtype, root.device)
    if grad.shape != root.shape:
        raise ShapeError(f"The seed has shape {grad.shape}, but must have the tensor's shape, {root.shape}.")
    if grad.device is not root.device:
        raise DeviceError(f"The seed is on '{grad.device}'.", f"Move it with .to('{root.device}').")
    return copies.copy(grad)


def _with_own_memory(grads: dict[int, Tensor]) -> dict[int, Tensor]:
    """Copy each gradient that is a view or is shared, so that a write to one gradient cannot change another.

    For example, the derivative rule of `a + b` hands the same tensor to both `a` and `b`.
    """
    seen: set[int] = set()
    for key, grad in grads.items():
        if owner_of(grad) is not grad or grad.id in seen:
            grads[key] = copies.copy(grad)
        seen.add(grad.id)
    return grads
