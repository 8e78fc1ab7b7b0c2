"""What the two ways to write a derivative rule of your own, `mg.custom_op` and `mg.custom_vjp`, need of autodiff."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from minigrad.core import Tensor, mode
from minigrad.core.errors import ShapeError
from minigrad.core.slots import is_weak_scalar, set_needs_grad, set_weak_scalar
from minigrad.ops.copies import copy
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import broadcasts_to

Tensors = Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class CustomRule:
    """The derivative rule of one call of an `mg.custom_vjp` function.

    The op in `transforms/attached_rules.py` takes the *values* that the function has computed, followed by the tensors
    that the rule needs, and returns the values unchanged. The rule is an attribute of that op. It does not change the
    op's results, so `graph/cache_key.py` ignores it when it looks for code that is already compiled.
    """

    name: str  # The name of the user's function, for messages.
    value_count: int  # How many of the op's inputs are values to return. The others are the rule's inputs.
    # compute(inputs) computes the values again from the rule's inputs, with this same rule attached. `gradcheck` uses
    # it.
    compute: Callable[[Tensors], Tensors]
    # pull_back(needs, gradients of the values, inputs) returns the needed gradients, by the position of the input.
    # `needs[i]` says whether the rule's input i needs a gradient.
    pull_back: Callable[[Sequence[bool], Tensors, Tensors], dict[int, Tensor]]
    # Whether `pull_back` is known to be linear in the gradients, as it is in our own solvers. Forward mode needs that.
    is_linear: bool = False


def private_copy(x: Tensor) -> Tensor:
    """Return a copy of `x` to hand to a user's derivative rule.

    One gradient may be on its way to several ops, and an input may be read again later. With copies, a rule that writes
    into its arguments, as in `g[x < 0] = 0`, can spoil neither.
    """
    result = set_weak_scalar(copy(x), is_weak_scalar(x))
    # Off the tape, a copy would forget that it requires a gradient, and a rule may ask that in order to skip work.
    return result if mode.grad else set_needs_grad(result, x.requires_grad)


class GradientShapeError(ShapeError):
    """A user's derivative rule has returned a gradient whose shape is not that of its input.

    `gradcheck` reads the attribute `mistake`: "broadcast", "transpose", "axis" or "shape".
    """

    mistake = "shape"


def checked_gradient(grad: TensorLike, x: Tensor, rule_name: str, input_name: str) -> Tensor:
    """Return what a user's derivative rule gave for the input `x`, as a new tensor with the dtype and device of `x`."""
    # The copy keeps the gradient safe from a rule that holds on to its result and reuses that memory.
    checked = as_tensor(grad, x.dtype, x.device).copy()
    if checked.shape == x.shape:
        return checked
    if checked.shape[::-1] == x.shape:
        mistake, fix = "transpose", "It is probably transposed."
    elif checked.size > x.size and broadcasts_to(x.shape, checked.shape):
        mistake, fix = "broadcast", "Sum it over the broadcast axes."
    elif checked.size == x.size:
        mistake, fix = "shape", "Reshape it to the shape of the input."
    else:
        is_summed_otherwise = checked.ndim == x.ndim
        mistake = "axis" if is_summed_otherwise else "shape"
        fix = "Check the axes that it is summed over, and repeat it along any that the forward sums."
    problem = f"{rule_name} returned shape {checked.shape} for {input_name}, which has shape {x.shape}."
    error = GradientShapeError(problem, fix)
    error.mistake = mistake
    raise error
