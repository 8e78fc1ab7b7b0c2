"""Which parameters an optimizer holds, and which gradient belongs to each."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from minigrad.autodiff.conditional_gradients import Conditional
from minigrad.autodiff.grad_adaptor import GradAdaptor, take_entry
from minigrad.autodiff.gradient_maps import Gradients, MultiGradientsParams
from minigrad.autodiff.models import Model, named_parameters, paired_leaves
from minigrad.core import Tensor, int64
from minigrad.core.errors import MinigradError, ShapeError
from minigrad.core.slots import fits
from minigrad.ops.checks import check_range
from minigrad.ops.operands import as_tensor
from minigrad.porting.advice import for_attribute


class NoGradientsError(MinigradError, ValueError, RuntimeError):
    """Gradients of which none belongs to the parameters."""


def model_to_hold(params: Model) -> Model:
    """`params` in a form that an optimizer can keep and walk at every step."""
    model = list(params) if isinstance(params, Iterator) else params
    if isinstance(model, list) and any(map(_is_pytorchs_group, model)):
        raise TypeError(f"Pass the model itself, and add groups after. {for_attribute('opt', 'add_param_group')}")
    if not named_parameters(model):
        raise ValueError("The optimizer got no parameters. Pass the module, or a list of its parameters.")
    return model


def _is_pytorchs_group(item: object) -> bool:
    return isinstance(item, dict) and "params" in item and any(isinstance(x, numbers.Real) for x in item.values())


def count_parameters(model: Model) -> str:
    sizes = [param.size for _, param in named_parameters(model)]
    return f"{sum(sizes):,} parameters in {len(sizes)} tensor{'s' * (len(sizes) != 1)}"


class Matched(NamedTuple):
    """The parameters to update and their gradients, by path."""

    params: dict[str, Tensor]
    grads: dict[str, Tensor]
    flags: dict[str, Tensor]  # whether the gradient exists, for those where compiled code decides that


def match_gradients(model: Model, given: Any, everything: list[tuple[str, Tensor]] | None = None) -> Matched:
    """`everything` is the model's named parameters, if the caller has found them already."""
    params, found, flags = {}, {}, {}
    is_sure = False  # whether some gradient belongs to the model in every call
    everything, ignore_freezing = named_parameters(model) if everything is None else everything, False
    if not isinstance(given, (Gradients, MultiGradientsParams, GradAdaptor)):
        sums: dict[int, Tensor] = {}
        for key, part in paired_leaves(model, given):
            sums[key] = sums[key] + part if key in sums else part
        given = Gradients(sums)
        # mg.grad needs no requires_grad, so plain tensors that all lack it are not frozen.
        ignore_freezing = all(type(param) is Tensor and not param.requires_grad for _, param in everything)
    grads = GradAdaptor(given)
    for path, param in everything:
        grad = take_entry(grads, param.id)
        if grad is None:
            continue
        if isinstance(grad, Conditional):
            grad, flags[path] = grad
        else:
            is_sure = True
        if not (param.requires_grad or ignore_freezing):
            continue
        if not fits(grad, param):
            if grad.shape != param.shape:
                raise ShapeError(f"'{path}' has shape {param.shape}, but its gradient has shape {grad.shape}.")
            grad = as_tensor(grad, param.dtype).to(param.device)
        params[path], found[path] = param, grad
    if not is_sure:
        if not flags:
            raise _no_gradients()
        check_range(reduce(operator.or_, flags.values()).astype(int64), 1, 1, _no_gradients)
    return Matched(params, found, flags)


def _no_gradients(*value: object) -> Exception:
    return NoGradientsError(
        "None of these gradients belongs to a parameter of this model.",
        "Are they from another model or a deepcopy? Is every parameter frozen, or are the weights plain tensors "
        "instead of nn.Parameter?",
    )
