"""Calling a config's update rule (`init_state` and `update`) on a parameter, and checking what it returns.

`OptimizerAdaptor` makes one `Update` for each parameter, and `assignments_of` turns those into the values to write.
Users write update rules too, so nothing is taken on trust: an update rule cannot change a parameter by accident, and a
result of the wrong form raises before anything has been written.

A "scalar" here is a 0-d tensor that acts like a Python number: it computes in 64 bits, but does not widen the tensors
that it is combined with. An `alias` is a new tensor on the same memory, on which `+=` rebinds the name and does not
write.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor, float64, no_grad
from minigrad.core.errors import ShapeError
from minigrad.core.slots import is_weak_scalar, owner_of, set_name, set_weak_scalar
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, scalar
from minigrad.ops.views import alias, alias_keeping_weak_scalar
from minigrad.optim.base_rule import BaseRule, State

# The attributes of a config that `Update.new_values` uses. If `graph/purity.py` can prove that they depend on nothing
# but their arguments and constants, one trace of the update rule serves every step.
CONFIG_ATTRIBUTES_USED_BY_A_STEP = ("update", "weight_decay", "decoupled_weight_decay", "_member_configs")


@no_grad()
def call_init_state(config: BaseRule, path: str, param: Tensor) -> State:
    """Return `config.init_state(param)` as new tensors, each named after the parameter, as in "0.weight.m"."""
    try:
        initial = config.init_state(alias(param))
    except ShapeError as error:
        raise ShapeError(error.problem, error.cure, f"Parameter '{path}':") from None
    if not isinstance(initial, dict):
        raise TypeError(f"{type(config).__name__}.init_state must return a dict, not {type(initial).__name__}.")
    state = {name: _as_state_tensor(value, param) for name, value in initial.items()}
    for name, tensor in state.items():
        set_name(tensor, f"{path}.{name}")
    return state


def _as_state_tensor(value: TensorLike, param: Tensor) -> Tensor:
    """Copy one value from `init_state` into a tensor that only the optimizer holds. Numbers and counts are scalars."""
    is_number = isinstance(value, (int, float))
    tensor = Tensor(value, float64 if isinstance(value, float) else None, param.device)
    is_count = not tensor.ndim and tensor.dtype.kind == "i"
    was_scalar = isinstance(value, Tensor) and is_weak_scalar(value)
    return set_weak_scalar(tensor, is_number or is_count or was_scalar)


def _without_subnormals(value: Tensor) -> Tensor:
    """Return `value` with zeros in place of subnormal numbers, which in float32 are those below about 1e-38.

    The momentum of a unit whose gradient stays zero decays into the subnormal numbers and stays there, and some
    processors are very slow on those.
    """
    return where(abs(value) < float(np.finfo(value.dtype).tiny), 0, value)


class Update(NamedTuple):
    """All that is needed to update one parameter in one step."""

    config: BaseRule
    scale: float  # the `lr_scale` of the parameter's group, or 1
    path: str
    param: Tensor
    grad: Tensor
    state: State
    flush: bool  # whether to set subnormal numbers in the new state to zero
    # This is False if the config has been replaced since the parameter's previous step. It may then be replaced again,
    # so tracing its update rule for reuse would not pay.
    is_same_config: bool
    # Under `mg.jit`, a branch of `mg.cond` may decide whether there is a gradient at all. This boolean then says so.
    present: Tensor | None = None

    def assignments(self, rate: float | Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return a `(target, new value)` pair for the parameter, and one for each tensor of its state."""
        targets = [self.param, *self.state.values()]
        lr = scalar(rate if self.scale == 1 else rate * self.scale)
        return list(zip(targets, self.new_values(lr, self.grad, *targets)))

    def new_values(self, lr: Tensor, grad: Tensor, *targets: Tensor) -> list[Tensor]:
        """Run the update rule, check what it returns, and return the new value of each of the `targets`.

        The `targets` are the parameter and then the tensors of its state. They are arguments, although this object
        holds them too, so that the method can be traced as a function of its tensors.
        """
        config = self.config
        method = f"{type(config).__name__}.update"
        # The update rule gets aliases, so that `param -= ...` in it rebinds the name and leaves the parameter alone.
        grad, param, *state = (alias_keeping_weak_scalar(x) for x in (grad, *targets))
        if config.weight_decay and not config.decoupled_weight_decay:
            grad = grad + config.weight_decay * param
        result = config.update(lr, param, grad, dict(zip(self.state, state)))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(f"{method} must return (new parameter, dict of new state), not {type(result).__name__}.")
        new_param, new_state = result
        if new_state.keys() != self.state.keys():
            raise ValueError(f"{method} returned the state {list(new_state)}, but init_state made {list(self.state)}.")

        returned = [new_param, *(new_state[key] for key in self.state)]
        values = []
        for name, target, new in zip([self.path, *self.state], targets, returned):
            value = as_tensor(new, target.dtype, target.device)
            if value.shape != target.shape:
                raise ShapeError(f"{method} turned '{name}' from shape {target.shape} into {value.shape}.")
            if target.dtype.kind != "f" and as_tensor(new).dtype.kind == "f":
                raise TypeError(
                    f"{method} returned floats for '{name}', which init_state made an integer. Start it at 0.0."
                )
            is_state = target is not targets[0]
            if self.flush and is_state and target.ndim and target.dtype.kind == "f":
                value = _without_subnormals(value)
            # An update rule may return one of its inputs, for example to keep the old parameter in the state. That
            # memory is about to be overwritten, so the value must be copied.
            is_alias = any(owner_of(value) is owner_of(other) for other in targets)
            values.append(value.copy() if is_alias else value)
        return values


class KernelCache(dict[Hashable, Any]):
    """One optimizer's cache for `numpy_kernels/updates.py`, which is a faster stand-in for `assignments_of`.

    A copy or a pickle of the cache is empty.
    """

    def __reduce__(self) -> tuple[type[KernelCache], tuple[()]]:
        return KernelCache, ()


def assignments_of(updates: list[Update], rate: float | Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return a `(target, new value)` pair for each parameter, and for each tensor of its state. Nothing is written.

    `numpy_kernels/updates.py` registers a faster kernel for this function, which also does the writing. It is called
    as `kernel(updates, rate, step count, KernelCache)`. It writes the new values, counts the step and returns True,
    or else it declines and returns False.
    """
    return [pair for update in updates for pair in _assignments_if_present(update, rate)]


def _assignments_if_present(update: Update, rate: float | Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the update's assignments, made to keep the old values if the gradient turns out to be absent."""
    pairs = update.assignments(rate)
    if update.present is None:
        return pairs
    return [(old, where(update.present.to(old.device), new, old)) for old, new in pairs]
