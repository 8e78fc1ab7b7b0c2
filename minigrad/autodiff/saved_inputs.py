"""Checking that a node's inputs still hold what its op saw, before the backward sweep uses them.

A node keeps its input tensors themselves, and not copies. So after `y = w * x`, a write to `w` would make the gradient
of `x` silently wrong. The inputs may also have been freed by an earlier backward pass.
"""

from __future__ import annotations

from minigrad.autodiff.pruning import unfreed_inputs
from minigrad.core import Node, Tensor
from minigrad.core.errors import JitError, TapeError
from minigrad.core.slots import describe_tensor, written_at


def checked_inputs(node: Node, started_at: int) -> tuple[Tensor, ...]:
    """Return the node's inputs, or raise an error that says why its derivative rule cannot use them.

    One counter supplies the ids of nodes and the dates of writes, so comparing them shows which came first.
    `started_at` is that counter's value when the running `mg.jit` trace began, or 0 outside a trace.
    """
    inputs = node.inputs or unfreed_inputs(node)  # this call raises if the inputs have been freed
    if node.id < started_at:
        raise JitError(
            "backward() inside mg.jit reached a result that was computed outside it.",
            "Compute that inside the function, or .detach() it.",
        )
    if node.primitive.reads_inputs:
        for tensor in inputs:
            if written_at(tensor) > node.id:
                raise TapeError(
                    f"The gradient of {node.primitive.name} needs the values that {describe_tensor(tensor)} had in the "
                    "forward pass, but it has been changed since.",
                    "Call backward() before the optimizer step or assignment, or run the forward pass again. To mask "
                    "or rescale a weight inside forward, leave it alone and compute with weight * mask in its place.",
                )
    return inputs
