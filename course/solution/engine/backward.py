"""Lab 3: the backward sweep, and the map in which it collects the gradients."""

from engine import array_ops
from engine.tensors import Tensor, no_grad, tape


class Gradients:
    """A gradient map: the gradient of each tensor, under that tensor's id."""

    def __init__(self) -> None:
        self.by_id: dict[int, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.id in self.by_id

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if tensor.id not in self.by_id:
            raise KeyError(f"Tensor {tensor.id} has no gradient. It requires none, or the result does not use it.")
        return self.by_id[tensor.id]

    def accumulate(self, tensor: Tensor, part: Tensor) -> None:
        """Add `part`, the gradient from one use of `tensor`, to what the map holds for that tensor."""
        # BEGIN TASK 3.3
        if tensor.id in self.by_id:
            part = self.by_id[tensor.id] + part
        self.by_id[tensor.id] = part
        # END TASK


def pull_back(out: Tensor, g: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Given the gradient `g` of `out`, return an `(input, gradient)` pair for each input that requires a gradient."""
    if out.node is None:
        return []
    primitive, inputs, attrs = out.node
    pairs = []
    for x, part in zip(inputs, primitive.vjp(g, out, *inputs, **attrs), strict=True):
        if x.requires_grad:
            # The shapes differ only if the op has broadcast this input, which is the subject of lab 4.
            pairs.append((x, part if part.shape == x.shape else array_ops.sum_to(part, x.shape)))
    return pairs


def sweep(result: Tensor, seed: Tensor) -> Gradients:
    """Return the gradient of each tensor on the tape that requires one, given that `result` has the gradient `seed`."""
    # BEGIN TASK 3.4
    grads = Gradients()
    grads.accumulate(result, seed)
    for out in reversed(tape(result)):
        if out.node is not None:
            for x, part in pull_back(out, grads[out]):
                grads.accumulate(x, part)
    return grads
    # END TASK


def backward(loss: Tensor) -> Gradients:
    """Return the gradients of a loss. The ops of the derivative rules are not recorded."""
    if loss.shape != ():
        raise ValueError(f"backward() needs a single number, but this tensor has the shape {loss.shape}. Sum it first.")
    with no_grad():
        return sweep(loss, Tensor(1.0, device=loss.device))
