"""Calling rules on parameters, and holding them to their contract."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor, float64, no_grad
from minigrad.core.errors import ShapeError
from minigrad.core.slots import is_scalar, owner_of, set_name, set_scalar
from minigrad.ops.logic import where
from minigrad.ops.operands import as_tensor, scalar
from minigrad.ops.views import alias
from minigrad.optim.base_rule import BaseRule, State

WHAT_A_STEP_CALLS = ("update", "weight_decay", "decoupled_weight_decay", "_members")  # of a config


@no_grad()
def fresh_state(config: BaseRule, path: str, param: Tensor) -> State:
    try:
        first = config.init_state(alias(param))
    except ShapeError as error:
        raise ShapeError(error.problem, error.cure, f"Parameter '{path}':") from None
    if not isinstance(first, dict):
        raise TypeError(f"{type(config).__name__}.init_state must return a dict, not {type(first).__name__}.")
    state = {name: _owned(value, param) for name, value in first.items()}
    for name, tensor in state.items():
        set_name(tensor, f"{path}.{name}")
    return state


def _owned(value: Any, param: Tensor) -> Tensor:
    """An entry of `init_state` as a tensor of the adaptor's own. Numbers and counts become scalars."""
    is_number = isinstance(value, (int, float))
    tensor = Tensor(value, float64 if isinstance(value, float) else None, param.device)
    is_count = not tensor.ndim and tensor.dtype.kind == "i"
    return set_scalar(tensor, is_number or is_count or (isinstance(value, Tensor) and is_scalar(value)))


def _without_subnormals(value: Tensor) -> Tensor:
    """A dead unit's momentum decays into the subnormal numbers and stays, and some processors crawl on those."""
    return where(abs(value) < float(np.finfo(value.dtype).tiny), 0, value)


class Update(NamedTuple):
    """One parameter's part in a step."""

    config: BaseRule
    scale: float  # of the rate
    path: str
    param: Tensor
    grad: Tensor
    state: State
    flush: bool  # whether subnormal numbers in the state become zero
    is_settled: bool  # whether the config is likely to serve the next step too, so that preparing for it pays
    present: Tensor | None = None  # whether there is a gradient at all, if a compiled branch decides that

    def assignments(self, rate: float | Tensor) -> list[tuple[Tensor, Tensor]]:
        targets, lr = [self.param, *self.state.values()], scalar(rate if self.scale == 1 else rate * self.scale)
        return list(zip(targets, self.new_values(lr, self.grad, *targets)))

    def new_values(self, lr: Tensor, grad: Tensor, *targets: Tensor) -> list[Tensor]:
        """Run the rule on the parameter and its state, and check what it returns."""
        config, rule = self.config, f"{type(self.config).__name__}.update"
        # The rule gets views, so that `param -= ...` in it only rebinds.
        grad, param, *state = (set_scalar(alias(x), is_scalar(x)) for x in (grad, *targets))
        if config.weight_decay and not config.decoupled_weight_decay:
            grad = grad + config.weight_decay * param
        result = config.update(lr, param, grad, dict(zip(self.state, state)))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(f"{rule} must return (new parameter, dict of new state), not {type(result).__name__}.")
        if result[1].keys() != self.state.keys():
            raise ValueError(f"{rule} returned the state {list(result[1])}, but init_state made {list(self.state)}.")

        values, returned = [], [result[0], *(result[1][key] for key in self.state)]
        for name, target, new in zip([self.path, *self.state], targets, returned):
            value = as_tensor(new, target.dtype, target.device)
            if value.shape != target.shape:
                raise ShapeError(f"{rule} turned '{name}' from shape {target.shape} into {value.shape}.")
            if target.dtype.kind != "f" and as_tensor(new).dtype.kind == "f":
                raise TypeError(
                    f"{rule} returned floats for '{name}', which init_state made an integer. Start it at 0.0."
                )
            if self.flush and target is not targets[0] and target.ndim and target.dtype.kind == "f":
                value = _without_subnormals(value)
            # A rule may hand back what it was given, such as the old parameter, which is about to change.
            is_alias = any(owner_of(value) is owner_of(other) for other in targets)
            values.append(value.copy() if is_alias else value)
        return values


class Notes(dict[Any, Any]):
    """Where a fast form keeps what it has prepared for one optimizer. A copy starts afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Notes, ()


def assignments_of(updates: list[Update], rate: float | Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each parameter and each entry of its state, with its new value.

    Its fast form also takes the step count and the optimizer's `Notes`. It writes the values, counts the step, and
    says whether it did.
    """
    return [pair for update in updates for pair in _if_due(update, rate)]


def _if_due(update: Update, rate: float | Tensor) -> list[tuple[Tensor, Tensor]]:
    pairs, flag = update.assignments(rate), update.present
    return pairs if flag is None else [(old, where(flag.to(old.device), new, old)) for old, new in pairs]
