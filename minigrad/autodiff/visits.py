"""What the backward sweep does at each node: check it, apply its derivative rule, and free it."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence
from functools import partial

from minigrad.autodiff.accumulation import Part, Total, pieces_before, whole
from minigrad.autodiff.pruning import unfreed_inputs
from minigrad.autodiff.sweep import pull_back
from minigrad.core import Node, Tensor, current, mode
from minigrad.core.errors import JitError, TapeError
from minigrad.core.kernel_registry import attempt_backward
from minigrad.core.slots import mention, node_or_leaf, written_at

Parts = Sequence[Part | None]  # the gradient of each input of a node, or None if it needs none
Pairs = Iterable[tuple[Tensor, Part | None]]  # inputs with their gradients


class Visitor:
    """Visits the nodes of one sweep.

    The gradients of the nodes in `keep` end up in `kept`. If `within` is given, the sweep goes nowhere else.
    With `free`, each node lets go of its tensors once it has been visited.
    """

    def __init__(self, keep: Container[Node | None], within: Container[Node | Tensor] | None, free: bool) -> None:
        self.keep, self.within, self.free = keep, within, free
        self.kept: dict[Node | Tensor, Tensor] = {}
        self._stack = current()
        self._started_at = self._stack.started_at
        # A kernel or a NumPy form leaves no tape, and shows no single ops to an observer.
        self._may_be_fast = mode.use_kernels and not mode.grad and not self._stack.observes_derivatives

    def visit(self, node: Node, total: Total | Tensor) -> Pairs:
        """From all that has arrived at a node, its inputs with their gradients."""
        inputs, needs = _saved_inputs(node, self._started_at), node.needs
        if self.within is not None:
            needs = [needed and node_or_leaf(x) in self.within for x, needed in zip(inputs, needs)]

        if type(total) is Total and node not in self.keep and (pieces := pieces_before(node, total)):
            pairs: Pairs = self.pass_on(node, inputs[0], pieces)
        else:
            grad = whole(total) if isinstance(total, Total) else total
            pairs = itertools.compress(zip(inputs, self.apply_rule(node, needs, grad)), needs)

        if self.free:
            node.inputs, node.output, node.saved, node.attrs = None, None, None, {}
        return pairs

    def pass_on(self, view: Node, source: Tensor, pieces: Sequence[Part]) -> list[tuple[Tensor, Part]]:
        """The gradients of slices go through a reshape or a transpose as they are, so that they stay small."""
        return [(source, piece) for piece in pieces]

    def apply_rule(self, node: Node, needs: list[bool], grad: Tensor) -> Parts:
        if node in self.keep:
            self.kept[node] = grad
        return self._stack.pull_back(node, grad, partial(self.derivative, node, needs, grad))

    def derivative(self, node: Node, needs: list[bool], grad: Tensor) -> Parts:
        """The op's derivative rule, unless a quicker way gives the same."""
        quick = attempt_backward(node, needs, grad) if self._may_be_fast else None
        return quick or pull_back(node, node.inputs or (), needs, grad)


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
