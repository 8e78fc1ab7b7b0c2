"""Finding the gradient that belongs to each parameter of a model.

`loss.backward()` returns gradients by tensor id, and `mg.grad` returns them nested in the same way as the model.
`match_gradients` accepts both, for an optimizer's step and for `GradientsAccumulator`. This file also has the helpers
for optimizers that hold their own parameters, such as `optim.Adam` and `optim.LBFGS`.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from minigrad.autodiff.conditional_gradients import Conditional
from minigrad.autodiff.grad_adaptor import GradAdaptor, take_entry
from minigrad.autodiff.gradient_maps import Gradients, MultiGradientsParams
from minigrad.autodiff.models import Model, count_members, named_parameters, paired_leaves
from minigrad.core import Tensor, int64
from minigrad.core.errors import MinigradError, ShapeError
from minigrad.core.slots import same_shape_dtype_device
from minigrad.ops.checks import check_range
from minigrad.ops.operands import as_tensor
from minigrad.optim.validation import ConfigError
from minigrad.porting.advice import for_attribute


class NoGradientsError(MinigradError, ValueError, RuntimeError):
    """Raised when none of the gradients that were given belongs to a parameter of the model."""


def model_to_hold(params: Model) -> Model:
    """Return `params` in a form that an optimizer can walk at every step: an iterator becomes a list."""
    model = list(params) if isinstance(params, Iterator) else params
    if isinstance(model, list) and any(map(_is_pytorchs_group, model)):
        advice = for_attribute("opt", "add_param_group")
        raise TypeError(f"Pass the model itself, and add groups after. {advice}")
    if not named_parameters(model):
        raise ValueError("The optimizer got no parameters. Pass the module, or a list of its parameters.")
    return model


def _is_pytorchs_group(item: object) -> bool:
    """Return whether `item` looks like one of PyTorch's parameter groups, such as `{"params": ..., "lr": 0.1}`."""
    return isinstance(item, dict) and "params" in item and any(isinstance(x, numbers.Real) for x in item.values())


def trainable_as_one_vector(model: Model, optimizer_name: str) -> list[Tensor]:
    """Return the parameters that are not frozen, for an optimizer that joins them all. Refuse those of an ensemble."""
    params = [param for _, param in named_parameters(model) if param.requires_grad]
    if any(map(count_members, params)):
        raise ConfigError(
            f"{optimizer_name} searches for one step for all its parameters, so it cannot treat the members of an "
            "ensemble apart.",
            "Run it on each `ensemble[i]`, or use another optimizer.",
        )
    return params


def count_parameters(model: Model) -> str:
    """Return a phrase for a repr, such as "9 parameters in 2 tensors"."""
    sizes = [param.size for _, param in named_parameters(model)]
    noun = "tensor" if len(sizes) == 1 else "tensors"
    return f"{sum(sizes):,} parameters in {len(sizes)} {noun}"


class Matched(NamedTuple):
    """The parameters to update and their gradients, by path."""

    params: dict[str, Tensor]
    grads: dict[str, Tensor]
    # Under `mg.jit`, a branch of `mg.cond` may decide whether a parameter gets a gradient at all. Each such parameter
    # has a boolean tensor here, which says whether it did.
    present_flags: dict[str, Tensor]


def match_gradients(model: Model, given: Any, parameters: list[tuple[str, Tensor]] | None = None) -> Matched:
    """Pair each parameter with its gradient, and leave out the parameters that are frozen or have none.

    Each gradient is converted to its parameter's dtype and device. If no gradient belongs to the model, this raises.

    Args:
        model: The model whose parameters are wanted.
        given: The gradients, either by tensor id or nested in the same way as the model.
        parameters: `named_parameters(model)`, if the caller has it already.
    """
    if parameters is None:
        parameters = named_parameters(model)
    ignore_freezing = False
    if not isinstance(given, (Gradients, MultiGradientsParams, GradAdaptor)):
        # The gradients are nested as the model is. A tied parameter appears at several places, which are added up.
        sums: dict[int, Tensor] = {}
        for key, part in paired_leaves(model, given):
            sums[key] = sums[key] + part if key in sums else part
        given = Gradients(sums)
        # A parameter whose `requires_grad` is false is normally frozen. But `mg.grad` does not need that flag, so a
        # model that is made only of plain tensors without the flag is still trained.
        ignore_freezing = all(type(param) is Tensor and not param.requires_grad for _, param in parameters)

    source = GradAdaptor(given)
    params: dict[str, Tensor] = {}
    grads: dict[str, Tensor] = {}
    present_flags: dict[str, Tensor] = {}
    has_unconditional_gradient = False
    for path, param in parameters:
        grad = take_entry(source, param.id)
        if grad is None:
            continue
        if isinstance(grad, Conditional):
            grad, present_flags[path] = grad
        else:
            has_unconditional_gradient = True
        if not (param.requires_grad or ignore_freezing):
            continue
        if not same_shape_dtype_device(grad, param):
            if grad.shape != param.shape:
                raise ShapeError(f"'{path}' has shape {param.shape}, but its gradient has shape {grad.shape}.")
            grad = as_tensor(grad, param.dtype).to(param.device)
        params[path] = param
        grads[path] = grad

    if not has_unconditional_gradient:
        if not present_flags:
            raise _no_gradients()
        # Only the compiled code will know whether any gradient is present, so the check has to be an op.
        any_present = reduce(operator.or_, present_flags.values())
        check_range(any_present.astype(int64), 1, 1, _no_gradients)
    return Matched(params, grads, present_flags)


def _no_gradients(*value: object) -> Exception:
    """Return the error to raise. `check_range` passes the value that failed its check, which is not needed here."""
    return NoGradientsError(
        "None of these gradients belongs to a parameter of this model.",
        "Are they from another model or a deepcopy? Is every parameter frozen, or are the weights plain tensors "
        "instead of nn.Parameter?",
    )
