"""What the backward sweep does at each node: check the saved inputs, apply the derivative rule, and free the node."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence
from functools import partial

from minigrad.autodiff.accumulation import Part, Total, pieces_through_view, whole
from minigrad.autodiff.saved_inputs import checked_inputs
from minigrad.autodiff.sweep import pull_back
from minigrad.core import Node, Tensor, current, mode
from minigrad.core.kernel_registry import attempt_backward
from minigrad.core.slots import node_or_leaf

Parts = Sequence[Part | None]  # the gradient of each input of a node, or None for an input that needs no gradient
Pairs = Iterable[tuple[Tensor, Part | None]]  # a node's inputs, each with its gradient


class Visitor:
    """Visits the nodes of one sweep. `backward.py` passes its method `visit` to `sweep`.

    Args:
        keep: The nodes whose gradients the caller wants, besides those of the leaves. They are collected in `kept`.
        within: If given, the only nodes and leaves that get a gradient. See `pruning.py`.
        free: Whether each node drops its tensors once it has been visited, which releases their memory.
    """

    def __init__(self, keep: Container[Node | None], within: Container[Node | Tensor] | None, free: bool) -> None:
        self.keep, self.within, self.free = keep, within, free
        self.kept: dict[Node | Tensor, Tensor] = {}
        self._interpreter = current()  # such as the tracer of `mg.jit`. In eager mode, its hooks change nothing.
        self._started_at = self._interpreter.started_at  # the tick at which tracing began, if it has
        # A backward kernel is a shortcut that works on arrays. It records nothing for a second derivative, and a
        # debugging tool cannot see the ops inside it, so it is used only when neither matters.
        self._may_use_kernels = mode.use_kernels and not mode.grad and not self._interpreter.observes_derivatives

    def visit(self, node: Node, total: Total | Tensor) -> Pairs:
        """Given the gradient of the node's result, return each input that needs a gradient, paired with it."""
        inputs = checked_inputs(node, self._started_at)  # raises if they were freed or overwritten
        needs = node.needs
        if self.within is not None:
            needs = [needed and node_or_leaf(x) in self.within for x, needed in zip(inputs, needs)]

        # As a shortcut, the gradient of a slice such as `x.T[i]` passes through the transpose or reshape without being
        # padded with zeros (see `accumulation.py`). Any other gradient takes the `else` branch.
        pieces = pieces_through_view(node, total) if type(total) is Total and node not in self.keep else None
        if pieces:
            pairs: Pairs = self.pass_pieces(node, inputs[0], pieces)
        else:
            grad = whole(total) if isinstance(total, Total) else total
            pairs = itertools.compress(zip(inputs, self.input_gradients(node, needs, grad)), needs)

        if self.free:
            node.inputs = node.output = node.saved = None
            node.attrs = {}
        return pairs

    def pass_pieces(self, view: Node, source: Tensor, pieces: Sequence[Part]) -> list[tuple[Tensor, Part]]:
        """Hand the gradients of slices on to `source`, the input of the reshape or transpose `view`."""
        return [(source, piece) for piece in pieces]

    def input_gradients(self, node: Node, needs: list[bool], grad: Tensor) -> Parts:
        """Call `derivative` by way of the interpreter, so that a tool such as `mg.detect_anomaly` sees the result."""
        if node in self.keep:
            self.kept[node] = grad
        return self._interpreter.pull_back(node, grad, partial(self.derivative, node, needs, grad))

    def derivative(self, node: Node, needs: list[bool], grad: Tensor) -> Parts:
        """Return the inputs' gradients from a backward kernel if the op has one, or else from its derivative rule."""
        from_kernel = attempt_backward(node, needs, grad) if self._may_use_kernels else None
        return from_kernel or pull_back(node, node.inputs or (), needs, grad)
